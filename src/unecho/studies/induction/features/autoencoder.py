"""A sparse autoencoder's arithmetic, in one form for every library and architecture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

Weights = Mapping[str, Tensor]
"""Under SAELens's names: W_enc as (channel, feature), W_dec as (feature, channel), b_dec, and the
vectors that the activation needs."""
Scaling = Literal["none", "constant_norm_rescale", "layer_norm"]


def _standard(product: Tensor, weights: Weights, _k: int) -> Tensor:
    return (product + weights["b_enc"]).relu()


def _jump(product: Tensor, weights: Weights, _k: int) -> Tensor:
    values = (product + weights["b_enc"]).relu()
    return values * (values > weights["threshold"])


def _gated(product: Tensor, weights: Weights, _k: int) -> Tensor:
    sizes = (product * weights["r_mag"].exp() + weights["b_mag"]).relu()
    return sizes * (product + weights["b_gate"] > 0)


def _top(product: Tensor, weights: Weights, k: int) -> Tensor:
    return _largest((product + weights["b_enc"]).relu(), k)


def _best_of_groups(product: Tensor, weights: Weights, k: int) -> Tensor:
    return _largest((product + weights["b_enc"]).relu().unflatten(-1, (k, -1)), 1).flatten(-2)


def _largest(values: Tensor, count: int) -> Tensor:
    kept = values.topk(count, sorted=False)
    return torch.zeros_like(values).scatter_(-1, kept.indices, kept.values)


ARCHITECTURES: dict[str, tuple[Callable[[Tensor, Weights, int], Tensor], tuple[str, ...]]] = {
    "standard": (_standard, ("b_enc",)),
    "jumprelu": (_jump, ("b_enc", "threshold")),
    "gated": (_gated, ("b_gate", "b_mag", "r_mag")),
    "topk": (_top, ("b_enc",)),
    "groupmax": (_best_of_groups, ("b_enc",)),
}
"""Each one's activation, and the vectors that it needs, with a value for each feature."""


@dataclass(frozen=True)
class Autoencoder:
    """States are (token, channel), and activations (token, feature). Results are on the input's device."""

    architecture: str
    weights: Weights
    k: int = 0
    subtracts_bias: bool = True
    scaling: Scaling = "none"
    centred: bool = False
    """It was trained on states less their mean over channels, as TransformerLens can give them."""

    @property
    def features(self) -> int:
        return self.weights["W_dec"].shape[0]

    @property
    def width(self) -> int:
        return self.weights["W_dec"].shape[1]

    @cached_property
    def lengths(self) -> Tensor:
        """Of the features' directions. Times these, activations can be compared between features."""
        return self.weights["W_dec"].norm(dim=1).cpu()

    def to(self, device: torch.device) -> "Autoencoder":
        return replace(self, weights={name: each.to(device) for name, each in self.weights.items()})

    def encode(self, states: Tensor) -> Tensor:
        shift, scale = self._normalisation(states)
        inputs = ((states - shift) / scale).to(self.weights["W_enc"].device)
        product = (inputs - self.weights["b_dec"] * self.subtracts_bias) @ self.weights["W_enc"]
        return ARCHITECTURES[self.architecture][0](product, self.weights, self.k).to(states.device)

    def reconstruct(self, states: Tensor) -> Tensor:
        shift, scale = self._normalisation(states)
        return (self._decoded(states, slice(None)) + self.weights["b_dec"].to(states)) * scale + shift

    def without(self, features: Sequence[int], states: Tensor) -> Tensor:
        """Only these features' part is taken out, so what the autoencoder misses stays."""
        return states - self._decoded(states, list(features)) * self._normalisation(states)[1]

    def _decoded(self, states: Tensor, features: list[int] | slice) -> Tensor:
        directions = self.weights["W_dec"][features]
        return (self.encode(states)[:, features].to(directions) @ directions).to(states)

    def _normalisation(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """What each state is shifted by, and then divided by."""
        shift = states.mean(-1, keepdim=True) * (self.centred or self.scaling == "layer_norm")
        if self.scaling == "layer_norm":
            return shift, states.std(-1, keepdim=True) + 1e-5
        if self.scaling == "constant_norm_rescale":
            return shift, (states - shift).norm(dim=-1, keepdim=True).clamp(min=1e-12) / self.width**0.5
        return shift, torch.ones_like(shift)
