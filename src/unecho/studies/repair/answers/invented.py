"""Questions about invented subjects, filled in from the patterns in data/built_in/articles.

A pattern's text has one [answer] in square brackets for each of its questions, in order. Its slots are:

    {town} {town2}   entries of a pool in slots.toml: the same throughout a filling, and unlike each other
    {woman.last}     the last word of {woman}
    {recent+3}       the number {recent}, plus 3
    {20-90}          a number in that range, drawn anew each time
    {red|green}      one of these, drawn anew each time
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import count as count_from
from itertools import islice
from random import Random
from typing import Any

from unecho.data.facts import packaged
from unecho.data.questions import Asked, Passage
from unecho.errors import UnechoError

_SUBJECTS = (
    *("arts", "business", "history", "law", "manuals", "medicine"),
    *("news", "places", "science", "software", "sport", "support"),
)
# The smallest pool of subjects would run out at about three times as many.
_MOST_ROWS = 200_000
_SLOT = re.compile(r"\{([^{}]+)\}")
_RANGE = re.compile(r"(\d+)-(\d+)")
_POOLED = re.compile(r"(?P<name>(?P<pool>[a-z_]+)\d?)(?:(?P<last>\.last)|\+(?P<plus>\d+))?")
_ANSWER = re.compile(r"\[([^]]+)]")
_A_BEFORE_VOWEL_SOUND = re.compile(
    r"\b[Aa](?= \[?(?!one\b|eu|Eu|[Uu](?:ni|s[eu]|ti|k))(?:[aeiouAEIOU]|hour|hono|8|1[18](?!\d)))"
)


def invented_rows(count: int, seed: int) -> list[Asked]:
    """The rows of one passage are adjacent. Every pattern is used once before any is used again."""
    if count > _MOST_ROWS:
        raise UnechoError(f"The built-in material has at most {_MOST_ROWS:,} questions, not {count:,}.")
    return list(islice(_endless_rows(Random(seed)), count))


def _endless_rows(draw: Random) -> Iterator[Asked]:
    patterns = [each for subject in _SUBJECTS for each in packaged(f"articles/{subject}").items()]
    taken: set[str] = set()
    for filling in count_from(1):
        for name, pattern in draw.sample(patterns, len(patterns)):
            title, text, questions = _on_a_new_subject(pattern, draw, taken)
            passages = (Passage(_ANSWER.sub(r"\1", text), title, useful=True),)
            for number, (question, answer) in enumerate(
                zip(questions, _ANSWER.findall(text), strict=True), 1
            ):
                yield Asked(question, (answer,), passages, id=f"{name}/{filling}/{number}")


def _on_a_new_subject(pattern: dict[str, Any], draw: Random, taken: set[str]) -> tuple[str, str, list[str]]:
    """A subject that came twice would give one question two answers."""
    while True:
        slots = _Slots(draw)
        title, text, *questions = (
            _A_BEFORE_VOWEL_SOUND.sub(r"\g<0>n", slots.fill(each))
            for each in (pattern["title"], pattern["text"], *pattern["questions"])
        )
        if taken.isdisjoint([title, *questions]):
            taken.update([title, *questions])
            return title, text, questions


class _Slots:
    def __init__(self, draw: Random) -> None:
        self._draw = draw
        self._values: dict[str, str] = {}

    def fill(self, template: str) -> str:
        return _SLOT.sub(lambda found: self._value(found[1]), template)

    def _value(self, slot: str) -> str:
        if bounds := _RANGE.fullmatch(slot):
            return str(self._draw.randint(int(bounds[1]), int(bounds[2])))
        pooled = _POOLED.fullmatch(slot)
        if not pooled:
            return self._draw.choice(slot.split("|"))
        value = self._entry(pooled["name"], pooled["pool"])
        if pooled["plus"]:
            return str(int(value) + int(pooled["plus"]))
        return value.split()[-1] if pooled["last"] else value

    def _entry(self, name: str, pool: str) -> str:
        while name not in self._values:
            entry = _Slots(self._draw).fill(self._draw.choice(_entries(pool)))
            if entry not in self._values.values():
                self._values[name] = entry
        return self._values[name]


@cache
def _entries(pool: str) -> list[str]:
    return re.split(r",\s+", packaged("articles/slots")[pool].strip())
