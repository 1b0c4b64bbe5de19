"""How long a prompt, a packed row and a batch may be."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from unecho.engine.layout import Layout

LONGEST_PROMPT = 131_072
LONGEST_WALKED = 128
"""On longer prompts, matrix products under a mask are quicker than visiting each node's ancestors."""
_LOCAL_ATTENTION = (
    "sliding_window",
    "sliding_window_size",
    "window_size",
    "attention_window_size",
    "attention_chunk_size",
)
_SPARSE_ATTENTION = ("index_topk", "indexer_budget", "keep_window_size")


@dataclass(frozen=True)
class Limits:
    window: int
    """The longest prompt."""
    reach: int
    """How far every layer attends. A tree's mask replaces the model's own, so trees stay within this."""
    rope_switch: int
    """Past this length, longrope changes every prompt in the same call."""
    dense: int
    """Past this length, sparse attention picks among its keys, and padding changes how it breaks ties."""

    @classmethod
    def of(cls, config: Any) -> "Limits":
        def least(*names: str) -> int:
            values = [getattr(config, name, None) for name in names]
            return min([LONGEST_PROMPT, *(value for value in values if isinstance(value, int) and value > 0)])

        window = least("max_position_embeddings", "max_seq_len")
        rope = getattr(config, "rope_parameters", None) or {}
        switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else window
        dense = least(*_SPARSE_ATTENTION)
        return cls(window, min(window, dense, least(*_LOCAL_ATTENTION)), switch, dense)

    def regime(self, length: int) -> tuple[bool, bool]:
        """Prompts may share a pass only if this is the same for them."""
        return length <= self.reach, length > self.rope_switch


def node_bytes(model: Any, layout: Layout) -> int:
    """A backward pass keeps about 40 vectors of the hidden size for each node and layer."""
    return 40 * len(layout.blocks) * model.config.get_text_config().hidden_size * model.dtype.itemsize


def token_budget(model: Any, layout: Layout, device: torch.device) -> int:
    """Nodes in one pass: a power of two, so that small changes in free memory change nothing."""
    if device.type == "cuda":
        free, ceiling = torch.cuda.mem_get_info(device)[0], 16_384
    else:  # larger batches fall out of the processor's caches and run no faster
        free, ceiling = psutil.virtual_memory().available, 1024
    return min(ceiling, 1 << max(6, (free // node_bytes(model, layout)).bit_length() - 1))


def scoring_share(device: torch.device) -> int:
    """Token budgets in a pass without gradients, which keeps the activations of one layer alone."""
    return 4 if device.type == "cuda" else 1


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
