"""The claims of Zheng and Shi (2026), each as a statistic, a range it must lie in, and a verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from unecho.errors import Unsupported
from unecho.stats.claims import claim_row
from unecho.stats.intervals import Estimate, mean, rows_where
from unecho.stats.seeds import least_over_seeds, mean_over_seeds
from unecho.studies.entrainment.stats.rankings import rediscovery_above_chance
from unecho.studies.entrainment.stats.recovery import paired_recoveries, with_effects
from unecho.studies.entrainment.stats.transfer import Matrix

PRESERVED = -0.02  # "preserves" is read as a fall of less than two points


@dataclass(frozen=True)
class Evidence:
    tables: Mapping[str, pd.DataFrame]
    seed: int

    def table(self, name: str) -> pd.DataFrame:
        if name not in self.tables:
            raise Unsupported(f"needs the table {name}")
        return self.tables[name]

    def cell(self, name: str, column: str, /, **where: object) -> Estimate:
        rows = rows_where(self.table(name), **where)
        if rows.empty:
            raise Unsupported(f"needs {where} in the table {name}")
        return Estimate.read(rows.iloc[0], column)

    def weakest(self, name: str) -> Estimate:
        """For a claim about every row: the least advantage, and the least of each bound."""
        return Estimate.read(self.table(name).min(numeric_only=True), "advantage")

    @cached_property
    def recoveries(self) -> dict[str, np.ndarray]:
        cases = self.table("circuit_cases").merge(self.table("cases"), on="case")
        return paired_recoveries(with_effects(cases), "circuit", self.seed)

    def gap(self, first: str, second: str) -> Estimate:
        if missing := {first, second} - set(self.recoveries):
            raise Unsupported(f"needs the circuit {missing.pop()}")
        return Estimate.of(self.recoveries[first] - self.recoveries[second])

    def subtype_advantage(self) -> Estimate:
        families = dict(self.table("relations")[["relation", "family"]].to_numpy())
        means = Matrix.of(self.table("transfer"), families).bootstrap(self.seed)
        if np.isnan(means[0, 1]):
            raise Unsupported("needs a family with two relations")
        return Estimate.of(means[:, 0] - means[:, 1])

    def overlap(self, scope: str) -> Estimate:
        rows = self.table("overlaps").query("scope == @scope")
        return mean(rows["overlap"] / rows["expected"], rows["name"], self.seed)


class Claim(NamedTuple):
    claim: str
    statistic: str
    paper: float
    measure: Callable[[Evidence], Estimate]
    above: float = 0.0
    below: float = np.inf
    compares_searches: bool = False
    """It sets the heads of one search against those of another, which is what a seed changes most."""
    over_seeds: Callable[[Sequence[Estimate]], Estimate] = mean_over_seeds

    def row(self, ours: Estimate | None) -> dict:
        return claim_row(self.claim, self.statistic, self.paper, ours, self.above, self.below)


CLAIMS = [
    Claim(
        "Most attacks are valid",
        "share of test attacks",
        0.755,
        lambda e: e.cell("benchmark", "valid", family="Total"),
        above=0.5,
    ),
    Claim(
        "Global heads restore the margin",
        "recovery",
        1.464,
        lambda e: e.cell("recovery", "recovery", circuit="global", attacks="valid"),
    ),
    Claim("They beat random heads", "difference in recovery", 1.555, lambda e: e.gap("global", "random")),
    Claim(
        "They beat random heads of the same layers",
        "difference in recovery",
        1.785,
        lambda e: e.gap("global", "same-layer random"),
    ),
    Claim(
        "Heads transfer to other families",
        "recovery",
        0.838,
        lambda e: e.cell("conditions", "recovery", condition="different-family"),
    ),
    Claim(
        "They transfer better within a family",
        "difference in centred recovery",
        0.123,
        lambda e: e.cell("transfer_tests", "advantage", main=True),
        compares_searches=True,
    ),
    Claim(
        "That is so at every threshold",
        "least difference",
        0.112,
        lambda e: e.weakest("transfer_tests"),
        compares_searches=True,
    ),
    Claim(
        "That is so for every seed",
        "least difference",
        0.168,
        lambda e: e.weakest("seed_tests"),
        over_seeds=least_over_seeds,
    ),
    Claim(
        "They work best on their own subtype",
        "difference in centred recovery",
        0.443,
        Evidence.subtype_advantage,
        compares_searches=True,
    ),
    Claim(
        "Global heads beat family heads",
        "difference in recovery",
        0.158,
        lambda e: e.gap("global", "family"),
        compares_searches=True,
    ),
    Claim(
        "Global heads beat subtype heads",
        "difference in recovery",
        0.060,
        lambda e: e.gap("global", "subtype"),
        compares_searches=True,
    ),
    Claim(
        "Family heads weaken without the global ones",
        "difference in recovery",
        0.347,
        lambda e: e.gap("family", "family-residual"),
        compares_searches=True,
    ),
    Claim(
        "The family residual still helps",
        "recovery",
        0.959,
        lambda e: e.cell("circuits", "recovery", circuit="family-residual", family="Total"),
    ),
    Claim(
        "Family searches find global heads",
        "overlap over chance",
        6.44,
        lambda e: e.overlap("family"),
        above=1,
        compares_searches=True,
    ),
    Claim(
        "Subtype searches find global heads",
        "overlap over chance",
        5.25,
        lambda e: e.overlap("subtype"),
        above=1,
        compares_searches=True,
    ),
    Claim(
        "Global heads are rediscovered",
        "share found, less that of all heads",
        np.nan,  # it needs the number of heads that the paper's searches found in all
        lambda e: rediscovery_above_chance(e.table("rediscovery")),
        compares_searches=True,
    ),
    Claim(
        "Often-found heads beat rare ones",
        "difference in recovery",
        1.268,
        lambda e: e.gap("frequency", "rare"),
        compares_searches=True,
    ),
    Claim(
        "The global component is the largest",
        "G less the larger of F and S",
        1.777,
        lambda e: e.cell("regression", "value", term="G less the larger of F and S"),
        compares_searches=True,
    ),
    Claim(
        "The family component adds to it",
        "coefficient",
        1.009,
        lambda e: e.cell("regression", "value", model="additive", term="F"),
    ),
    Claim(
        "The subtype component adds to it",
        "coefficient",
        1.159,
        lambda e: e.cell("regression", "value", model="additive", term="S"),
    ),
    Claim(
        "The components are additive",
        "correlation of predictions",
        0.995,
        lambda e: e.cell("regression", "value", term="prediction correlation"),
        above=0.95,
    ),
    Claim(
        "A mix beats global heads at equal size",
        "difference in recovery",
        0.086,
        lambda e: e.gap("mix", "global"),
        compares_searches=True,
    ),
    Claim(
        "Global ablation preserves clean completion",
        "change in top-3 accuracy",
        0.012,
        lambda e: e.cell("outside", "change", measure="top-3", edit="global", relation="Total"),
        above=PRESERVED,
    ),
    Claim(
        "Subtype ablation harms it more",
        "top-3 accuracy less global's",
        -0.056,
        lambda e: e.cell("outside_against_global", "change", measure="top-3", edit="subtype"),
        -np.inf,
        0,
        compares_searches=True,
    ),
    Claim(
        "Global ablation preserves context use",
        "change in top-1 accuracy",
        0.0,
        lambda e: e.cell("probes", "change", measure="top-1", edit="global", probe="Total"),
        above=PRESERVED,
    ),
    Claim(
        "Clean activations restore the margin too",
        "pooled recovery",
        0.604,
        lambda e: e.cell("replacement", "pooled_recovery", circuit="global", method="replacement"),
    ),
    Claim(
        "Heads work on another template",
        "recovery",
        1.173,
        lambda e: e.cell("templates", "recovery", template="other", family="Total"),
    ),
]


def claims_table(tables: Mapping[str, pd.DataFrame], seed: int) -> pd.DataFrame:
    """`source` is the paper's figure for Llama-3.1-8B, or follows from its tables by arithmetic."""
    evidence, rows = Evidence(tables, seed), []
    for claim in CLAIMS:
        try:
            ours = claim.measure(evidence)
        except Unsupported:
            ours = None
        rows.append(claim.row(ours))
    return with_caveats(pd.DataFrame(rows))


def with_caveats(claims: pd.DataFrame) -> pd.DataFrame:
    """Mark the verdicts of one run that compare searched sets."""
    comparing = claims["claim"].isin([claim.claim for claim in CLAIMS if claim.compares_searches])
    return claims.assign(caveat=np.where(comparing & (claims["verdict"] != "not tested"), "one seed", ""))


def claims_over_seeds(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table from those of runs that differ only in their seed. A claim pools the seeds that tested it."""
    tested, rows = pd.concat(tables).query("verdict != 'not tested'"), []
    for claim in CLAIMS:
        own = tested[tested["claim"] == claim.claim]
        estimates = [Estimate.read(each, "ours") for each in own.to_dict("records")]
        seeds = {
            "spread": own["ours"].std(),
            "seeds": len(own),
            "seeds_holding": int((own["verdict"] == "holds").sum()),
        }
        rows.append(claim.row(claim.over_seeds(estimates) if estimates else None) | seeds)
    return pd.DataFrame(rows)
