"""Reach inside attention: queries, keys and values, and chosen rows of the attention weights."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from unecho.engine.cpu import is_paths, walked_weights
from unecho.engine.engine import Engine
from unecho.engine.packing import Ask, Batch, Ids
from unecho.engine.passes import evaluate
from unecho.errors import Unsupported

_NAME = "unecho"


class Attending(NamedTuple):
    """One layer's attention, about to run.

    Tensors are (row, node, head, channel), with a key for every head.
    """

    site: int
    inputs: dict[str, Tensor]
    """query, key and value. A tap may replace them."""
    weights: Callable[[Tensor], Tensor]
    """From (row, chosen nodes) to their attention weights, as (row, head, chosen node, node).

    In a walked batch, the last axis is the position along the chosen node's path.
    """


Tap = Callable[[Attending], None]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> Any:
    site, tap, implementation = module.unecho_tap
    # The architecture's own function knows about its soft-cap and its sinks.
    eager = sys.modules[type(module).__module__].eager_attention_forward
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))

    def weights(nodes: Tensor) -> Tensor:
        index = nodes.to(query.device)[:, None, :, None]
        if is_paths(attention_mask):
            return walked_weights(query, key, attention_mask, options.get("scaling"))[:, :, nodes[0]]
        mask = attention_mask.expand(len(nodes), -1, -1, -1).take_along_dim(index, dim=2)
        return eager(module, query.take_along_dim(index, dim=2), key, value, mask, **options)[1]

    inputs = {"query": query.transpose(1, 2), "key": key.transpose(1, 2), "value": value.transpose(1, 2)}
    with _setting(module, "num_key_value_groups", 1):
        tap(Attending(site, inputs, weights))
        tapped = [each.transpose(1, 2) for each in inputs.values()]
        return ALL_ATTENTION_FUNCTIONS.get(implementation, eager)(module, *tapped, attention_mask, **options)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, eager_mask)  # without this, the function would be given no mask


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before) if before is not None else delattr(owner, name)


@contextmanager
def tapping(engine: Engine, tap: Tap) -> Iterator[None]:
    config = engine.model.config.get_text_config()
    with ExitStack() as changes:
        for number, site in enumerate(engine.layout.sites):
            for module in site.attention.modules():
                changes.enter_context(
                    _setting(module, "unecho_tap", (number, tap, config._attn_implementation))
                )
        changes.enter_context(_setting(config, "_attn_implementation", _NAME))
        yield


def can_tap(engine: Engine) -> bool:
    """Some architectures compute attention themselves and never call a registered function."""
    reached = set()
    try:
        with tapping(engine, lambda attending: reached.add(attending.site)):
            evaluate(engine, [Ask((3, 4), (0,))], None)
    except (AttributeError, KeyError, TypeError):
        return False
    return len(reached) == len(engine.layout.sites)


def attention_rows(
    engine: Engine, prompts: Sequence[tuple[Ids, Sequence[int]]]
) -> Iterator[tuple[int, Tensor]]:
    """For each prompt and its chosen positions: (number, weights as (head, chosen, position))."""
    capture = _capture_rows if can_tap(engine) else _capture_whole
    left = dict.fromkeys(range(len(prompts)))
    batches: Iterator[tuple[Batch, list[int]]] | None = None

    def next_batch() -> dict[int, Tensor]:
        """A failure drops the packing, so that the retry packs what is left within its smaller budget."""
        nonlocal batches
        packing, batches = batches or _packed(engine, prompts, list(left), capture is _capture_rows), None
        batch, numbers = next(packing)
        found = _rows_of(engine, batch, {ask: prompts[numbers[ask]][1] for ask in batch.owners}, capture)
        batches = packing
        return {numbers[ask]: weights for ask, weights in found.items()}

    while left:
        with torch.no_grad():
            found = engine.fitting_memory(next_batch)
        for number, weights in found.items():
            del left[number]
            yield number, weights


def _packed(
    engine: Engine, prompts: Sequence[tuple[Ids, Sequence[int]]], numbers: list[int], walk: bool
) -> Iterator[tuple[Batch, list[int]]]:
    asks = [Ask(prompts[number][0], (0,)) for number in numbers]
    return ((batch, numbers) for batch in engine.batches(asks, walk=walk))


def _rows_of(
    engine: Engine, batch: Batch, positions: Mapping[int, Sequence[int]], capture: Callable[..., Any]
) -> dict[int, Tensor]:
    """By ask."""
    paths = dict(zip(batch.owners.tolist(), map(batch.path, batch.nodes[batch.reads].tolist()), strict=True))
    chosen = {ask: path[list(positions[ask])].tolist() for ask, (_, path) in paths.items()}
    slots: list[dict[int, int]] = [{} for _ in batch.ids]  # by row: where each chosen column is kept
    for ask, (row, _) in paths.items():
        for column in chosen[ask]:
            slots[row].setdefault(column, len(slots[row]))
    found: dict[int, Tensor] = {}
    with capture(engine, pad_sequence([torch.tensor(list(row)) for row in slots], batch_first=True), found):
        engine.logits(batch)
    weights, by_ask = torch.cat([found[site].cpu() for site in sorted(found)], dim=1), {}
    for ask, (row, path) in paths.items():
        kept = [slots[row][column] for column in chosen[ask]]
        by_ask[ask] = weights[row][:, kept][..., slice(len(path)) if batch.walked else path.cpu()].float()
    return by_ask


def _capture_rows(engine: Engine, nodes: Tensor, found: dict[int, Tensor]) -> Any:
    return tapping(engine, lambda attending: found.update({attending.site: attending.weights(nodes)}))


@contextmanager
def _capture_whole(engine: Engine, nodes: Tensor, found: dict[int, Tensor]) -> Iterator[None]:
    """Take the rows from the module's own weights, of which one layer's are alive at a time."""

    def keep(site: int, _module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) or not isinstance(output[1], Tensor):
            raise Unsupported(f"{engine.layout.name} does not give its attention weights.")
        found[site] = output[1].take_along_dim(nodes.to(output[1].device)[:, None, :, None], dim=2)

    with ExitStack() as changes:
        changes.enter_context(
            _setting(engine.model.config.get_text_config(), "_attn_implementation", "eager")
        )
        for number, site in enumerate(engine.layout.sites):
            changes.enter_context(site.attention.register_forward_hook(partial(keep, number)))
        yield
