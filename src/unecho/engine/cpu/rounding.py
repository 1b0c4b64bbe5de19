"""Products in bfloat16 within a float32 model, for work that rounding does not harm, such as training."""

import torch


def rounded_products(model_dtype: torch.dtype = torch.float32) -> torch.autocast:
    """Only on a processor with the instructions: elsewhere bfloat16 is emulated, and slower than float32."""
    pays = model_dtype == torch.float32 and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=pays)


def is_rounded() -> bool:
    return torch.is_autocast_enabled("cpu")
