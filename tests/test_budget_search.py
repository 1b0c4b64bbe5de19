"""The search that keeps to its budget, on models whose circuit is known, and what an audit says of it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import QUICK, scorer_for
from hypothesis import given
from hypothesis import strategies as st
from test_search import attacks, log_probability, long_attacks
from tiny import PLANTED, echoing_model, plain_margin, tiny_model, with_heads_scaled
from transformers import AutoModelForCausalLM

import unecho
from unecho.data.facts import built_in
from unecho.engine.margins import Contest
from unecho.engine.packing import Ask
from unecho.journal import Journal
from unecho.studies.entrainment import budget_search
from unecho.studies.entrainment.budget_search import (
    BudgetSearch,
    Pair,
    closing_slopes,
    draw_masks,
    estimate_worths,
    run_budget_search,
)
from unecho.studies.entrainment.report.audit import what_remains
from unecho.studies.entrainment.stages import budgeted

VARIED = Ask((1,), tuple(range(10, 30)))


def pairs(contests, clean=lambda gold: gold.prompt[2:]):
    """Unless `clean` says otherwise, the clean prompt holds neither answer."""
    return [
        Pair(each, Contest(*(ask._replace(prompt=clean(each.gold)) for ask in each))) for each in contests
    ]


PLAIN = BudgetSearch("planted", [pairs(attacks(60))], [VARIED], k=2, steps=6, seed=0)


@pytest.fixture(scope="module")
def echoing():
    return scorer_for(echoing_model())


def worths(scorer, search):
    return pd.Series(run_budget_search(scorer, search), scorer.engine.layout.heads)


@pytest.mark.parametrize("seed", range(3))
def test_every_seed_finds_the_planted_heads(echoing, seed):
    assert set(worths(echoing, replace(PLAIN, seed=seed)).nlargest(2).index) == set(PLANTED)


def test_heads_lose_their_worth_where_clean_prompts_or_text_need_them(echoing):
    plain = worths(echoing, PLAIN)[PLANTED]
    needed = [pairs(attacks(60), lambda gold: gold.answer * 3 + gold.prompt[2:])]
    assert (plain > 0).all()
    assert (worths(echoing, replace(PLAIN, pools=needed))[PLANTED] < 0).all()
    echoed = Ask((1,), (7, 8, 9) * 7)
    assert (worths(echoing, replace(PLAIN, texts=[echoed]))[PLANTED] < plain).all()


def test_slopes_are_those_of_plain_transformers():
    model, both = tiny_model(), pairs(long_attacks(4))
    gates = np.random.default_rng(0).random((5, 12), dtype=np.float32).round(1)
    expected = []
    for row, pair in zip(gates, [*both, None], strict=True):
        masked, leaf = with_heads_scaled(model, "llama", []), torch.tensor(row, requires_grad=True)
        for layer, own in zip(masked.model.layers, leaf.view(3, 4), strict=True):
            layer.self_attn.o_proj.register_forward_pre_hook(
                lambda _, x, g=own: x[0] * g.repeat_interleave(8)
            )
        if pair:
            value = sum(
                log_probability(masked, gold) - log_probability(masked, other) for gold, other in pair
            )
        else:
            value = log_probability(masked, VARIED) / len(VARIED.answer)
        expected.append(-torch.autograd.grad(value, leaf)[0])
    found = closing_slopes(scorer_for(model).engine, both, VARIED, gates)
    np.testing.assert_allclose(found, torch.stack(expected), atol=1e-3)


def test_a_head_is_worth_the_effect_of_closing_it_and_not_its_slope_when_open():
    """With c for how far it is closed, the heads add c - 2c², c² and c / 2 to the margin."""
    random = np.random.default_rng(0)
    contends = random.random((200, 25, 3)) < 0.3
    closed = contends * random.random(contends.shape)
    slopes = np.stack([1 - 4 * closed[..., 0], 2 * closed[..., 1], 0.5 + 0 * closed[..., 2]], -1)
    slopes[:, -1] = [0, 0.3, -0.1]  # on text, where only a loss may count
    spreads = np.array([4, 2, 0]) / 12**0.5
    expected = np.array([-1, 1, 0.5 - 0.1 * budget_search.TEXT_WEIGHT]) - budget_search.RISK * spreads
    assert estimate_worths(slopes, contends, 1.0)[0] == pytest.approx(expected, abs=0.06)


@given(st.integers(2, 60), st.floats(0, 1), st.integers(0, 99))
def test_every_mask_keeps_to_the_budget(heads, share, seed):
    random, k = np.random.default_rng(seed), 1 + round(share * (heads - 2))
    values = random.normal(size=heads)
    gates, contends = draw_masks(random, k, values, random.random(heads))
    closed = (gates == 0) & ~contends
    assert (closed.sum(1) + contends.sum(1) / 2 == k).all()
    assert (closed | contends)[:, values.argsort()[-k:]].all() and (gates[~closed & ~contends] == 1).all()


def test_an_interrupted_search_goes_on_from_its_last_step(echoing, tmp_path, monkeypatch):
    unbroken, scorer, calls = (
        run_budget_search(echoing, PLAIN),
        replace(echoing, journal=Journal(tmp_path)),
        [],
    )

    def counted(*given):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return closing_slopes(*given)

    monkeypatch.setattr(budget_search, "closing_slopes", counted)
    with pytest.raises(KeyboardInterrupt):
        run_budget_search(scorer, PLAIN)
    assert (run_budget_search(scorer, PLAIN) == unbroken).all()
    assert len(calls) == PLAIN.steps + 1


def test_an_audit_goes_past_the_papers_k_to_take_both_planted_heads(budget_run):
    sweep, tables = budget_run.tables["sweep"], budget_run.tables
    assert set(budget_run.headline["heads"]) == set(PLANTED)
    assert sweep["k"].tolist() == [1, 2]
    gains = (sweep["net_gain"] + sweep["unseen_net_gain"]) / 2
    assert sweep["merit"].tolist() == pytest.approx(gains - 2 * sweep["text_loss"].clip(lower=0))
    assert tables["own_effects"]["found_again"].tolist() == [2, 2]
    assert "other seeds finds 2 and 2 of the 2 heads again" in budget_run.verdict[-2]
    assert not set(tables["unseen_cases"]["relation"]) & set(tables["cases"]["relation"])
    assert set(tables["costs"]["edit"]) == {"none", "global", "paper"}


def test_the_audits_effects_are_those_of_plain_transformers(budget_run, echo_folder, tokenizer):
    model, tables = AutoModelForCausalLM.from_pretrained(echo_folder), budget_run.tables

    def net_gain(heads, cases):
        zeroed, cases = with_heads_scaled(model, "llama", heads), cases.query("valid and split == 'test'")
        after = [
            plain_margin(zeroed, tokenizer, text, case.gold, case.distractor)
            for case in cases.itertuples()
            for text in (case.query, f"{case.context} {case.query}")
        ]
        return 2 * np.mean(after) - (cases["clean_margin"] + cases["attacked_margin"]).mean()

    own = tables["own_effects"].iloc[-1]
    assert own["net_gain"] == pytest.approx(net_gain([own["head"]], tables["cases"]), abs=1e-3)
    ours, papers = tables["methods"].query("relations == 'unseen'").to_dict("records")
    expected = net_gain(tables["paper_heads"]["head"][:2], tables["unseen_cases"])
    assert papers["net_gain"] == pytest.approx(expected, abs=1e-3)
    assert ours["beyond_paper"] == pytest.approx(ours["net_gain"] - expected, abs=1e-3)


def test_the_sweep_stops_once_more_heads_do_not_pay(echo_folder, facts_file, monkeypatch):
    monkeypatch.setattr(budgeted, "given_k", lambda _job: 4)
    monkeypatch.setattr(budgeted, "VALIDATION_TEXTS", 1)
    swept, merits = budgeted._swept, {1: 1, 2: 0, 3: 2, 4: 3, 5: 4, 6: 3.5, 7: 9}
    monkeypatch.setattr(
        budgeted, "_swept", lambda *given: swept(*given).assign(merit=lambda t: t["k"].map(merits))
    )
    sweep = unecho.search(echo_folder, facts=facts_file, steps=1, attacks=10, quiet=True).tables["sweep"]
    assert (sweep["k"].max(), sweep.query("chosen")["k"].item()) == (6, 5)


def test_an_audit_needs_no_unseen_relation_and_no_repeat(echo_folder, tmp_path):
    rows = [(f.relation, f.templates[0], f.subject, f.answer) for f in built_in("outside")]
    facts = pd.DataFrame(rows, columns=["relation", "template", "subject", "answer"])
    (tmp_path / "text.txt").write_text("The cat sat on the mat.")
    options = QUICK | {"steps": 1, "k": 12, "draws": 1, "repeats": 0, "text": tmp_path / "text.txt"}
    result = unecho.audit(echo_folder, facts=facts, **options)
    assert set(result.tables["methods"]["relations"]) == {"searched"}
    assert result.tables["sweep"]["unseen_net_gain"].isna().all()
    assert "found_again" not in result.tables["own_effects"]


def test_a_negative_drop_is_told_as_an_overshoot():
    assert "overshoots: those attacks raise its margin by 2.30" in what_remains(4.35, -2.3)
    assert "still drops by 2.30" in what_remains(4.35, 2.3)
