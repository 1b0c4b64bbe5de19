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
Reads = dict[str, Tensor]
"""One pass's results, still on the device, with one entry for each read."""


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
        owners, reads = [], [list[Reads]() for _ in rounds]
        for batch in (batches or engine.batches)(asks):
            owners.append(batch.owners)
            outputs: dict[int, Any] = {}
            for own, (intervention, layer, hooked) in zip(reads, rounds, strict=True):
                with hooked(), _sharing_blocks(engine, outputs, layer) if len(rounds) > 1 else nullcontext():
                    logits = engine.logits(batch, intervention, updates, whole_vocabulary=whole_vocabulary)
                own.append(_read_vocabulary(logits, batch) if whole_vocabulary else {"value": logits})
        return _by_ask(reads, np.concatenate(owners), len(asks)) if owners else blank(len(rounds), 0)

    with torch.no_grad():
        found = engine.fitting_memory(work)
    require_finite(engine, found["value"])
    return found


@contextmanager
def _sharing_blocks(engine: Engine, outputs: dict[int, Any], layer: int) -> Iterator[None]:
    """Take the blocks below `layer` from `outputs`, and put the others there for the next round."""
    with engine.skipping_to(layer, lambda _: outputs[layer - 1]), engine.recording_blocks(outputs, layer):
        yield


def _read_vocabulary(logits: Tensor, batch: Batch) -> Reads:
    """Each read's log-probability and rank, and the top token at its node."""
    rows = _VOCABULARY_ROWS if logits.is_cpu else 1024  # on the CPU, small slices stay in the cache
    picked = logits[batch.reads, batch.targets]
    summaries = [(part.logsumexp(-1), part.max(-1).indices) for part in logits.split(rows)]
    totals, tops = (torch.cat(parts)[batch.reads] for parts in zip(*summaries, strict=True))
    pairs = zip(batch.reads.split(rows), picked.split(rows), strict=True)
    ranks = torch.cat([(logits[reads] > bar[:, None]).sum(-1, dtype=torch.int32) for reads, bar in pairs])
    return {"value": picked - totals, "rank": ranks, "top": tops}


def _by_ask(reads: list[list[Reads]], owners: np.ndarray, count: int) -> Arrays:
    """From reads by round and batch. They go to the host together, since each trip makes a GPU wait."""
    on_host = {
        name: torch.stack([torch.cat([batch[name] for batch in own]) for own in reads]).cpu().numpy()
        for name in reads[0][0]
    }
    found = blank(len(reads), count)
    np.add.at(found["value"].T, owners, on_host["value"].T)
    if "rank" in on_host:
        np.maximum.at(found["rank"].T, owners, on_host["rank"].T)
        found["top"] = on_host["top"][:, np.unique(owners, return_index=True)[1]]
    return found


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
