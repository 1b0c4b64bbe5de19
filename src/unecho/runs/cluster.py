"""Run stages on Dask workers. Only the client touches the run folders, so workers need no shared disk."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

from unecho.errors import UnechoError, first_line, requiring_extra
from unecho.progress import Progress
from unecho.runs.graph import Graph, Outcome, Stage, Tables

with requiring_extra("cluster"):
    from distributed import Client, KilledWorker, wait
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

SECONDS_BETWEEN_NOTES = 20


@contextmanager
def connected(address: str) -> Iterator[Any]:
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UnechoError(f"No Dask scheduler answers at {address}: {first_line(error)}") from None
    try:
        yield client
    except KilledWorker:
        raise UnechoError("One stage killed several workers. See their logs, then rerun to resume.") from None
    except (CancelledError, CommClosedError, ClosedClientError):
        raise UnechoError(
            f"The Dask scheduler at {address} was lost. Finished stages are kept: rerun to resume."
        ) from None
    finally:
        _close_quietly(client)


def _close_quietly(client: Any) -> None:
    """Dask logs a traceback if it is closed while it tries to reconnect."""
    log = logging.getLogger("distributed.client")
    level = log.level
    log.setLevel(logging.CRITICAL)
    client.close()
    log.setLevel(level)


class Workers:
    """One run's use of a cluster."""

    def __init__(self, client: Any, name: str, progress: Progress) -> None:
        self._client, self._name, self._progress = client, name, progress

    def call[T](self, work: Callable[[], T]) -> T:
        (task,) = self._next_done([self._submit(work)], "loading the model")
        return task.result()

    def perform(
        self, graph: Graph, stale: Sequence[Stage], tables: Tables, work: Callable[[Stage, Tables], Outcome]
    ) -> Iterator[Outcome]:
        """Each stage starts once the caller has saved its inputs in `tables`, and is sent those alone."""
        unfinished, running = list(stale), dict[Any, Stage]()
        while unfinished:
            for stage in graph.ready(unfinished):
                if stage not in running.values():
                    running[self._submit(partial(work, stage, stage.inputs(tables)))] = stage
            count = f"{len(stale) - len(unfinished)} of {len(stale)} stages are done"
            for task in self._next_done(list(running), count):
                yield task.result()
                unfinished.remove(stage := running.pop(task))
                self._progress.say(f"{self._name}: {stage.title}: done")

    def _submit(self, work: Callable[[], Any]) -> Any:
        # A partial is opaque to Dask, which would otherwise search the facts for keys of tasks.
        return self._client.submit(work, pure=False)

    def _next_done(self, tasks: list[Any], state: str) -> set[Any]:
        while True:
            if not self._has_workers():
                self._progress.say(f"{self._name}: the scheduler has no workers. Waiting for one to join")
            try:
                with self._client.as_current():
                    return wait(tasks, SECONDS_BETWEEN_NOTES, "FIRST_COMPLETED").done
            except TimeoutError:
                self._progress.say(f"{self._name}: {state}")

    def _has_workers(self) -> bool:
        try:
            return bool(self._client.nthreads())
        except OSError as error:
            raise CommClosedError(error) from None
