"""run.json: all that decides a run's results, and what each of its stages saved."""

import dataclasses
import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from unecho.edits.format import Fingerprint, read_versioned
from unecho.errors import UnechoError

FORMAT_VERSION = 2
_DECIDING = ("unecho", "torch", "transformers", "tokenizers")
_LIBRARIES = (*_DECIDING, "numpy", "pandas", "scipy", "statsmodels")
# By command, what older runs did where there is now an option. Asking otherwise is then another run.
_BEFORE_OPTIONS: dict[str, dict[str, object]] = {
    "audit": {"one_token": True, "method": "paper"},
    "search": {"one_token": True, "method": "paper"},
    "study": {"one_token": True},
}


class ModelRecord(BaseModel):
    name: str
    revision: str | None
    revision_name: str | None = None
    """The branch or tag that was asked for, such as step1000. No part of the run's identity."""
    architecture: str
    fingerprint: Fingerprint
    """Recognises the model in any dtype, for edits."""
    digests: dict[str, str] = {}
    """Exact hashes of the weights, configuration, tokenizer and chat template. Format 1 has none."""
    attention_layers: list[int]
    heads_per_layer: int
    dtype: str
    device: str
    bos_token: str | None
    packs_trees: bool

    @property
    def head_count(self) -> int:
        return len(self.attention_layers) * self.heads_per_layer


class Circumstances(BaseModel):
    """What the first attempt at a run took from its surroundings. Later attempts use the same."""

    token_budget: int
    """Follows from the free memory, and decides the shapes of batches."""
    date: str | None
    """The day that the chat template saw, if it asked."""


class StageRecord(BaseModel):
    seconds: float = 0.0
    tables: dict[str, dict[str, Literal["str", "int", "float", "bool"]]] = {}
    """The type of each column, by table, so that text such as 007 comes back as text."""
    files: dict[str, str] = {}
    """The SHA-256 of all that the stage saved, by its path in the run folder. Format 1 has none."""
    skipped: str | None = None


class Record(BaseModel):
    format_version: Literal[1, 2] = 2
    command: str
    model: ModelRecord
    settings: dict[str, Any]
    data_hash: str
    circumstances: Circumstances | None = None
    versions: dict[str, str] = Field(default_factory=lambda: {name: version(name) for name in _LIBRARIES})
    stages: dict[str, StageRecord] = {}
    finished: bool = False

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            record = cls.model_validate(read_versioned(path, FORMAT_VERSION))
        except ValidationError as error:
            raise UnechoError(f"{path} is damaged at {error.errors()[0]['loc']}.") from None
        for name, value in _BEFORE_OPTIONS.get(record.command, {}).items():
            record.settings.setdefault(name, value)
        return record

    def differences(self, other: "Record") -> list[str]:
        """Why `other` is not this run."""
        if self.command != other.command:
            return [f"the command {self.command}, not {other.command}"]
        if self.format_version != other.format_version:  # the older record cannot show that they are alike
            return self.other_software(other) or [f"format version {self.format_version}"]
        if self.model.dtype != other.model.dtype:  # the weights then differ too, through rounding alone
            return [f"dtype {self.model.dtype}, not {other.model.dtype}"]
        parts = [part for part, each in other.model.digests.items() if self.model.digests.get(part) != each]
        found = _changed(self._terms(), other._terms())
        found += [f"the {' and '.join(parts)} of another {self.model.name}"] * bool(parts)
        return found or ["other data"] * (self.data_hash != other.data_hash)

    def other_software(self, other: "Record") -> list[str]:
        """Why new results of `other` must not join those of this run."""
        return _changed(self.versions, {name: other.versions[name] for name in _DECIDING})

    def _terms(self) -> dict[str, Any]:
        return {"device": self.model.device, "prefix trees": self.model.packs_trees, **self.settings}


def _changed(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [f"{name} {saved[name]}, not {new}" for name, new in wanted.items() if saved.get(name, new) != new]


def content_hash(data: object) -> str:
    """A hash of values alone, so that renaming a class or a field changes no run's identity."""
    return hashlib.sha256(json.dumps(data, default=_values).encode()).hexdigest()[:32]


def _values(data: Any) -> Any:
    if isinstance(data, BaseModel):
        return data.model_dump(mode="json", exclude_none=True)
    # A field that is left out of the repr says where the data came from, and not what it is.
    return [getattr(data, field.name) for field in dataclasses.fields(data) if field.repr]
