"""How often 95% intervals cover the truth, in simulated studies whose seeds share one pool of facts."""

import numpy as np
import pandas as pd

from unecho.stats.intervals import Estimate
from unecho.stats.seeds import mean_over_seeds

FACTS, TESTED, STUDIES = 500, 200, 2000
random = np.random.default_rng(0)


def study(seeds, search_noise):
    """Each seed tests 40% of the facts. Its search shifts them all, in standard errors of one seed."""
    facts = random.normal(size=FACTS)
    for _ in range(seeds):
        effects = random.choice(facts, TESTED, replace=False) + random.normal() * search_noise / TESTED**0.5
        half = 1.96 * effects.std(ddof=1) / TESTED**0.5
        yield Estimate(effects.mean(), effects.mean() - half, effects.mean() + half)


def resampled(estimates):
    """A bootstrap of seeds, and of facts within each."""
    values, lows, highs = np.array(estimates).T
    drawn = random.integers(len(values), size=(400, len(values)))
    means = random.normal(values[drawn], ((highs - lows) / 2 / 1.96)[drawn]).mean(1)
    return Estimate(values.mean(), *np.percentile(means, [2.5, 97.5]))


METHODS = {"one seed": lambda estimates: estimates[0], "resampled": resampled, "ours": mean_over_seeds}
rows = []
for seeds in (2, 3, 5):
    for noise in (0, 1, 3, 10):
        studies = [list(study(seeds, noise)) for _ in range(STUDIES)]
        covered = {
            name: np.mean([low < 0 < high for _, low, high in map(method, studies)])
            for name, method in METHODS.items()
        }
        rows.append({"seeds": seeds, "search noise": noise, **covered})
print(pd.DataFrame(rows).round(3).to_string(index=False))
