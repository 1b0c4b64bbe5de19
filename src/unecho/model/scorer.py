"""The one scorer: many asks under many edits, in as few passes as fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from unecho.journal import Arrays, Journal
from unecho.model.chunks import Chunk, Job, chunks
from unecho.model.engine import Engine, Gating
from unecho.model.packing import Ask
from unecho.model.passes import Round, blank, evaluate_rounds
from unecho.progress import Progress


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
        results = [blank(len(asks)) for _, asks in jobs]
        with self.progress.bar(sum(len(asks) for _, asks in jobs)) as advance:
            for chunk in chunks(jobs, self.engine.budget):
                for name, table in self._evaluate(jobs, chunk, whole_vocabulary).items():
                    for job, indices, values in chunk.by_job(table):
                        results[job][name][indices] = values
                advance(sum(map(len, chunk.indices)) * len(chunk.jobs))
        return results

    def _evaluate(self, jobs: Sequence[Job], chunk: Chunk, whole_vocabulary: bool) -> Arrays:
        layout, edit = self.engine.layout, jobs[chunk.jobs[0][0]][0]
        asks = [
            Ask(jobs[job][1][index].prompt, jobs[job][1][index].answer, variant)
            for variant, (job, indices) in enumerate(zip(chunk.jobs[0], chunk.indices, strict=True))
            for index in indices
        ]
        gains = [
            torch.stack(torch.broadcast_tensors(*(layout.gains(jobs[job][0]) for job in members)))
            for members in chunk.jobs
        ]
        rounds = [self._round(each) for each in gains]
        work = partial(evaluate_rounds, self.engine, asks, rounds, whole_vocabulary, layout.updates(edit))
        content = [sha256(each.numpy().tobytes() + (edit.updates or b"")).hexdigest() for each in gains]
        return self.journal.once((asks, content, whole_vocabulary), work)

    def _round(self, gains: Tensor) -> Round:
        gate = Gating(gains.to(self.engine.device))
        return Round(gate, self.engine.layout.sites[min(gate.sites, default=-1)].layer)
