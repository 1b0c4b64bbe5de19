"""Take each group of features out of the model, beside as many others that are as active."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from unecho.engine.packing import Ask
from unecho.stats.intervals import estimate_columns, resampled_means
from unecho.studies.induction.features.probe import Probe

MARGIN, LOG_PROBABILITY = "margin", "log-probability"


class Prediction(NamedTuple):
    """Scored by the gold answer's log-probability, less the distractor's if there is one."""

    gold: Ask
    distractor: Ask | None = None


def matched_features(members: Sequence[int], activity: np.ndarray, barred: Sequence[int]) -> list[int]:
    """For each member, the free feature nearest to it in mean activation. Random ones would be silent."""
    free, found = np.setdiff1d(np.arange(len(activity)), barred), []
    for member in sorted(members, key=lambda feature: -activity[feature])[: len(free)]:
        nearest = np.abs(activity[free] - activity[member]).argmin()
        found.append(int(free[nearest]))
        free = np.delete(free, nearest)
    return found


def ablation_table(
    probe: Probe,
    groups: Mapping[str, list[int]],
    responding: Sequence[int],
    predictions: Mapping[str, Sequence[Prediction]],
    seed: int,
) -> pd.DataFrame:
    """By category and group. No control is drawn from `responding`."""
    tables = []
    for category, own in predictions.items():
        activity = probe.activations(probe.every_state([each.gold.prompt for each in own])).mean(0)
        controls = [matched_features(members, activity, responding) for members in groups.values()]
        sets = [*groups.values(), *controls]
        scores = _scores(probe, own, sets)
        means = resampled_means(scores.T, np.arange(len(own)), seed)
        change, control = np.hsplit(means[:, 1:] - means[:, :1], 2)
        removed = [activity[features].sum() for features in sets]
        columns = {
            "category": category,
            "measure": MARGIN if own[0].distractor else LOG_PROBABILITY,
            "prompts": len(own),
            "before": means[0, 0],
            "group": list(groups),
            "features": list(map(len, groups.values())),
            **estimate_columns(change, "change"),
            **estimate_columns(control, "control_change"),
            **estimate_columns(change - control, "beyond_control"),
            "removed": removed[: len(groups)],
            "control_removed": removed[len(groups) :],
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables)


def _scores(probe: Probe, predictions: Sequence[Prediction], sets: Sequence[list[int]]) -> np.ndarray:
    """(1 + set, prediction). The predictions all have a distractor, or none has."""
    asks = [ask for each in predictions for ask in each if ask]
    changes = [partial(probe.autoencoder.without, features) for features in sets]
    found = probe.log_probabilities(asks, changes, sets)
    return found[:, 0::2] - found[:, 1::2] if predictions[0].distractor else found
