"""Train the small sparse autoencoder of docs/features.md on GPT-2, with sparsify's own trainer.

    pip install eai-sparsify
    python benchmarks/autoencoder.py PROSE.txt runs/autoencoders

PROSE.txt needs 210,000 tokens. A fifth of the tokens are source code from Python's standard library.
"""

import random
import sys
import sysconfig
from pathlib import Path

import torch
from datasets import Dataset
from sparsify import SaeConfig, TrainConfig, Trainer
from transformers import AutoModel, AutoTokenizer

MODEL, LAYER = "openai-community/gpt2", 5  # the first layer with induction heads
PROSE_ROWS, CODE_ROWS, LENGTH = 3200, 800, 64

prose, out = sys.argv[1:]
tokenizer, draw = AutoTokenizer.from_pretrained(MODEL), random.Random(0)


def rows(texts: list[str], count: int) -> list[list[int]]:
    ids = [token for each in tokenizer(texts, verbose=False)["input_ids"] for token in each]
    starts = draw.sample(range(0, len(ids) - LENGTH, LENGTH), count)
    return [[tokenizer.bos_token_id, *ids[start : start + LENGTH]] for start in starts]


modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
data = rows(Path(prose).read_text().splitlines(keepends=True), PROSE_ROWS)
data += rows([" ".join(path.read_text()[3000:9000].split("    ")) for path in modules], CODE_ROWS)
draw.shuffle(data)

config = TrainConfig(
    SaeConfig(num_latents=1024, k=32),
    batch_size=2,
    optimizer="adam",
    lr=2e-3,
    lr_warmup_steps=50,
    hookpoints=[f"h.{LAYER}"],
    exclude_tokens=[tokenizer.bos_token_id],
    log_to_wandb=False,
    save_dir=out,
    run_name="gpt2",
)
lower_half = AutoModel.from_pretrained(MODEL, n_layer=LAYER + 1, dtype=torch.bfloat16)
Trainer(config, Dataset.from_dict({"input_ids": data}).with_format("torch"), lower_half).fit()
