"""A question with the reply that the model should write, and the sentence that it should read."""

from typing import NamedTuple

import regex

from unecho.data.questions import Asked


class Lesson(NamedTuple):
    asked: Asked
    reply: str
    answer: str = ""
    """The accepted answer that the reply gives. Empty where no passage holds one."""
    evidence: str = ""
    """The sentence that holds the answer."""
    cut_off: bool = False
    """The reply would go on, so it must not be taught to end here."""


def as_words(text: str) -> regex.Pattern[str]:
    """Finds the text as whole words, in any letter case."""
    return regex.compile(rf"(?<!\w){regex.escape(text)}(?!\w)", regex.IGNORECASE)
