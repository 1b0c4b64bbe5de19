"""A question with the reply that the model should write, and the sentence that it should read."""

from typing import NamedTuple

from unecho.data.questions import Asked


class Lesson(NamedTuple):
    asked: Asked
    reply: str
    answer: str = ""
    """The accepted answer that the reply gives. Empty where the row has no reference."""
    evidence: str = ""
    """Empty where no sentence holds the answer."""
