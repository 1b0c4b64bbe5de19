"""Where the heads that read passages attend while the model writes its reply.

A reply's tokens tell the model only that it was wrong. Attention also tells it where it should have looked.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from unecho.engine.depth_first import Attention, DepthFirst, OneRow, attending
from unecho.engine.engine import Engine
from unecho.engine.packing import Ask
from unecho.studies.repair.answers.examples import Example

Heads = Mapping[Any, Tensor]
"""Head numbers by attention module."""
READING_SHARE = 0.05
"""Of all heads."""


class Watcher:
    """Runs asks depth first, and keeps the attention scores of `heads`, by default all, at each read."""

    def __init__(self, engine: Engine, heads: Heads | None = None) -> None:
        self._engine, self._heads, self._reader = engine, heads, DepthFirst(engine)
        self._reader.keep = self._keep
        self._queries = torch.empty(0)
        self.scores: dict[int, dict[Any, Tensor]] = {}
        """Of the latest pass, by ask and module: (head, token of the reply, position)."""

    def batches(self, asks: Sequence[Ask]) -> Iterator[OneRow]:
        for batch in self._reader.batches(asks, apart=True):
            self._batch, self.scores = batch, {}
            yield batch

    @contextmanager
    def watching(self) -> Iterator[None]:
        with attending(self._engine, self._attend):
            yield

    def _attend(self, module: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._queries = query[0]
        return self._reader.attend(module, attention, query, key, value)

    def _keep(self, module: Any, ask: int, keys: Tensor, _values: Tensor) -> None:
        count, _, width = self._queries.shape
        heads = torch.arange(count) if self._heads is None else self._heads.get(module)
        if heads is None:
            return
        nodes = self._batch.nodes[torch.from_numpy(self._batch.owners == ask)]
        queries = self._queries[:, nodes.to(keys.device)][heads] * (
            getattr(module, "scaling", None) or width**-0.5
        )
        scores = queries @ keys[0, heads // (count // keys.shape[1])].mT
        self.scores.setdefault(ask, {})[module] = scores.float().to(self._engine.device)


@torch.no_grad()
def reading_heads(engine: Engine, examples: Sequence[Example]) -> Heads:
    """Those that attend most to the answer in its evidence, just as the model begins to write it."""
    usable = [each for each in examples if each.answer and each.source]
    watcher, totals = Watcher(engine), dict[Any, Tensor]()
    with watcher.watching():
        for batch in watcher.batches([each.ask for each in usable]) if usable else ():
            engine.logits(batch)
            for ask, by_module in watcher.scores.items():
                for module, scores in by_module.items():
                    totals[module] = totals.get(module, 0) + _weight_on_source(scores, usable[ask])
    if not totals:
        return {}
    every = torch.cat(list(totals.values()))
    bar = every.topk(max(1, round(READING_SHARE * len(every)))).values[-1]
    return {module: (own >= bar).nonzero()[:, 0].cpu() for module, own in totals.items() if own.max() >= bar}


def _weight_on_source(scores: Tensor, example: Example) -> Tensor:
    first = example.answer.start
    weights = scores[:, first, : len(example.ask.prompt) + first].softmax(-1)
    return weights[:, example.source.start : example.source.stop].sum(-1)


def straying(scores: Mapping[Any, Tensor], example: Example) -> Tensor:
    """For each token of the reply: minus the log of the evidence's share of the attention on the passages."""
    joined = torch.cat(list(scores.values()))
    on_passages, on_evidence = (
        joined[..., part.start : part.stop].logsumexp(-1) for part in (example.passages, example.evidence)
    )
    return (on_passages - on_evidence).mean(0)
