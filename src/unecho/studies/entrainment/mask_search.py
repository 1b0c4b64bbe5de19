"""Gumbel-sigmoid search for heads whose ablation restores the margin (Zheng and Shi 2026, Appendix H).

Each step of a search draws a binary mask from its logits, ablates those heads on two attacked prompts,
and passes the margin's gradient straight through to the relaxed mask. All searches share the pass.
The margin between answers of several tokens is the difference of their summed log-probabilities.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unecho.engine.descent import descend
from unecho.engine.engine import Engine, Gating
from unecho.engine.margins import Contest
from unecho.engine.packing import Ask, Batch
from unecho.engine.passes import gradients
from unecho.engine.scorer import Scorer

BATCH_SIZE = 2
LEARNING_RATE = 0.08
SPARSITY = 0.025
TEMPERATURES = (1.0, 0.25)


@dataclass(frozen=True)
class Search:
    name: str
    pools: Sequence[Sequence[Contest]]
    """Attacks by relation. Relations take turns, so that a large one does not dominate."""
    steps: int
    seed: int
    start: float

    def draw(self, step: int, heads: int) -> tuple[list[Contest], np.ndarray]:
        """This step's attacks and logistic noise, from a stream that belongs to this search alone."""
        key = [self.seed, zlib.crc32(self.name.encode())]
        random = np.random.default_rng([*key, 1, step])
        chosen = []
        for turn in range(step * BATCH_SIZE, (step + 1) * BATCH_SIZE):
            cycle, place = divmod(turn, len(self.pools))
            pool = self.pools[np.random.default_rng([*key, 2, cycle]).permutation(len(self.pools))[place]]
            chosen.append(pool[int(random.integers(len(pool)))])
        return chosen, random.logistic(size=heads).astype(np.float32)

    def temperature(self, step: int) -> float:
        hot, cold = TEMPERATURES
        return hot + (cold - hot) * step / max(1, self.steps - 1)


def run_searches(scorer: Scorer, searches: Sequence[Search]) -> np.ndarray:
    """Mask logits as (search, head). The higher, the more that ablating the head helps."""
    engine = scorer.engine
    logits = [
        torch.full((len(engine.layout.heads),), float(each.start), device=engine.device) for each in searches
    ]

    def step_gradients(step: int) -> list[Tensor | None]:
        active = [number for number, search in enumerate(searches) if step < search.steps]
        found = _mask_gradients(
            engine, [searches[n] for n in active], torch.stack([logits[n] for n in active]), step
        )
        by_search = dict(zip(active, found, strict=True))
        return [by_search.get(number) for number in range(len(searches))]

    descend(scorer, searches, logits, step_gradients, lambda _: LEARNING_RATE, max(s.steps for s in searches))
    return torch.stack(logits).cpu().numpy()


@torch.enable_grad()
def _mask_gradients(engine: Engine, searches: list[Search], logits: Tensor, step: int) -> Tensor:
    attacks, noise = zip(*(search.draw(step, logits.shape[1]) for search in searches), strict=True)
    temperatures = logits.new_tensor([[search.temperature(step)] for search in searches])
    logits.requires_grad_()
    relaxed = torch.sigmoid((logits + torch.from_numpy(np.stack(noise)).to(logits.device)) / temperatures)
    gates = (relaxed <= 0.5).float().view(len(searches), *engine.layout.shape, 1).requires_grad_()
    asks = [
        Ask(ask.prompt, ask.answer, n)
        for n, batch in enumerate(attacks)
        for attack in batch
        for ask in attack
    ]
    # Between single tokens the softmax's total cancels, so the rest of the vocabulary is not needed.
    whole_vocabulary = any(len(ask.answer) > 1 for ask in asks)

    def negative_margin(batch: Batch) -> Tensor:
        logits = engine.logits(batch, Gating(gates), whole_vocabulary=whole_vocabulary)
        picked = logits.log_softmax(-1)[batch.reads, batch.targets] if whole_vocabulary else logits
        signs = torch.from_numpy(batch.owners % 2 * 2 - 1).to(picked)  # gold and distractor alternate
        return (signs * picked).sum() / BATCH_SIZE

    (by_gate,) = gradients(engine, asks, [gates], negative_margin)
    straight_through = (by_gate.flatten(1) * (1 - relaxed)).sum()
    return torch.autograd.grad(straight_through + SPARSITY * logits.sigmoid().mean(1).sum(), logits)[0]
