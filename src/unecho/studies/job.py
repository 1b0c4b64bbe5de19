"""What a stage receives: a loaded model, with the settings and the input of one command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pandas as pd

from unecho.edits.format import Edit
from unecho.engine.engine import Engine
from unecho.engine.layout import Layout
from unecho.engine.loading import ModelSource, public_name, revision
from unecho.engine.scorer import Scorer
from unecho.engine.tokens import Tokens
from unecho.journal import Journal
from unecho.loaded import LoadedModel, opened
from unecho.pages.model_input import MODEL_INPUT
from unecho.progress import Progress
from unecho.runs.graph import Tables
from unecho.runs.record import Circumstances, ModelRecord
from unecho.settings import ModelSettings


class Job[S: ModelSettings, D]:
    folder: Path
    """The run folder, in which the folders that earlier stages wrote are found. Dask workers have none."""
    drafts: Path
    """Where a stage leaves the folders that it writes."""

    def __init__(self, model: LoadedModel, settings: S, data: D) -> None:
        """`data` is the command's input, already read, as plain values and dataclasses."""
        self.model, self.settings, self.data = model, settings, data
        self.journal, self.progress, self.tokens = Journal(), Progress(settings.quiet), self._tokens()
        self.engine.recompute = getattr(settings, "recompute", False)

    @classmethod
    @contextmanager
    def open(cls, model: ModelSource, tokenizer: Any, settings: Any, data: Any) -> Iterator[Self]:
        with opened(model, tokenizer, settings) as loaded:
            yield cls(loaded, settings, data)

    @property
    def engine(self) -> Engine:
        return self.model.engine

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.engine, self.journal, self.progress)

    @property
    def layout(self) -> Layout:
        return self.engine.layout

    @property
    def seed(self) -> int:
        return self.settings.seed

    def say(self, message: str) -> None:
        self.progress.say(message)

    def describe(self) -> ModelRecord:
        return ModelRecord(
            name=public_name(self.model.name),
            revision=revision(self.model.source, self.model.settings),
            revision_name=self.model.settings.revision,
            architecture=self.engine.model.config.model_type,
            fingerprint=self.layout.fingerprint,
            digests=self.model.digests(),
            attention_layers=[site.layer for site in self.layout.sites],
            heads_per_layer=self.layout.heads_per_layer,
            dtype=self.model.dtype,
            device=self.engine.device.type,
            bos_token=self.tokens.text(*self.tokens.bos) or None,
            packs_trees=self.engine.packs_trees,
        )

    def model_input(self) -> Tables:
        """The exact text of a few of the prompts that this stage has encoded."""
        texts = [text.replace("\0", " ") for text in self.tokens.examples]
        return {MODEL_INPUT: pd.DataFrame({"text": texts}, dtype=str)}

    def circumstances(self) -> Circumstances:
        date = self.tokens.date if self.tokens.reads_date else None
        return Circumstances(token_budget=self.engine.budget, date=date)

    def adopt(self, circumstances: Circumstances) -> None:
        self.engine.budget = circumstances.token_budget
        if circumstances.date:
            self.tokens = self._tokens(date=circumstances.date)

    def _tokens(self, **changes: Any) -> Tokens:
        return self.model.tokens(self.settings, **changes)


def signed(model: ModelRecord, **content: Any) -> Edit:
    """An edit that only this model accepts."""
    return Edit(model=model.name, fingerprint=model.fingerprint, **content)
