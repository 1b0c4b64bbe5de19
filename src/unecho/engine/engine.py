"""Run asks through a transformers model, with an intervention on its heads' outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unecho.engine.cpu import accelerate, float32_product
from unecho.engine.layout import LINEAR_TYPES, Layout, Updates, input_device
from unecho.engine.limits import LONGEST_WALKED, Limits, is_out_of_memory, scoring_share, token_budget
from unecho.engine.packing import UNEDITED, Ask, Batch, pack
from unecho.engine.rewiring import use_native_gelu, wrap
from unecho.engine.wrappers import drop_weights, is_customised
from unecho.errors import UnechoError

Intervention = Callable[[int, Tensor, Batch], Tensor]
"""(site, head outputs as (row, node, head, channel), batch) to new head outputs."""


class Gating:
    """Multiply head outputs by `gains`: (variant, site, head, 1 or channel), in the outputs' dtype."""

    def __init__(self, gains: Tensor, device: torch.device | None = None) -> None:
        """They move to `device` once the sites have been read, which would otherwise make a GPU wait."""
        self._by_site = gains.to(device).unbind(1)
        self.sites: Sequence[int] = range(len(self._by_site))
        if not gains.requires_grad:
            self.sites = (gains != 1).transpose(0, 1).flatten(1).any(1).nonzero()[:, 0].tolist()

    def __call__(self, site: int, outputs: Tensor, batch: Batch | None) -> Tensor:
        if site not in self.sites:
            return outputs
        chosen = self._by_site[site][..., : outputs.shape[-1]].to(outputs.device)
        if batch is not None and len(chosen) > 1:
            # Unlike indexing, an embedding sums its gradient in a fixed order.
            choices = torch.cat([torch.ones_like(chosen[:1]), chosen]).flatten(1)
            rows = batch.variants.to(outputs.device) - UNEDITED
            chosen = nn.functional.embedding(rows, choices).unflatten(-1, chosen.shape[1:])
        return outputs * chosen.to(outputs.dtype)


class Engine:
    """Owns `model` and rewires it for good: give it a private copy of a user's model."""

    def __init__(self, model: Any, layout: Layout, *, recompute: bool = False) -> None:
        self.model, self.layout = model, layout
        self.limits = Limits.of(model.config.get_text_config())
        self.device = input_device(model)
        self.vocabulary = model.get_output_embeddings().weight.shape[0]
        self.budget = token_budget(model, layout, self.device)
        self.scoring_share = scoring_share(self.device)
        self.in_main_memory = all(weight.is_cpu for weight in layout.blocks.parameters())
        self.recompute = recompute
        self.customised = any(map(is_customised, model.modules()))
        """A user's hooks must see what transformers would show them: whole sequences, and no padding."""
        self.packs_trees = self.walks_trees = self.skips_layers = self.replaces_head = False
        self.unread: float | None = None
        """What the last block's projection and MLP give at nodes that no ask reads. None computes them."""
        self.shares_passes = True
        self.batch: Batch | None = None
        self._intervention: Intervention | None = None
        self._update_hooks = ExitStack()
        self._whole_vocabulary = False
        self._unembedding: Callable[[Tensor], Tensor] | None = None
        self._shortcut: tuple[int, Any] = (0, None)
        if not self.customised:
            self._speed_up()
        self._rewire()

    def batches(self, asks: Sequence[Ask], *, trees: bool = True, walk: bool = True) -> Iterator[Batch]:
        """Without `walk`, attention gets a mask even where it could follow paths."""
        longest_walked = LONGEST_WALKED if trees and walk and self.walks_trees else 0
        budget = self.budget * (1 if torch.is_grad_enabled() else self.scoring_share)
        groups = defaultdict(list)
        for index, ask in enumerate(asks):
            length = len(ask.prompt) + len(ask.answer) - 1
            unpadded = length if self.customised or length > self.limits.dense else 0
            groups[*self.limits.regime(length), length <= longest_walked, unpadded].append(index)
        for (within_reach, _, short, _), chosen in sorted(groups.items()):
            width = self.limits.reach if trees and self.packs_trees and within_reach else 0
            yield from pack(
                asks,
                chosen,
                budget=budget if self.shares_passes else 0,
                tree_width=width,
                walked=short and within_reach,
                device=self.device,
            )

    def logits(
        self,
        batch: Batch,
        intervention: Intervention | None = None,
        updates: Updates | None = None,
        *,
        whole_vocabulary: bool = False,
    ) -> Tensor:
        """Float32 logits: of each read's target, or (node that is read, vocabulary)."""
        # All of this stays in place until the next pass, since a backward pass may recompute activations.
        self._reset()
        self.batch, self._intervention, self._whole_vocabulary = batch, intervention, whole_vocabulary
        self.layout.hook_updates(updates or {}, self._update_hooks)
        mask = batch.paths() if batch.walked else batch.mask(self.model.dtype)
        tree = {} if mask is None else {"attention_mask": mask, "position_ids": batch.positions}
        logits = self.model(input_ids=batch.ids, use_cache=False, **tree).logits.to(self.device)
        if self.replaces_head:
            return (logits[0] if whole_vocabulary else logits[0, :, 0]).float()
        read = logits.flatten(0, 1).index_select(0, batch.nodes).float()
        return read if whole_vocabulary else read[batch.reads, batch.targets]

    def placed(self, updates: Updates) -> Updates:
        """On each weight's device and in its dtype, so that no pass has to move them."""
        weights = {name: self.layout.linears[name].weight for name in updates}
        return {
            name: (down, up) if weights[name].is_meta else (down.to(weights[name]), up.to(weights[name]))
            for name, (down, up) in updates.items()
        }

    def fitting_memory[T](self, work: Callable[[], T]) -> T:
        """Do `work`, again with smaller batches and then recomputed activations if memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._reset()
            torch.cuda.empty_cache()
            if self.budget > 32:
                self.budget //= 2
            elif torch.is_grad_enabled() and not self.recompute:
                self.recompute = True
            else:
                raise UnechoError(
                    f"{self.layout.name} runs out of memory on a single prompt. "
                    "Try --device auto, --dtype bfloat16 or shorter prompts."
                )

    @contextmanager
    def recording_blocks(self, outputs: dict[int, Any], first: int = 0) -> Iterator[None]:
        """Keep what each block from `first` on returns, by layer, if `skipping_to` can use it."""
        with ExitStack() as hooks:
            for layer, block in enumerate(self.layout.blocks[first:] if self.skips_layers else [], first):
                hooks.enter_context(
                    block.register_forward_hook(lambda _b, _i, output, at=layer: outputs.update({at: output}))
                )
            yield

    @contextmanager
    def skipping_to(self, layer: int, output: Callable[[Batch], Any]) -> Iterator[None]:
        """Skip the blocks below `layer`, given the `output` that the last of them would return."""
        self._shortcut = (layer if self.skips_layers else 0, output)
        try:
            yield
        finally:
            self._shortcut = (0, None)

    @contextmanager
    def untouched(self) -> Iterator[Any]:
        """The model as transformers runs it, for generation."""
        self._reset()
        with torch.no_grad():
            yield self.model

    def release(self) -> None:
        """Let go of the weights. The engine cannot run afterwards; a user's own model keeps its own."""
        self._reset()
        self._unembedding = None
        for module in self.model.modules():
            vars(module).pop("forward", None)  # a faster kernel holds copies of its weight
        drop_weights(self.model)
        torch.cuda.empty_cache()

    def _reset(self) -> None:
        self.batch = self._intervention = None
        self._update_hooks.close()

    def _rewire(self) -> None:
        for number, site in enumerate(self.layout.sites):
            site.projection.register_forward_pre_hook(partial(self._intervene, number))
        for layer, block in enumerate(self.layout.blocks):
            wrap(block, partial(self._run_block, layer))
        head = self.model.get_output_embeddings()
        wrap(head, partial(self._unembed, head))

    def _speed_up(self) -> None:
        if self.in_main_memory:
            accelerate(self.model, self.layout.blocks)
        else:
            use_native_gelu(self.layout.blocks)
        for module in self._after_last_attention():
            wrap(module, self._read_nodes_only)

    def _after_last_attention(self) -> list[nn.Module]:
        """The last block's projection and MLP, whose output at one node reaches no other node."""
        site, block = self.layout.sites[-1], self.layout.blocks[-1]
        if site.layer != len(self.layout.blocks) - 1:
            return []
        mlps = [child for child in block.children() if type(child).__name__.endswith("MLP")]
        return [
            site.projection,
            *(mlp for mlp in mlps if isinstance(next(mlp.children(), None), LINEAR_TYPES)),
        ]

    def _intervene(self, site: int, _module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
        if self._intervention is None or self.batch is None:
            return None
        outputs = inputs[0].reshape(*self.batch.ids.shape, self.layout.heads_per_layer, -1)
        return (self._intervention(site, outputs, self.batch).reshape(inputs[0].shape),)

    def _run_block(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if layer < self._shortcut[0]:
            return self._shortcut[1](self.batch)
        if self.recompute and torch.is_grad_enabled():
            # On a GPU the backward pass has a thread of its own, which must attend as this one did.
            return checkpoint(copy_context().run, forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def _read_nodes_only(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = self.batch
        if batch is None or self.unread is None or len(args) != 1 or kwargs:
            return forward(*args, **kwargs)
        if args[0].shape[:-1] != batch.ids.shape:
            return forward(*args, **kwargs)
        nodes = batch.nodes.to(args[0].device)
        read = forward(args[0].flatten(0, 1).index_select(0, nodes)[None])[0]
        whole = read.new_full((batch.ids.numel(), read.shape[-1]), self.unread).index_copy(0, nodes, read)
        return whole.unflatten(0, batch.ids.shape)

    def _unembed(self, head: Any, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """Stand in for the output layer alone, so that the model still applies its own cap or scale."""
        if not self.replaces_head:
            return forward(hidden)
        batch = self.batch
        if batch is not None:
            hidden = hidden.flatten(0, 1).index_select(0, batch.nodes.to(hidden.device))[None]
        if batch is None or self._whole_vocabulary:
            self._unembedding = self._unembedding or float32_product(head.weight.detach(), head.bias)
            return self._unembedding(hidden.float())
        reads, targets = batch.reads.to(hidden.device), batch.targets.to(hidden.device)
        logits = (nn.functional.embedding(reads, hidden[0].float()) * head.weight[targets].float()).sum(-1)
        return (logits if head.bias is None else logits + head.bias[targets].float())[None, :, None]
