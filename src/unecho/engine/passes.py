"""Take asks through the engine batch by batch, for their values or for gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unecho.engine.engine import Engine, Intervention
from unecho.engine.layout import Updates
from unecho.engine.packing import Ask, Batch
from unecho.errors import UnechoError
from unecho.journal import Arrays

_VOCABULARY_ROWS = 32


class Round(NamedTuple):
    """One of several runs over the same asks."""

    intervention: Intervention | None
    layer: int = 0
    """Below this layer it does what the round before it did, so those blocks need not run again."""
    hooked: Callable[[], AbstractContextManager[None]] = nullcontext
    """Holds in place whatever it changes outside the heads."""


def blank(*shape: int) -> Arrays:
    return {"value": np.zeros(shape, np.float32), "rank": np.zeros(shape, int), "top": np.zeros(shape, int)}


def evaluate(
    engine: Engine,
    asks: Sequence[Ask],
    intervention: Intervention | None,
    whole_vocabulary: bool = False,
    updates: Updates | None = None,
) -> Arrays:
    """Each ask's summed logit; with the whole vocabulary, its log-probability, rank and top token."""
    found = evaluate_rounds(engine, asks, [Round(intervention)], whole_vocabulary, updates)
    return {name: values[0] for name, values in found.items()}


def evaluate_rounds(
    engine: Engine,
    asks: Sequence[Ask],
    rounds: Sequence[Round],
    whole_vocabulary: bool = False,
    updates: Updates | None = None,
    batches: Callable[[Sequence[Ask]], Iterator[Batch]] | None = None,
) -> Arrays:
    """What `evaluate` gives, as (round, ask). `batches` replaces the engine's own packing."""

    def work() -> Arrays:
        found = blank(len(rounds), len(asks))
        for batch in (batches or engine.batches)(asks):
            outputs: dict[int, Any] = {}
            for number, (intervention, layer, hooked) in enumerate(rounds):
                with hooked(), _sharing_blocks(engine, outputs, layer) if len(rounds) > 1 else nullcontext():
                    values = engine.logits(batch, intervention, updates, whole_vocabulary=whole_vocabulary)
                own = {name: table[number] for name, table in found.items()}
                if whole_vocabulary:
                    values = _read_vocabulary(values, batch, own)
                np.add.at(own["value"], batch.owners, values.cpu().numpy())
        return found

    with torch.no_grad():
        found = engine.fitting_memory(work)
    require_finite(engine, found["value"])
    return found


@contextmanager
def _sharing_blocks(engine: Engine, outputs: dict[int, Any], layer: int) -> Iterator[None]:
    """Take the blocks below `layer` from `outputs`, and put the others there for the next round."""
    with engine.skipping_to(layer, lambda _: outputs[layer - 1]), engine.recording_blocks(outputs, layer):
        yield


def _read_vocabulary(logits: Tensor, batch: Batch, found: Arrays) -> Tensor:
    """Note ranks and top tokens in `found`, and return each read's log-probability."""
    rows = _VOCABULARY_ROWS if logits.is_cpu else 1024  # on the CPU, small slices stay in the cache
    picked = logits[batch.reads, batch.targets]
    totals = torch.cat([part.logsumexp(-1) for part in logits.split(rows)])
    pairs = zip(batch.reads.split(rows), picked.split(rows), strict=True)
    ranks = torch.cat([(logits[reads] > bar[:, None]).sum(-1, dtype=torch.int32) for reads, bar in pairs])
    np.maximum.at(found["rank"], batch.owners, ranks.cpu().numpy())
    owners, first = np.unique(batch.owners, return_index=True)
    nodes, inverse = batch.reads[first].unique(return_inverse=True)
    found["top"][owners] = logits[nodes].max(-1).indices[inverse].cpu().numpy()
    return picked - totals[batch.reads]


def gradients(
    engine: Engine,
    asks: Sequence[Ask],
    parameters: list[Tensor],
    loss: Callable[[Batch], Tensor],
    batches: Callable[[Sequence[Ask]], Iterator[Batch]] | None = None,
) -> list[Tensor]:
    """Gradients of a loss that is a sum over batches. `batches` replaces the engine's own packing."""

    def work() -> list[Tensor]:
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for batch in (batches or engine.batches)(asks):
            parts = torch.autograd.grad(loss(batch), parameters, materialize_grads=True)
            for total, part in zip(totals, parts, strict=True):
                total += part
        return totals

    with torch.enable_grad():
        return engine.fitting_memory(work)


def require_finite(engine: Engine, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise UnechoError(
            f"{engine.layout.name} gave NaN or infinite values in {engine.model.dtype}. "
            "Try --dtype float32, and check the model's weights."
        )
