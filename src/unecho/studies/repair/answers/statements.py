"""A question and its answer as one sentence, by rough rules for English, or else side by side."""

import regex

_VERBS = "is|was|are|were|has|have|had|can|could|will|would|should|may|must"
_PREPOSITIONS = {"when": "in ", "where": "in ", "why": "because of ", "how": "by "}
_WH = r"(?:who|whom|what|which|when|where|why|how(?: many| much| long| old| far)?)"
_INVERTED = regex.compile(
    rf"(?P<lead>(?:in|on|at|to|for|by|from|of|during) )?(?P<wh>{_WH})(?P<kind>(?: [\w-]+){{0,3}}?) "
    rf"(?:do|does|did|(?P<verb>{_VERBS})) (?P<rest>.+)",
    regex.IGNORECASE,
)
_PARTICIPLE = regex.compile(r"(?<= )(?:\p{Ll}{3,}ed|born|made|built|held|written|found|known|set|sung|won)\b")
_ASKING = regex.compile(rf"\b{_WH}\b", regex.IGNORECASE)


def statement(question: str, answer: str) -> str:
    text = question.strip().rstrip("?. ")
    if inverted := _INVERTED.fullmatch(text):
        text = _uninverted(inverted, answer)
    elif asking := _ASKING.search(text):
        text = text[: asking.start()] + answer + text[asking.end() :]
    else:
        text = f"{text}: {answer}"
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def _uninverted(parts: regex.Match[str], answer: str) -> str:
    asks, kind, verb, rest = parts["wh"].lower(), parts["kind"], parts["verb"], parts["rest"]
    if asks == "how many" and not answer.endswith(kind):
        answer += kind
    lead = (parts["lead"] or _PREPOSITIONS.get(asks, "in " * (kind == " year"))).lower()
    if not verb:
        return f"{rest} {lead}{answer}"
    if participle := _PARTICIPLE.search(rest):
        if not parts["lead"] and asks in ("who", "what", "which"):
            return f"{answer} {verb} {rest}"
        return f"{rest[: participle.start()]}{verb} {rest[participle.start() :]} {lead}{answer}"
    return f"{answer} {verb} {rest}" if kind and not lead else f"{rest} {verb} {lead}{answer}"
