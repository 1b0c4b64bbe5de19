"""Which features respond to a repeat, and in which kinds of text.

Half of each category's matched pairs choose, rank and group the features. The figures that are reported
come from the other half, so that the luck which got a feature chosen does not inflate them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from unecho.data.splits import stream
from unecho.stats.intervals import estimate_columns, resampled_means
from unecho.studies.induction.statistics import IOI, NO_SHADOW, RANDOM, SHADOWING

GENERAL, MIXED = "general", "mixed"
FEWEST_PAIRS = 4
FALSE_DISCOVERIES = 0.05
COMPARABLE = 0.25
"""A response of under this share of a feature's strongest is small beside it."""
RANKED = 10
_BUILT_IN_KINDS = {
    "names": (IOI, "ioi-french", "ioi-german", "ioi-spanish"),
    "code": (SHADOWING, "json-keys", "html-nesting"),
    "prose": ("prose", "math-variables"),
}


class Matched(NamedTuple):
    """A category's pairs, as rows of the prompt numbers of a repeat and its control."""

    choosing: np.ndarray
    held_out: np.ndarray


def matched_pairs(prompts: pd.DataFrame, built_in: bool, seed: int) -> dict[str, Matched]:
    """By category: the nth control goes with the nth repeat."""
    categories = prompts["category"].replace({NO_SHADOW: SHADOWING} if built_in else {})
    found = {}
    for category, own in prompts.groupby(categories, sort=False):
        pairs = list(zip(own["prompt"][~own["control"]], own["prompt"][own["control"]], strict=False))
        stream(seed, "feature pairs", category).shuffle(pairs)
        if len(pairs) >= FEWEST_PAIRS:
            found[str(category)] = Matched(*np.array_split(np.array(pairs), 2))
    return found


def kinds_of_text(categories: Sequence[str], built_in: bool) -> Mapping[str, Sequence[str]]:
    """Each of a user's categories is a kind. A lone one is set against random tokens."""
    if built_in:
        return _BUILT_IN_KINDS
    own = [category for category in categories if category != RANDOM]
    return {category: [category] for category in (own if len(own) > 1 else categories)}


def response_tables(
    activations: sparse.csr_array,
    pairs: Mapping[str, Matched],
    kinds: Mapping[str, Sequence[str]],
    seed: int,
) -> dict[str, pd.DataFrame]:
    """`activations` is (prompt, feature), at the second occurrence."""
    by_kind = {
        kind: Matched(*map(np.concatenate, zip(*(pairs[name] for name in names), strict=True)))
        for kind, names in kinds.items()
    }
    features = grouped({kind: _differences(activations, own.choosing) for kind, own in by_kind.items()})
    leaders = features[features["rank"] <= RANKED]["feature"].to_numpy()
    by_category = []
    for category, own in pairs.items():
        means = _differences(activations, own.choosing).mean(0)
        ranks = stats.rankdata(-means, "ordinal")
        shown = np.union1d(leaders, np.flatnonzero((ranks <= RANKED) & (means > 0)))
        table = _held_out(activations, own, shown, seed).assign(rank=ranks[shown], category=category)
        by_category.append(table.sort_values("rank"))
    members = features["feature"].to_numpy()
    kind_tables = [_held_out(activations, own, members, seed).assign(kind=k) for k, own in by_kind.items()]
    return {
        "features": features,
        "feature_kinds": pd.concat(kind_tables),
        "feature_responses": pd.concat(by_category),
    }


def grouped(differences: Mapping[str, sparse.csr_array]) -> pd.DataFrame:
    """The features that respond in some kind of text, from (pair, feature) differences by kind."""
    means, highs, responds = map(np.array, zip(*map(_tested, differences.values()), strict=True))
    strongest = means.max(0)
    groups = np.full(len(strongest), MIXED, dtype=object)
    for number, kind in enumerate(differences):
        # No clear response elsewhere is not enough: it must be clearly small there.
        small_elsewhere = (np.delete(highs, number, 0) < COMPARABLE * means[number]).all(0)
        groups[responds[number] & small_elsewhere] = f"{kind} only"
    is_general = responds.all(0) & (means.min(0) >= COMPARABLE * strongest)
    groups[is_general] = GENERAL
    table = pd.DataFrame({"group": groups, "size": np.where(is_general, means.mean(0), strongest)})
    order = [GENERAL, *(f"{kind} only" for kind in differences), MIXED]
    table = table[responds.any(0)].reset_index(names="feature").sort_values("size", ascending=False)
    table = table.sort_values("group", key=lambda names: names.map(order.index), kind="stable")
    return table.assign(rank=table.groupby("group").cumcount() + 1)[["group", "rank", "feature"]]


def _differences(activations: sparse.csr_array, pairs: np.ndarray) -> sparse.csr_array:
    return activations[pairs[:, 0]] - activations[pairs[:, 1]]


def _tested(differences: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each feature's mean, the top of its 95% interval, and whether a paired t-test finds it above zero."""
    count, means = differences.shape[0], differences.mean(0)
    errors = np.sqrt((differences.power(2).mean(0) - means**2).clip(min=0) / (count - 1))
    varies = abs(differences).sum(0) > 0  # silent features are no tests, and must not dilute the others
    with np.errstate(divide="ignore"):
        chances = stats.t.sf(means[varies] / errors[varies], count - 1)
    responds = np.zeros(len(means), bool)
    responds[varies] = stats.false_discovery_control(chances) <= FALSE_DISCOVERIES
    return means, means + stats.t.ppf(0.975, count - 1) * errors, responds


def _held_out(activations: sparse.csr_array, pairs: Matched, features: np.ndarray, seed: int) -> pd.DataFrame:
    repeats, controls = (activations[rows][:, features].toarray() for rows in pairs.held_out.T)
    samples = resampled_means(repeats - controls, np.arange(len(repeats)), seed)
    active = {"active_on_repeats": (repeats > 0).mean(0), "active_on_controls": (controls > 0).mean(0)}
    return pd.DataFrame({"feature": features, **estimate_columns(samples, "response"), **active})
