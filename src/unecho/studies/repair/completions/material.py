"""What a repair trains on, is chosen on and is tested on.

Where two of them overlap, the later one gives way: validation to training, and the test to both.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from unecho.data.cases import Case, read_cases
from unecho.data.facts import Fact, built_in, by_relation, read_facts
from unecho.data.passages import Question, built_in_questions, passages_of, read_questions
from unecho.data.splits import assert_disjoint
from unecho.errors import UnechoError, some
from unecho.studies.repair.commands import FixSettings
from unecho.studies.repair.kept import kept_as_text, split_kept_text
from unecho.studies.repair.overlap import SeenFacts, SeenText, content, shared_wordings, words

VALIDATION_RELATIONS = (
    "country-capital",
    "material-object",
    "food",
    "verb-gerund",
    "deity-mythology",
    "animal-habitat",
)


@dataclass(frozen=True)
class RepairMaterial:
    train: list[Fact]
    validation: list[Fact]
    test: list[Fact]
    validation_questions: list[Question]
    questions: list[Question]
    """For the final comparison."""
    cases: list[Case]
    case_places: list[str] = field(repr=False)
    kept_train: list[str]
    kept_validation: list[str]
    left_out: list[str]
    """Sentences that say which held-out data gave way."""


def repair_material(settings: FixSettings) -> RepairMaterial:
    rows = [] if settings.cases is None else read_cases(settings.cases, settings.verbatim)
    cases, places = [Case.of(row) for row in rows], [row.place for row in rows]
    kept = ([], []) if settings.keep is None else split_kept_text(kept_as_text(settings.keep))
    train, validation, test, lost_facts = _facts(settings, cases)
    validation_questions, questions, lost_questions = _questions(settings, cases, *kept)
    left_out = lost_facts + lost_questions
    return RepairMaterial(
        train, validation, test, validation_questions, questions, cases, places, *kept, left_out
    )


def _facts(
    settings: FixSettings, cases: Sequence[Case]
) -> tuple[list[Fact], list[Fact], list[Fact], list[str]]:
    packaged = built_in("benchmark") + built_in("practice") + built_in("derived")
    train = [fact for fact in packaged if fact.relation not in VALIDATION_RELATIONS] + _own_facts(settings)
    for_validation = [fact for fact in packaged if fact.relation in VALIDATION_RELATIONS]
    for_test = built_in("outside") if settings.test_facts is None else read_facts(settings.test_facts)
    generic = shared_wordings(packaged)
    validation = SeenFacts(train, cases, generic).unseen(for_validation)
    if not validation:
        raise UnechoError(
            "--facts and --cases cover every relation on which the repair's strength is chosen. "
            f"Leave out one of these: {some(VALIDATION_RELATIONS)}."
        )
    test = SeenFacts(train + validation, cases, generic).unseen(for_test)
    if not test:
        raise UnechoError(
            f"The repair trains on every test fact or its relation, or is chosen on it: "
            f"{some(by_relation(for_test))}. Give other relations as --test-facts."
        )
    assert_disjoint(content, train=train, validation=validation, test=test)
    assert_disjoint(lambda fact: words(fact.relation), train=train, validation=validation, test=test)
    lost = _lost_facts("validation", for_validation, validation) + _lost_facts("the test", for_test, test)
    return train, validation, test, lost


def _own_facts(settings: FixSettings) -> list[Fact]:
    facts = [] if settings.facts is None else read_facts(settings.facts)
    if lone := [name for name, members in by_relation(facts).items() if len(members) < 2]:
        raise UnechoError(
            f"--facts: a relation needs two facts, for one to distract from the other: {some(lone)}."
        )
    return facts


def _lost_facts(purpose: str, offered: Sequence[Fact], used: Sequence[Fact]) -> list[str]:
    before, after = (Counter(fact.relation for fact in facts) for facts in (offered, used))
    lost = [f"{name} ({count} of {before[name]} facts)" for name, count in (before - after).items()]
    return [f"Left out of {purpose}, as the repair has met them: {some(lost)}."] if lost else []


def _questions(
    settings: FixSettings, cases: Sequence[Case], kept_train: list[str], kept_validation: list[str]
) -> tuple[list[Question], list[Question], list[str]]:
    train = [*passages_of(built_in_questions("train")), *kept_train, *(case.context for case in cases)]
    for_validation = built_in_questions("validation")
    for_test = (
        built_in_questions("test") if settings.questions is None else read_questions(settings.questions)
    )
    validation = _unseen_questions(for_validation, train)
    if not validation:
        raise UnechoError(
            "--keep or --cases holds all the built-in passages on which the repair's strength is chosen. "
            "Leave them out."
        )
    chosen_on = passages_of(validation) + kept_validation
    test = _unseen_questions(for_test, train + chosen_on)
    if not test:
        raise UnechoError(
            "The repair trains on the passage of every test question, or is chosen on it. Give --questions "
            "whose passages are not built in, nor in --keep or --cases."
        )
    assert_disjoint(words, train=train, validation=passages_of(validation), test=passages_of(test))
    counts = {"validation": len(for_validation) - len(validation), "the test": len(for_test) - len(test)}
    lost = [
        f"Questions left out of {purpose}, as the repair has met their passages: {count}."
        for purpose, count in counts.items()
        if count
    ]
    return validation, test, lost


def _unseen_questions(questions: Sequence[Question], texts: Sequence[str]) -> list[Question]:
    seen = SeenText(texts)
    return [question for question in questions if not seen.overlaps(question.passage)]
