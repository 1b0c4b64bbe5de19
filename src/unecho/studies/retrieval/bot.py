"""The model behind the user's prompt: from a question and passages to a reply."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unecho.data.prompt import Prompt
from unecho.data.questions import Asked, Passage
from unecho.edits.format import Edit
from unecho.engine.generation import Reply, replies, stop_tokens
from unecho.engine.packing import Ids
from unecho.engine.scorer import Scorer
from unecho.engine.tokens import Tokens
from unecho.studies.retrieval.logged import is_logged_whole, with_passages
from unecho.studies.retrieval.template import DEFAULT_TEMPLATE, Template

Shown = tuple[Asked, Sequence[Passage]]
"""A question and its passages. One without text stands for a passage that was taken out."""


class Written(NamedTuple):
    text: str
    ids: Ids
    cut_off: bool


@dataclass(frozen=True)
class Bot:
    scorer: Scorer
    tokens: Tokens
    template: Template | None
    max_new_tokens: int

    def prompt(self, asked: Asked, passages: Sequence[Passage]) -> Prompt:
        if not self.template and is_logged_whole(asked):
            return Prompt.conversation(with_passages(asked, passages))
        text = (self.template or DEFAULT_TEMPLATE).render(asked, [each for each in passages if each.text])
        if self.template and not self.tokens.chat:  # it is the whole prompt, so it gets no "Answer:" of ours
            return Prompt.completion("", text, joining="verbatim")
        if asked.messages and not self.template:  # its passages came from a tool, or from another column
            return Prompt.conversation([*asked.messages[:-1], ("user", text)])
        return Prompt.question(text)

    def fits(self, shown: Sequence[Shown]) -> list[bool]:
        """Whether each prompt leaves room for a reply."""
        room = min(self.max_new_tokens, self.tokens.window // 4)
        return self.tokens.fits([self.prompt(*each) for each in shown], room)

    def encode(self, shown: Sequence[Shown]) -> list[Ids]:
        return self.tokens.encode([self.prompt(*each) for each in shown], [asked.place for asked, _ in shown])

    def write(self, prompts: Sequence[Ids], edit: Edit) -> list[Written]:
        stops = stop_tokens(self.scorer.engine, self.tokens.tokenizer)
        found = replies(self.scorer, prompts, edit, self.max_new_tokens, stops)
        if self.tokens.chat:
            return [Written(self.tokens.text(*ids).strip(), ids, cut_off) for ids, cut_off in found]
        return [self._first_line(reply) for reply in found]

    def _first_line(self, reply: Reply) -> Written:
        """A base model would go on to invent the next question."""
        for end in range(1, len(reply.ids) + 1):
            line, is_ended, _ = self.tokens.text(*reply.ids[:end]).lstrip().partition("\n")
            if is_ended:
                return Written(line.strip(), reply.ids[:end], False)
        return Written(self.tokens.text(*reply.ids).strip(), *reply)

    def in_parts[T](self, items: Sequence[T], size: int, name: str) -> Iterator[Sequence[T]]:
        """The token ids of a long log do not fit in memory at once."""
        for start in range(0, len(items), size):
            if len(items) > size:
                last = min(start + size, len(items))
                self.scorer.progress.say(f"  {name} {start + 1:,} to {last:,} of {len(items):,}")
            yield items[start : start + size]
