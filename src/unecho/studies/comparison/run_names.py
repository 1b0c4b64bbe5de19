"""Name the runs of a comparison, and put checkpoints in the order of their training."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from unecho.runs.folder import Run

_NUMBER = re.compile(r"\d+(?:\.\d+)?")


class Named(NamedTuple):
    run: Run
    label: str
    short: str
    """Only what tells it from the others, for charts."""


def named(runs: Sequence[Run]) -> list[Named]:
    if are_checkpoints(runs):  # a shell lists step1000 before step200
        runs = sorted(runs, key=lambda run: [float(each) for each in _NUMBER.findall(_checkpoint(run))])
    parts = [
        (run.record.model.name, _revision(run, runs), f"seed {run.record.settings['seed']}") for run in runs
    ]
    if len(set(parts)) < len(parts):
        labels = [f"{number}. {run.folder.resolve().name}" for number, run in enumerate(runs, 1)]
        return list(map(Named, runs, labels, labels))
    differs = [len(set(column)) > 1 for column in zip(*parts, strict=True)]
    return [
        Named(run, _joined(own), _joined([part * shown for part, shown in zip(own, differs, strict=True)]))
        for run, own in zip(runs, parts, strict=True)
    ]


def are_checkpoints(runs: Sequence[Run]) -> bool:
    """Whether the models' names and revisions differ in their numbers alone, as step200 and step1000 do."""
    names = set(map(_checkpoint, runs))
    return len(names) > 1 and len({_NUMBER.sub("0", name) for name in names}) == 1


def _checkpoint(run: Run) -> str:
    return f"{run.record.model.name} {run.record.model.revision_name or ''}"


def _revision(run: Run, runs: Sequence[Run]) -> str:
    """As it was asked for. Else its commit, if another run has the same model at another one."""
    model = run.record.model
    commits = {each.record.model.revision for each in runs if each.record.model.name == model.name}
    return model.revision_name or (model.revision or "")[:7] * (len(commits) > 1)


def _joined(parts: Sequence[str]) -> str:
    return ", ".join(filter(None, parts))
