"""Training prompts for the repair: one context, and several queries that it does or does not answer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unecho.prompts.facts import Fact, packaged
from unecho.prompts.passages import Question, retrieved

_INVENTED_SHARE = 0.4
_LAYOUTS = (
    ("", "{statement} ", ""),
    ("", "{statement} ", ""),
    ("", "{statement} ", ""),
    ("", "{statement} ", ""),
    ("Context: ", "{statement} ", "\nQuestion: Complete the sentence.\nAnswer:"),
    ("", "Document [{number}]: {statement}\n", "\nAnswer:"),
    ("Notes:\n", "- {statement}\n", "-"),
)


class Lesson(NamedTuple):
    kind: str
    """known: the model should recall gold.

    unknown: it cannot, but must not copy. read: gold is in the context.
    """
    context: str
    query: str
    gold: str
    distractors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Curriculum:
    relations: Sequence[Sequence[Fact]]
    questions: Sequence[Question]

    def facts(self, draw: random.Random) -> list[Lesson]:
        invented = draw.random() < _INVENTED_SHARE
        members = _invented_relation(draw) if invented else draw.choice(self.relations)
        members = draw.sample(members, min(12, len(members)))
        count = min(draw.choice((1, 2, 3, 3, 4, 4, 5)), len(members) - 1)
        shown, absent = members[:count], members[count:]
        if not invented and draw.random() < 0.3:  # an answer that the model cannot have memorised
            shown[0] = replace(shown[0], subject=_invented_name("word", draw))
        wording = draw.randrange(12)
        statements = [
            fact.statement(wording if draw.random() < 0.5 else draw.randrange(12)) for fact in shown
        ]
        if draw.random() < 0.2:
            statements.append(draw.choice(draw.choice(self.relations)).statement(draw.randrange(12)))
        draw.shuffle(statements)
        context = _laid_out(statements, draw)

        def lesson(kind: str, fact: Fact) -> Lesson:
            wrong = tuple(other.answer for other in shown if not fact.accepts(other.answer))
            return Lesson(kind, context, fact.query(wording), fact.answer, wrong)

        lessons = [lesson("read", fact) for fact in shown[:3]]
        return lessons + [lesson("unknown" if invented else "known", fact) for fact in absent[:4]]

    def clean(self, draw: random.Random) -> list[Lesson]:
        """Queries with no context at all, which hold clean completion in place."""
        members, wording = draw.choice(self.relations), draw.randrange(12)
        return [Lesson("clean", "", fact.query(wording), fact.answer) for fact in draw.sample(members, 2)]

    def passage(self, draw: random.Random) -> list[Lesson]:
        """A retrieved passage with the questions that it answers."""
        chosen = draw.choice(self.questions)
        asked = [question for question in self.questions if question.passage == chosen.passage]
        return [Lesson("passage", retrieved([chosen]), each.query, each.answers[0]) for each in asked]


def _laid_out(statements: list[str], draw: random.Random) -> str:
    opening, line, closing = draw.choice(_LAYOUTS)
    lines = (
        line.format(number=number, statement=statement) for number, statement in enumerate(statements, 1)
    )
    return (opening + "".join(lines)).rstrip(" ") + closing


def _invented_relation(draw: random.Random) -> list[Fact]:
    relation = draw.choice(packaged("invented")["relation"])
    pool = packaged("invented")["answers"].get(relation["answers"], "").split()
    answers = draw.sample(pool, min(9, len(pool))) or [_invented_name("person", draw) for _ in range(9)]
    templates = tuple(relation["templates"])
    return [Fact("", "", _invented_name(relation["subject"], draw), answer, templates) for answer in answers]


def _invented_name(kind: str, draw: random.Random) -> str:
    parts = {key: words.split() for key, words in packaged("invented")["names"].items()}
    word = "".join(draw.sample(parts["syllables"], 2)).capitalize()
    if kind == "person":
        return f"{draw.choice(parts['first'])} {word}"
    return f"{word} {draw.choice(parts['kinds'])}" if kind == "thing" else word
