"""Prove at load that the engine gives the model's own answers, and find out which shortcuts are safe."""

import inspect
import random
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unecho.engine.cpu import can_walk
from unecho.engine.engine import Engine, Gating, Intervention
from unecho.engine.layout import find_layout, input_device
from unecho.engine.limits import Limits
from unecho.engine.packing import ROW_WIDTH, Ask, Batch
from unecho.engine.passes import evaluate
from unecho.engine.wrappers import is_customised
from unecho.errors import UnechoError

_REJECTIONS = (ValueError, RuntimeError, LookupError, TypeError, AssertionError)
"""How models turn down a shortcut. Those with ALiBi, for one, reject a tree's mask."""


def checked_engine(model: Any, name: str, *, recompute: bool = False) -> Engine:
    layout = find_layout(model, name)
    asks = _probes(model)
    reference = _reference(model, asks[-1], name)
    watched = is_customised(model) or is_customised(model.get_output_embeddings())
    engine = Engine(model, layout, recompute=recompute)
    # Errors are shares of the spread of the logits. The second figure is for 16-bit arithmetic.
    gross, fine = (0.02, 1e-4) if model.dtype == torch.float32 else (0.5, 0.03)
    engine.replaces_head = not watched and _head_is_replaceable(engine, asks[-1], reference, gross)
    engine.shares_passes = not engine.customised
    rows = _last_logits(engine, asks)
    noise = _error(rows[-1], reference)
    if not noise <= gross:
        raise UnechoError(f"{name} cannot be gated: its logits change when unecho runs it.")
    closed = Gating(torch.zeros(1, *layout.shape, 1))
    if torch.equal(_last_logits(engine, asks[-1:], closed), _last_logits(engine, asks[-1:])):
        raise UnechoError(f"{name} cannot be gated: zeroing all of its heads changes nothing.")
    tolerance = fine + (4 * noise if model.dtype == torch.float32 else 2 * _rounding(engine, asks, rows))
    if engine.customised:  # a hook may expect one sequence at a time
        engine.shares_passes = True
        engine.shares_passes = _still_gives(engine, asks, rows, tolerance)
        return engine
    engine.unread = torch.nan  # it spreads if a later step, such as a convolution, looks back
    engine.unread = 0.0 if _still_gives(engine, asks, rows, tolerance) else None
    engine.packs_trees = _trees_agree(engine, asks, rows, tolerance)
    engine.walks_trees = engine.packs_trees and _walking_agrees(engine, asks, rows, tolerance)
    engine.skips_layers = _skipping_is_exact(engine, asks[-1])
    return engine


def _probes(model: Any) -> list[Ask]:
    """Branches from one stem, which fill a row as long as real ones."""
    reach = Limits.of(model.config.get_text_config()).reach
    vocabulary = model.get_input_embeddings().weight.shape[0]
    length = max(1, min(reach, ROW_WIDTH) // 5)
    draw = random.Random(0)

    def tokens() -> tuple[int, ...]:
        return tuple(draw.randrange(3, min(vocabulary, 2000)) for _ in range(length))

    stem = tokens()
    return sorted(Ask(stem + tokens(), (0,)) for _ in range(3))


@torch.no_grad()
def _reference(model: Any, ask: Ask, name: str) -> Tensor:
    ids = torch.tensor([ask.prompt, (*ask.prompt[:-1], ask.prompt[-1] - 1)], device=input_device(model))
    logits = (
        torch.cat([model(input_ids=row[None], use_cache=False).logits for row in ids]).float().to(ids.device)
    )
    if not logits.isfinite().all():
        raise UnechoError(f"{name} gives NaN or infinite logits in {model.dtype}. Try --dtype float32.")
    if _error(logits[0, -2], logits[1, -2]) > (1e-4 if model.dtype == torch.float32 else 0.05):
        subject = f"With its hooks, {name}" if any(map(is_customised, model.modules())) else name
        raise UnechoError(
            f"{subject} is not a causal language model: later tokens change earlier predictions."
        )
    return logits[0, -1]


@torch.no_grad()
def _last_logits(engine: Engine, asks: list[Ask], intervention: Intervention | None = None) -> Tensor:
    found: dict[int, Tensor] = {}
    for batch in engine.batches(asks):
        logits = engine.logits(batch, intervention, whole_vocabulary=True)
        found.update(zip(batch.owners.tolist(), logits[batch.reads], strict=True))
    return torch.stack([found[index] for index in range(len(asks))])


def _rounding(engine: Engine, asks: list[Ask], rows: Tensor) -> float:
    """How far the logits move when the embeddings are off in their last digit. It grows with depth."""
    digit = torch.finfo(engine.model.dtype).eps

    def nudged(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        every_other = torch.arange(output.shape[-1], device=output.device) % 2
        return output * (1 + digit * every_other).to(output.dtype)

    with engine.model.get_input_embeddings().register_forward_hook(nudged):
        return _error(_last_logits(engine, asks), rows)


def _head_is_replaceable(engine: Engine, ask: Ask, reference: Tensor, tolerance: float) -> bool:
    """It is not where more than a cap or a scale follows the output layer."""
    engine.replaces_head, tokens = True, [0, 1, int(reference.argmax()), len(reference) - 1]
    try:
        (whole,) = _last_logits(engine, [ask])
        alone = evaluate(engine, [Ask(ask.prompt, (token,)) for token in tokens], None)["value"]
        apart = (torch.from_numpy(alone).to(whole) - whole[tokens]).abs().max() / whole.std()
        return _error(whole, reference) <= tolerance and bool(apart <= tolerance)
    except _REJECTIONS:
        return False


def _trees_agree(engine: Engine, asks: list[Ask], rows: Tensor, tolerance: float) -> bool:
    takes_positions = "position_ids" in inspect.signature(engine.model.forward).parameters
    if not takes_positions or len(engine.layout.sites) < len(engine.layout.blocks):
        return False  # positions come from the row itself, or a recurrent layer runs along it
    if any(isinstance(module, nn.Conv1d) for module in engine.layout.blocks.modules()):
        return False  # a convolution's leak between branches can be small enough to pass for rounding
    engine.packs_trees = True
    return _still_gives(engine, asks, rows, tolerance)


def _walking_agrees(engine: Engine, asks: list[Ask], rows: Tensor, tolerance: float) -> bool:
    engine.walks_trees = can_walk(engine.model)
    return engine.walks_trees and _still_gives(engine, asks, rows, tolerance)


def _still_gives(engine: Engine, asks: list[Ask], rows: Tensor, tolerance: float) -> bool:
    try:
        return _error(_last_logits(engine, asks), rows) <= tolerance
    except _REJECTIONS:
        return False


@torch.no_grad()
def _skipping_is_exact(engine: Engine, ask: Ask) -> bool:
    """It is not where blocks pass each other more than a residual stream of (row, node, ...)."""
    engine.skips_layers, depth = True, len(engine.layout.blocks)
    (batch,) = engine.batches([Ask(ask.prompt[:5], ask.answer)])
    outputs: dict[int, Any] = {}
    with engine.recording_blocks(outputs):
        expected = engine.logits(batch)

    def stream(layer: int, _batch: Batch) -> Any:
        output = outputs[layer - 1]
        hidden, *rest = [output] if isinstance(output, Tensor) else output
        if hidden.shape[:2] != batch.ids.shape:
            raise ValueError("the stream has other axes")
        return hidden if hidden is output else (hidden, *[None] * len(rest))

    try:
        for layer in (depth - 1, depth // 2):
            with engine.skipping_to(layer, partial(stream, layer)):
                if not (engine.logits(batch) - expected).abs().max() < 1e-4:
                    return False
    except (*_REJECTIONS, AttributeError):
        return False
    return True


def _error(logits: Tensor, expected: Tensor) -> float:
    return float(((logits - expected).std(-1) / expected.std(-1)).max())
