"""Greedy decoding of many prompts at once: they are read depth first, and then continued side by side."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor

from unecho.edits.format import Edit
from unecho.engine.depth_first import Attention, Branch, DepthFirst, attending, one_row, widest_pass
from unecho.engine.engine import Engine, Gating
from unecho.engine.limits import node_bytes
from unecho.engine.packing import Ask, Batch, Ids, common_length
from unecho.engine.passes import require_finite

# The most keys and values to hold, in token budgets: on a CPU, those of about 60 prompts of 500 tokens.
_MOST_BUDGETS = 32
_LONGEST_DRAFT = 4  # longer drafts save few passes, and pad every row's attention


class Decoder:
    """An ask's answer is a blank that is as long as its reply may be."""

    def __init__(self, engine: Engine, edit: Edit, stops: Collection[int], token_bytes: int) -> None:
        self._engine, self._stops = engine, stops
        self._gating = Gating(engine.layout.gains(edit)[None], engine.device)
        self._updates = engine.placed(engine.layout.updates(edit))
        # Half the memory that the token budget stands for. A run records that budget, so its batches repeat.
        fitting = node_bytes(engine.model, engine.layout) // (2 * token_bytes)
        self._budgets = max(1, min(_MOST_BUDGETS, fitting))

    @torch.no_grad()
    def write(self, asks: Sequence[Ask]) -> list[Ids]:
        """Replies with their stop tokens, to asks that are sorted."""
        return self._engine.fitting_memory(lambda: list(self._write(asks)))

    def _write(self, asks: Sequence[Ask]) -> Iterator[Ids]:
        reader, last = DepthFirst(self._engine), None
        for group in _groups(asks, self._budgets * self._engine.budget, widest_pass(self._engine)):
            prompts = [Ask(ask.prompt, (0,)) for ask in group]
            cache = _Cache(len(group), max(len(ask.ids) for ask in group))
            reader.keep = cache.fill
            with attending(self._engine, reader.attend):
                first = [token for batch in reader.batches(prompts, last) for token in self._next(batch)]
            last = prompts[-1]
            with attending(self._engine, cache.attend):
                written = self._continue(group, first, cache)
            yield from written

    def _continue(self, group: list[Ask], first: list[int], cache: "_Cache") -> list[Ids]:
        written: list[Ids] = [(token,) for token in first]
        rows = list(range(len(group)))  # the ask in each row of the cache
        while True:
            left = [
                0 if written[n][-1] in self._stops else len(group[n].answer) - len(written[n]) for n in rows
            ]
            origins = cache.keep_only([count > 0 for count in left])
            rows = [rows[row] for row in origins]
            if not rows:
                return written
            texts = [group[n].prompt + written[n] for n in rows]
            for n, tokens in zip(rows, self._step(texts, [left[row] for row in origins], cache), strict=True):
                written[n] += tokens

    def _step(self, texts: list[Ids], left: list[int], cache: "_Cache") -> Iterator[Ids]:
        """Each text's next token, and one more for each token of its draft that the model agrees with."""
        share = widest_pass(self._engine) // len(texts)
        drafts = [_draft(text)[: min(most, share) - 1] for text, most in zip(texts, left, strict=True)]
        asks = [Ask(text, (*draft, 0)) for text, draft in zip(texts, drafts, strict=True)]
        tips = [Branch(row, len(ask.prompt) - 1, len(ask.ids)) for row, ask in enumerate(asks)]
        cache.prepare(tips, self._engine.device, self._engine.model.dtype)
        chosen = iter(self._next(one_row(asks, tips, self._engine.device)))
        for draft in drafts:
            tokens = tuple(islice(chosen, len(draft) + 1))
            agreed = common_length(list(takewhile(lambda token: token not in self._stops, draft)), tokens)
            yield tokens[: agreed + 1]

    def _next(self, batch: Batch) -> list[int]:
        best = self._engine.logits(batch, self._gating, self._updates, whole_vocabulary=True).max(-1)
        require_finite(self._engine, best.values.cpu().numpy())
        return best.indices.tolist()


class _Cache:
    """Keys and values as (row, head, position, channel), allocated once and written in place."""

    def __init__(self, rows: int, length: int) -> None:
        self._rows, self._length = rows, length
        self._stores: dict[Any, list[Tensor]] = {}

    def fill(self, module: Any, row: int, *states: Tensor) -> None:
        if module not in self._stores:
            self._stores[module] = [
                each.new_zeros(self._rows, each.shape[1], self._length, each.shape[3]) for each in states
            ]
        for store, each in zip(self._stores[module], states, strict=True):
            store[row, :, : each.shape[2]] = each[0]

    def keep_only(self, wanted: list[bool]) -> list[int]:
        """Move the last wanted rows into the gaps. Returns where each row that is left came from."""
        origins = list(range(sum(wanted)))
        gaps = [row for row in origins if not wanted[row]]
        late = [row for row in range(len(origins), len(wanted)) if wanted[row]]
        for gap, row in zip(gaps, late, strict=True):
            origins[gap] = row
        if gaps:
            stores = [store for pair in self._stores.values() for store in pair]
            moves = torch.tensor([gaps, late], device=stores[0].device)
            for store in stores:
                to, source = moves.to(store.device)
                store[to] = store[source]
        return origins

    def prepare(self, tips: list[Branch], device: torch.device, dtype: torch.dtype) -> None:
        """For a step that runs these positions of each row. Attention alone pads them to the same number."""
        places = [(row, at, at - start) for row, start, stop in tips for at in range(start, stop)]
        self._places = torch.tensor(places, device=device).T.contiguous()
        starts = torch.tensor([tip.start for tip in tips], device=device)
        positions = starts[:, None] + torch.arange(max(tip.stop - tip.start for tip in tips), device=device)
        hidden = torch.arange(max(tip.stop for tip in tips), device=device) > positions[:, None, :, None]
        self._mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

    def attend(self, module: Any, attention: Attention, query: Tensor, *states: Tensor) -> Tensor:
        (rows, positions, offsets), mask = self._places.to(query.device), self._mask.to(query.device)
        keys, values = (store[: len(mask), :, : mask.shape[3]] for store in self._stores[module])
        for store, each in zip((keys, values), states, strict=True):
            store[rows, :, positions] = each[0].transpose(0, 1)
        queries = query.new_zeros(len(mask), query.shape[1], mask.shape[2], query.shape[3])
        queries[rows, :, offsets] = query[0].transpose(0, 1)
        return attention(queries, keys, values, mask)[0][rows, offsets][None]


def _draft(ids: Ids) -> Ids:
    """Replies copy: guess that what followed the last few tokens before follows them again.

    A longer match is likelier to go on, so the guess is as long as the match.
    """
    text = "".join(map(chr, ids))  # for its quick search
    for length in range(min(_LONGEST_DRAFT, len(ids)), 1, -1):
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            return ids[start + length : start + 2 * length]
    return ()


def _groups(asks: Sequence[Ask], tokens: int, rows: int) -> Iterator[list[Ask]]:
    """Runs of neighbours that fit in a cache of `tokens` and `rows`, when each is padded to the longest."""
    group: list[Ask] = []
    longest = 0
    for ask in asks:
        if len(group) >= max(1, min(rows, tokens // max(longest, len(ask.ids)))):
            yield group
            group, longest = [], 0
        group.append(ask)
        longest = max(longest, len(ask.ids))
    if group:
        yield group
