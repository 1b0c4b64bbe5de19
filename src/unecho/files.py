"""Write files whole or not at all, and tables that stay text in a spreadsheet."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unecho.errors import UnechoError

if TYPE_CHECKING:
    import pandas as pd

PARTIAL = ".unecho-partial"
# What a spreadsheet would run. Leading apostrophes match too, so that the guard can be undone exactly.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)'*[\s]*[=+\-@]|'*[\t\r]")


def write_file(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, so that a crash or a full disk never leaves half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_new(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise UnechoError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and not overwrite:
        raise UnechoError(f"{path} already exists. Choose another name, or pass --overwrite.")


def column_kinds(table: "pd.DataFrame") -> dict[str, str]:
    kinds = {"b": "bool", "i": "int", "u": "int", "f": "float"}
    return {str(name): kinds.get(dtype.kind, "str") for name, dtype in table.dtypes.items()}


def write_table(path: Path, table: "pd.DataFrame") -> None:
    def guard(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = {name: table[name].map(guard) for name, kind in column_kinds(table).items() if kind == "str"}
    # With this line ending, a cell that holds a lone carriage return is quoted too.
    write_file(path, table.assign(**texts).rename(columns=guard).to_csv(index=False, lineterminator="\r\n"))


def read_saved_table(path: Path, kinds: Mapping[str, str]) -> "pd.DataFrame":
    import pandas as pd

    def unguard(cell: str) -> str:
        return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

    empty = {name: [""] for name, kind in kinds.items() if kind == "float"}
    table = pd.read_csv(
        path,
        header=0,
        names=list(kinds),
        dtype=dict(kinds),
        keep_default_na=False,
        na_values=empty,
        skip_blank_lines=False,
    )
    texts = [name for name, kind in kinds.items() if kind == "str"]
    return table.assign(**{name: table[name].map(unguard).astype(str) for name in texts})


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a draft that becomes the new folder `path` only if the block ends well."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UnechoError(f"{path} already exists. Choose a new folder.")
    draft = path.resolve().with_name(f".{path.resolve().name}.{os.getpid()}{PARTIAL}")
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(path.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)
