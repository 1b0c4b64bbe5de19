"""Faster arithmetic for the parts of a frozen model. Each replacement computes the same function."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import FastGELUActivation, GELUTanh, NewGELUActivation
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

from unecho.model.layout import matrix
from unecho.model.products import FrozenLinear, onednn_pays

GROUPED_ATTENTION = "unecho_grouped"
# Packing copies each weight once per direction, for a gain of about a tenth: worth it on small models only.
_PACKING_LIMIT_BYTES = 1 << 30
_GELU_LANES = 16


def override(module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Replace a module's arithmetic, inside the wrapper with which accelerate moves its weights."""
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    original = getattr(module, name)
    setattr(module, name, forward)
    return original


def accelerate_blocks(blocks: nn.Module) -> None:
    packed = sum(weight.nbytes for weight in blocks.parameters()) <= _PACKING_LIMIT_BYTES
    module: Any
    for module in blocks.modules():
        if type(module) in (NewGELUActivation, FastGELUActivation, GELUTanh):
            override(module, _tanh_gelu)
        elif not (isinstance(getattr(module, "weight", None), Tensor) and module.weight.is_cpu):
            continue
        elif type(module) in (nn.Linear, Conv1D) and onednn_pays(module.weight.dtype):
            override(module, FrozenLinear(matrix(module), module.bias, packed))
        elif type(module).__name__.endswith("RMSNorm") and module.weight.ndim == 1:
            _shorten_backward(module)


def _tanh_gelu(x: Tensor) -> Tensor:
    if x.is_cpu and x.shape[-1] % _GELU_LANES == 0 and onednn_pays(x.dtype):
        return _TanhGelu.apply(x)
    return nn.functional.gelu(x, approximate="tanh")


@cache
def _identity(dtype: torch.dtype) -> Tensor:
    return torch.eye(_GELU_LANES, dtype=dtype)


class _TanhGelu(torch.autograd.Function):
    """oneDNN's is several times faster than torch's, but torch offers it only as the end of a product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        lanes = x.reshape(-1, _GELU_LANES)
        found = torch.ops.mkldnn._linear_pointwise(lanes, _identity(x.dtype), None, "gelu", [], "tanh")
        return found.view(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # The slope of the erf form is quicker, and within 0.001: less than bfloat16 rounds away at 1.
        form = "none" if gradient.dtype == torch.bfloat16 else "tanh"
        return torch.ops.aten.gelu_backward(gradient, *ctx.saved_tensors, approximate=form)


def _shorten_backward(norm: Any) -> None:
    """Give an RMS norm a fused gradient, if a probe shows that it is the usual one."""
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0.0
    scale = norm.forward(torch.full_like(norm.weight, 1024)[None])[
        0
    ].float()  # some families add 1 to the weight
    probe = torch.linspace(-0.002, 0.005, len(scale), dtype=norm.weight.dtype)[None]
    expected = nn.functional.rms_norm(probe.float(), scale.shape, scale, epsilon)
    if torch.allclose(norm.forward(probe).float(), expected, rtol=4 * torch.finfo(probe.dtype).eps + 1e-5):
        own = override(norm, lambda x: _RMSNorm.apply(x, own, scale, epsilon) if x.requires_grad else own(x))


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, own: Callable[[Tensor], Tensor], scale: Tensor, epsilon: float
    ) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.epsilon = epsilon
        return own(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        x, scale = ctx.saved_tensors
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = (length.square() / len(scale) + ctx.epsilon).rsqrt().contiguous()
        gradient = gradient.to(x.dtype)
        centred, _, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, scale.shape, torch.zeros_like(inverse), inverse, scale, None, [True, False, False]
        )
        # A layer norm with a mean of zero differs only in taking out this average.
        average = (gradient @ scale.to(x.dtype))[..., None] * inverse / len(scale)
        return centred.add_(average.to(x.dtype)), None, None, None


def _grouped_attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """What sdpa computes. Queries that share a key head are stacked, so no key or value is repeated."""
    rows, heads, nodes, width = query.shape
    stacked = (rows, key.shape[1], -1)
    scores = (query.reshape(*stacked, width) @ key.mT).view(rows, heads, nodes, -1)
    weights = attention_mask.add(scores, alpha=options.get("scaling") or width**-0.5).softmax(-1)
    outputs = weights.view(*stacked, key.shape[2]) @ value
    return outputs.view(rows, heads, nodes, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(GROUPED_ATTENTION, _grouped_attention)
AttentionMaskInterface.register(GROUPED_ATTENTION, eager_mask)
