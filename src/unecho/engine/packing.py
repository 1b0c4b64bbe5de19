"""Pack token sequences into rows of prefix trees, so that a shared prefix is computed once.

Sorting the sequences puts each tree in depth-first order. A node then sees exactly the nodes j with
j <= i < ends[j], which is all that the attention mask needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Ids = tuple[int, ...]

# Wider rows share more prefixes but pay more for attention, which is quadratic in the width.
ROW_WIDTH = 128
# The width at which attention costs about as much as everything else in a layer.
_ATTENTION_PARITY = 1000
UNEDITED = -1


class Ask(NamedTuple):
    """How likely is `answer` after `prompt`, under one variant of an intervention?"""

    prompt: Ids
    answer: Ids
    variant: int = 0
    start: int = 0
    """Positions before this one are unedited, so other variants may share them."""

    @property
    def ids(self) -> Ids:
        return self.prompt + self.answer[:-1]


@dataclass(frozen=True, eq=False)
class Batch:
    """One forward pass. The first four tensors are (row, node); a read is one answer token."""

    ids: Tensor
    positions: Tensor
    variants: Tensor
    ends: Tensor | None
    """None where every row is one plain sequence."""
    nodes: Tensor
    """Flat indices of the distinct nodes that are read."""
    reads: Tensor
    """Each read's index into `nodes`."""
    targets: Tensor
    owners: np.ndarray
    """Each read's index into the asks. An ask's reads are adjacent and in order."""
    walked: bool
    """Attention follows `paths`, so it needs no mask and costs no more in a wider row."""

    def path(self, node: int) -> tuple[int, Tensor]:
        """The row of a flat node, and the column of each token of its sequence."""
        row, column = divmod(node, self.ids.shape[1])
        if self.ends is None:
            return row, torch.arange(column + 1, device=self.ids.device)
        return row, (self.ends[row, : column + 1] > column).nonzero()[:, 0]

    def variants_below(self) -> Tensor:
        """For each (row, node), the variant of an ask that passes through it: the next to be read."""
        flat = torch.arange(self.ids.numel(), device=self.ids.device)
        next_read = self.nodes[torch.searchsorted(self.nodes, flat).clamp(max=len(self.nodes) - 1)]
        return self.variants.flatten()[next_read].view_as(self.ids)

    def paths(self) -> Tensor:
        """(row, 1, node, position): the flat index of each ancestor, and -1 past the node's own position."""
        own = self.positions.flatten()
        positions, nodes = torch.arange(int(own.max()) + 1)[:, None], torch.arange(len(own))
        # In depth-first order, a node's ancestor at a position is the latest node to have held it.
        latest = torch.where(own == positions, nodes, 0).cummax(1).values.masked_fill_(own < positions, -1)
        return latest.T.contiguous().view(len(self.ids), 1, -1, len(positions))

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        if self.ends is None:
            return None
        node = torch.arange(self.ends.shape[1], device=self.ends.device)
        sees = (node[None, :] <= node[:, None]) & (node[:, None] < self.ends[:, None, :])
        # Eager attention adds the mask to its scores, so a boolean one would be wrong.
        return torch.full_like(sees, torch.finfo(dtype).min, dtype=dtype).masked_fill_(sees, 0)[:, None]


class _Entry(NamedTuple):
    ask: int
    length: int
    shared: int
    """Leading tokens in common with the entry before."""


@dataclass
class _Row:
    entries: list[_Entry] = field(default_factory=list)
    size: int = 0


def pack(
    asks: Sequence[Ask],
    chosen: Sequence[int],
    *,
    budget: int,
    tree_width: int,
    walked: bool,
    device: torch.device,
) -> Iterator[Batch]:
    """Batches of at most `budget` nodes for the chosen asks. No masked row branches past `tree_width`."""
    entries = _sorted_entries(asks, chosen)
    if walked:
        yield from (_batch(asks, [row], device, walked) for row in _fill_rows(entries, budget, budget))
        return
    one_pass = sum(entry.length - entry.shared for entry in entries) <= budget
    # A GPU runs the padding in less time than Python takes to avoid it.
    evened = one_pass and device.type == "cpu"
    rows = _least_padded(entries, tree_width) if evened else _fill_rows(entries, ROW_WIDTH, tree_width)
    rows.sort(key=lambda row: -row.size)
    while rows:
        fitting = rows[: max(1, budget // rows[0].size)]
        group = [row for row in fitting if one_pass or 2 * row.size >= rows[0].size]
        del rows[: len(group)]
        yield _batch(asks, group, device, walked)


def _sorted_entries(asks: Sequence[Ask], chosen: Sequence[int]) -> list[_Entry]:
    def key(ask: Ask) -> Ids:
        # A negative marker cannot be a token, so variants part ways exactly where they start.
        ids = ask.ids
        return (*ids[: ask.start], -1 - ask.variant, *ids[ask.start :])

    entries = []
    previous: Ids = ()
    for current, index in sorted((key(asks[index]), index) for index in chosen):
        common = common_length(previous, current)
        entries.append(_Entry(index, len(current) - 1, common - (common > asks[index].start)))
        previous = current
    return entries


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def _fill_rows(entries: list[_Entry], width: int, tree_width: int) -> list[_Row]:
    rows = [_Row()]
    for entry in entries:
        row, new = rows[-1], entry.length - entry.shared
        # A long shared context is worth a wider row than usual.
        room = min(tree_width, max(width, 2 * entry.shared if entry.shared > width // 2 else 0))
        if new and entry.shared != row.size and row.size + new > room:
            row, new = _Row(), entry.length
            rows.append(row)
            entry = entry._replace(shared=0)
        row.entries.append(entry)
        row.size += new
    return rows


def _least_padded(entries: list[_Entry], tree_width: int) -> list[_Row]:
    """Rows for a single pass, where each is padded to the widest."""
    layouts = [_fill_rows(entries, width, tree_width) for width in range(32, ROW_WIDTH + 1, 8)]
    evened = [rows for rows in map(_paired, layouts) if max(row.size for row in rows) <= tree_width]
    return min(layouts + evened, key=_padded_cost)


def _paired(rows: list[_Row]) -> list[_Row]:
    """Join the narrowest row to the widest, and so on inwards."""
    rows = sorted(rows + [_Row()] * (len(rows) % 2), key=lambda row: row.size)
    pairs = zip(rows[: len(rows) // 2], reversed(rows), strict=False)
    return [_Row(narrow.entries + wide.entries, narrow.size + wide.size) for narrow, wide in pairs]


def _padded_cost(rows: list[_Row]) -> float:
    width = max(row.size for row in rows)
    return len(rows) * width * (1 + width / _ATTENTION_PARITY)


def _batch(asks: Sequence[Ask], rows: list[_Row], device: torch.device, walked: bool) -> Batch:
    width = rows[0].size
    grid = np.zeros((4, len(rows), width), dtype=np.int64)
    grid[2], grid[3] = UNEDITED, np.arange(1, width + 1)  # padding sees only itself
    reads: list[int] = []
    for number, row in enumerate(rows):
        columns, read = _lay_out(asks, row)
        grid[:, number, : row.size] = columns
        reads += [number * width + node for node in read]
    packed = [entry.ask for row in rows for entry in row.entries]
    owners = np.repeat(packed, [len(asks[ask].answer) for ask in packed])
    targets = [token for ask in packed for token in asks[ask].answer]
    plain = all(grid[1, number, row.size - 1] == row.size - 1 for number, row in enumerate(rows))
    ids, positions, variants, ends = torch.from_numpy(grid).to(device)
    nodes, inverse = np.unique(reads, return_inverse=True)
    distinct, places, tokens = (torch.as_tensor(each, device=device) for each in (nodes, inverse, targets))
    return Batch(ids, positions, variants, None if plain else ends, distinct, places, tokens, owners, walked)


def _lay_out(asks: Sequence[Ask], row: _Row) -> tuple[list[list[int]], list[int]]:
    """A row's ids, positions, variants and subtree ends, and the nodes that its asks read."""
    ids: list[int] = []
    positions: list[int] = []
    variants: list[int] = []
    ends = [row.size] * row.size
    path: list[int] = []
    reads: list[int] = []
    for index, length, shared in row.entries:
        ask = asks[index]
        if length > shared:
            for node in path[shared:]:
                ends[node] = len(ids)
            path[shared:] = range(len(ids), len(ids) + length - shared)
            ids += ask.ids[shared:]
            positions += range(shared, length)
            variants += [ask.variant if place >= ask.start else UNEDITED for place in range(shared, length)]
        reads += path[length - len(ask.answer) : length]
    return [ids, positions, variants, ends], reads
