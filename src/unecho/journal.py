"""Keep small units of finished work on disk, so that a killed stage loses only seconds."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from unecho.files import write_file
from unecho.progress import Progress

Arrays = dict[str, np.ndarray]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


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

    def each_chunk[C](
        self,
        progress: Progress,
        chunks: Sequence[C],
        key: Callable[[C], object],
        work: Callable[[C], Arrays],
        size: Callable[[C], int],
    ) -> Iterator[Arrays]:
        """Each chunk's arrays, from the entry named by its `key` or else from `work`, under one bar."""
        with progress.bar(sum(map(size, chunks))) as advance:
            for chunk in chunks:
                yield self.once(key(chunk), partial(work, chunk))
                advance(size(chunk))

    def read(self, name: str) -> Arrays | None:
        """None for an entry that is missing or damaged, so that its work is done again."""
        if self.folder is None or not (self.folder / name).exists():
            return None
        entry = (self.folder / name).read_bytes()
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(content).digest():
            return None
        return {key: values.copy() for key, values in load(content).items()}

    def write(self, name: str, arrays: Arrays) -> None:
        if self.folder is not None:
            content = save({key: np.require(values, requirements="C") for key, values in arrays.items()})
            write_file(self.folder / name, hashlib.sha256(content).digest() + content)


def digest(inputs: object) -> str:
    """A hash of plain Python values. Pass arrays as bytes, since their repr leaves values out."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
