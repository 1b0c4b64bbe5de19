"""How far a change moves the model's predictions from the original's."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unecho.edits.labels import Edits
from unecho.engine.engine import Engine, Gating
from unecho.engine.layout import Updates
from unecho.engine.packing import Ask, Batch
from unecho.engine.scorer import Scorer
from unecho.journal import Arrays
from unecho.stats.comparison import BASELINE

_ASKS_AT_ONCE = 8


def predictions(
    engine: Engine, batch: Batch, gains: Tensor | None = None, updates: Updates | None = None
) -> Tensor:
    """Log-probabilities as (read, vocabulary)."""
    logits = engine.logits(
        batch, None if gains is None else Gating(gains[None]), updates, whole_vocabulary=True
    )
    return logits.index_select(0, batch.reads).log_softmax(-1)


def divergence(original: Tensor, changed: Tensor) -> Tensor:
    """KL at each read, in nats."""
    return (original.exp() * (original - changed).nan_to_num()).sum(-1)  # a token may be ruled out in both


def drift_observations(scorer: Scorer, asks: Sequence[Ask], edits: Edits, measure: str) -> pd.DataFrame:
    """KL for each token of the asks' answers, under each edit."""
    engine = scorer.engine
    changes = [
        (engine.layout.gains(edit).to(engine.device), engine.placed(engine.layout.updates(edit)))
        for name, edit in edits.items()
        if name != BASELINE
    ]

    @torch.no_grad()
    def summed(part: Sequence[Ask]) -> Arrays:
        found = np.zeros((len(changes), len(part)))
        for batch in engine.batches(part):
            original = predictions(engine, batch)
            for sums, change in zip(found, changes, strict=True):
                np.add.at(
                    sums,
                    batch.owners,
                    divergence(original, predictions(engine, batch, *change)).cpu().numpy(),
                )
        return {"sums": found}

    parts = [asks[at : at + _ASKS_AT_ONCE] for at in range(0, len(asks), _ASKS_AT_ONCE)]
    identities = [scorer.identity(edit) for edit in edits.values()]
    found = scorer.each_chunk(
        parts,
        lambda part: ("drift", part, identities),
        lambda part: engine.fitting_memory(lambda: summed(part)),
        len,
    )
    sums = np.hstack([each["sums"] for each in found])
    amounts = {BASELINE: np.zeros(len(asks))} | dict(
        zip((name for name in edits if name != BASELINE), sums, strict=True)
    )
    shared = {
        "measure": measure,
        "unit": np.arange(len(asks)).astype(str),
        "size": [len(ask.answer) for ask in asks],
    }
    return pd.concat(pd.DataFrame({"edit": name, "amount": own, **shared}) for name, own in amounts.items())
