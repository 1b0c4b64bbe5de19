"""Compare edits with the unedited model, measure by measure, on the same resamples."""

import numpy as np
import pandas as pd

from unecho.edits.labels import BASELINE as BASELINE
from unecho.stats.intervals import Estimate, facts_of, resampled_sums

PERPLEXITY, SHARING_EFFECT = "perplexity", "sharing_effect"


def observations(
    table: pd.DataFrame,
    measure: str | pd.Series,
    amount: pd.Series,
    unit: pd.Series,
    size: float | pd.Series = 1.0,
) -> pd.DataFrame:
    """The common form of every result: a measure is its summed amount over its summed size."""
    columns = {"measure": measure, "unit": unit.astype(str), "amount": amount.astype(float), "size": size}
    return table[["edit"]].assign(**columns)


def trial_observations(trials: pd.DataFrame) -> pd.DataFrame:
    distracted = trials[trials["kind"] == "distracted"]
    copying = observations(distracted, "copies", distracted["copied"], facts_of(distracted))
    return pd.concat(
        [copying, observations(trials, trials["kind"] + "_accuracy", trials["right"], facts_of(trials))]
    )


def sharing_observations(trials: pd.DataFrame) -> pd.DataFrame:
    """Each query's accuracy when another subject shares its answer, less its own when none does."""
    query = ["edit", "relation", "subject", "gold"]
    shared, unshared = (trials[trials["kind"] == kind] for kind in ("shared", "distracted"))
    pairs = shared.merge(unshared[[*query, "right"]], on=query, suffixes=("", "_unshared"))
    effect = pairs["right"].astype(int) - pairs["right_unshared"].astype(int)
    return observations(pairs, SHARING_EFFECT, effect, facts_of(pairs))


def text_observations(texts: pd.DataFrame, measure: str = PERPLEXITY) -> pd.DataFrame:
    return observations(texts, measure, texts["loss"], texts["passage"], texts["tokens"])


def compare(observed: pd.DataFrame, seed: int, baseline: str = BASELINE) -> pd.DataFrame:
    """Each measure's value and change by edit. Perplexity changes by a share of itself."""
    rows = []
    for measure, group in observed.groupby("measure", sort=False):
        wide = group.pivot_table(
            index="unit", columns="edit", values=["amount", "size"], aggfunc="sum", fill_value=0
        )
        sums = pd.DataFrame(resampled_sums(wide, wide.index, seed), columns=wide.columns)
        means = sums["amount"] / sums["size"]
        for edit in group["edit"].unique():
            value, change = means[edit].to_numpy(), (means[edit] - means[baseline]).to_numpy()
            if str(measure).endswith(PERPLEXITY):
                value, change = np.exp(value), np.expm1(change)
            estimates = Estimate.of(value).columns("value") | Estimate.of(change).columns("change")
            rows.append({"measure": measure, "edit": edit, "units": len(wide), **estimates})
    return pd.DataFrame(rows)


def top_k_observations(
    table: pd.DataFrame, unit: pd.Series, ranks: tuple[int, ...], kept: list[str]
) -> pd.DataFrame:
    parts = [observations(table, f"top-{k}", table["rank"] < k, unit).join(table[kept]) for k in ranks]
    return pd.concat(parts, ignore_index=True)


def compare_by(observed: pd.DataFrame, by: list[str], seed: int) -> pd.DataFrame:
    groups = observed.groupby(by, sort=False)
    return (
        pd.concat({key: compare(group, seed) for key, group in groups}, names=by)
        .reset_index(by)
        .reset_index(drop=True)
    )


def answer_observations(answers: pd.DataFrame) -> pd.DataFrame:
    return observations(answers, "answer_loss", answers["loss"], answers["item"])
