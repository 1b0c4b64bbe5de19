"""Where a row's answer stands."""

from unecho.data.questions import Asked, Passage, normalise
from unecho.studies.retrieval.grading import holds_any
from unecho.studies.retrieval.sentences import sentence_spans


def useful_of(asked: Asked) -> tuple[Passage, ...]:
    """All of the passages, where none is known to be useful."""
    return tuple(each for each in asked.passages if each.useful) or asked.passages


def evidence_of(asked: Asked) -> Passage | None:
    """Of the useful sentences that hold an answer, the one that has most of the question's words."""
    words = set(normalise(asked.question))
    holding = [
        passage._replace(text=passage.text[start:end])
        for passage in useful_of(asked)
        for start, end in sentence_spans(passage.text)
        if holds_any(passage.text[start:end], asked.answers)
    ]
    return max(holding, key=lambda each: len(words & set(normalise(each.text))), default=None)
