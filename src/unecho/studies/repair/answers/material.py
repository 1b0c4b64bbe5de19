"""What a repair of answers trains on, is chosen on and is tested on.

Where two of them overlap, the later one gives way: validation to training, and the test to both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unecho.data.cases import read_cases
from unecho.data.facts import read_facts
from unecho.data.prompt import CHAT_REQUEST, joined
from unecho.data.questions import Asked, Passage, read_asked
from unecho.data.reader import TableSource
from unecho.data.splits import assert_disjoint, split, stream
from unecho.errors import UnechoError
from unecho.studies.repair.answers.evidence import evidence_of, useful_of
from unecho.studies.repair.answers.invented import invented_rows
from unecho.studies.repair.commands import FixSettings
from unecho.studies.repair.kept import read_kept, split_kept_text
from unecho.studies.repair.overlap import SeenText, words
from unecho.studies.retrieval.arrangements import marked
from unecho.studies.retrieval.built_in import near_miss_questions
from unecho.studies.retrieval.template import Template, read_template

ROWS_PER_STEP = 7.5
"""About as many as the scenes take. Each row's reply must first be written, so more would waste time."""
_DEAL = ("train", "validation", "train", "train", "test", "train")
_FEWEST_TESTED = 20


class Kept(NamedTuple):
    texts: list[str]
    conversations: list[Asked]


@dataclass(frozen=True)
class AnswersMaterial:
    train: list[Asked]
    validation: list[Asked]
    test: list[Asked]
    kept_train: Kept
    kept_validation: Kept
    template: Template | None
    notes: list[str]
    """Sentences that say what each part holds, and what was left out."""


def answers_material(settings: FixSettings) -> AnswersMaterial:
    """Whatever is wrong with the input is found here, before the model loads."""
    template, given, for_test = read_template(settings.template), _own_rows(settings), _test_rows(settings)
    own = [each for each in given if each.passages]
    if given and not own:
        raise UnechoError(
            f"No row to train on has a passage, from {given[0].place} on. Give such rows as --keep."
        )
    for each in [*own, *for_test] if template else ():
        template.require_whole(each, each.passages)  # type: ignore[union-attr]
    train, validation, test = _dealt(own, settings, with_test=not for_test)
    test = _unseen(for_test, train + validation) if for_test else test
    if for_test and not test:
        raise UnechoError(
            "The repair trains on every test question or its evidence, or is chosen on it. "
            "Give --questions that are not among the rows to train on."
        )
    notes = [
        f"Your rows give {len(train):,} questions to train on, {len(validation):,} to choose the strength "
        f"on, and {0 if for_test else len(test):,} to test on. Built-in ones fill any gap."
    ] * bool(own)
    counts = {
        "Rows left out of training, as they have no passage": len(given) - len(own),
        "Questions left out of the test, as the repair has met them": max(0, len(for_test) - len(test)),
    }
    notes += [f"{reason}: {count:,}." for reason, count in counts.items() if count]
    return AnswersMaterial(
        *_made_up(train, validation, settings),
        test or near_miss_questions(),
        *_kept(settings),
        template,
        notes,
    )


def _own_rows(settings: FixSettings) -> list[Asked]:
    rows = [] if settings.train_questions is None else read_asked(settings.train_questions)
    for place, cells in [] if settings.cases is None else read_cases(settings.cases, settings.verbatim):
        asked = _completing(cells["query"], cells["gold"], joined(cells["query"], cells["gold"]), place)
        noise = (Passage(cells["context"], useful=False),) * bool(cells["context"])
        rows.append(replace(asked, passages=noise + asked.passages))
    return [replace(each, passages=marked(each)) for each in rows + _fact_rows(settings.facts, "--facts")]


def _test_rows(settings: FixSettings) -> list[Asked]:
    rows = [] if settings.questions is None else read_asked(settings.questions)
    return rows + _fact_rows(settings.test_facts, "--test-facts")


def _fact_rows(source: TableSource | None, option: str) -> list[Asked]:
    facts = [] if source is None else read_facts(source)
    return [_completing(each.query(), each.answer, each.statement(), f"A fact of {option}") for each in facts]


def _completing(query: str, answer: str, statement: str, place: str) -> Asked:
    return Asked(f"{CHAT_REQUEST} {query}", (answer,), (Passage(statement, useful=True),), place=place)


def _dealt(rows: list[Asked], settings: FixSettings, with_test: bool) -> tuple[list[Asked], ...]:
    """Rows of one passage go together. Only a row whose answer stands in a passage can be held out."""
    shuffled = stream(settings.seed, "rows").sample(rows, len(rows))
    dealt = split(shuffled, _passage_key, _DEAL)
    validation, test = (
        [each for each in dealt[name] if evidence_of(each)][: settings.held_out]
        for name in ("validation", "test")
    )
    test = test if with_test and len(test) >= min(_FEWEST_TESTED, settings.held_out) else []
    held = set(map(_passage_key, validation + test))
    train = [each for each in shuffled if _passage_key(each) not in held][: _rows_needed(settings)]
    validation = _unseen(validation, train)
    test = _unseen(test, train + validation)
    assert_disjoint(_passage_key, train=train, validation=validation, test=test)
    return train, validation, test


def _rows_needed(settings: FixSettings) -> int:
    return round(settings.step_count * ROWS_PER_STEP)


def _passage_key(asked: Asked) -> tuple[str, ...]:
    return words(useful_of(asked)[0].text)


def _unseen(rows: Sequence[Asked], met: Sequence[Asked]) -> list[Asked]:
    questions = {(words(each.question), each.answers) for each in met}
    seen = SeenText({passage.text for each in met for passage in useful_of(each)})
    return [
        each
        for each in rows
        if (words(each.question), each.answers) not in questions
        and not ((evidence := evidence_of(each)) and seen.contains(evidence.text))
    ]


def _made_up(
    train: list[Asked], validation: list[Asked], settings: FixSettings
) -> tuple[list[Asked], list[Asked]]:
    """Filled up with built-in rows, of which validation has patterns of its own."""
    lacking = _rows_needed(settings) - len(train), settings.held_out - len(validation)
    invented = invented_rows(2 * lacking[0] + 5 * lacking[1] + 50, settings.seed)
    dealt = split(invented, lambda each: each.id.split("/")[0], ("train", "validation", "train", "train"))
    return train + dealt["train"][: lacking[0]], validation + dealt["validation"][: lacking[1]]


def _kept(settings: FixSettings) -> tuple[Kept, Kept]:
    paragraphs, conversations = read_kept(settings.keep)
    texts = split_kept_text(paragraphs) if paragraphs else ([], [])
    dealt = split(conversations, lambda each: words(each.question), ("train", "validation", "train", "train"))
    if conversations and not dealt["validation"]:
        raise UnechoError(
            "--keep needs at least two different conversations: one to train on, and one to check the "
            "budget on."
        )
    return Kept(texts[0], dealt["train"]), Kept(texts[1], dealt["validation"])
