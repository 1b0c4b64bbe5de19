"""Matrix products with frozen weights on the CPU, through oneDNN."""

import time
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from unecho.engine.cpu.rounding import is_rounded

# Packing copies each weight once per direction, for a gain of about a tenth: worth it on small models only.
PACKING_LIMIT_BYTES = 1 << 30


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _least_seconds(*ways: tuple[Callable[..., Tensor], torch.dtype]) -> list[float]:
    """Of each product in its dtype. They take turns, so that a busy moment favours none."""
    operands = {
        dtype: (torch.ones(128, 512, dtype=dtype), torch.ones(512, 512, dtype=dtype)) for _, dtype in ways
    }

    def seconds(product: Callable[..., Tensor], dtype: torch.dtype) -> float:
        start = time.perf_counter()
        product(*operands[dtype])
        return time.perf_counter() - start

    trials = [[seconds(*way) for way in ways] for _ in range(12)]
    return list(map(min, zip(*trials, strict=True)))


@cache
def onednn_pays(dtype: torch.dtype) -> bool:
    """Time oneDNN against torch's default product: on some processors it is twice as fast."""
    try:
        ours, default = _least_seconds((_onednn, dtype), (nn.functional.linear, dtype))
    except (RuntimeError, AttributeError):  # this build of torch has no such kernel
        return False
    # A near tie always goes the same way, so that timing noise does not change a run's rounding.
    return ours < 1.5 * default


@cache
def rounding_pays() -> bool:
    """The instructions are not enough: on an Intel processor without AMX, bfloat16 is the slower."""
    if not (torch.cpu._is_avx512_bf16_supported() and onednn_pays(torch.bfloat16)):
        return False
    rounded, exact = _least_seconds((_onednn, torch.bfloat16), (_onednn, torch.float32))
    return rounded < 0.9 * exact


class FrozenLinear:
    """x @ weight.T + bias through oneDNN, with a gradient for x alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None, packed: bool) -> None:
        self._weight, self.bias, self._packed = weight, bias, packed

    @cached_property
    def forward_weight(self) -> Tensor:
        return self._prepare(self._weight)

    @cached_property
    def backward_weight(self) -> Tensor:
        return self._prepare(self._weight.T)

    @cached_property
    def _rounded(self) -> "FrozenLinear":
        bias = None if self.bias is None else self.bias.bfloat16()
        return FrozenLinear(self._weight.bfloat16(), bias, self._packed)

    def _prepare(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256) if self._packed else weight

    def __call__(self, x: Tensor) -> Tensor:
        # Like packing, rounding copies the weight.
        if self._packed and self._weight.dtype == torch.float32 and is_rounded():
            return self._rounded(x.bfloat16())
        x = x.to(self._weight.dtype)
        if x.requires_grad:
            return _FrozenProduct.apply(x, self)
        return _onednn(x, self.forward_weight, self.bias)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: FrozenLinear) -> Tensor:
        ctx.linear = linear
        return _onednn(x, linear.forward_weight, linear.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _onednn(gradient, ctx.linear.backward_weight), None
