"""The one scorer: many asks under many edits, in as few passes as fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from unecho.edits import Edit
from unecho.errors import UnechoError
from unecho.journal import Arrays, Journal
from unecho.model.engine import Engine, Intervention, gating
from unecho.model.layout import Updates
from unecho.model.packing import Ask, Batch
from unecho.progress import Progress

Job = tuple[Edit, Sequence[Ask]]
# A chunk is the unit of saved work: this many token budgets before prefixes are shared.
_CHUNK_BUDGETS = 16
_VOCABULARY_ROWS = 32


@dataclass(frozen=True)
class Scores:
    """One value for each ask."""

    log_probability: np.ndarray
    rank: np.ndarray
    """The worst rank among the answer's tokens: 0 where greedy decoding gives the answer."""
    top: np.ndarray
    """The likeliest token after the prompt."""


@dataclass
class Scorer:
    engine: Engine
    journal: Journal
    progress: Progress

    def logits(self, jobs: Sequence[Job]) -> list[np.ndarray]:
        """The logit of each one-token answer, without the rest of the vocabulary."""
        return [found["value"] for found in self._run(jobs, whole_vocabulary=False)]

    def scores(self, jobs: Sequence[Job]) -> list[Scores]:
        found = self._run(jobs, whole_vocabulary=True)
        return [Scores(each["value"], each["rank"], each["top"]) for each in found]

    def _run(self, jobs: Sequence[Job], whole_vocabulary: bool) -> list[Arrays]:
        results = [_blank(len(asks)) for _, asks in jobs]
        with self.progress.bar(sum(len(asks) for _, asks in jobs)) as advance:
            for chunk in self._chunks(jobs):
                asks = [
                    Ask(jobs[job][1][index].prompt, jobs[job][1][index].answer, variant)
                    for variant, (job, indices) in enumerate(chunk.items())
                    for index in indices
                ]
                found = self._evaluate(asks, [jobs[job][0] for job in chunk], whole_vocabulary)
                ends = np.cumsum([len(indices) for indices in chunk.values()])
                for name, values in found.items():
                    for (job, indices), part in zip(chunk.items(), np.split(values, ends), strict=False):
                        results[job][name][indices] = part
                advance(len(asks))
        return results

    def _evaluate(self, asks: list[Ask], edits: list[Edit], whole_vocabulary: bool) -> Arrays:
        layout = self.engine.layout
        gains = torch.stack(torch.broadcast_tensors(*map(layout.gains, edits)))
        intervention = None if (gains == 1).all() else gating(gains.to(self.engine.device))
        work = partial(evaluate, self.engine, asks, intervention, whole_vocabulary, layout.updates(edits[0]))
        content = sha256(gains.numpy().tobytes() + (edits[0].updates or b"")).hexdigest()
        return self.journal.once((asks, content, whole_vocabulary), work)

    def _chunks(self, jobs: Sequence[Job]) -> Iterator[dict[int, list[int]]]:
        """Indices of asks by job, in sorted order so that a chunk's prompts share prefixes."""
        chunk: dict[int, list[int]] = {}
        size, previous = 0, None
        for job, (edit, asks) in enumerate(jobs):
            if chunk and edit.updates != jobs[next(iter(chunk))][0].updates:  # a pass has one set of weights
                yield chunk
                chunk, size = {}, 0
            for index in sorted(range(len(asks)), key=asks.__getitem__):
                ask = asks[index]
                if ask.prompt != previous:
                    if size >= _CHUNK_BUDGETS * self.engine.budget:
                        yield chunk
                        chunk, size = {}, 0
                    size += len(ask.prompt) + len(ask.answer)
                chunk.setdefault(job, []).append(index)
                previous = ask.prompt
        if chunk:
            yield chunk


def _blank(count: int) -> Arrays:
    return {"value": np.zeros(count, np.float32), "rank": np.zeros(count, int), "top": np.zeros(count, int)}


def evaluate(
    engine: Engine,
    asks: Sequence[Ask],
    intervention: Intervention | None,
    whole_vocabulary: bool = False,
    updates: Updates | None = None,
) -> Arrays:
    """Each ask's summed logit; with the whole vocabulary, its log-probability, rank and top token."""

    def work() -> Arrays:
        found = _blank(len(asks))
        for batch in engine.batches(asks, whole_vocabulary=whole_vocabulary):
            values = engine.logits(batch, intervention, updates, whole_vocabulary=whole_vocabulary)
            if whole_vocabulary:
                values = _read_vocabulary(values, batch, found)
            np.add.at(found["value"], batch.owners, values.cpu().numpy())
        return found

    with torch.no_grad():
        found = engine.fitting_memory(work)
    require_finite(engine, found["value"])
    return found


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
    engine: Engine, asks: Sequence[Ask], parameters: list[Tensor], loss: Callable[[Batch], Tensor]
) -> list[Tensor]:
    """Gradients of a loss that is a sum over batches."""

    def work() -> list[Tensor]:
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for batch in engine.batches(asks):
            for total, part in zip(totals, torch.autograd.grad(loss(batch), parameters), strict=True):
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
