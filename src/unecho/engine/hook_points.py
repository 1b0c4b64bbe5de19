"""Read and change what passes any module, named as transformers or TransformerLens names it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unecho.engine.activations import Positions
from unecho.engine.engine import Engine
from unecho.engine.layout import Layout
from unecho.engine.packing import Ask
from unecho.engine.passes import Round, evaluate_rounds
from unecho.errors import UnechoError, excerpt

Change = Callable[[Tensor], Tensor]
"""From float32 states, as (token, channel), to those that take their place."""
_LENS_PARTS = {
    "input": ("hook_resid_pre", "hook_in"),
    "output": ("hook_resid_post", "hook_out"),
    "heads": ("attn.hook_z", "attn.o.hook_in"),
    "attention": ("hook_attn_out", "attn.hook_out"),
    "mlp": ("hook_mlp_out", "mlp.hook_out"),
}
_NORM_AFTER = {"hook_attn_out": "post_attention_layernorm", "hook_mlp_out": "post_feedforward_layernorm"}


class HookPoint(NamedTuple):
    name: str
    module: nn.Module
    layer: int
    """A change here reaches no block below this one."""
    is_input: bool = False


class _Reached(Exception):
    """Ends a pass that has given what it was run for."""


def find_hook_point(layout: Layout, name: str) -> HookPoint:
    """Such as blocks.5.hook_resid_post, or a module's path within the model or its base: h.5.mlp."""
    found = _by_lens_name(layout, name) or _by_path(layout.model, name)
    if found is None:
        blocks = next(path for path, each in layout.model.named_modules() if each is layout.blocks)
        raise UnechoError(
            f"{layout.name} has no hook point {excerpt(name)}. Its blocks are {blocks}.0 to "
            f"{blocks}.{len(layout.blocks) - 1}."
        )
    module, is_input = found
    layer = next((at for at, block in enumerate(layout.blocks) if module in block.modules()), 0)
    return HookPoint(name, module, layer, is_input)


def _by_path(model: Any, name: str) -> tuple[nn.Module, bool] | None:
    modules = dict(model.named_modules()) | dict(model.base_model.named_modules())
    return (modules[name], False) if name and name in modules else None


def _by_lens_name(layout: Layout, name: str) -> tuple[nn.Module, bool] | None:
    """The module, and whether its input is meant."""
    parsed = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    if not parsed or int(parsed[1]) >= len(layout.blocks):
        return None
    layer, hook = int(parsed[1]), parsed[2]
    block = layout.blocks[layer]
    if hook in _NORM_AFTER and hasattr(block, _NORM_AFTER["hook_mlp_out"]):  # as in Gemma 2 and OLMo 2
        return block.get_submodule(_NORM_AFTER[hook]), False
    projection = next((site.projection for site in layout.sites if site.layer == layer), None)
    modules = {"input": block, "output": block, "heads": projection, "attention": projection}
    modules["mlp"] = getattr(block, "mlp", None)
    part = next((part for part, hooks in _LENS_PARTS.items() if hook in hooks), "")
    module = modules.get(part)
    return None if module is None else (module, part in ("input", "heads"))


def states_at(engine: Engine, point: HookPoint, prompts: Sequence[Positions]) -> Tensor:
    """(token, channel) on the CPU: each prompt's chosen positions in turn. Later modules do not run."""
    reached: list[Tensor] = []

    def stop(states: Tensor) -> Tensor:
        reached.append(states)
        raise _Reached

    def work() -> Tensor:
        found = {}
        for batch in engine.batches([each.ask for each in prompts]):
            with _hooked(engine, point, stop), suppress(_Reached):
                engine.logits(batch)
            if not reached:
                raise UnechoError(f"{engine.layout.name} never calls its module {point.name}.")
            read = reached.pop().cpu()[batch.nodes[batch.reads].cpu()]
            for number, start in zip(*np.unique(batch.owners, return_index=True), strict=True):
                chosen = np.array(prompts[number].chosen)
                found[number] = read[start + chosen - chosen.min()]
        return torch.cat([found[number] for number in range(len(prompts))])

    with torch.no_grad():
        return engine.fitting_memory(work)


def changed_log_probabilities(
    engine: Engine, point: HookPoint, asks: Sequence[Ask], changes: Sequence[Change]
) -> np.ndarray:
    """(1 + change, ask): first as the model is, then under each change, which spares the first position."""
    rounds = [Round(None, point.layer, partial(_hooked, engine, point, change)) for change in changes]
    return evaluate_rounds(engine, asks, [Round(None), *rounds], whole_vocabulary=True)["value"]


@contextmanager
def _hooked(engine: Engine, point: HookPoint, change: Change) -> Iterator[None]:
    def changed(value: Any) -> Any:
        if isinstance(value, tuple) and value:
            return changed(value[0]), *value[1:]
        assert engine.batch is not None
        positions = engine.batch.positions
        if not isinstance(value, Tensor) or value.shape[:-1] not in (positions.shape, (positions.numel(),)):
            raise UnechoError(f"{point.name} of {engine.layout.name} does not give one vector a token.")
        states = value.flatten(0, -2).float()
        is_first = (positions == 0).reshape(-1, 1).to(value.device)
        return torch.where(is_first, states, change(states)).to(value.dtype).view(value.shape)

    if point.is_input:
        hook = point.module.register_forward_pre_hook(lambda _module, inputs: changed(inputs))
    else:
        hook = point.module.register_forward_hook(lambda _module, _inputs, output: changed(output))
    unread, engine.unread = engine.unread, None  # the last block must compute every node
    try:
        with hook:
            yield
    finally:
        engine.unread = unread
