"""One pipeline over several models and seeds, in this process or on a Dask cluster."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from unecho.engine.loading import ModelSource, source_name
from unecho.errors import UnechoError
from unecho.files import user_path
from unecho.loaded import opened, source_of
from unecho.runs.folder import RECORD, require_usable
from unecho.runs.result import Result, Shown
from unecho.settings import ModelSettings
from unecho.studies.comparison.report import report
from unecho.studies.pipeline import Pipeline


def sweep(
    pipeline: Pipeline,
    models: Sequence[ModelSource],
    tokenizer: Any,
    variants: Sequence[ModelSettings],
    data: Any,
    out: str | Path | None,
    cluster: str | None,
) -> Shown:
    """`variants` are the same settings with different seeds."""
    runs = list(product(map(source_of, models), variants))
    if len(runs) == 1 and not cluster:
        return pipeline.run(models[0], tokenizer, variants[0], data, out)
    if out is None or not runs:
        raise UnechoError(
            "Give at least one model, and `out`, a folder for the runs of the models and seeds."
        )
    folders = _folders(user_path(out), runs) if len(runs) > 1 else [user_path(out)]
    if cluster:
        from unecho.studies.on_cluster import run_on_cluster

        results = run_on_cluster(pipeline, runs, data, folders, cluster)
    else:
        results = list(_in_turn(pipeline, models, tokenizer, variants, data, iter(folders)))
    return (
        results[0] if len(runs) == 1 else report(*folders, out=user_path(out) / "comparison", overwrite=True)
    )


def _in_turn(
    pipeline: Pipeline,
    models: Sequence[ModelSource],
    tokenizer: Any,
    variants: Sequence[ModelSettings],
    data: Any,
    folders: Iterator[Path],
) -> Iterator[Result]:
    """Each model is loaded once, and freed before the next."""
    for model in models:
        with opened(model, tokenizer, variants[0]) as loaded:
            for settings in variants:
                yield pipeline.run(loaded, None, settings, data, next(folders))


def _folders(out: Path, runs: Sequence[tuple[ModelSource, ModelSettings]]) -> list[Path]:
    if (out / RECORD).exists():
        raise UnechoError(f"{out} holds a single run. Choose another folder for several.")
    stems = [
        re.sub(r"[^\w.]+", "-", "-".join(Path(source_name(model)).parts[-2:])).strip("-.")
        for model, _ in runs
    ]
    folders = [out / f"{stem}-seed{settings.seed}" for stem, (_, settings) in zip(stems, runs, strict=True)]
    if len(set(folders)) < len(folders):
        raise UnechoError("Two of the models have the same name, so their runs would share a folder.")
    if not any(out.glob(f"*/{RECORD}")) and not any(folder.exists() for folder in folders):
        require_usable(out)
    return folders
