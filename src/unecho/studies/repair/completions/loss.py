"""What a repair is asked to predict at each step, and its loss.

Where the context holds the answer, the model learns to give it. Where it does not, the model learns one
corrected prediction after two contexts with different answers, so that it neither copies nor shuns them.
On ordinary text it learns its original prediction unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unecho.engine.engine import Engine, Gating
from unecho.engine.packing import Ask, Batch
from unecho.engine.tokens import Tokens
from unecho.studies.repair.adjustment import Adjustment
from unecho.studies.repair.completions.correction import corrected
from unecho.studies.repair.completions.examples import Example


class LossWeight(NamedTuple):
    weight: float
    gold: float
    """The share of the target that goes to the gold answer. The rest is the original prediction."""
    copying: float = 0.0
    """The weight of the distractors' lead over the best other token."""
    shunning: float = 0.0
    """The weight of the best other token's lead over a gold answer that the context shows."""


LOSS_WEIGHTS = {
    "read": LossWeight(1.5, 1.0, copying=2.0),
    "known": LossWeight(1.0, 0.2, copying=2.0, shunning=4.0),
    "clean": LossWeight(2.0, 0.1),
    "unknown": LossWeight(1.0, 0.0, copying=1.5),
    "passage": LossWeight(0.3, 0.5),
    "own": LossWeight(1.0, 1.0, copying=2.0),
}
KEEP_WEIGHT = 24.0
_PAIRED = ("known", "unknown")


@dataclass(frozen=True)
class Targets:
    """One step's asks. Each tensor has a row for every token of their answers."""

    asks: list[Ask]
    weights: Tensor
    """Of the whole row, of copying and of shunning."""
    wanted: Tensor
    """Probabilities."""
    wrong: Tensor
    """Marks the first tokens of the distractors."""

    @classmethod
    def of(cls, engine: Engine, tokens: Tokens, examples: list[Example], texts: list[Ask]) -> "Targets":
        asks = _asks(tokens, examples) + texts
        original, starts = _original(engine, asks), _starts(asks)[: len(examples)]
        gold = torch.tensor([[token] for ask in asks for token in ask.answer], device=engine.device)

        def marked(words: list[tuple[str, ...]]) -> Tensor:
            found = torch.zeros_like(original, dtype=torch.bool)
            for start, firsts in zip(starts, _first_tokens(tokens, examples, words), strict=True):
                found[start, firsts] = True
            return found

        shown, options = (
            marked([each.shown for each in examples]),
            marked([each.options for each in examples]),
        )
        # Gold may begin as a distractor does.
        wrong = marked([each.distractors for each in examples]).scatter_(1, gold, False)
        pairs, siblings = _pairs(examples, starts, engine.device)
        wanted = original.exp()
        masks = shown[pairs], wrong[pairs], options[pairs]
        wanted[pairs] = corrected(original[pairs], *masks, siblings)[:, None]
        weight, share, copying, shunning = _weights(examples, asks).to(engine.device).split(1, dim=1)
        # To insist on a shown answer that the model does not know would teach it to copy.
        known = wanted.gather(1, gold) / wanted.amax(-1, keepdim=True)
        weights = torch.hstack([weight, copying, shunning * known * shown.gather(1, gold)])
        return cls(asks, weights, wanted.mul_(1 - share).scatter_add_(1, gold, share), wrong)

    def loss(self, engine: Engine, adjustment: Adjustment, batch: Batch) -> Tensor:
        rows = _rows(self.asks, batch)
        weight, copying, shunning = self.weights[rows].unbind(1)
        logits = engine.logits(
            batch, Gating(adjustment.gains()[None]), adjustment.updates(), whole_vocabulary=True
        )
        predicted = logits.index_select(0, batch.reads).log_softmax(-1)
        losses = (
            copying * _copying(predicted, self.wrong[rows].nonzero(as_tuple=True))
            + shunning * _shunning(predicted, batch.targets[:, None])
            - (self.wanted[rows] * predicted).sum(-1)
        )
        return weight @ losses


def _copying(predicted: Tensor, wrong: tuple[Tensor, ...]) -> Tensor:
    """How far the distractors outweigh the best other token. They can come first with little probability."""
    best = predicted.detach().index_put(wrong, predicted.new_tensor(-torch.inf)).amax(-1)
    odds = (predicted[wrong] - best[wrong[0]]).clamp(max=80).exp()  # finite in float32
    return torch.zeros_like(best).index_add(0, wrong[0], odds).log1p()


def _shunning(predicted: Tensor, gold: Tensor) -> Tensor:
    """How far the best other token outweighs gold."""
    best = predicted.detach().scatter(1, gold, -torch.inf).amax(-1)
    return torch.nn.functional.softplus(best - predicted.gather(1, gold)[:, 0])


def _asks(tokens: Tokens, examples: list[Example]) -> list[Ask]:
    """A whole answer where gold is taught, and otherwise its first token."""
    whole = tokens.asks_after([each.prompt for each in examples], [each.gold for each in examples])
    return [
        Ask(ask.prompt, ask.answer if LOSS_WEIGHTS[each.kind].gold >= 0.5 else ask.answer[:1])
        for ask, each in zip(whole, examples, strict=True)
    ]


@torch.no_grad()
def _original(engine: Engine, asks: list[Ask]) -> Tensor:
    """Log-probabilities. A pair's two prompts may fall in different batches, so all are found first."""

    def work() -> Tensor:
        batches = list(engine.batches(asks))
        found = torch.cat([engine.logits(batch, whole_vocabulary=True)[batch.reads] for batch in batches])
        return found[torch.cat([_rows(asks, batch) for batch in batches]).argsort()].log_softmax(-1)

    return engine.fitting_memory(work)


def _starts(asks: list[Ask]) -> np.ndarray:
    """The first row of each ask."""
    return np.cumsum([0, *(len(ask.answer) for ask in asks[:-1])])


def _rows(asks: list[Ask], batch: Batch) -> Tensor:
    """The row of each of the batch's reads."""
    _, first, inverse = np.unique(batch.owners, return_index=True, return_inverse=True)
    return torch.from_numpy(_starts(asks)[batch.owners] + np.arange(len(inverse)) - first[inverse])


def _weights(examples: list[Example], asks: list[Ask]) -> Tensor:
    of_texts = [LossWeight(KEEP_WEIGHT / len(text.answer), 0.0) for text in asks[len(examples) :]]
    weights = torch.tensor([*(LOSS_WEIGHTS[each.kind] for each in examples), *of_texts])
    weights[: len(examples), 0] /= len(examples)
    return weights.repeat_interleave(torch.tensor([len(ask.answer) for ask in asks]), dim=0)


def _pairs(examples: list[Example], starts: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """The two rows of each absent fact, and which of the real ones are asked after the same contexts."""
    paired = [number for number, each in enumerate(examples) if each.kind in _PAIRED]
    firsts = [examples[number] for number in paired[::2]]
    contexts = [each.context for each in firsts]
    groups = torch.tensor([contexts.index(each.context) if each.kind == "known" else -1 for each in firsts])
    siblings = (groups[:, None] == groups) & (groups >= 0)
    return torch.from_numpy(starts[paired]).view(-1, 2), siblings.to(device)


def _first_tokens(
    tokens: Tokens, examples: Sequence[Example], words: Sequence[Sequence[str]]
) -> list[list[int]]:
    """For each example, the tokens with which its words would begin."""
    prompts = [each.prompt for each, own in zip(examples, words, strict=True) for _ in own]
    found = iter(tokens.answer_ids(prompts, [word for own in words for word in own]))
    return [[ids[0] for ids in islice(found, len(own)) if ids] for own in words]
