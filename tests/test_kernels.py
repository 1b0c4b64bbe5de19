"""Each faster kernel against the module that it replaces, in float64 where torch allows."""

import copy

import pytest
import torch
from conftest import scorer_for
from tiny import tiny_model
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from unecho.model.engine import gating
from unecho.model.kernels import accelerate_blocks
from unecho.model.packing import Ask
from unecho.model.passes import gradients


class OddRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


def value_and_gradient(module, x, pull):
    x = x.clone().requires_grad_()
    y = module(x)
    return torch.stack([y, *torch.autograd.grad(y, x, pull.to(y))]).double()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("size", [0.003, 3.0])  # the small one makes a norm's epsilon count
@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm, OddRMSNorm, NewGELUActivation])
def test_a_kernel_keeps_the_value_and_the_gradient(kind, size, dtype, tolerance):
    torch.manual_seed(0)
    module = (kind() if kind is NewGELUActivation else kind(48, 1e-5)).requires_grad_(False)
    for weight in module.parameters():
        weight.normal_(0.5)
    x, pull = (size * torch.randn(3, 5, 48)).to(dtype).transpose(0, 1), (1 + torch.randn(5, 3, 48)).to(dtype)
    expected = value_and_gradient(copy.deepcopy(module.to(dtype)).double(), x.double(), pull)
    accelerate_blocks(nn.ModuleList([module]))
    assert ("forward" in vars(module)) == (kind is not OddRMSNorm)
    error = (value_and_gradient(module, x, pull) - expected).flatten(1).abs().amax(1)
    assert (error < tolerance * expected.flatten(1).abs().amax(1)).all()


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "gpt_bigcode", "mistral", "granite", "gemma2", "gpt_neo"]
)
def test_bfloat16_follows_float32(family):
    model = tiny_model(family, initializer_range=0.1).bfloat16().float()
    asks = [Ask((5, 6, 7, *range(start, 2 * start)), (4,)) for start in (3, 9, 30)]

    def by_gate(engine):
        gates = torch.ones(1, *engine.layout.shape, 1, requires_grad=True)
        return gradients(engine, asks, [gates], lambda batch: engine.logits(batch, gating(gates)).sum())[0]

    exact, rounded = (by_gate(scorer_for(model, dtype=dtype).engine) for dtype in ("float32", "bfloat16"))
    assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()
