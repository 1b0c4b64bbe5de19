"""What a repair of answers may cost, and what it must bring."""

from typing import Any

import pandas as pd

from unecho.stats.comparison import BASELINE
from unecho.studies.repair.commands import FixSettings

MOST_LENGTH_CHANGE = 0.25
GOAL = "noisy_accuracy"
_ROUNDING = 1e-9


def failures(comparison: pd.DataFrame, settings: FixSettings) -> list[str]:
    """The measures on which the one edit in `comparison` fails."""
    edited = comparison[comparison["edit"] != BASELINE].to_dict("records")
    failed = [each["measure"] for each in edited if not _passes(each, settings)]
    measures = set(comparison["measure"])
    return failed + [GOAL] * ("clean_accuracy" in measures and GOAL not in measures)


def _passes(found: Any, settings: FixSettings) -> bool:
    measure, change = found["measure"], found["change"]
    if measure == GOAL:
        return found["change_low"] > 0
    if measure == "reply_length":
        return abs(change) <= MOST_LENGTH_CHANGE * (found["value"] - change) + _ROUNDING
    if measure.endswith("accuracy"):
        return -change <= settings.max_accuracy_fall + _ROUNDING
    return (
        change
        <= (settings.max_drift if measure.endswith("drift") else settings.max_perplexity_rise) + _ROUNDING
    )
