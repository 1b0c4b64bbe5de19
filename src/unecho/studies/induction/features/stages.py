"""The stages that `--sae` adds to the induction study."""

from typing import Any

import numpy as np
import pandas as pd

from unecho.data.passages import built_in_questions, passages_of
from unecho.engine.activations import Positions
from unecho.engine.packing import Ask
from unecho.errors import UnechoError, Unsupported
from unecho.runs.graph import Tables, stage
from unecho.stats.intervals import Estimate, resampled_sums
from unecho.studies.induction.features.ablation import Prediction, ablation_table
from unecho.studies.induction.features.probe import Probe
from unecho.studies.induction.features.responses import (
    FEWEST_PAIRS,
    MIXED,
    kinds_of_text,
    matched_pairs,
    response_tables,
)
from unecho.studies.induction.job import InductionJob, PromptsAndAutoencoder
from unecho.studies.induction.patch import Pairs
from unecho.studies.induction.statistics import RANDOM

PASSAGES, PREDICTIONS = 16, 24


def _probe(job: InductionJob) -> Probe:
    assert isinstance(job.data, PromptsAndAutoencoder)
    return Probe(job.scorer, job.data.saved)


def _unexplained(errors: np.ndarray, units: Any, seed: int) -> Estimate:
    sums = resampled_sums(errors, units, seed)
    return Estimate.of(sums[:, 0] / sums[:, 1])


@stage("autoencoder", "Checking that the autoencoder fits the model", writes=["autoencoder"])
def fit(job: InductionJob, _tables: Tables) -> Tables:
    probe = _probe(job)
    saved, autoencoder = probe.saved, probe.autoencoder
    asks = job.tokens.passages(passages_of(built_in_questions("all"))[:PASSAGES], 128)
    states = probe.every_state([ask.ids for ask in asks])
    passage = np.repeat(np.arange(len(asks)), [len(ask.ids) - 1 for ask in asks])
    unexplained = _unexplained(probe.squared_errors(states), passage, job.seed)
    if not unexplained.value <= job.settings.sae_max_error:
        origin = f" It says that it was trained on {saved.trained_on}." * bool(saved.trained_on)
        raise UnechoError(
            f"{saved.name} does not fit {job.layout.name} at {saved.hook}: on ordinary text its error is "
            f"{unexplained.value:,.2f} of the variance, and --sae-max-error is "
            f"{job.settings.sae_max_error:g}.{origin} Check the model and the hook point."
        )
    scores = probe.log_probabilities(asks, [autoencoder.reconstruct], "reconstruction")
    loss, reconstructed_loss = -scores.sum(1) / sum(len(ask.answer) for ask in asks)
    found = {
        **{name: getattr(saved, name) for name in ("name", "library", "trained_on", "hook")},
        **{name: getattr(autoencoder, name) for name in ("architecture", "features", "centred")},
        "tokens": len(states),
        "active": probe.activations(states).nnz / len(states),
        **unexplained.columns("unexplained"),
        "loss": loss,
        "reconstructed_loss": reconstructed_loss,
    }
    return {"autoencoder": pd.DataFrame([found])}


@stage(
    "features",
    "Ranking features by their response to a repeat",
    reads=["prompts"],
    writes=["features", "feature_kinds", "feature_responses", "reconstruction"],
)
def features(job: InductionJob, tables: Tables) -> Tables:
    pairs = matched_pairs(tables["prompts"], job.data.built_in, job.seed)
    kinds = kinds_of_text(list(pairs), job.data.built_in)
    if len(pairs) < 2:
        raise Unsupported(f"Features need two categories with {FEWEST_PAIRS} repeats and as many controls.")
    probe = _probe(job)
    states = probe.states([Positions(ids, [len(ids) - 1]) for ids, _ in job.located])
    errors, rows = probe.squared_errors(states), []
    for category, halves in pairs.items():
        own = np.concatenate(halves)
        unexplained = _unexplained(errors[own].sum(1), np.arange(len(own)), job.seed)
        kind = next((kind for kind, members in kinds.items() if category in members), "")
        rows.append(
            {"category": category, "kind": kind, "pairs": len(own)} | unexplained.columns("unexplained")
        )
    found = response_tables(probe.activations(states), pairs, kinds, job.seed)
    return found | {"reconstruction": pd.DataFrame(rows)}


@stage(
    "feature_ablation",
    "Ablating each group of features",
    reads=["prompts", "features"],
    writes=["feature_ablation"],
)
def feature_ablation(job: InductionJob, tables: Tables) -> Tables:
    if "features" not in tables:
        return {}
    found = tables["features"]
    members = found[found["group"] != MIXED].groupby("group", sort=False)["feature"]
    groups = {str(group): own.tolist() for group, own in members}
    if not groups:
        raise Unsupported("No feature is general, or specific to one kind of text.")
    predictions = _predictions(job, tables["prompts"])
    table = ablation_table(_probe(job), groups, found["feature"].tolist(), predictions, job.seed)
    return {"feature_ablation": table}


def _predictions(job: InductionJob, prompts: pd.DataFrame) -> dict[str, list[Prediction]]:
    """The answers of the patching pairs. Prompts without one predict what followed the word before."""
    count, found = min(PREDICTIONS, job.settings.count), {}
    if job.data.built_in:
        for category, pairs in Pairs.packaged(count, job.seed).tokenise(job)[0].items():
            found[category] = [Prediction(*pair.clean) for pair in pairs]
    for category, own in matched_pairs(prompts, job.data.built_in, job.seed).items():
        if category == RANDOM or not job.data.built_in:
            repeats = [job.located[number] for number in own.held_out[:PREDICTIONS, 0]]
            found[category] = [Prediction(Ask(ids, (ids[first + 1],))) for ids, first in repeats]
    return found
