"""The other tools, each used as its documentation shows, behind one small interface.

`logits(ids, changes)` applies a function to the head outputs, (row, position, head, channel), of each layer
in `changes`. `patterns(ids)` gives every layer's attention weights.
"""

from contextlib import ExitStack

import torch


def attention_of(model, layer):
    if hasattr(model, "transformer"):
        attention = model.transformer.h[layer].attn
        return attention, attention.c_proj
    attention = model.model.layers[layer].self_attn
    return attention, attention.o_proj


def on_flat(change, outputs, heads):
    return change(outputs.unflatten(-1, (heads, -1))).flatten(-2)


class Hooks:
    """Plain transformers with forward hooks, for margins alone."""

    def __init__(self, model):
        self.model, self.heads = model, model.config.num_attention_heads

    def logits(self, ids, changes):
        with ExitStack() as hooks:
            for layer, change in changes.items():
                projection = attention_of(self.model, layer)[1]
                hooks.enter_context(
                    projection.register_forward_pre_hook(lambda _, x, f=change: on_flat(f, x[0], self.heads))
                )
            return self.model(ids, use_cache=False).logits


class TransformerLens:
    def __init__(self, name, dtype):
        from transformer_lens.model_bridge import TransformerBridge

        self.model = TransformerBridge.boot_transformers(name, device="cpu", dtype=dtype)
        self.model.requires_grad_(False)

    def logits(self, ids, changes):
        hooks = [
            (f"blocks.{layer}.attn.hook_z", lambda z, hook, f=change: f(z))
            for layer, change in changes.items()
        ]
        return self.model.run_with_hooks(ids, fwd_hooks=hooks)

    def patterns(self, ids):
        _, cache = self.model.run_with_cache(
            ids, names_filter=lambda name: name.endswith("hook_pattern"), return_type=None
        )
        return [cache[f"blocks.{layer}.attn.hook_pattern"] for layer in range(self.model.cfg.n_layers)]


class Nnsight:
    def __init__(self, name, dtype):
        from nnsight import TransformersModel

        self.model = TransformersModel(name, dispatch=True, dtype=dtype)
        self.model._module.requires_grad_(False)
        self.config = self.model._module.config

    def logits(self, ids, changes):
        with self.model.trace({"input_ids": ids, "attention_mask": torch.ones_like(ids)}):
            for layer, change in sorted(changes.items()):
                projection = attention_of(self.model, layer)[1]
                projection.input = on_flat(change, projection.input, self.config.num_attention_heads)
            logits = self.model.output.logits.save()
        return logits  # noqa: RET504 - a trace block cannot return

    def patterns(self, ids):
        import nnsight

        self.model._module.set_attn_implementation("eager")
        with self.model.trace({"input_ids": ids, "attention_mask": torch.ones_like(ids)}):
            found = nnsight.save([])
            for layer in range(self.config.num_hidden_layers):
                found.append(attention_of(self.model, layer)[0].output[1])
        return found


PEERS = {"TransformerLens": TransformerLens, "nnsight": Nnsight}
