"""Stages, and what follows from the names that they read and write: order, staleness and inputs."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

import pandas as pd

from unecho.errors import Unsupported

Tables = Mapping[str, pd.DataFrame]


class Outcome(NamedTuple):
    stage: "Stage"
    tables: Tables
    seconds: float
    skipped: str | None = None


@dataclass(frozen=True)
class Stage[J]:
    name: str
    """As run folders store it, so it must not change."""
    title: str
    reads: Sequence[str]
    writes: Sequence[str]
    """Tables, which `work` returns, and folders such as model/, which it leaves among the job's drafts."""
    work: Callable[[J, Tables], Tables]

    def inputs(self, tables: Tables) -> Tables:
        """All that the stage may see. A table is absent if the stage that writes it was skipped."""
        return {name: tables[name] for name in self.reads if name in tables}

    def perform(self, job: J, tables: Tables) -> Outcome:
        began = time.monotonic()
        try:
            written = self.work(job, self.inputs(tables))
        except Unsupported as reason:
            return Outcome(self, {}, 0.0, str(reason))
        assert set(written) <= set(self.writes), f"{self.name} does not declare all of {list(written)}"
        return Outcome(self, written, time.monotonic() - began)

    def __reduce__(self) -> tuple[Any, ...]:
        # A Dask worker imports the stage, and so runs its own copy of the code.
        return resolve_name, (f"{self.work.__module__}:{self.work.__name__}",)


def stage[J](
    name: str, title: str, *, reads: Sequence[str] = (), writes: Sequence[str]
) -> Callable[[Callable[[J, Tables], Tables]], Stage[J]]:
    return lambda work: Stage(name, title, reads, writes, work)


class Graph[J]:
    """Iterates in an order in which each stage comes after those that it reads from."""

    def __init__(self, stages: Iterable[Stage[J]]) -> None:
        stages = list(stages)
        writers = {name: each.name for each in stages for name in each.writes}
        assert len(writers) == sum(len(each.writes) for each in stages), "two stages write one table"
        self._sources = {each.name: {writers[name] for name in each.reads} for each in stages}
        self._order: list[Stage[J]] = []
        while len(self._order) < len(stages):
            ready = self.ready([each for each in stages if each not in self._order])
            assert ready, "stages read from each other in a circle"
            self._order.append(ready[0])

    def __iter__(self) -> Iterator[Stage[J]]:
        return iter(self._order)

    def ready(self, unfinished: Sequence[Stage[J]]) -> list[Stage[J]]:
        """Those that wait for none of the others."""
        names = {each.name for each in unfinished}
        return [each for each in unfinished if not self._sources[each.name] & names]

    def stale(self, intact: Collection[str]) -> list[Stage[J]]:
        """The stages that are not intact, and all that read from those, however indirectly."""
        found: dict[str, Stage[J]] = {}
        for each in self:
            if each.name not in intact or self._sources[each.name] & found.keys():
                found[each.name] = each
        return list(found.values())

    def evaluate(self, job: J) -> Tables:
        """Every table, with no run folder."""
        tables: dict[str, pd.DataFrame] = {}
        for each in self:
            tables |= each.perform(job, tables).tables
        return tables
