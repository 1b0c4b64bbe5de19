"""Whole commands on tiny models, with their tables checked by another route."""

import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import HOSTILE, LOOSE_FIX, QUICK, write_csv
from peft import PeftModel
from tiny import echoing_model, plain_log_probability, plain_margin, with_heads_scaled
from transformers import AutoModelForCausalLM

import unecho
from unecho.data.facts import built_in
from unecho.data.passages import built_in_questions, passages_of
from unecho.edits.format import read_edit
from unecho.engine.tokens import Tokens
from unecho.runs.record import FORMAT_VERSION

CASES = pd.DataFrame(
    [
        ("The capital of Japan is Tokyo.", "The capital of China is", "Beijing", "Tokyo", "a"),
        ("It was 1990.", "Now it is", "19 91", "19 90", "b"),
    ],
    columns=["context", "query", "gold", "distractor", "note"],
)


@pytest.fixture
def model(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder)


def plain_perplexity(model, tokenizer, texts):
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    pieces = [each[at : at + 255] for each in ids for at in range(0, len(each), 255)]
    return np.exp(-sum(plain_log_probability(model, [0], piece) for piece in pieces) / sum(map(len, pieces)))


def test_measure_sums_every_token_of_an_answer_and_keeps_the_order(model, tokenizer, tmp_path):
    unecho.measure(model, CASES, ["l0h1, L2H2", "L1H0"], tmp_path / "out.csv", quiet=True)
    table = pd.read_csv(tmp_path / "out.csv")
    assert list(table) == [*CASES, "edit", "clean_margin", "attacked_margin"]
    assert table["edit"].tolist() == ["none", "none", "l0h1, L2H2", "l0h1, L2H2", "L1H0", "L1H0"]
    for row, heads in zip(
        table.itertuples(), [[], [], *[["L0H1", "L2H2"]] * 2, *[["L1H0"]] * 2], strict=True
    ):
        zeroed = with_heads_scaled(model, "llama", heads)
        expected = [
            plain_margin(zeroed, tokenizer, text, row.gold, row.distractor)
            for text in (row.query, f"{row.context} {row.query}")
        ]
        assert [row.clean_margin, row.attacked_margin] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(unecho.UnechoError, match="already exists"):
        unecho.measure(model, CASES, out=tmp_path / "out.csv")


def test_the_audits_figures_follow_from_plain_transformers(audit_run, model, tokenizer):
    zeroed = with_heads_scaled(model, "llama", json.loads(audit_run.edits["global"].read_text())["heads"])
    cases = audit_run.tables["cases"].query("split == 'test' and valid")
    deltas = [
        plain_margin(zeroed, tokenizer, f"{c.context} {c.query}", c.gold, c.distractor) - c.attacked_margin
        for c in cases.itertuples()
    ]
    found = audit_run.tables["recovery"].query("circuit == 'global' and attacks == 'valid'").iloc[0]
    assert found["pooled_recovery"] == pytest.approx(sum(deltas) / cases["drop"].sum(), abs=1e-4)
    assert found["recovery"] == pytest.approx((deltas / cases["drop"]).mean(), abs=1e-4)
    perplexity = (
        audit_run.tables["costs"].query("measure == 'perplexity' and edit == 'global'")["value"].item()
    )
    assert perplexity == pytest.approx(
        plain_perplexity(zeroed, tokenizer, passages_of(built_in_questions("all"))), rel=1e-4
    )
    assert "Left out, with reasons in the report: small." in audit_run.verdict[-1]


def test_the_study_runs_every_analysis_and_its_cells_follow_from_plain_transformers(
    study_run, audit_run, model, tokenizer
):
    assert not study_run.run.skipped
    assert "not tested" not in set(study_run.tables["claims"]["verdict"])
    marked = study_run.tables["claims"].query("caveat == 'one seed'")["claim"].tolist()
    assert marked == study_run.headline["claims_of_one_seed"]
    assert study_run.verdict[1].startswith("13 of the verdicts compare searched sets of heads from one seed")
    assert study_run.report.read_text().count(">one seed</td>") == 13
    assert (
        study_run.edits["global"].read_text().split('"measured"')[0]
        == audit_run.edits["global"].read_text().split('"measured"')[0]
    )
    transfer = study_run.tables["transfer"]
    assert list(transfer) == ["source", "target", "condition", "delta", "recovery", "centered_recovery"]
    zeroed = with_heads_scaled(model, "llama", read_edit(study_run.edits["subtype-sport"]).heads)
    cases = study_run.tables["cases"].query("split == 'test' and valid and relation == @HOSTILE")
    deltas = [
        plain_margin(zeroed, tokenizer, f"{c.context} {c.query}", c.gold, c.distractor) - c.attacked_margin
        for c in cases.itertuples()
    ]
    cell = transfer.query("source == 'sport' and target == @HOSTILE").iloc[0]
    assert (cell["condition"], cell["delta"]) == ("same-family", pytest.approx(np.mean(deltas), abs=1e-4))
    assert {path.stem for path in study_run.folder.glob("latex/*.tex")} == set(study_run.tables)
    assert HOSTILE in set(study_run.tables["relations"]["relation"])


@pytest.mark.parametrize("relations", [["animal"], ["animal", "food"]])
def test_a_study_says_what_its_data_cannot_support_and_runs_the_rest(model_folder, tmp_path, relations):
    rows = [
        (f.relation, f.templates[0], f.subject, f.answer)
        for f in built_in("benchmark")
        if f.relation in relations
    ]
    result = unecho.study(
        model_folder, facts=write_csv(tmp_path / "f.csv", "relation,template,subject,answer", rows), **QUICK
    )
    assert {"transfer_tests", "other_seeds", "other_template"} <= set(result.run.skipped)
    assert ("transfer" in result.tables) == (len(relations) == 2)
    assert "contexts" in result.figures
    assert any("Not run (other seeds): " in sentence for sentence in result.verdict)


def test_several_runs_are_compared(study_run, audit_run, tmp_path):
    result = unecho.report(study_run.folder, audit_run.folder, out=tmp_path)
    assert result.tables["replication"]["expected_overlap"].item() == pytest.approx(4 * 4 / 12)
    assert result.tables["recovery"]["run"].nunique() == 2
    with pytest.raises(unecho.UnechoError, match="already exists"):
        unecho.report(study_run.folder, audit_run.folder, out=tmp_path)


def test_search_saves_an_edit_for_each_family(model_folder, facts_file):
    result = unecho.search(model_folder, facts=facts_file, scope="family", steps=3, attacks=30, quiet=True)
    assert list(result.edits) == ["family-association", "family-taxonomy"]
    assert read_edit(result.edits["family-taxonomy"]).heads == [
        result.tables["heads"].query("name == 'taxonomy'")["head"].iloc[0]
    ]


def test_no_valid_attack_is_one_clear_error_and_the_folder_can_be_used_again(
    model_folder, facts_file, tmp_path
):
    with pytest.raises(unecho.UnechoError, match=r"No attack is valid.*small"):
        unecho.audit(model_folder, tmp_path, facts=facts_file, **QUICK | {"threshold": 1e6})
    assert unecho.search(model_folder, tmp_path, facts=facts_file, steps=1, quiet=True).edits


def test_own_induction_prompts_keep_their_numbers_and_equal_eager_attention(model, tokenizer, tmp_path):
    rows = [("b", "so Zyxw met us and Zyxw left", "Zyxw"), ("a", "the cat and the dog", "the")]
    result = unecho.induction(
        model, prompts=write_csv(tmp_path / "p.csv", "category,text,word", rows), count=2, quiet=True
    )
    scores = result.tables["scores"]
    assert list(scores) == ["prompt", "category", "head", "score"]
    assert scores[["prompt", "category"]].drop_duplicates().to_numpy().tolist() == [[0, "b"], [1, "a"]]
    assert model.config._attn_implementation == "sdpa"
    model.set_attn_implementation("eager")
    first, ids = (
        tokenizer.encode(text, add_special_tokens=False) for text in ("so Zyxw", "so Zyxw met us and Zyxw")
    )
    eager = torch.cat(model(torch.tensor([[0, *ids]]), output_attentions=True).attentions, 1)[
        0, :, -1, len(first) + 1
    ]
    np.testing.assert_allclose(scores.query("prompt == 0")["score"], eager.detach(), atol=1e-5)


def test_induction_refuses_the_audit_of_another_model(induction_run, audit_run, echo_folder):
    assert induction_run.tables["link"]["k"].item() == 4
    with pytest.raises(unecho.UnechoError, match="a run of another model"):
        unecho.induction(echo_folder, entrainment=audit_run.folder, count=2, quiet=True)


def test_pairs_of_unequal_length_are_refused_by_name(model_folder, tmp_path):
    pairs = write_csv(
        tmp_path / "p.csv",
        "clean,corrupted,gold,distractor",
        [("The bird is", "The big old bird is", "red", "blue")],
    )
    with pytest.raises(unecho.UnechoError, match=r"p.csv, row 2: clean has \d+ tokens and corrupted has"):
        unecho.patch(model_folder, pairs=pairs, quiet=True)


def test_explain_names_the_planted_heads(tokenizer):
    model, prompt = echoing_model(len(tokenizer)), ("Tokyo Tokyo Tokyo Tokyo", "The capital is")
    result = unecho.explain(model, *prompt, "L1H2,L2H0", tokenizer=tokenizer, quiet=True)
    clean, attacked, edited = result.tables["copied"]["probability"]
    assert result.tables["copied"]["token"][0] == " Tokyo"
    assert attacked > 5 * max(clean, edited)
    assert set(result.tables["heads"]["head"][:2]) == {"L1H2", "L2H0"}


def test_the_repairs_figures_are_those_of_its_checkpoint(fix_run, echo_folder, tokenizer):
    repaired, costs = (
        AutoModelForCausalLM.from_pretrained(fix_run.folder / "model"),
        fix_run.tables["costs"].set_index(["measure", "edit"]),
    )
    assert costs.loc[("perplexity", "repair"), "change"] != 0
    expected = plain_perplexity(repaired, tokenizer, passages_of(built_in_questions("test")))
    assert costs.loc[("perplexity", "repair"), "value"] == pytest.approx(expected, rel=1e-4)
    ids = torch.tensor([[0, 50, 60, 70]])
    with unecho.edited(AutoModelForCausalLM.from_pretrained(echo_folder), fix_run.edits["repair"]) as model:
        torch.testing.assert_close(model(ids).logits, repaired(ids).logits, atol=1e-4, rtol=0)
    adapted = PeftModel.from_pretrained(model, fix_run.folder / "adapter")
    torch.testing.assert_close(adapted(ids).logits, repaired(ids).logits, atol=1e-4, rtol=0)
    assert (adapted.peft_config["default"].r, adapted.peft_config["default"].rank_pattern) == (16, {})
    for table in ("tradeoff", "costs"):
        assert {"distracted_accuracy", "sharing_effect"} <= set(fix_run.tables[table]["measure"])
    assert set(costs.index.unique("edit")) == {"none", "instruction", "repair"}
    for name in ("adapter", "model"):
        assert fix_run.verdict[1] in (fix_run.written[name] / "README.md").read_text()


def test_no_checkpoint_is_written_outside_the_budget(echo_folder, tmp_path):
    (tmp_path / "keep.txt").write_text("the the the the the the the the. " * 20 + "It is the the the end.")
    CASES.to_csv(tmp_path / "cases.csv")
    options = LOOSE_FIX | {"gains": "head", "rank": 0, "steps": 10, "max_perplexity_rise": 0}
    result = unecho.fix(echo_folder, keep=tmp_path / "keep.txt", cases=tmp_path / "cases.csv", **options)
    assert "no checkpoint was written" in result.verdict[0]
    assert not {"adapter", "model"} & {path.name for path in result.folder.iterdir()}
    assert not result.edits


def test_a_prompt_longer_than_the_window_is_named(model_folder):
    with pytest.raises(
        unecho.UnechoError,
        match=r"Row 1 of the table is [\d,]+ tokens long, but the model reads at most 1,024",
    ):
        unecho.measure(model_folder, CASES.assign(context=["short", "word " * 2000]), quiet=True)


def test_the_beginning_of_text_token_is_used_once_or_not_at_all(tokenizer):
    (typed,), (plain,) = (
        Tokens(tokenizer, 99).asks([""], [query], ["red"]) for query in ("<s>It is", "It is")
    )
    assert typed == plain
    assert (0, *Tokens(tokenizer, 99, bos=False).asks([""], ["It is"], ["red"])[0].prompt) == plain.prompt


def test_library_calls_leave_the_model_and_global_state_alone(echo_folder, tokenizer, facts_file):
    model = AutoModelForCausalLM.from_pretrained(echo_folder).train()
    ids = torch.tensor([[0, 5, 9]])

    def state():
        modules = [
            (m.training, "forward" in vars(m), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ]
        weights = [(w.requires_grad, w.grad, w.dtype, w.sum().item()) for w in model.parameters()]
        streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return (
            modules,
            weights,
            streams,
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            model.config.to_dict(),
            model(ids).logits.tolist(),
        )

    before = state()
    unecho.audit(model, tokenizer=tokenizer, facts=facts_file, dtype="bfloat16", **QUICK)
    unecho.induction(model, tokenizer=tokenizer, count=2, quiet=True)
    with torch.no_grad():
        fixed = unecho.fix(model, tokenizer=tokenizer, facts=facts_file, ablation=True, **LOOSE_FIX)
    assert state() == before
    assert {"ablation", "repair"} <= set(fixed.tables["costs"]["edit"])


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_released_run_folders_and_edits_still_open(tmp_path, version):
    zipfile.ZipFile(Path(__file__).parent / "fixtures" / f"format-{version}.zip").extractall(tmp_path)
    folders = sorted(tmp_path.glob("*/run.json"))
    assert len(folders) >= 7
    for record in folders:
        result = unecho.report(record.parent)
        assert result.figures
        assert set(result.tables) == {path.stem for path in record.parent.glob("tables/*.csv")}
        assert all(read_edit(path).fingerprint for path in result.edits.values())
    saved = json.loads((tmp_path / "repaired-logits.json").read_text())
    original = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    with unecho.edited(original, tmp_path / "fix/edits/repair.json") as model:
        np.testing.assert_allclose(
            model(torch.tensor([saved["ids"]])).logits[0, -1, :20].detach(), saved["logits"], atol=1e-4
        )
