"""Fold an edit into safetensors files, in place, so that every value it does not touch keeps its bits.

transformers may rename, fuse, split or permute tensors as it loads them. So a block's weights, and the edit's
changes to them, are first put back into their stored form. Each is then found in the files by its values.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from unecho.edits.applying import channel_gains
from unecho.edits.format import Edit
from unecho.engine.layout import Layout, matrix
from unecho.engine.packing import common_length
from unecho.errors import UnechoError, some

_LENGTH_BYTES = 8  # a safetensors file is the length of a JSON header, that header, then the values


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    start: int

    def read(self) -> Tensor:
        with safe_open(self.file, "pt") as tensors:
            return tensors.get_tensor(self.key)

    def overwrite(self, values: Tensor) -> None:
        with self.file.open("r+b") as file:
            file.seek(self.start)
            file.write(values.contiguous().view(torch.uint8).numpy().data)


def stored_tensors(files: Iterable[Path]) -> list[StoredTensor]:
    found = []
    for path in files:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            start = _LENGTH_BYTES + length + entry["data_offsets"][0]
            found.append(StoredTensor(path, key, tuple(entry["shape"]), start))
    return found


def fold_edit(model: Any, layout: Layout, edit: Edit, stored: list[StoredTensor]) -> None:
    """`stored` holds the model's weights, in files that the model was not loaded from."""
    gains, updates = channel_gains(layout, edit), layout.updates(edit)
    require_unshared(model, layout, gains | updates)

    def addend(name: str) -> Tensor:
        return updates[name][1] @ updates[name][0] if name in updates else torch.zeros(())

    for block in _blocks_with(model, layout, gains | updates):
        weights, addends = block.weights(), block.spread(addend)
        factors = block.spread(lambda name: gains.get(name, torch.ones(())))
        for key, weight in weights.items():
            touched = (addends[key] != 0) | (factors[key] != 1)
            for tensor in _find(layout, key, weight, stored) if touched.any() else []:
                old = tensor.read()
                new = ((old + addends[key]) * factors[key]).masked_fill_(factors[key] == 0, 0)
                tensor.overwrite(torch.where(touched, new.to(old.dtype), old))


def require_stored(model: Any, layout: Layout, names: Iterable[str], stored: list[StoredTensor]) -> None:
    """Refuse now what `fold_edit` would refuse of an edit to these linear modules."""
    changing = set(names)
    for block in _blocks_with(model, layout, changing):
        marks = block.spread(lambda name: torch.tensor(name in changing))
        for key, weight in block.weights().items():
            if marks[key].any():
                _find(layout, key, weight, stored)


def require_unshared(model: Any, layout: Layout, names: Iterable[str]) -> None:
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    if shared := [name for name in names if owners[id(layout.linears[name].weight)] > 1]:
        raise UnechoError(
            f"Cannot export {layout.name}: the weights of {some(shared, 3)} are tied to those of other "
            "modules, so a checkpoint cannot hold a change to one alone."
        )


@dataclass(frozen=True)
class _Block:
    """All linear modules of one block, since some may be stored as one tensor."""

    model: Any
    linears: dict[str, Any]
    paths: dict[Any, str]

    def weights(self) -> dict[str, Tensor]:
        return self._stored_form({module: read_weight(module) for module in self.linears.values()})

    def spread(self, values: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """`values` broadcast over each module's (output, input), laid out as `weights` are."""
        spread = {}
        for name, module in self.linears.items():
            each = values(name).cpu().expand(matrix(module).shape)
            spread[module] = each.T if isinstance(module, Conv1D) else each
        return self._stored_form(spread)

    def _stored_form(self, tensors: dict[Any, Tensor]) -> dict[str, Tensor]:
        state = {f"{self.paths[module]}.weight": tensor for module, tensor in tensors.items()}
        return revert_weight_conversion(self.model, state)


def read_weight(module: Any) -> Tensor:
    """On the CPU, also if it is offloaded."""
    with align_module_device(module):
        return module.weight.detach().cpu()


def _blocks_with(model: Any, layout: Layout, names: Iterable[str]) -> Iterator[_Block]:
    paths = {module: path for path, module in model.named_modules()}
    for number in sorted({name.split(".")[0] for name in names}):
        linears = {name: module for name, module in layout.linears.items() if name.split(".")[0] == number}
        yield _Block(model, linears, paths)


def _find(layout: Layout, key: str, weight: Tensor, stored: list[StoredTensor]) -> list[StoredTensor]:
    """Prefixes differ between a file and a model, and a vision tower may share the rest of a name."""

    def likeness(tensor: StoredTensor) -> tuple[int, int]:
        return common_length(tensor.key[::-1], key[::-1]), -len(tensor.key)

    alike = [tensor for tensor in stored if tensor.shape == weight.shape]
    for tensor in sorted(alike, key=likeness, reverse=True):
        if torch.equal(tensor.read().to(weight.dtype), weight):
            return [each for each in alike if each.key == tensor.key]  # two shards may both hold it
    raise UnechoError(
        f"Cannot export {layout.name}: its files do not hold {key} as the model uses it. "
        "Load the model, save it with save_pretrained, and use that folder."
    )
