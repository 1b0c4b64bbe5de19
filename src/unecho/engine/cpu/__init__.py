"""Faster arithmetic for the CPU. The rest of the engine imports these names and no others."""

from unecho.engine.cpu.kernels import accelerate, float32_product
from unecho.engine.cpu.products import rounding_pays
from unecho.engine.cpu.rounding import is_rounded
from unecho.engine.cpu.walking import can_walk, is_paths, walked_weights

__all__ = [
    "accelerate",
    "can_walk",
    "float32_product",
    "is_paths",
    "is_rounded",
    "rounding_pays",
    "walked_weights",
]
