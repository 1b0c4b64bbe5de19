"""Products in bfloat16 within a float32 model, for work that rounding does not harm, such as training."""

import torch


def rounding_pays() -> bool:
    """Only on a processor with the instructions: elsewhere bfloat16 is emulated, and slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def is_rounded() -> bool:
    return torch.is_autocast_enabled("cpu")
