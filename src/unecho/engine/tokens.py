"""Prompts to token ids: the one way by which text reaches a model."""

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

from unecho.data.cells import exact_text
from unecho.data.prompt import Prompt, Turn, gap
from unecho.engine.chat import ChatTemplate
from unecho.engine.controls import Controls, Span
from unecho.engine.examples import Examples
from unecho.engine.packing import Ask, Ids
from unecho.errors import UnechoError, excerpt

_LONGEST_TOKEN = 64  # characters; lets a huge text be refused before it is tokenised


class _Text(NamedTuple):
    framed: str
    """What the template wrote, with users' control tokens already hidden."""
    typed: str
    """The user's text that follows it. Empty at the start of a reply."""


class Tokens:
    def __init__(
        self,
        tokenizer: Any,
        window: int,
        *,
        bos: bool = True,
        chat: bool = False,
        system: str | None = None,
        date: str | None = None,
        verbatim: bool = False,
        vocabulary: int | None = None,
    ) -> None:
        """`date` is the day that a chat template sees, and `vocabulary` the size of the model's embedding."""
        day, system = _day(date), system and exact_text(system, "--system", "the prompt")
        self.tokenizer, self.window, self.vocabulary = tokenizer, window, vocabulary
        self.chat, self.system, self.date, self.verbatim = chat, system, day.isoformat(), verbatim
        self._template = ChatTemplate(tokenizer, day) if chat else None
        if self._template and system:
            self._template.require_system(system)
        self.reads_date = bool(self._template and self._template.reads_date)
        self.bos: Ids = _prefix(tokenizer, day) if bos else ()
        """What begins plain text. A chat template writes its own beginning."""
        self._typed_bos = "".join(tokenizer.convert_ids_to_tokens(list(self.bos)))
        self._controls = Controls(tokenizer)
        self.examples = Examples(lambda ids: self.text(*ids))

    def rendered(self, prompt: Prompt, place: str = "The prompt") -> str:
        """The text that is tokenised. Without a chat template, `bos` goes before its ids."""
        return self._controls.shown(self._whole(self._texts([prompt], [place])[0]))

    def encode(self, prompts: Sequence[Prompt], places: Sequence[str] | None = None) -> list[Ids]:
        """`places` names the rows in error messages."""
        places = places or [_place(prompt) for prompt in prompts]
        for prompt, place in zip(prompts, places, strict=True):
            self._require_not_huge(prompt.characters, place)
        found = self._ids(self._texts(prompts, places))
        for ids, prompt, place in zip(found, prompts, places, strict=True):
            self._require_readable(ids, len(ids), place)
            self.examples.add(ids, prompt.has_context)
        return found

    def fits(self, prompts: Sequence[Prompt], room: int = 0) -> list[bool]:
        """Whether each prompt leaves `room` tokens of the window free."""
        modest = [each for each in prompts if each.characters // _LONGEST_TOKEN <= self.window]
        found = self._ids(self._texts(modest, [_place(prompt) for prompt in modest]))
        fitting = {each for each, ids in zip(modest, found, strict=True) if len(ids) + room <= self.window}
        return [prompt in fitting for prompt in prompts]

    def spans(self, prompt: Prompt, place: str) -> tuple[Ids, list[Span]]:
        """Ids, and each token's range of characters in the rendered text. Those of `bos` are empty."""
        (ids,) = self.encode([prompt], [place])
        _, spans = self._controls.spans(self._whole(self._texts([prompt], [place])[0]))
        return ids, [(0, 0)] * (len(ids) - len(spans)) + spans

    def asks(
        self,
        contexts: Sequence[str],
        queries: Sequence[str],
        answers: Sequence[str],
        places: Sequence[str] | None = None,
    ) -> list[Ask]:
        """Each answer after its context and query.

        A user's rows come with their `places`. The others are unecho's own, which --verbatim leaves spaced.
        """
        pairs = zip(contexts, queries, strict=True)
        prompts = [
            Prompt.completion(context, query, joining=None if places else "spaced")
            for context, query in pairs
        ]
        return self.asks_after(prompts, answers, places)

    def asks_after(
        self, prompts: Sequence[Prompt], answers: Sequence[str], places: Sequence[str] | None = None
    ) -> list[Ask]:
        """Each answer after its prompt."""
        places = places or [_place(prompt) for prompt in prompts]
        for prompt, answer, place in zip(prompts, answers, places, strict=True):
            self._require_not_huge(prompt.characters + len(answer), place)
        rows = zip(prompts, self._texts(prompts, places), answers, strict=True)
        found = self._continued([self._meeting(*row) for row in rows])
        asks = []
        for ask, prompt, answer, place in zip(found, prompts, answers, places, strict=True):
            if ask is None:
                raise UnechoError(
                    f"{place}: the tokenizer merges the answer {excerpt(answer)} into the query. "
                    "Move the query's last characters into the answers."
                )
            self._require_readable(ask.prompt + ask.answer, len(ask.ids), place)
            self.examples.add(ask.prompt, prompt.has_context)
            asks.append(ask)
        return asks

    def answer_ids(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Ids]:
        """How each answer to a completion is tokenised. Empty where it does not start a new token."""
        return [ask.answer if ask else () for ask in self.bare_asks(prompts, answers)]

    def bare_asks(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[Ask | None]:
        """Each answer after the query alone, since nothing earlier changes its tokens. None if they merge."""
        pairs = zip(prompts, answers, strict=True)
        return self._continued([self._meeting(each, _Text("", each.reply), answer) for each, answer in pairs])

    def split(self, texts: Sequence[str]) -> list[Ids]:
        """The ids of each text alone."""
        return self._controls.ids([self._controls.hidden(text) for text in texts])

    def passages(self, texts: Sequence[str], length: int = 256) -> list[Ask]:
        """Plain texts in pieces, each asked for after its first token."""
        step, pieces = min(length, self.window) - len(self.bos), []
        for text, ids in zip(texts, self.split(texts), strict=True):
            self._require_known(ids, f"The text {excerpt(text)}")
            pieces += [self.bos + ids[at : at + step] for at in range(0, len(ids), step)]
        given = max(1, len(self.bos))
        return [Ask(ids[:given], ids[given:]) for ids in pieces if len(ids) > given]

    def text(self, *ids: int) -> str:
        return self.tokenizer.decode([int(token) for token in ids], clean_up_tokenization_spaces=False)

    def pieces(self, ids: Ids) -> list[str]:
        """Each token's text, with its leading space.

        A character that spans tokens goes to the last of them.
        """
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            before = ids[max(0, start - 1) : start]  # some decoders drop the first token's space
            text = self.text(*before, *ids[start:end])[len(self.text(*before)) :]
            complete = not text.endswith("\ufffd") or end - start > 3
            pieces.append(text if complete else "")
            start = end if complete else start
        return pieces

    def _texts(self, prompts: Sequence[Prompt], places: Sequence[str]) -> list[_Text]:
        if not self._template:
            return [self._plain(prompt) for prompt in prompts]
        served: dict[tuple[Turn, ...], str] = {}
        texts = []
        for prompt, place in zip(prompts, places, strict=True):
            turns = prompt.chat_turns(self.system)
            if turns not in served:
                hidden = [Turn(role, self._controls.hidden(content)) for role, content in turns]
                served[turns] = self._template.render(hidden, place)
            texts.append(_Text(served[turns] + self._template.opening * bool(prompt.reply), prompt.reply))
        return texts

    def _plain(self, prompt: Prompt) -> _Text:
        text = prompt.plain_text(self.system, self._is_verbatim(prompt))
        typed = text.removeprefix(self._typed_bos)  # a user who typed the prefix meant the prefix
        return _Text(text[: len(text) - len(typed)], typed)

    def _is_verbatim(self, prompt: Prompt) -> bool:
        return (
            prompt.joining == "verbatim" if prompt.joining else self.verbatim and prompt.kind == "completion"
        )

    def _meeting(self, prompt: Prompt, text: _Text, answer: str) -> tuple[_Text, str]:
        """The text before an answer, and the answer with whatever leads into it."""
        if self._template and not text.typed:
            opening = self._template.opening
            return (
                (text, opening + answer) if opening.isspace() else (_Text(text.framed + opening, ""), answer)
            )
        if text.typed.endswith(" "):  # tokenizers give a space to the word after it
            return _Text(text.framed, text.typed[:-1]), " " + answer
        return text, answer if self._is_verbatim(prompt) else gap(text.typed, answer) + answer

    def _whole(self, text: _Text, answer: str = "") -> str:
        return text.framed + self._controls.hidden(text.typed + answer)

    def _begun(self, ids: Ids) -> Ids:
        return ids if self.chat or ids[: len(self.bos)] == self.bos else self.bos + ids

    def _ids(self, texts: Sequence[_Text]) -> list[Ids]:
        return [self._begun(ids) for ids in self._controls.ids([self._whole(text) for text in texts])]

    def _continued(self, pairs: Sequence[tuple[_Text, str]]) -> list[Ask | None]:
        """Tokenise prompt and answer together, as in the text that the model learned from."""
        prompts = self._controls.ids([self._whole(text) for text, _ in pairs])
        wholes = self._controls.ids([self._whole(*pair) for pair in pairs])
        asks: list[Ask | None] = []
        for pair, ids, whole in zip(pairs, prompts, wholes, strict=True):
            before, after = (ids, whole[len(ids) :]) if whole[: len(ids)] == ids else self._recut(*pair, ids)
            asks.append(Ask(self._begun(before), after) if after else None)
        return asks

    def _recut(self, text: _Text, answer: str, ids: Ids) -> tuple[Ids, Ids]:
        """Ids of a prompt and of an answer that changes the prompt's last tokens. No answer if they merge."""
        if not text.typed:  # the model is served the prompt's own ids, and then writes
            line, whole = self.split(["\n", "\n" + answer])  # alone, the answer might be given a space
            return ids, whole[len(line) :] if whole[: len(line)] == line else ()
        start = len(text.framed) + len(text.typed)
        whole, spans = self._controls.spans(self._whole(text, answer))
        cut = sum(end <= start for _, end in spans)
        return whole[:cut], whole[cut:] if all(begin >= start for begin, _ in spans[cut:]) else ()

    def _require_not_huge(self, characters: int, place: str) -> None:
        self._require_fit((characters + len(self.system or "")) // _LONGEST_TOKEN, place, "over ")

    def _require_readable(self, ids: Ids, length: int, place: str) -> None:
        if not length:
            raise UnechoError(f"{place} gives the model no token to read.")
        self._require_fit(length, place)
        self._require_known(ids, place)

    def _require_fit(self, length: int, place: str, qualifier: str = "") -> None:
        if length > self.window:
            raise UnechoError(
                f"{place} is {qualifier}{length:,} tokens long, but the model reads at most {self.window:,}."
            )

    def _require_known(self, ids: Ids, place: str) -> None:
        if self.vocabulary and (token := max(ids, default=0)) >= self.vocabulary:
            raise UnechoError(
                f"{place} holds the token {excerpt(self.text(token))}, which is number {token:,} in the "
                f"tokenizer, but the model has only {self.vocabulary:,} tokens."
            )


def _place(prompt: Prompt) -> str:
    return f"The prompt {excerpt(prompt.reply or (prompt.turns[-1].content if prompt.turns else ''))}"


def _day(date: str | None) -> datetime.date:
    try:
        return datetime.date.today() if date is None else datetime.date.fromisoformat(date)
    except ValueError:
        raise UnechoError(f"--date must be a day written as YYYY-MM-DD, not {excerpt(str(date))}.") from None


def _prefix(tokenizer: Any, day: datetime.date) -> Ids:
    """What the tokenizer puts before a text. If nothing, its beginning-of-text token, where that is one."""
    bare, full = (tuple(tokenizer.encode("a", add_special_tokens=added)) for added in (False, True))
    if own := full[: full.index(bare[0])] if bare else ():
        return own
    return (
        ()
        if tokenizer.bos_token_id is None or _bos_opens_turns(tokenizer, day)
        else (tokenizer.bos_token_id,)
    )


def _bos_opens_turns(tokenizer: Any, day: datetime.date) -> bool:
    try:
        greeting = ChatTemplate(tokenizer, day).greeting
    except UnechoError:  # plain text needs no working template
        return False
    return tokenizer.bos_token != tokenizer.eos_token and tokenizer.bos_token in greeting[1:]
