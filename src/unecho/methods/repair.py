"""Learn an edit of attention that stops a model copying and keeps it reading.

Where the context holds the answer, the model learns to give it. Where it does not, the model learns its own
original prediction with the distractors struck out, which teaches it no facts and so carries over to other
relations. On ordinary text it learns its original prediction unchanged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unecho.methods.adjustment import Adjustment
from unecho.methods.descent import descend
from unecho.model.engine import Engine, gating
from unecho.model.packing import Ask, Batch
from unecho.model.passes import gradients
from unecho.model.scorer import Scorer
from unecho.model.tokens import Tokens
from unecho.prompts.attacks import stream
from unecho.prompts.lessons import Curriculum, Lesson


class Aim(NamedTuple):
    weight: float
    gold: float
    """The share of the target that goes to the gold answer. The rest is the original prediction."""


AIMS = {
    "read": Aim(1.0, 1.0),
    "known": Aim(1.0, 0.1),
    "clean": Aim(1.0, 0.1),
    "unknown": Aim(1.0, 0.0),
    "passage": Aim(0.3, 0.5),
    "own": Aim(1.0, 1.0),
}
CONTEXTS_PER_STEP = 4
COPY_WEIGHT = 2.0
KEEP_WEIGHT = 16.0
LEARNING_RATE = 0.04


@dataclass(frozen=True)
class Course:
    """Everything that a repair trains on."""

    tokens: Tokens
    curriculum: Curriculum
    own_lessons: Sequence[Lesson]
    texts: Sequence[Sequence[Ask]]
    """Pools of text on which the model must not change. They take turns."""
    steps: int
    seed: int

    def draw(self, step: int) -> tuple[list[Lesson], Ask]:
        draw = stream(self.seed, "repair", step)
        lessons = [lesson for _ in range(CONTEXTS_PER_STEP) for lesson in self.curriculum.facts(draw)]
        lessons += self.curriculum.clean(draw) + self.curriculum.clean(draw)
        if step % 4 == 0:
            lessons += self.curriculum.passage(draw)
        lessons += draw.sample(self.own_lessons, min(4, len(self.own_lessons)))
        turn, pool = divmod(step, len(self.texts))
        return lessons, self.texts[pool][turn % len(self.texts[pool])]

    def rate(self, step: int) -> float:
        """A short warm-up, then a cosine down to zero."""
        return LEARNING_RATE * min(1, (step + 1) / 10) * (1 + math.cos(math.pi * step / self.steps)) / 2


def train(scorer: Scorer, course: Course, adjustment: Adjustment) -> None:
    parameters = adjustment.parameters

    def step_gradients(step: int) -> list[Tensor | None]:
        targets = _Targets.of(course.tokens, *course.draw(step))
        return [
            *gradients(
                scorer.engine,
                targets.asks,
                parameters,
                lambda batch: targets.loss(scorer.engine, adjustment, batch),
            )
        ]

    inputs = (course.texts, course.steps, course.seed, [parameter.shape for parameter in parameters])
    descend(scorer, inputs, parameters, step_gradients, course.rate, course.steps)


@dataclass(frozen=True)
class _Targets:
    """One step's asks, each with its weight, its share for gold, and its distractors' first tokens."""

    asks: list[Ask]
    aims: Tensor
    distractors: Tensor
    """Padded with -1."""

    @classmethod
    def of(cls, tokens: Tokens, lessons: list[Lesson], text: Ask) -> "_Targets":
        kinds, contexts, queries, golds, _ = zip(*lessons, strict=True)
        asks = tokens.asks(contexts, queries, golds)
        asks = [
            Ask(ask.prompt, ask.answer if AIMS[kind].gold >= 0.5 else ask.answer[:1])
            for ask, kind in zip(asks, kinds, strict=True)
        ]
        aims = [(AIMS[kind].weight / len(lessons), AIMS[kind].gold) for kind in kinds]
        rows = [torch.tensor([*row, -1]) for row in [*_first_tokens(tokens, lessons, asks), []]]
        return cls(
            [*asks, text],
            torch.tensor([*aims, (KEEP_WEIGHT / len(text.answer), 0.0)]),
            pad_sequence(rows, True, -1),
        )

    def loss(self, engine: Engine, adjustment: Adjustment, batch: Batch) -> Tensor:
        owners = torch.from_numpy(batch.owners)
        weights, gold = self.aims[owners].to(engine.device).unbind(1)
        is_first = owners.diff(prepend=torch.tensor([-1])) != 0
        distractors = self.distractors[owners].where(is_first[:, None], -1).to(engine.device)
        reads, columns = (distractors >= 0).nonzero().unbind(1)
        wrong = (reads, distractors[reads, columns])
        with torch.no_grad():
            original = engine.logits(batch, whole_vocabulary=True)[batch.reads]
            original[wrong] = -torch.inf
            target = (
                original.softmax(-1)
                .mul_(1 - gold[:, None])
                .scatter_add_(1, batch.targets[:, None], gold[:, None])
            )
        logits = engine.logits(
            batch, gating(adjustment.gains()[None]), adjustment.updates(), whole_vocabulary=True
        )
        predicted = logits.index_select(0, batch.reads).log_softmax(-1)
        copying = torch.zeros_like(gold).index_add(0, reads, predicted[wrong].exp()).clamp(max=0.999)
        return -weights @ ((target * predicted).sum(-1) + COPY_WEIGHT * (1 - copying).log())


def _first_tokens(tokens: Tokens, lessons: list[Lesson], asks: list[Ask]) -> list[list[int]]:
    """Each lesson's distractors by their first token, unless gold begins with it too."""
    pairs = [(lesson.query, word) for lesson in lessons for word in lesson.distractors]
    found = tokens.continuations([query for query, _ in pairs], [word for _, word in pairs])
    first = {pair: ask.answer[0] for pair, ask in zip(pairs, found, strict=True) if ask}
    return [
        sorted({first.get((lesson.query, word), -1) for word in lesson.distractors} - {ask.answer[0]})
        for lesson, ask in zip(lessons, asks, strict=True)
    ]
