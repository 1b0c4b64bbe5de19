"""An edit: heads to ablate, or gains on their outputs. Saved as JSON."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, ValidationError, model_validator

from unecho.errors import UnechoError, excerpt, first_line
from unecho.files import write_file
from unecho.heads import head_names

FORMAT_VERSION = 1


class Fingerprint(BaseModel):
    """Recognises a model's weights in any dtype: rounding keeps signs, and barely moves mean sizes."""

    signs: str
    sizes: list[float]

    def matches(self, other: "Fingerprint") -> bool:
        pairs = zip(self.sizes, other.sizes, strict=False)
        return self.signs == other.signs and all(math.isclose(a, b, rel_tol=1e-3) for a, b in pairs)


class Edit(BaseModel, extra="forbid"):
    format_version: Literal[1] = 1
    model: str | None = None
    fingerprint: Fingerprint | None = None
    heads: list[str] = []
    """The heads to ablate, best first."""
    measured: list[str] = []
    """The verdict of the run that made the edit, for the model card."""
    gains: list[list[list[FiniteFloat]]] | None = None
    """By layer with attention, head, and channel (or one value for the head)."""

    @model_validator(mode="after")
    def _tidy(self) -> "Edit":
        if self.gains is not None and (self.heads or self.fingerprint is None):
            raise ValueError("an edit with gains needs its model's fingerprint, and lists no heads")
        self.heads = head_names(self.heads)
        return self

    def save(self, path: Path) -> None:
        write_file(path, self.model_dump_json(indent=None if self.gains else 2, exclude_none=True))


NO_EDIT = Edit()
EditSource = Edit | str | Path | Iterable[str]


def ablation(heads: Iterable[str]) -> Edit:
    return Edit(heads=list(heads))


def read_edit(source: EditSource) -> Edit:
    """An edit from a comma list of heads, a sequence of heads, or the path of a saved edit."""
    if isinstance(source, Edit):
        return source
    if not isinstance(source, str | Path):
        return ablation(head_names(source))
    try:
        heads = head_names(str(source))
    except UnechoError:
        heads = []
    if heads:
        return ablation(heads)
    if not Path(source).is_file():
        raise UnechoError(
            f"The edit {excerpt(str(source), 200)} is neither a file nor a list of heads such as L5H1,L6H9."
        )
    try:
        return Edit.model_validate(read_versioned(Path(source), FORMAT_VERSION))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UnechoError(f"{source} is not an unecho edit: {problem['loc']}: {problem['msg']}.") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of unecho's JSON files, unless a later release wrote it."""
    try:
        content = json.loads(path.read_bytes())
        later = content["format_version"] > newest
    except (ValueError, KeyError, TypeError) as error:
        reason = first_line(error) if isinstance(error, ValueError) else "it has no format_version"
        raise UnechoError(f"{path} is not a file that unecho saved: {reason}.") from None
    if later:
        raise UnechoError(f"{path} has format version {content['format_version']}. Upgrade unecho to open it.")
    return content
