"""What each CPU kernel saves: the time of a whole audit without it, over the time with all of them.

python benchmarks/kernel_shares.py [MODEL...] [--dtype NAME] [--rounds N]

The audit runs every stage at a tenth of its usual size. Variants take turns, and their best times count.
"""

import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd

import unecho
from unecho.data.facts import built_in, by_relation
from unecho.data.passages import built_in_questions, passages_of
from unecho.engine.cpu.kernels import KERNELS

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")


def small_audit(folder):
    relations = list(by_relation(built_in("benchmark")).values())[::10]
    rows = [(f.relation, f.templates[0], f.subject, f.answer) for facts in relations for f in facts]
    (folder / "text.txt").write_text("\n\n".join(passages_of(built_in_questions("all"))[:5]))
    facts = pd.DataFrame(rows, columns=["relation", "template", "subject", "answer"])
    return {"facts": facts, "text": folder / "text.txt", "steps": 65, "k": 11}


def seconds(model, dtype, without, options):
    with patch.dict(KERNELS):
        KERNELS.pop(without, None)
        loaded = unecho.load(model, device="cpu", dtype=dtype, quiet=True)
        loaded.digests()
        start = time.perf_counter()
        unecho.audit(loaded, method="paper", **options)
        elapsed = time.perf_counter() - start
    loaded.unload()
    return elapsed


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--kernels", nargs="+", default=list(KERNELS))
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        options = small_audit(Path(scratch))
        for model in given.models:
            names = ["nothing", *given.kernels]
            rounds = [[seconds(model, given.dtype, n, options) for n in names] for _ in range(given.rounds)]
            table = pd.DataFrame(rounds, columns=pd.Index(names, name="without")).T
            saved = 1 - table.min(axis=1)["nothing"] / table.min(axis=1)
            print(model, table.assign(saved=saved).round(3), sep="\n", flush=True)
