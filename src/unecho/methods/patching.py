"""Activation patching and path patching (Wang et al. 2022), one pair of prompts at a time.

The model runs on the clean prompt with chosen activations taken from the corrupted one. All the patches of
one layer share a pass, which starts at that layer and at the first token where the prompts differ.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unecho.errors import UnechoError, excerpt
from unecho.methods.margins import Contest
from unecho.model.attention import Attending, tapping
from unecho.model.engine import Engine
from unecho.model.packing import UNEDITED, Ask, Batch, Ids
from unecho.model.passes import evaluate
from unecho.model.tokens import Tokens
from unecho.prompts.repeats import Pair

OUTPUT = "output"
INPUTS = ("query", "key", "value")

Change = Callable[[str, int, Tensor, Batch], Tensor]
"""(component, site, its activations as (row, node, head, channel), batch) to new activations."""


class Patch(NamedTuple):
    component: str
    heads: Sequence[int]


class TokenPair(NamedTuple):
    clean: Contest
    corrupted: Ids


def tokenised(tokens: Tokens, pair: Pair, place: str) -> TokenPair:
    gold, distractor = tokens.continuations([pair.clean] * 2, [pair.gold, pair.distractor], gap="")
    if not (gold and distractor and Contest(gold, distractor).single_tokens and gold != distractor):
        raise UnechoError(
            f"{place}: {excerpt(pair.gold)} and {excerpt(pair.distractor)} must be one token each, and "
            "differ."
        )
    corrupted = tokens.begun(tokens.split([pair.corrupted])[0])
    if len(corrupted) != len(gold.prompt):
        raise UnechoError(
            f"{place}: clean has {len(gold.prompt)} tokens and corrupted has {len(corrupted)}. "
            "Patching needs prompts of equal length."
        )
    tokens.require_fit(len(corrupted), place)
    return TokenPair(Contest(gold, distractor), corrupted)


@dataclass
class _Trace:
    margin: float = 0.0
    activations: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    """(position, head, channel), by component and site."""
    blocks: dict[int, Any] = field(default_factory=dict)

    def at(self, component: str, site: int, batch: Batch) -> Tensor:
        values = self.activations[component, site]
        return values[batch.positions.to(values.device)]

    def block_output(self, layer: int, batch: Batch) -> Any:
        output = self.blocks[layer]
        hidden = output if isinstance(output, Tensor) else output[0]
        spread = hidden[0][batch.positions.to(hidden.device)]
        return spread if isinstance(output, Tensor) else (spread, *output[1:])


class Patcher:
    """Margins of one pair under patches. `inputs` must be true to patch queries, keys or values."""

    def __init__(self, engine: Engine, pair: TokenPair, inputs: bool) -> None:
        self._engine, self._contest, self._inputs = engine, pair.clean, inputs
        self._sites, self._width = engine.layout.shape
        prompt = pair.clean.gold.prompt
        self._last = len(prompt) - 1
        self._start = next((at for at, token in enumerate(prompt) if token != pair.corrupted[at]), self._last)
        self.clean, self.corrupted = self._trace(prompt), self._trace(pair.corrupted)

    def activations(self, patches: Sequence[Patch]) -> np.ndarray:
        chosen = self._masks(patches)

        def change(component: str, site: int, values: Tensor, batch: Batch) -> Tensor:
            return _select(
                chosen, component, site, batch, partial(self.corrupted.at, component, site, batch), values
            )

        first = min((head for patch in patches for head in patch.heads), default=0) // self._width
        return self._margins(len(patches), change, first, self._start)

    def every_head(self, components: Sequence[str]) -> np.ndarray:
        """(head, component)"""
        by_site = [
            self.activations(
                [Patch(component, [head]) for head in self._heads(site) for component in components]
            )
            for site in range(self._sites)
        ]
        return np.concatenate(by_site).reshape(-1, len(components))

    def paths_to_logits(self) -> np.ndarray:
        """Each head's direct effect. With every other head held still, only the last token needs a rerun."""
        senders = range(self._sites * self._width)
        return self._margins(len(senders), self._sending(senders), 0, self._last)

    def paths_to(self, receivers: Sequence[int]) -> np.ndarray:
        """(sender, input): the effect that passes only through that input of the receivers."""
        found = np.full((self._sites, len(INPUTS), self._width), self.clean.margin)
        for site in range(max(receivers) // self._width):
            found[site] = self._through(site, [head for head in receivers if head // self._width > site])
        return found.transpose(0, 2, 1).reshape(-1, len(INPUTS))

    def _through(self, sending_site: int, receivers: list[int]) -> np.ndarray:
        sites, send = {head // self._width for head in receivers}, self._sending(self._heads(sending_site))
        received = {
            key: values.repeat(self._width, 1, 1, 1)
            for key, values in self.clean.activations.items()
            if key[1] in sites
        }

        def record(component: str, site: int, values: Tensor, batch: Batch) -> Tensor:
            if site in sites:
                variants, positions = batch.variants.to(values.device), batch.positions.to(values.device)
                edited = variants != UNEDITED
                received[component, site][variants[edited], positions[edited]] = values[edited]
            return send(component, site, values, batch)

        self._margins(self._width, record, sending_site, self._start)
        chosen = self._masks(
            [Patch(component, receivers) for component in INPUTS for _ in range(self._width)]
        )

        def deliver(component: str, site: int, values: Tensor, batch: Batch) -> Tensor:
            def new() -> Tensor:
                return received[component, site][
                    batch.variants.to(values.device) % self._width, batch.positions.to(values.device)
                ]

            return _select(chosen, component, site, batch, new, values)

        return self._margins(len(INPUTS) * self._width, deliver, min(sites), self._start).reshape(
            len(INPUTS), -1
        )

    def _sending(self, senders: Sequence[int]) -> Change:
        """One variant for each sender: its output is corrupted, and every other head's is held clean."""
        chosen = self._masks([Patch(OUTPUT, [sender]) for sender in senders])

        def change(component: str, site: int, values: Tensor, batch: Batch) -> Tensor:
            if component != OUTPUT:
                return values
            held = self.clean.at(OUTPUT, site, batch)
            return _select(chosen, OUTPUT, site, batch, partial(self.corrupted.at, OUTPUT, site, batch), held)

        return change

    def _heads(self, site: int) -> range:
        return range(site * self._width, (site + 1) * self._width)

    def _masks(self, patches: Sequence[Patch]) -> dict[tuple[str, int], Tensor]:
        """(variant, head) for each component and site that is patched. The last row serves unedited nodes."""
        masks: dict[tuple[str, int], Tensor] = {}
        for variant, (component, heads) in enumerate(patches):
            for site, index in (divmod(head, self._width) for head in heads):
                if (component, site) not in masks:
                    masks[component, site] = torch.zeros(len(patches) + 1, self._width, dtype=torch.bool)
                masks[component, site][variant, index] = True
        return masks

    def _margins(
        self, variants: int, change: Change, first_site: int, start: int, prompt: Ids = ()
    ) -> np.ndarray:
        engine = self._engine

        def tap(attending: Attending) -> None:
            assert engine.batch is not None
            for component, values in attending.inputs.items():
                attending.inputs[component] = change(component, attending.site, values, engine.batch)

        asks = [
            Ask(prompt or ask.prompt, ask.answer, variant, start)
            for variant in range(variants)
            for ask in self._contest
        ]
        layer = engine.layout.sites[first_site].layer
        with (
            tapping(engine, tap) if self._inputs else nullcontext(),
            engine.skipping_to(layer, lambda batch: self.clean.block_output(layer - 1, batch)),
        ):
            logits = evaluate(engine, asks, partial(change, OUTPUT))["value"].astype(float)
        return logits[::2] - logits[1::2]

    def _trace(self, prompt: Ids) -> _Trace:
        trace = _Trace()

        def record(component: str, site: int, values: Tensor, _batch: Batch) -> Tensor:
            trace.activations[component, site] = values[0]
            return values

        with self._engine.recording_blocks(trace.blocks):
            trace.margin = self._margins(1, record, 0, 0, prompt)[0]
        return trace


def _select(
    masks: dict[tuple[str, int], Tensor],
    component: str,
    site: int,
    batch: Batch,
    new: Callable[[], Tensor],
    old: Tensor,
) -> Tensor:
    if (component, site) not in masks:
        return old
    return torch.where(
        masks[component, site].to(old.device)[batch.variants.to(old.device)][..., None], new(), old
    )
