"""Run long sequences in sorted order, each from the point where it leaves the one before it.

Under a tree's mask, attention costs the square of the whole row. Here a pass is one row without padding,
and attention is computed branch by branch, on the keys and values of the branch's path.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from unecho.engine.cpu import is_rounded
from unecho.engine.cpu.walking import WALKING
from unecho.engine.engine import Engine
from unecho.engine.packing import Ask, Batch, common_length

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Any]]
"""From a query, key, value and mask to outputs as (row, node, head, channel)."""
Attend = Callable[[Any, Attention, Tensor, Tensor, Tensor], Tensor]
"""Stands in for a module's attention. Its query, key and value are (1, head, node, channel)."""

_NAME = "unecho_depth_first"
_CURRENT: ContextVar[tuple[Attend, str]] = ContextVar(_NAME)
_PLACEHOLDER = (1, 1, 1, 1)
_HARMLESS_TENSORS = {"position_ids", "cache_position", "s_aux"}  # the last is each head's sink
# Under a mask no kernel skips later keys, so queries go in blocks, each with only the keys that it can see.
_QUERIES_ON_CPU, _QUERIES_ON_GPU = 192, 1024
_MOST_UNFUSED_KEYS = 1536  # unfused, a backward pass keeps every attention weight


class Branch(NamedTuple):
    ask: int
    start: int
    """The first position that the branch runs. The keys and values before it are those of the last branch."""
    stop: int


class OneRow(Batch):
    """A pass of one row, which can run only within `attending`."""

    def mask(self, dtype: torch.dtype) -> Tensor:
        """Any mask of four axes keeps the model from making its own."""
        return self.ids.new_zeros(_PLACEHOLDER, dtype=dtype)


def one_row(asks: Sequence[Ask], branches: list[Branch], device: torch.device) -> OneRow:
    """Each branch is read at its last nodes, one for each token of its answer."""
    columns: list[tuple[int, int, int]] = []
    reads: list[tuple[int, int]] = []
    owners: list[int] = []
    for index, start, stop in branches:
        ask = asks[index]
        columns += [(token, at, ask.variant) for at, token in enumerate(ask.ids[start:stop], start)]
        reads += enumerate(ask.answer, len(columns) - len(ask.answer))
        owners += [index] * len(ask.answer)
    ids, positions, variants = torch.tensor(columns).T.contiguous().to(device)[:, None]
    nodes, targets = torch.tensor(reads).T.contiguous().to(device)
    order = torch.arange(len(reads), device=device)
    return OneRow(ids, positions, variants, None, nodes, order, targets, np.array(owners), False)


def widest_pass(engine: Engine) -> int:
    """Within the model's reach, since Llama 4 scales its queries by their place in the row."""
    return min(engine.budget, engine.limits.reach)


class DepthFirst:
    """Holds the keys and values of the latest sequence, by attention module."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._branches: list[Branch] = []
        self._path: dict[Any, tuple[Tensor, Tensor]] = {}
        self.keep: Callable[[Any, int, Tensor, Tensor], None] | None = None
        """Is given each module's keys and values for the whole of each ask."""

    def batches(
        self, asks: Sequence[Ask], after: Ask | None = None, *, apart: bool = False
    ) -> Iterator[OneRow]:
        """Run each before taking the next. `after` is the ask that this object ran last.

        Passes that are `apart` share nothing, since a gradient reaches a prefix only within its pass.
        """
        self._branches, size, width = [], 0, widest_pass(self._engine)
        if apart:  # room for branches, even after the longest prefix
            width = min(width + max(len(ask.ids) for ask in asks), self._engine.limits.reach)
        for index in sorted(range(len(asks)), key=lambda index: (asks[index].variant, asks[index].ids)):
            ask = asks[index]
            # The prompt's last token is always run, since it is read.
            start = common_length(after.ids, ask.prompt[:-1]) if after and after.variant == ask.variant else 0
            branch, after = Branch(index, start, len(ask.ids)), ask
            if size and size + branch.stop - start > width:
                yield one_row(asks, self._branches, self._engine.device)
                self._branches, size = [], 0
                branch = branch._replace(start=0) if apart else branch
            self._branches.append(branch)
            size += branch.stop - branch.start
        if size:
            yield one_row(asks, self._branches, self._engine.device)

    def attend(self, module: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = [stop - start for _, start, stop in self._branches]
        outputs: list[Tensor] = []
        parts = (each.split(sizes, 2) for each in (query, key, value))
        for (ask, start, _), queries, keys, values in zip(self._branches, *parts, strict=True):
            if start:
                keys = torch.cat([self._path[module][0][:, :, :start], keys], 2)
                values = torch.cat([self._path[module][1][:, :, :start], values], 2)
            self._path[module] = keys, values
            outputs += _causal(attention, queries, keys, values)
            if self.keep:
                self.keep(module, ask, keys, values)
        return torch.cat(outputs, 1)


def _causal(attention: Attention, queries: Tensor, keys: Tensor, values: Tensor) -> Iterator[Tensor]:
    """The queries are those of the last positions."""
    stop = keys.shape[2] - queries.shape[2]
    for block in queries.split(_QUERIES_ON_CPU if queries.is_cpu else _QUERIES_ON_GPU, 2):
        start, stop = stop, stop + block.shape[2]
        mask = block.new_full((1, 1, stop - start, stop), torch.finfo(block.dtype).min).triu_(start + 1)
        yield attention(block, keys[:, :, :stop], values[:, :, :stop], mask)[0]


@contextmanager
def attending(engine: Engine, attend: Attend) -> Iterator[None]:
    config = engine.model.config.get_text_config()
    own = config._attn_implementation
    token, config._attn_implementation = _CURRENT.set((attend, own)), _NAME
    try:
        yield
    finally:
        config._attn_implementation = own
        _CURRENT.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    tensors = {name for name, option in options.items() if isinstance(option, Tensor)}
    if attention_mask.shape != _PLACEHOLDER or tensors - _HARMLESS_TENSORS:
        raise ValueError("this attention depends on more than its queries, keys and values")
    attend, implementation = _CURRENT.get()
    if query.is_cpu and is_rounded():  # once, and not each time that a key is read
        query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
    if implementation in ("sdpa", WALKING):
        attention = partial(_grouped_attention, scale=options.get("scaling"))
    else:  # the architecture's own function knows about its soft-cap and its sinks
        attention = partial(sys.modules[type(module).__module__].eager_attention_forward, module, **options)
    return attend(module, attention, query, key, value), None


def _grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> tuple[Tensor, None]:
    """Heads that share a key head act as further queries to it. transformers would copy the keys for each."""
    joined = query.reshape(*key.shape[:2], -1, query.shape[3])
    if query.is_cpu and is_rounded() and len(key) == 1 and key.shape[2] <= _MOST_UNFUSED_KEYS:
        outputs = _rounded_attention(joined * (scale or query.shape[3] ** -0.5), key, value, mask)
    else:
        masks = mask.repeat(1, 1, query.shape[1] // key.shape[1], 1)
        outputs = torch.nn.functional.scaled_dot_product_attention(joined, key, value, masks, scale=scale)
    return outputs.reshape(*query.shape[:3], -1).transpose(1, 2), None


def _rounded_attention(joined: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Torch's fused kernel gains nothing from bfloat16 on a CPU. Two plain products do, on one long row."""
    scores = (joined @ key.mT).unflatten(2, (-1, mask.shape[2]))
    weights = (scores + mask.to(scores.dtype)[:, :, None]).softmax(-1)
    return weights.flatten(2, 3) @ value


AttentionInterface.register(_NAME, _attend)


class Reach(NamedTuple):
    longest: int = 0
    """The longest sequence that may run depth first: none, on some models."""
    token_bytes: int = 0
    """The size of one token's keys and values."""


def depth_first_reach(engine: Engine) -> Reach:
    """A model qualifies if it takes trees, and each of its layers hands plain attention to us once."""
    if not engine.packs_trees:
        return Reach()
    calls = []

    def attend(module: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        calls.append((module, key.nbytes + value.nbytes))
        return next(_causal(attention, query, key, value))

    try:
        with attending(engine, attend), torch.no_grad():
            engine.logits(one_row([Ask((3, 4), (0,))], [Branch(0, 0, 2)], engine.device))
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError, IndexError):
        return Reach()
    if not len(calls) == len(dict(calls)) == len(engine.layout.blocks):
        return Reach()
    return Reach(min(engine.limits.reach, engine.limits.rope_switch), sum(dict(calls).values()) // 2)
