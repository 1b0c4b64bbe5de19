"""The one scorer: many asks under many edits, in as few passes as fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch

from unecho.edits.format import Edit
from unecho.engine.chunks import Chunk, Job, chunks
from unecho.engine.depth_first import DepthFirst, Reach, attending, depth_first_reach
from unecho.engine.engine import Engine, Gating
from unecho.engine.layout import Updates
from unecho.engine.limits import LONGEST_WALKED
from unecho.engine.packing import Ask, common_length
from unecho.engine.passes import Round, blank, evaluate_rounds
from unecho.journal import Arrays, Journal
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

    def each_chunk[C](
        self,
        parts: Sequence[C],
        key: Callable[[C], object],
        work: Callable[[C], Arrays],
        size: Callable[[C], int],
    ) -> Iterator[Arrays]:
        return self.journal.each_chunk(self.progress, parts, key, work, size)

    def _run(self, jobs: Sequence[Job], whole_vocabulary: bool) -> list[Arrays]:
        results = [blank(len(asks)) for _, asks in jobs]
        parts = list(chunks(jobs, self.engine.budget, self._runs_depth_first))
        edits = [self.identity(edit) for edit, _ in jobs]

        def key(chunk: Chunk) -> object:
            return (
                chunk.asks(jobs),
                [[edits[job] for job in members] for members in chunk.jobs],
                whole_vocabulary,
            )

        work = partial(self._in_rounds, jobs, whole_vocabulary)
        for found, chunk in zip(self.each_chunk(parts, key, work, Chunk.size), parts, strict=True):
            for name, table in found.items():
                for job, indices, values in chunk.by_job(table):
                    results[job][name][indices] = values
        return results

    def identity(self, edit: Edit) -> str:
        """What the edit does to this model, for the journal's keys."""
        return sha256(self.engine.layout.gains(edit).numpy().tobytes() + (edit.updates or b"")).hexdigest()

    @cached_property
    def reach(self) -> Reach:
        return depth_first_reach(self.engine)

    def _runs_depth_first(self, ask: Ask) -> bool:
        return LONGEST_WALKED < len(ask.prompt) + len(ask.answer) - 1 <= self.reach.longest

    def _in_rounds(self, jobs: Sequence[Job], whole_vocabulary: bool, chunk: Chunk) -> Arrays:
        """Sorted by gains from the lowest layer up, neighbouring rounds have the most blocks in common."""
        engine, sites = self.engine, self.engine.layout.sites
        asks, edit = chunk.asks(jobs), jobs[chunk.jobs[0][0]][0]
        gains = [
            torch.stack(torch.broadcast_tensors(*(engine.layout.gains(jobs[job][0]) for job in members)))
            for members in chunk.jobs
        ]
        keys = [[site.numpy().tobytes() for site in each.unbind(1)] for each in gains]
        order = sorted(range(len(gains)), key=keys.__getitem__)
        shared = [common_length(keys[before], keys[after]) for before, after in pairwise(order)]
        layers = [0, *(sites[min(count, len(sites) - 1)].layer for count in shared)]
        rounds = [Round(Gating(gains[n], engine.device), at) for n, at in zip(order, layers, strict=True)]
        found = self._evaluate(asks, rounds, whole_vocabulary, engine.placed(engine.layout.updates(edit)))
        return {name: table[np.argsort(order)] for name, table in found.items()}

    def _evaluate(
        self, asks: list[Ask], rounds: list[Round], whole_vocabulary: bool, updates: Updates
    ) -> Arrays:
        """Rounds take turns on one pass, so they cannot carry keys and values on to the next."""
        found, reader = blank(len(rounds), len(asks)), DepthFirst(self.engine)
        long = np.array([len(rounds) == 1 and self._runs_depth_first(ask) for ask in asks])

        def run(chosen: np.ndarray, **packing: Any) -> None:
            part = list(compress(asks, chosen))
            values = evaluate_rounds(self.engine, part, rounds, whole_vocabulary, updates, **packing)
            for name, table in values.items():
                found[name][:, chosen] = table

        if not long.all():
            run(~long)
        if long.any():
            with attending(self.engine, reader.attend):
                run(long, batches=reader.batches)
        return found
