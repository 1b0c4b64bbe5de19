"""What a repair is asked to predict at each step, and its loss.

Where the context holds the answer, the model learns to give it. Where it does not, the model learns a
corrected form of its original prediction, which teaches it no facts and so carries over to other relations.
On ordinary text it learns its original prediction unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unecho.data.prompt import Prompt
from unecho.engine.engine import Engine, Gating
from unecho.engine.packing import Ask, Batch
from unecho.engine.tokens import Tokens
from unecho.studies.repair.adjustment import Adjustment
from unecho.studies.repair.completions.examples import Example


class LossWeight(NamedTuple):
    weight: float
    gold: float
    """The share of the target that goes to the gold answer. The rest is the original prediction."""


LOSS_WEIGHTS = {
    "read": LossWeight(1.5, 1.0),
    "known": LossWeight(1.0, 0.0),
    "clean": LossWeight(2.0, 0.1),
    "unknown": LossWeight(1.0, 0.0),
    "passage": LossWeight(0.3, 0.5),
    "own": LossWeight(1.0, 1.0),
}
COPY_WEIGHT, KEEP_WEIGHT = 2.0, 16.0
MOST_INHERITED, OPTION_BONUS = 3.0, 1.0
"""In logits. Answers of the right kind inherit the distractors' share, or it would go to "the"."""
CONTRAST = 1.0
"""How much an answer gains from being likelier for this subject than for others."""


@dataclass(frozen=True)
class Targets:
    """One step's asks, each with its weight, its share for gold, and the first tokens of other answers."""

    asks: list[Ask]
    loss_weights: Tensor
    distractors: Tensor
    """Padded with -1, as the options are."""
    options: Tensor
    siblings: Tensor
    """The same number for real subjects that are asked after one context, and -1 for other asks."""

    @classmethod
    def of(cls, tokens: Tokens, examples: list[Example], text: Ask) -> "Targets":
        kinds, contexts, _, golds, distractors, options = zip(*examples, strict=True)
        prompts = [example.prompt for example in examples]
        asks = [
            Ask(ask.prompt, ask.answer if LOSS_WEIGHTS[kind].gold >= 0.5 else ask.answer[:1])
            for ask, kind in zip(tokens.asks_after(prompts, golds), kinds, strict=True)
        ]
        loss_weights = [
            (LOSS_WEIGHTS[kind].weight / len(examples), LOSS_WEIGHTS[kind].gold) for kind in kinds
        ]
        wrong = [
            first - {ask.answer[0]}  # gold may begin as a distractor does
            for first, ask in zip(_first_tokens(tokens, prompts, distractors), asks, strict=True)
        ]
        return cls(
            [*asks, text],
            torch.tensor([*loss_weights, (KEEP_WEIGHT / len(text.answer), 0.0)]),
            _padded([*wrong, set()]),
            _padded([*_first_tokens(tokens, prompts, options), set()]),
            torch.tensor(
                [contexts.index(each.context) if each.kind == "known" else -1 for each in examples] + [-1]
            ),
        )

    def loss(self, engine: Engine, adjustment: Adjustment, batch: Batch) -> Tensor:
        weights, gold = self.loss_weights[batch.owners].to(engine.device).unbind(1)
        wrong = _at_first_reads(self.distractors, batch)
        target = self._corrected(engine, batch, wrong).mul_(1 - gold[:, None])
        target.scatter_add_(1, batch.targets[:, None], gold[:, None])
        logits = engine.logits(
            batch, Gating(adjustment.gains()[None]), adjustment.updates(), whole_vocabulary=True
        )
        predicted = logits.index_select(0, batch.reads).log_softmax(-1)
        return weights @ (COPY_WEIGHT * _copying(predicted, wrong) - (target * predicted).sum(-1))

    @torch.no_grad()
    def _corrected(self, engine: Engine, batch: Batch, wrong: tuple[Tensor, Tensor]) -> Tensor:
        """The original prediction, with the distractors struck out and the other answers raised."""
        original = engine.logits(batch, whole_vocabulary=True)[batch.reads].log_softmax(-1)
        options = _at_first_reads(self.options, batch)
        own_part = _own_part(original, self.siblings[batch.owners], options)
        freed = _total(original, wrong)
        original[wrong] = -torch.inf
        inherited = (freed / _total(original, options).clamp(min=1e-9)).log1p().clamp(max=MOST_INHERITED)
        original[options] += inherited[options[0]] + OPTION_BONUS + CONTRAST * own_part
        return original.softmax(-1)


def _total(predicted: Tensor, chosen: tuple[Tensor, Tensor]) -> Tensor:
    """The probability of each read's chosen tokens."""
    return predicted.new_zeros(len(predicted)).index_add(0, chosen[0], predicted[chosen].exp())


def _copying(predicted: Tensor, wrong: tuple[Tensor, Tensor]) -> Tensor:
    """How far the distractors outweigh the best other token. They can come first with little probability."""
    best = predicted.detach().index_put(wrong, predicted.new_tensor(-torch.inf)).amax(-1)
    odds = (predicted[wrong] - best[wrong[0]]).clamp(max=80).exp()  # finite in float32
    return torch.zeros_like(best).index_add(0, wrong[0], odds).log1p()


def _first_tokens(
    tokens: Tokens, prompts: Sequence[Prompt], words: Sequence[Sequence[str]]
) -> list[set[int]]:
    """For each prompt, the tokens with which its words would begin."""
    pairs = [(prompt, word) for prompt, own in zip(prompts, words, strict=True) for word in own]
    found = iter(tokens.answer_ids([prompt for prompt, _ in pairs], [word for _, word in pairs]))
    return [{ids[0] for ids in islice(found, len(own)) if ids} for own in words]


def _own_part(predicted: Tensor, groups: Tensor, chosen: tuple[Tensor, Tensor]) -> Tensor:
    """How far each chosen log-probability stands above its mean over the subjects of its group."""
    reads, tokens = chosen
    groups = groups.to(predicted.device)
    together = ((groups[:, None] == groups) & (groups >= 0)).float()[:, reads]
    values = predicted[:, tokens]
    mean = (values * together).sum(0) / together.sum(0).clamp(min=1)
    return (values[reads, torch.arange(len(reads))] - mean) * (groups[reads] >= 0)


def _padded(rows: list[set[int]]) -> Tensor:
    return pad_sequence([torch.tensor([*sorted(row), -1]) for row in rows], True, -1)


def _at_first_reads(table: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """An index into (read, vocabulary): each ask's tokens in `table`, at the start of its answer."""
    owners = torch.from_numpy(batch.owners)
    is_first = owners.diff(prepend=torch.tensor([-1])) != 0
    chosen = table[owners].where(is_first[:, None], -1).to(batch.reads.device)
    return (chosen >= 0).nonzero()[:, 0], chosen[chosen >= 0]
