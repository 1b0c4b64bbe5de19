"""Answers of several tokens in audits and studies, checked against plain transformers."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import scorer_for
from tiny import plain_log_probability, plain_margin, tiny_model, with_heads_scaled
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import unecho
from unecho.data.cases import Case
from unecho.data.facts import Fact, built_in, read_facts
from unecho.data.trials import Trial
from unecho.edits.format import NO_EDIT, ablation
from unecho.engine.margins import are_rivals, usable_facts
from unecho.engine.tokens import Tokens
from unecho.runs.folder import Run
from unecho.studies.entrainment.commands import StudySettings
from unecho.studies.entrainment.job import EntrainmentJob, Material
from unecho.studies.entrainment.stages.robustness import replacement
from unecho.studies.entrainment.stages.side_effects import outside_relations
from unecho.studies.evaluation import trial_outcomes

SUBJECTS = [fact.subject for fact in built_in("benchmark") if fact.relation == "animal"][:24]
ANSWERS = {
    "year": [str(1900 + 3 * number) for number in range(24)],
    "city": ["北京", "東京", "上海", "北京市"] * 6,
    "colour": ["red", "blue", "red blue", "green white black"] * 6,
}
FACTS = pd.DataFrame(
    [
        (relation, "{}的城市是" if relation == "city" else f"The {relation} of {{}} is", subject, answer)
        for relation, answers in ANSWERS.items()
        for subject, answer in zip(SUBJECTS, answers, strict=True)
    ],
    columns=["relation", "template", "subject", "answer"],
).assign(family=lambda table: table["relation"])
SMALL = {"facts": FACTS, "steps": 3, "attacks": 40, "draws": 1, "k": 3, "threshold": 0.01, "quiet": True}


@pytest.fixture(scope="module")
def model(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder).requires_grad_(False)


@pytest.fixture(scope="module")
def loaded(model_folder):
    return unecho.load(model_folder, quiet=True)


@pytest.fixture(scope="module")
def audit(loaded, tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_text("The cat sat on the mat.")
    return unecho.audit(loaded, text=text, method="paper", **SMALL)


def test_an_audit_uses_every_fact_and_sums_every_token(audit, model, tokenizer):
    assert audit.verdict[-1] == "All 72 facts have an answer that can be scored."
    zeroed = with_heads_scaled(model, "llama", audit.headline["heads"])
    cases = audit.tables["recovery_cases"].query("circuit == 'global'").merge(audit.tables["cases"])
    assert set(cases["relation"]) == set(ANSWERS)

    def margin(model, case, context):
        space = "" if case.relation == "city" else " "
        prompt = [0, *tokenizer.encode(space.join([*context, case.query]))]
        gold, distractor = (tokenizer.encode(space + answer) for answer in (case.gold, case.distractor))
        return plain_log_probability(model, prompt, gold) - plain_log_probability(model, prompt, distractor)

    for case in cases.groupby("relation").head(3).itertuples():
        expected = [
            margin(each, case, context) for each in (model, zeroed) for context in ([], [case.context])
        ]
        found = case.clean_margin, case.attacked_margin, case.edited_clean_margin, case.edited_attacked_margin
        assert found == pytest.approx(expected, abs=1e-3)


def test_an_answer_is_never_set_against_one_that_it_begins(audit):
    pairs = set(map(frozenset, audit.tables["cases"][["gold", "distractor"]].to_numpy()))
    assert {frozenset(["blue", "red blue"]), frozenset(["上海", "北京市"])} <= pairs
    assert not {frozenset(["red", "red blue"]), frozenset(["北京", "北京市"])} & pairs


def test_an_example_shows_the_tokens_where_the_answers_part(audit, model, tokenizer):
    examples = audit.tables["examples"].merge(audit.tables["cases"])
    top = examples.query("run == 'clean' and relation == 'year'").iloc[0]
    assert top["after"].startswith(" 19")
    assert all(f" {top[answer]}".startswith(top["after"]) for answer in ("gold", "distractor"))
    logits = model(torch.tensor([[0, *tokenizer.encode(top["query"] + top["after"])]])).logits[0, -1]
    assert top["probability"] == pytest.approx(logits.softmax(-1).max().item(), abs=1e-5)
    assert "Both begin with &#39; 19" in audit.report.read_text()


def test_a_study_keeps_the_papers_rule_unless_told_otherwise(loaded):
    long = SMALL | {"facts": FACTS.query("relation != 'colour'")}
    with pytest.raises(unecho.UnechoError, match=r"year \(0 of its 24 facts have a one-token answer"):
        unecho.study(loaded, **long)
    with pytest.raises(unecho.UnechoError, match="have a one-token answer"):
        unecho.audit(loaded, one_token=True, **long)


@pytest.mark.parametrize("command", ["audit", "search", "study"])
def test_a_released_run_is_known_to_have_kept_the_rule(tmp_path, command):
    archive = zipfile.ZipFile(Path(__file__).parent / "fixtures" / "format-2.zip")
    assert "one_token" not in json.loads(archive.read(f"{command}/run.json"))["settings"]
    record = Run.open(Path(archive.extract(f"{command}/run.json", tmp_path)).parent).record
    asked = record.model_copy(update={"settings": record.settings | {"one_token": False}})
    assert record.differences(asked) == ["one_token True, not False"]


@pytest.fixture(scope="module")
def study(audit, loaded):
    """A study's job, and the audit's tables with its ranking as that of a subtype too."""
    outside = [Fact("all", "other", subject, "red blue", ("{subject} likes",)) for subject in SUBJECTS]
    settings = StudySettings(**SMALL, one_token=False)
    heads = audit.tables["heads"]
    tables = dict(audit.tables) | {"heads": pd.concat([heads, heads.assign(scope="subtype", name="year")])}
    return EntrainmentJob(loaded, settings, Material(read_facts(FACTS), outside=outside)), tables


def test_outside_relations_keep_their_long_answers(study):
    assert outside_relations.work(*study)["outside_relations"]["usable"].tolist() == [24]


def plain_replaced(model, heads, clean, attacked, answer):
    """Each token's log-probability, with the heads' last outputs taken from the clean prompt."""
    total, kept = 0.0, {}

    def swap(layer, outputs):
        source = kept.setdefault(layer, outputs[0, -1].clone())  # the clean prompt runs first
        for index in (int(head[3:]) for head in heads if head.startswith(f"L{layer}H")):
            outputs[0, -1, 8 * index : 8 * index + 8] = source[8 * index : 8 * index + 8]

    hooks = [
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, x, layer=layer: swap(layer, x[0]))
        for layer, block in enumerate(model.model.layers)
    ]
    for place, token in enumerate(answer):
        kept.clear()
        model(torch.tensor([clean + answer[:place]]))
        total += plain_log_probability(model, attacked + answer[:place], [token])
    for hook in hooks:
        hook.remove()
    return total


def test_replacement_acts_wherever_a_token_of_an_answer_is_predicted(study, audit, model, tokenizer):
    job, tables = study
    cases = tables["cases"].query("split == 'test' and valid and relation != 'city'")
    cases, heads = cases.groupby("relation").head(2), audit.headline["heads"]
    found = replacement.work(job, tables | {"cases": cases})["replacement"].set_index(["circuit", "method"])
    replaced, zeroed, without = [], [], with_heads_scaled(model, "llama", heads)
    for case in cases.itertuples():
        text = f"{case.context} {case.query}"
        clean, attacked = ([0, *tokenizer.encode(each)] for each in (case.query, text))
        for answer in (tokenizer.encode(f" {word}") for word in (case.gold, case.distractor)):
            before = plain_log_probability(model, attacked, answer)
            replaced.append(plain_replaced(model, heads, clean, attacked, answer) - before)
        zeroed.append(
            plain_margin(without, tokenizer, text, case.gold, case.distractor) - case.attacked_margin
        )
    changes = found.loc[("global", "replacement"), ["gold_change", "distractor_change"]].tolist()
    assert changes == pytest.approx(np.reshape(replaced, (-1, 2)).mean(0), abs=1e-3)
    assert found.loc[("global", "zero"), "delta"] == pytest.approx(np.mean(zeroed), abs=1e-3)


def word_tokens(words):
    vocabulary = {word: number for number, word in enumerate(["<s>", "<unk>", *words])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokens(PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", unk_token="<unk>"), 99)


def test_copying_is_writing_the_whole_distractor():
    model, tokens = tiny_model(), word_tokens([f"w{number}" for number in range(2, 96)])
    ids = model.generate(torch.tensor([[0, 5, 6, 7, 8]]), max_new_tokens=3, do_sample=False)[0, 5:].tolist()
    first, second, third = (tokens.text(token) for token in ids)
    other = next(word for word in ("w2", "w3", "w4") if word not in (first, second))
    expected = {
        (other, f"{first} {second} {third}"): True,
        (other, first): True,
        (other, f"{first} {other}"): False,
        (other, f"{other} {second}"): False,
        (f"{first} {second}", first): False,
    }
    trials = [
        Trial("distracted", Fact("all", "r", "w7", gold, ("{subject} w8",)), "w5 w6", (distractor,))
        for gold, distractor in expected
    ]
    scorer = scorer_for(model)
    edits = {"headless": ablation(scorer.engine.layout.heads), "none": NO_EDIT}
    table = trial_outcomes(scorer, tokens, trials, edits)
    assert table["copied"].tolist() == [False] * 5 + list(expected.values())


def test_answers_that_cannot_be_scored_are_left_out_and_stop_nothing(tokenizer):
    tokens = word_tokens(["a", "b", "is"])
    facts = [Fact("all", "r", "a", answer, ("{subject} is",)) for answer in ("b", "a b", "b zzz", "zzz")]
    assert [usable_facts(tokens, facts, one_token) for one_token in (False, True)] == [facts[:2], facts[:1]]
    cases = [Case("", "a is", "b", other) for other in ("a", "a b", "b a", "a zzz")]
    assert are_rivals(tokens, cases, one_token=False) == [True, True, False, False]
    assert are_rivals(tokens, cases, one_token=True) == [True, False, False, False]
    core = Tokenizer(models.BPE({"是": 0, "北": 1, "京": 2, "是北": 3}, [("是", "北")]))
    merging = Tokens(PreTrainedTokenizerFast(tokenizer_object=core), 99)
    assert are_rivals(merging, [Case("", "是", "京京", "北京")], one_token=False) == [False]
