"""Products in bfloat16 within a float32 model, for work that rounding does not harm, such as training."""

import torch


def is_rounded() -> bool:
    return torch.is_autocast_enabled("cpu")
