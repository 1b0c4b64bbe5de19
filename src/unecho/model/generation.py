"""Let the model write, through transformers' own generate."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig

from unecho.model.engine import Engine
from unecho.model.loading import quiet_transformers
from unecho.model.packing import Ids

# Cooler text repeats its names and terms, as real text does. Those are the tokens that a repair puts at risk.
TEMPERATURE = 0.8


def generate(engine: Engine, prompts: Sequence[Ids], length: int, seed: int | None = None) -> list[Ids]:
    """Continue prompts of equal length: sampled with a seed, else greedily."""
    ids = torch.tensor(prompts, device=engine.device)
    config = GenerationConfig(
        max_new_tokens=length, min_new_tokens=length, pad_token_id=0, repetition_penalty=1.0
    )
    if seed is None:
        config.update(do_sample=False)
    else:
        config.update(do_sample=True, top_k=0, top_p=1.0, temperature=TEMPERATURE)
    with engine.untouched() as model, torch.random.fork_rng(), quiet_transformers():
        torch.manual_seed(seed or 0)
        written = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)
    return [tuple(row) for row in written[:, ids.shape[1] :].tolist()]
