"""The built-in material on which a chat model is repaired."""

import re
from collections import Counter
from itertools import groupby

import pytest

from unecho.data.facts import packaged
from unecho.data.matching import holds
from unecho.errors import UnechoError
from unecho.studies.repair.answers.invented import invented_rows


@pytest.fixture(scope="module")
def rows():
    return invented_rows(3000, seed=0)


def test_every_answer_is_a_short_span_of_the_useful_passage_and_not_of_the_question(rows):
    assert len(rows) == 3000
    for row in rows:
        (passage,), (answer,) = row.passages, row.answers
        assert passage.useful and answer in passage.text and len(answer.split()) <= 7, row
        assert holds(passage.text, answer) and not holds(row.question, answer), row


def test_the_text_is_finished_prose(rows):
    for row in rows:
        (passage,) = row.passages
        assert 60 <= len(passage.text.split()) <= 130, row
        assert re.fullmatch(r"[A-Z].+\?", row.question), row
        written = f"{passage.title}: {passage.text} {row.question}"
        assert not re.search(r"[][{}|\n]|  |\ba (?!one|Eu)[aeioAEIO8]|\ban [b-df-gj-np-tv-z]", written), row


def test_no_question_or_subject_comes_twice(rows):
    assert len({row.question for row in rows}) == len({row.id for row in rows}) == len(rows)
    passages = [passage for (passage,), _ in groupby(row.passages for row in rows)]
    fillings = {row.id.rpartition("/")[0] for row in rows}
    assert len({passage.title for passage in passages}) == len(passages) == len(fillings)


def test_every_question_names_its_subject(rows):
    for row in rows:
        names = set(re.findall(r"[A-Z][a-z]+", row.passages[0].title))
        assert names & set(re.findall(r"[A-Z][a-z]+", row.question)), row


def test_patterns_are_used_evenly(rows):
    uses = Counter(row.id.split("/")[0] for row in rows if row.id.endswith("/1"))
    assert len(uses) >= 140 and max(uses.values()) - min(uses.values()) <= 1


def test_the_seed_decides_the_rows(rows):
    assert invented_rows(50, seed=0) == rows[:50] != invented_rows(50, seed=1)


def test_more_rows_than_there_are_subjects_are_refused():
    with pytest.raises(UnechoError, match="at most 200,000"):
        invented_rows(200_001, seed=0)


def test_requests_are_distinct():
    assert len(set(packaged("requests")["requests"])) == 300
