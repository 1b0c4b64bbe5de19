"""Verdicts over seeds: their intervals against SciPy and simulation, and what their pages say."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from unecho.pages.page import Page
from unecho.stats.intervals import Estimate
from unecho.stats.seeds import mean_over_seeds
from unecho.studies.entrainment.report.seeds import one_seed_verdict, with_claims_over_seeds
from unecho.studies.entrainment.stats.claims import CLAIMS, claims_over_seeds, with_caveats

MIX, HARM = "A mix beats global heads at equal size", "Subtype ablation harms it more"
EVERY, VALID = "That is so for every seed", "Most attacks are valid"


def around(value, half=0.02):
    return Estimate(value, value - half, value + half)


def claims(values):
    """One seed's table, in which only the given claims were tested."""
    return pd.DataFrame(
        [each.row(around(values[each.claim]) if each.claim in values else None) for each in CLAIMS]
    )


def pooled(claim, *values):
    tables = [claims({} if value is None else {claim: value}) for value in values]
    return claims_over_seeds(tables).set_index("claim").loc[claim]


@pytest.mark.parametrize("values", [[0.1, 0.4], [1.0, -0.3, 0.2], [3.0, 1.0, 4.0, 1.0, 5.0]])
def test_with_exact_seeds_the_interval_is_students(values):
    expected = (np.mean(values), *ttest_1samp(values, 0).confidence_interval())
    assert mean_over_seeds([around(value, 0) for value in values]) == pytest.approx(expected)


def test_seeds_that_agree_keep_the_interval_of_their_facts():
    skewed = Estimate(1.0, 0.9, 1.5)
    assert mean_over_seeds([skewed] * 30) == pytest.approx(skewed)


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(0, 3), st.floats(0, 3)), min_size=2, max_size=6))
def test_a_claim_and_its_mirror_image_get_the_same_interval(seeds):
    value, low, high = mean_over_seeds([Estimate(x, x - below, x + above) for x, below, above in seeds])
    mirrored = mean_over_seeds([Estimate(-x, -x - above, -x + below) for x, below, above in seeds[::-1]])
    assert mirrored == pytest.approx((-value, -high, -low), abs=1e-6)
    assert high - low >= min(below + above for _, below, above in seeds) - 1e-6


@pytest.mark.parametrize(("seeds", "search_noise"), [(2, 10), (3, 3), (20, 0.3)])
def test_the_interval_covers_the_truth_whichever_noise_is_the_larger(seeds, search_noise):
    """The error of the facts is the same for every seed, which is the worst case."""
    random = np.random.default_rng(0)
    studies = random.normal(size=(600, 1)) + search_noise * random.normal(size=(600, seeds))
    found = [mean_over_seeds([around(value, 1.96) for value in values]) for values in studies]
    assert 0.93 <= np.mean([each.low < 0 < each.high for each in found]) <= 0.99


@pytest.mark.parametrize(
    ("claim", "values", "verdict", "holding"),
    [
        (MIX, (0.30, 0.32, 0.35), "holds", 3),
        (MIX, (0.05, 0.60, 0.10), "inconclusive", 3),
        (MIX, (0.20, -0.20, 0.10), "inconclusive", 2),
        (MIX, (-0.30, -0.32, -0.35), "does not hold", 0),
        (HARM, (-0.30, -0.32, -0.35), "holds", 3),
        (VALID, (0.30, 0.32, 0.35), "does not hold", 0),
        (MIX, (0.30, None, 0.31), "holds", 2),
        (MIX, (0.30, None, None), "inconclusive", 1),
        (MIX, (None, None), "not tested", 0),
        (MIX, (*[1.0] * 9, -0.1), "holds", 9),
        (EVERY, (*[1.0] * 9, -0.1), "does not hold", 9),
    ],
)
def test_a_verdict_over_seeds_follows_their_spread(claim, values, verdict, holding):
    found = pooled(claim, *values)
    assert (found["verdict"], found["seeds_holding"]) == (verdict, holding)
    assert found["seeds"] == sum(value is not None for value in values)


def test_a_seed_without_an_interval_gives_no_verdict():
    assert np.isnan(mean_over_seeds([around(1.0), around(1.0), Estimate(1.0, np.nan, np.nan)]).low)


def test_only_tested_comparisons_of_searched_sets_carry_the_caveat():
    table = claims({MIX: 1, VALID: 1, EVERY: 1})
    assert with_caveats(table).query("caveat == 'one seed'")["claim"].tolist() == [MIX]
    assert one_seed_verdict(table)[0].startswith("1 of the verdicts")
    assert not one_seed_verdict(claims({VALID: 1}))


class SavedStudy(dict):
    def __init__(self, folder, seed, value, **settings):
        super().__init__(claims=claims({MIX: value}))
        self.folder = Path(f"{folder}-seed{seed}")
        model = SimpleNamespace(name="final", fingerprint="", digests={"weights": folder}, dtype="float32")
        self.record = SimpleNamespace(
            command="study",
            model=model,
            settings={"seed": seed, "steps": 5} | settings,
            data_hash="",
            versions={"unecho": ""},
        )


def over_seeds(*runs):
    return with_claims_over_seeds(Page("Comparison", "", [], []), runs)


def test_two_models_are_never_pooled_though_they_have_one_name():
    page, tables = over_seeds(
        *(
            SavedStudy(folder, seed, value)
            for folder, values in {"a-final": (0.3, 0.31, 0.32), "b-final": (0.2, -0.2, 0.5)}.items()
            for seed, value in enumerate(values)
        )
    )
    found = tables["claims_over_seeds"].query("claim == @MIX").set_index("model")
    assert found["verdict"].to_dict() == {"1. a-final": "holds", "2. b-final": "inconclusive"}
    assert found["spread"]["1. a-final"] == pytest.approx(0.01)
    assert page.verdict[-1].endswith(f'inconclusive over all: "{MIX}".')


@pytest.mark.parametrize(("folder", "seed", "settings"), [("b", 1, {}), ("a", 0, {}), ("a", 1, {"steps": 9})])
def test_only_another_seed_of_the_same_study_is_pooled(folder, seed, settings):
    page, tables = over_seeds(SavedStudy("a", 0, 0.3), SavedStudy(folder, seed, 0.3, **settings))
    assert not tables
    assert page.verdict[0].startswith("Each study has one seed")
