"""Training, validation and test share nothing, whatever the user's files hold."""

import hashlib

import pytest
from conftest import write_csv
from hypothesis import given
from hypothesis import strategies as st

from unecho.data.facts import built_in, by_relation
from unecho.data.passages import built_in_questions
from unecho.data.splits import assert_disjoint, split
from unecho.errors import UnechoError
from unecho.studies.entrainment.attacks import relation_attacks
from unecho.studies.repair.commands import FixSettings
from unecho.studies.repair.completions.material import VALIDATION_RELATIONS, repair_material
from unecho.studies.repair.kept import split_kept_text

HEADERS = {
    "facts": "relation,template,subject,answer",
    "test_facts": "relation,template,subject,answer",
    "cases": "context,query,gold,distractor",
    "questions": "question,answers,passage",
}
RELATIONS = by_relation(built_in("benchmark") + built_in("practice") + built_in("outside"))
NOVEL = [("moons", "{} orbits the planet", *pair) for pair in (("Titan", "Saturn"), ("Phobos", "Mars"))]
OWN_PASSAGE = "Our depot in Tromso opened in spring, and ships spare parts for snow ploughs to nine towns."


@pytest.fixture
def material(tmp_path):
    def of(keep=None, **tables):
        files = {
            name: write_csv(tmp_path / f"{name}.csv", HEADERS[name], rows) for name, rows in tables.items()
        }
        if keep:
            files["keep"] = tmp_path / "keep.txt"
            files["keep"].write_text(keep)
        return repair_material(FixSettings(**files))

    return of


def pairs(facts):
    return {(fact.subject.lower(), fact.answer.lower()) for fact in facts}


def disguised(relation):
    return [("mine", "{} goes with", f"The {f.subject.upper()}", f.answer) for f in RELATIONS[relation][:9]]


def test_items_with_one_key_are_dealt_together_and_overlap_is_caught():
    dealt = split("aBbcAd", str.lower, ("train", "test", "validation"))
    assert dealt == {"train": ["a", "A", "d"], "validation": ["c"], "test": ["B", "b"]}
    with pytest.raises(AssertionError, match="train and test share 'A'"):
        assert_disjoint(str.lower, train="ab", validation="c", test="dA")


def test_a_seed_gives_the_attacks_of_the_published_results():
    attacks = [
        (attack.split, attack.fact.subject, attack.distractor.subject)
        for facts in by_relation(built_in("benchmark")).values()
        for attack in relation_attacks(facts, 120, seed=0)
    ]
    assert hashlib.sha256(repr(attacks).encode()).hexdigest()[:12] == "4356c824d59f"


def test_the_built_in_splits_share_no_fact(material):
    found = material()
    offered = [fact for name in VALIDATION_RELATIONS for fact in RELATIONS[name]]
    assert pairs(found.validation) == pairs(offered) - pairs(found.train)
    assert found.test == built_in("outside")
    assert not pairs(found.test) & pairs(found.train + found.validation)
    assert (found.validation_questions, found.questions) == tuple(
        map(built_in_questions, ("validation", "test"))
    )
    assert found.left_out == ["Left out of validation, as the repair has met them: food (8 of 69 facts)."]


@pytest.mark.parametrize("relation", ["country-capital", "element-symbol"])
@pytest.mark.parametrize("likeness", ["name", "wording", "content", "inverse", "case"])
def test_a_relation_that_the_user_trains_is_not_held_out(material, relation, likeness):
    template = RELATIONS[relation][0].templates[0]
    tables = {
        "name": {"facts": [(relation.upper().replace("-", " "), *row[1:]) for row in NOVEL]},
        "wording": {"facts": [("mine", template.lower(), *row[2:]) for row in NOVEL]},
        "content": {"facts": disguised(relation)},
        "inverse": {"facts": [(*row[:2], row[3], row[2]) for row in disguised(relation)]},
        "case": {"cases": [("Zed is Yon.", template.format(subject="Qux"), "Wex", "Yon")]},
    }
    found, usual = material(**tables[likeness]), material()
    held_out = set(by_relation(found.validation + found.test))
    assert set(by_relation(usual.validation + usual.test)) - held_out == {relation}
    assert relation in " ".join(found.left_out)


def test_single_facts_that_train_are_not_held_out(material):
    found, usual = (
        material(
            facts=[*NOVEL, (*NOVEL[0][:2], "TEXAS", "austin")],
            cases=[("It rained. Tokyo governs Japan.", "A dog's offspring: a", "Puppy", "Tokyo")],
        ),
        material(),
    )
    lost = pairs(usual.validation + usual.test) - pairs(found.validation + found.test)
    assert lost == {("texas", "austin"), ("japan", "tokyo"), ("dog", "puppy")}


@pytest.mark.parametrize(
    "met",
    [
        disguised("book-author"),
        disguised("verb-gerund"),
        [("Color", "{} looks", "a zorb", "mauve")],
        [("novels", "{} was written by", "Zorb", "Quill")],
        [("OURS", "{} then", "zorb", "quill")],
    ],
)
def test_test_facts_of_a_relation_that_the_repair_has_met_are_left_out_or_refused(material, met):
    own = [("ours", "{} so", "wex", "yon"), ("ours", "{} so", "vex", "zed")]
    assert set(by_relation(material(facts=own, test_facts=met + NOVEL).test)) == {"moons"}
    with pytest.raises(UnechoError, match="Give other relations as --test-facts"):
        material(facts=own, test_facts=met)


def test_a_repair_needs_something_to_be_chosen_on(material):
    rows = [(name, *row[1:]) for name in VALIDATION_RELATIONS for row in NOVEL]
    with pytest.raises(UnechoError, match="cover every relation"):
        material(facts=rows)


@pytest.mark.parametrize("source", ["train", "validation", "keep", "cases"])
def test_questions_whose_passage_the_repair_has_met_are_left_out_or_refused(material, source):
    others = {
        "keep": {"keep": f"{OWN_PASSAGE} It closes on Sundays."},
        "cases": {"cases": [(OWN_PASSAGE, "Zorbs are", "mauve", "spare")]},
    }.get(source, {})
    passage = OWN_PASSAGE if others else built_in_questions(source)[0].passage
    met = [("What?", "this", f"A new start. {passage[:200].upper()}")]
    found = material(questions=[*met, ("Who?", "Ada", "Ada keeps bees.")], **others)
    assert [question.passage for question in found.questions] == ["Ada keeps bees."]
    with pytest.raises(UnechoError, match="Give --questions"):
        material(questions=met, **others)


def test_a_short_kept_text_is_split_by_sentence():
    assert split_kept_text(["Ice melts. Wax burns! Tin bends."]) == (
        ["Ice melts.", "Tin bends."],
        ["Wax burns!"],
    )
    assert split_kept_text(["冰会融化。蜡会燃烧。"]) == (["冰会融化。"], ["蜡会燃烧。"])


@pytest.mark.parametrize("paragraphs", [["Ice melts."], ["Ice melts.", "ICE  melts"] * 9, ["the " * 500]])
def test_a_kept_text_that_cannot_be_split_is_refused(paragraphs):
    with pytest.raises(UnechoError, match="two different sentences"):
        split_kept_text(paragraphs)


@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=25), max_size=12))
def test_no_kept_sentence_both_trains_and_validates(numbers):
    paragraphs = [" ".join(f"Crate {n} holds nails." for n in each) for each in [[0, 1], *numbers, *numbers]]
    train, validation = (
        {word for text in part for word in text.split() if word.isdigit()}
        for part in split_kept_text(paragraphs)
    )
    assert train and validation and not train & validation
