"""What a repair may change: gains on the heads' outputs, and low-rank updates of the blocks' weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from safetensors.torch import load, save
from torch import Tensor

from unecho.edits.format import Edit
from unecho.engine.engine import Engine
from unecho.engine.layout import Layout, Updates, matrix

# With these, one learning rate suits gains and both factors, whatever the size of a model's weights.
UP_SCALE, DOWN_SCALE = 0.3, 0.1
# Gains cost more perplexity than updates do, so they learn slowly when there are both.
SHARED_GAIN_SCALE = 0.25


def adjustable_linears(layout: Layout) -> list[str]:
    """Attention's, and the others that are at least as wide as the residual stream, which a router is not."""
    attention = {module for site in layout.sites for module in site.attention.modules()}
    hidden = len(matrix(layout.sites[0].projection))
    return [
        name
        for name, module in layout.linears.items()
        if module in attention or min(module.weight.shape) >= hidden
    ]


class Adjustment:
    """Trainable parameters that start as no change at all. `gains` is channel, head or none."""

    def __init__(self, engine: Engine, gains: str, rank: int, linears: Sequence[str], seed: int) -> None:
        layout, random = engine.layout, torch.Generator().manual_seed(seed)
        self._free = torch.zeros(
            *layout.shape, layout.head_width if gains == "channel" else 1, device=engine.device
        )
        self._has_gains = gains != "none"
        self.parameters = [self._free] if self._has_gains else []
        self._gain_scale = SHARED_GAIN_SCALE if rank else 1.0
        self._factors: dict[str, tuple[Tensor, Tensor, float]] = {}
        for name in linears if rank else ():
            with align_module_device(layout.linears[name]):
                weight = matrix(layout.linears[name])
                (outputs, inputs), size = weight.shape, float(weight.float().std())
            down = (torch.randn(rank, inputs, generator=random) / inputs**0.5 / DOWN_SCALE).to(engine.device)
            self._factors[name] = (down, torch.zeros(outputs, rank, device=engine.device), size)
            self.parameters += self._factors[name][:2]
        for parameter in self.parameters:
            parameter.requires_grad_()

    def gains(self) -> Tensor:
        """In [0, 2], as (site, head, channel or 1)."""
        return 1 + (self._gain_scale * self._free).tanh()

    def updates(self) -> Updates:
        return {
            name: (down * DOWN_SCALE, up * (size * UP_SCALE))
            for name, (down, up, size) in self._factors.items()
        }

    @torch.no_grad()
    def content(self) -> dict[str, Any]:
        """The fields of an `Edit`."""
        factors = {
            f"{name}.{part}": factor.cpu()
            for name, pair in self.updates().items()
            for part, factor in zip(("down", "up"), pair, strict=True)
        }
        return {
            "gains": self.gains().cpu().double().round(decimals=6).tolist() if self._has_gains else None,
            "updates": save(factors) if factors else None,
        }


def at_strength(repair: Edit, strength: float) -> Edit:
    """The repair with its change to the model scaled."""
    factors = load(repair.updates) if repair.updates else {}
    scaled = {name: each * strength if name.endswith(".up") else each for name, each in factors.items()}
    gains = repair.gains and (1 + strength * (np.array(repair.gains) - 1)).round(6).tolist()
    updates = save(scaled) if scaled else None
    return Edit(model=repair.model, fingerprint=repair.fingerprint, gains=gains, updates=updates)
