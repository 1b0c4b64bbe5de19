"""One estimate from runs that differ only in their seed."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import t

from unecho.stats.intervals import Estimate


def mean_over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """The mean, with a 95% interval for both the choice of data and the choice of seed.

    Each side of it joins two half-widths in quadrature: the seeds' own, and Student's for the mean of the
    seeds. The first does not shrink with more seeds, since they all draw on the same data. Resampling
    the seeds instead would give far too short an interval for three of them.
    """
    values, lows, highs = np.array(estimates, dtype=float).T
    count, mean = len(values), float(values.mean())
    if count < 2:
        return Estimate(mean, np.nan, np.nan)
    between = t.ppf(0.975, count - 1) * values.std(ddof=1) / np.sqrt(count)
    below, above = (np.sqrt(np.mean(side**2) + between**2) for side in (values - lows, highs - values))
    return Estimate(mean, mean - float(below), mean + float(above))


def least_over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """For a claim about every seed: the least value, and the least of each bound."""
    return Estimate(*map(float, np.min(estimates, axis=0)))
