"""A search that keeps to its budget: in every pass, K heads are closed on average.

It estimates each head's worth: what closing it, beside the other leaders, adds to the attacked margin and
to the clean margin, less its cost on ordinary text. Each attack gets a mask of its own:

1. Close a random few of the K leaders.
2. The other leaders contend, with as many challengers. Those are the best of the rest, once each estimate
   is moved at random by its standard error (Thompson sampling). A contender's gate is uniformly random.
3. Record each head's slope. Its mean over a uniform gate is the integral from open to closed, and so the
   true effect of closing the head. The slope at an open gate is only a first guess.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unecho.engine.engine import Engine, Gating
from unecho.engine.margins import Contest
from unecho.engine.packing import Ask, Batch
from unecho.engine.passes import gradients, require_finite
from unecho.engine.scorer import Scorer
from unecho.journal import Arrays, digest

ATTACKS = 24
CONTENDING = 0.7
"""The share of the leaders that contend in a mask."""
TEXT_WEIGHT = 2.0
"""Logits of margin that a nat of loss on text costs. So 10% more perplexity costs about 0.2."""
RISK = 0.1
"""The share of a head's spread over attacks that counts against it."""
FIRST_WEIGHT = 0.25
"""Of the first step's samples, which were taken beside other leaders. The last step's have a weight of 1."""
GUESS_COUNT, HARMLESS_COUNT = 30, 4
"""How many samples the first guesses count for: of a head's slope, and that it costs nothing on text."""


class Pair(NamedTuple):
    attacked: Contest
    clean: Contest


@dataclass(frozen=True)
class BudgetSearch:
    name: str
    pools: Sequence[Sequence[Pair]]
    """Attacks by relation."""
    texts: Sequence[Ask]
    k: int
    steps: int
    seed: int

    def random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(self.name.encode()), *key])

    def attacks(self, step: int) -> list[Pair]:
        """Relations take turns, and each gives all its attacks before any comes again."""
        chosen = []
        for turn in range(step * ATTACKS, (step + 1) * ATTACKS):
            cycle, number = divmod(turn, len(self.pools))
            pool = self.pools[number]
            chosen.append(pool[self.random(0, number).permutation(len(pool))[cycle % len(pool)]])
        return chosen

    def text(self, step: int) -> Ask:
        return self.texts[self.random(1).permutation(len(self.texts))[step % len(self.texts)]]


class Belief(NamedTuple):
    """For each head, the mean and mean square of its slopes, and their effective number."""

    mean: np.ndarray
    square: np.ndarray
    samples: np.ndarray

    @classmethod
    def of(cls, slopes: np.ndarray, weights: np.ndarray) -> "Belief":
        """Both are (mask, head)."""
        shares = weights / weights.sum(0).clip(min=1e-12)
        samples = shares.sum(0) / (shares**2).sum(0).clip(min=1e-12)
        return cls((shares * slopes).sum(0), (shares * slopes**2).sum(0), samples)

    def joined(self, guess: "Belief", count: int) -> "Belief":
        own = self.samples / (self.samples + count)
        mean, square = (own * ours + (1 - own) * its for ours, its in zip(self[:2], guess[:2], strict=True))
        return Belief(mean, square, self.samples + count)


def run_budget_search(scorer: Scorer, search: BudgetSearch) -> np.ndarray:
    """Each head's worth, in logits."""
    identity, taken = digest(search), []
    worths = errors = np.zeros(len(scorer.engine.layout.heads))

    def take(step: int) -> Arrays:
        gates, contends = draw_masks(search.random(2, step), search.k, worths, errors)
        slopes = closing_slopes(scorer.engine, search.attacks(step), search.text(step), gates)
        return {"slopes": slopes, "contends": contends}

    # The journal keeps each step's samples, from which a resumed search rebuilds its estimates.
    for found in scorer.each_chunk(range(search.steps), lambda step: (identity, step), take, lambda _: 1):
        taken.append(found)
        slopes, contends = (np.stack([each[name] for each in taken]) for name in ("slopes", "contends"))
        worths, errors = estimate_worths(slopes, contends, FIRST_WEIGHT ** (1 / search.steps))
    return worths


def estimate_worths(slopes: np.ndarray, contends: np.ndarray, decay: float) -> tuple[np.ndarray, np.ndarray]:
    """Cautious estimates and their standard errors, from (step, mask, head). The last mask is the text's."""
    weights = np.broadcast_to(decay ** np.arange(len(slopes))[::-1, None, None], slopes.shape)
    on_attacks, recent, contended = (np.concatenate(each[:, :-1]) for each in (slopes, weights, contends))
    gain = Belief.of(on_attacks, recent * contended).joined(Belief.of(on_attacks, recent), GUESS_COUNT)
    text = Belief.of(slopes[:, -1], (weights * contends)[:, -1])
    cost = -text.mean.clip(max=0) * text.samples / (text.samples + HARMLESS_COUNT)
    spreads = np.sqrt((gain.square - gain.mean**2).clip(min=0))
    errors = spreads / np.sqrt(gain.samples)
    return gain.mean - errors - RISK * spreads - TEXT_WEIGHT * cost, errors


def draw_masks(
    random: np.random.Generator, k: int, worths: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gates, and which heads contend, as (mask, head). There is a mask for each attack and one for text."""
    shape = (ATTACKS + 1, len(worths))
    challengers = max(1, min(round(CONTENDING * k), len(worths) - k))
    ties = 1e-9 * random.random(shape)
    leads = _best(worths + ties, k)
    closed = _best(leads + random.random(shape), k - challengers)
    hopes = np.where(leads, -np.inf, worths + errors * random.normal(size=shape) + ties)
    contends = (leads | _best(hopes, challengers)) & ~closed
    return np.where(contends, random.random(shape), ~closed).astype(np.float32), contends


def _best(values: np.ndarray, count: int) -> np.ndarray:
    return (-values).argsort(kind="stable").argsort() < count


def closing_slopes(engine: Engine, attacks: Sequence[Pair], text: Ask, gates: np.ndarray) -> np.ndarray:
    """As (mask, head), how fast closing a gate raises an attack's two margins, or the text's likelihood."""
    leaves = torch.from_numpy(gates).to(engine.device).view(len(gates), *engine.layout.shape, 1)
    leaves.requires_grad_()
    asks = [ask._replace(variant=n) for n, pair in enumerate(attacks) for each in pair for ask in each]
    weights = np.array([1, -1] * (len(asks) // 2) + [1 / len(text.answer)])

    def loss(batch: Batch) -> Tensor:
        logits = engine.logits(batch, Gating(leaves), whole_vocabulary=True)
        picked = logits.log_softmax(-1)[batch.reads, batch.targets]
        return -(torch.from_numpy(weights[batch.owners]).to(picked) * picked).sum()

    (found,) = gradients(engine, [*asks, text._replace(variant=len(attacks))], [leaves], loss)
    slopes = found.flatten(1).cpu().numpy()
    require_finite(engine, slopes)
    return slopes
