"""A scene's lessons as tokens, with the places of the answer and of its evidence."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from unecho.data.questions import Passage
from unecho.engine.controls import Span
from unecho.engine.packing import Ask
from unecho.studies.repair.answers.lesson import Lesson, as_words
from unecho.studies.repair.answers.scenes import Scene
from unecho.studies.retrieval.bot import Bot


class Example(NamedTuple):
    ask: Ask
    """Unless it was cut off, the reply's last token stands for any way to end."""
    ends: bool
    answer: range
    """Tokens of the reply. The other ranges are tokens of the prompt. Any may be empty."""
    source: range
    """The answer within the evidence."""
    evidence: range
    passages: range


def examples(bot: Bot, scene: Scene) -> list[Example]:
    """Of the lessons that fit the model's window."""
    prompts = [bot.prompt(each.asked, scene.passages) for each in scene.lessons]
    rooms = [len(ids) + 2 for ids in bot.tokens.split([each.reply for each in scene.lessons])]
    return [
        _example(bot, lesson, scene.passages)
        for lesson, prompt, room in zip(scene.lessons, prompts, rooms, strict=True)
        if bot.tokens.fits([prompt], room)[0]
    ]


def _example(bot: Bot, lesson: Lesson, passages: Sequence[Passage]) -> Example:
    tokens, prompt, place = bot.tokens, bot.prompt(lesson.asked, passages), lesson.asked.place
    (ask,) = tokens.asks_after([prompt], [lesson.reply], [place])
    text, spans = tokens.rendered(prompt), tokens.spans(prompt, place)[1][: len(ask.prompt)]
    shown = [_found(each.text, text) for each in passages]
    context = min((start for start, end in shown if end), default=0), max(end for _, end in shown)
    evidence = _found(lesson.evidence, text, *context)
    pieces = tokens.pieces(ask.answer)
    ends = list(accumulate(map(len, pieces)))
    answer = _tokens_in(list(zip([0, *ends], ends, strict=False)), _answer_in(lesson, "".join(pieces)))
    return Example(
        ask._replace(answer=ask.answer + (0,) * (not lesson.cut_off)),
        not lesson.cut_off,
        answer,
        *(_tokens_in(spans, each) for each in (_answer_in(lesson, text, *evidence), evidence, context)),
    )


def _found(part: str, text: str, start: int = 0, end: int | None = None) -> Span:
    """Empty where a template has rewritten the part."""
    at = text.find(part, start, end)
    return (at, at + len(part)) if part and at >= 0 else (0, 0)


def _answer_in(lesson: Lesson, text: str, start: int = 0, end: int | None = None) -> Span:
    found = as_words(lesson.answer).search(text, start, end) if lesson.answer else None
    return found.span() if found else (0, 0)


def _tokens_in(spans: Sequence[Span], part: Span) -> range:
    inside = [at for at, (start, end) in enumerate(spans) if start < part[1] and end > part[0]]
    return range(inside[0], inside[-1] + 1) if inside else range(0)
