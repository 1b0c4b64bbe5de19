"""Keep small units of finished work on disk, so that a killed stage loses only seconds."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from unecho.files import write_file

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Journal:
    """Entries are named by the hash of everything that went into them. With no folder, nothing is kept."""

    folder: Path | None = None

    def once(self, inputs: object, work: Callable[[], Arrays]) -> Arrays:
        if self.folder is None:
            return work()
        name = digest(inputs)
        found = self.read(name)
        if found is None:
            found = work()
            self.write(name, found)
        return found

    def read(self, name: str) -> Arrays | None:
        if self.folder is None or not (self.folder / name).exists():
            return None
        return {key: values.copy() for key, values in load((self.folder / name).read_bytes()).items()}

    def write(self, name: str, arrays: Arrays) -> None:
        if self.folder is not None:
            write_file(
                self.folder / name, save({key: np.require(a, requirements="C") for key, a in arrays.items()})
            )


def digest(inputs: object) -> str:
    """A hash of plain Python values. Pass arrays as bytes, since their repr leaves values out."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
