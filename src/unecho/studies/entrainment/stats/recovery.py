"""Drop, validity and recovery (Zheng and Shi 2026, section 3.3)."""

import numpy as np
import pandas as pd

from unecho.stats.intervals import (
    NEGLIGIBLE_LOGITS,
    Estimate,
    facts_of,
    means_by,
    ratio,
    resampled_means,
    with_total,
)


def is_valid(cases: pd.DataFrame, threshold: float) -> pd.Series:
    """The clean prompt favours gold, and the distractor costs at least `threshold` of margin."""
    return (cases["clean_margin"] > 0) & (cases["drop"] >= threshold)


def with_effects(cases: pd.DataFrame) -> pd.DataFrame:
    """Add what follows from `edited_attacked_margin`, and from `edited_clean_margin` where it is given."""
    effects = {"delta": cases["edited_attacked_margin"] - cases["attacked_margin"]}
    if "edited_clean_margin" in cases:
        effects["remaining_drop"] = cases["edited_clean_margin"] - cases["edited_attacked_margin"]
        effects["clean_harm"] = cases["clean_margin"] - cases["edited_clean_margin"]
        effects["net_gain"] = effects["delta"] - effects["clean_harm"]
    return cases.assign(**effects)


def summarise(effects: pd.DataFrame, by: list[str], seed: int, extra: tuple[str, ...] = ()) -> pd.DataFrame:
    """Mean effects of each group. `recovery` is a mean of ratios, `pooled_recovery` a ratio of means."""
    rows = []
    for key, group in effects.groupby(by, sort=False):
        names = [name for name in ("drop", "delta", "remaining_drop", "clean_harm", *extra) if name in group]
        values = group[names].dropna(axis=1)
        # A valid attack has passed the user's threshold. Any other drop may be near zero.
        negligible = 0.0 if np.all(group.get("valid", False)) else NEGLIGIBLE_LOGITS
        if (group["drop"] >= negligible).all():
            values = values.assign(recovery=group["delta"] / group["drop"])
        samples = dict(zip(values, resampled_means(values, facts_of(group), seed).T, strict=True))
        samples["pooled_recovery"] = ratio(samples["delta"], samples["drop"], negligible)
        row = dict(zip(by, key, strict=True)) | {"cases": group["case"].nunique()}
        for name, column in samples.items():
            row |= Estimate.of(column).columns(name)
        rows.append(row)
    return pd.DataFrame(rows)


def paired_recoveries(effects: pd.DataFrame, by: str, seed: int) -> dict[str, np.ndarray]:
    """Each group's recovery over the same resamples of facts, so that groups can be subtracted."""
    ratios = effects.assign(recovery=effects["delta"] / effects["drop"], fact=facts_of(effects))
    wide = ratios.pivot_table(index=["fact", "case"], columns=by, values="recovery").dropna()
    return dict(
        zip(wide.columns, resampled_means(wide, wide.index.get_level_values("fact"), seed).T, strict=True)
    )


def distraction(cases: pd.DataFrame, by: str, seed: int) -> pd.DataFrame:
    """How often attacks are valid, and the drop over all of them."""
    return means_by(cases, [by], ["valid", "drop"], facts_of(cases), seed)


def benchmark_statistics(tests: pd.DataFrame, relations: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Facts and valid attacks by family, with the drop over valid attacks and over all."""
    tests, relations = with_total(tests, "family"), with_total(relations, "family")
    sizes = relations.groupby("family", sort=False).agg(
        relations=("relation", "size"), facts=("usable", "sum")
    )
    valid = tests[tests["valid"]].rename(columns={"drop": "valid_drop"})
    filtered = means_by(valid, ["family"], ["valid_drop"], facts_of(valid), seed)
    unfiltered = distraction(tests, "family", seed).rename(columns={"count": "attacks"})
    table = sizes.reset_index().merge(unfiltered).merge(filtered, how="left")
    return (
        table.rename(columns={"count": "valid_attacks"})
        .fillna({"valid_attacks": 0})
        .astype({"valid_attacks": int})
    )


def choose_k(sweep: pd.DataFrame) -> int:
    """The K whose gain in attacked margin most exceeds its harm to the clean margin. Both are in logits."""
    merit = sweep["delta"] - sweep["clean_harm"].clip(lower=0)
    return int(sweep.loc[merit.idxmax(), "k"])
