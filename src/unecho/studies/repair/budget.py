"""Choose a repair's strength: the strongest that cuts copying, with side effects within a budget."""

from collections.abc import Mapping

import pandas as pd

from unecho.errors import Unsupported
from unecho.runs.graph import Tables
from unecho.stats.comparison import BASELINE, SHARING_EFFECT


def choose_strength(tradeoff: pd.DataFrame, limits: Mapping[str, float]) -> pd.DataFrame:
    """`tradeoff` compares strengths, and `limits` gives the most harm that each measure may show."""
    changes = tradeoff.pivot(index="edit", columns="measure", values="change").drop(index=BASELINE)
    original = tradeoff[tradeoff["edit"] == BASELINE].set_index("measure")["value"]
    rows = []
    for strength, change in changes.iterrows():
        harm = {name: _harm(name, change[name], original[name]) for name in limits if name in change}
        broken = [name for name, amount in harm.items() if amount > limits[name] + 1e-9]
        broken += ["copies"] * bool(change["copies"] >= 0)
        rows.append(
            {
                "strength": float(strength),
                "change_in_copying": change["copies"],
                "fails_on": ", ".join(broken),
            }
        )
    table = pd.DataFrame(rows).sort_values("strength", ignore_index=True)
    # Not the one that copies least: once copying is rare, a single query would decide that.
    best = table.loc[table["fails_on"] == "", "strength"].nlargest(1).index
    return table.assign(chosen=table.index.isin(best))


def _harm(measure: str, change: float, original: float) -> float:
    if measure == SHARING_EFFECT:  # a model that copies gains by luck, which a repair may take away
        return -change - max(original, 0)
    return -change if measure.endswith("accuracy") else change


def chosen_strength(tables: Tables) -> float:
    chosen = tables["strengths"].query("chosen")
    if chosen.empty:
        raise Unsupported("No strength of the repair met the budget.")
    return float(chosen["strength"].iloc[0])
