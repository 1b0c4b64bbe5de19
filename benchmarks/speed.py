"""unecho beside TransformerLens, nnsight and plain hooks. Each tool runs in a process of its own.

    python benchmarks/speed.py [STUDY_FOLDER...]

With the folders of finished studies, it also estimates the peers' time for those studies.
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context

import numpy as np
import pandas as pd
import torch
from peers import PEERS
from transformers import AutoConfig, AutoTokenizer
from workloads import Ours, Theirs, Work, timed

from unecho.model import kernels
from unecho.model.tokens import Tokens
from unecho.runs import Run
from unecho.settings import ModelSettings
from unecho.workflows.lab import Lab

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
STUDY_SEARCH_STEPS = 19 * 450 + 5 * 650 + 3 * 8 * 300


def product_rate(dtype):
    """The best that this machine does on a large matrix product, in operations a second."""
    x, weight = torch.randn(2048, 1024).to(dtype), torch.randn(1024, 1024).to(dtype)
    products = [partial(torch.nn.functional.linear, x, weight)]
    products += [partial(kernels.FrozenLinear(weight, None, packed=True), x)] * kernels.onednn_pays(dtype)
    return 2 * 2048 * 1024 * 1024 / min(timed(each)[0] for each in products * 15)


def time_ours(model, dtype, work):
    ours, rate = (
        Ours(Lab.open(model, None, ModelSettings(dtype=dtype, device="cpu", quiet=True), None).scorer, work),
        product_rate(getattr(torch, dtype)),
    )
    operations, onednn = [], kernels._onednn

    def counted(x, weight, bias=None):
        operations.append(2 * x.numel() * weight.shape[0])
        return onednn(x, weight, bias)

    kernels._onednn = counted
    ours.search(2)
    for kind, _ in Theirs.BATCH_SIZES:
        operations.clear()
        seconds, (units, values) = timed(getattr(ours, kind))
        yield {
            "work": kind,
            "ms": 1000 * seconds / units,
            "values": values,
            "share": sum(operations) / seconds / rate,
        }


def time_peer(tool, model, dtype, work):
    theirs = Theirs(PEERS[tool](model, getattr(torch, dtype)), work)
    theirs.search(12)
    theirs.source_outputs()
    for kind, sizes in Theirs.BATCH_SIZES:
        trials = [(timed(partial(getattr(theirs, kind), size)), size) for size in sizes]
        ms, size, values = min(
            (1000 * seconds / units, size, values) for (seconds, (units, values)), size in trials
        )
        yield {"work": kind, "ms": ms, "values": values, "batch": size}


def time_tool(tool, model, dtype, work):
    rows = list(time_ours(model, dtype, work) if tool == "unecho" else time_peer(tool, model, dtype, work))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [{"model": model, "dtype": dtype, "tool": tool, "peak_gb": peak, **row} for row in rows]


def study_ratio(run, ms):
    """The faster peer's time for the searches and one-distractor scoring alone, over our whole time."""
    valid = run["recovery_cases"].query("circuit == 'random'")["case"].nunique()
    circuits = run["circuit_cases"].query(
        "circuit in ['family', 'subtype', 'family-residual', 'frequency', 'rare', 'mix']"
    )
    # The last term counts the six other combinations of G, F and S, and two smaller budgets of five circuits.
    scored = (
        len(run["cases"])
        + len(run["transfer_cases"])
        + len(run["recovery_cases"])
        + len(circuits)
        + 16 * valid
    )
    rates = ms.loc[run.record.model.name, run.record.model.dtype][["TransformerLens", "nnsight"]].min(axis=1)
    theirs = (STUDY_SEARCH_STEPS * rates["search"] + scored * rates["scoring"]) / 1000
    ours = sum(stage.seconds for stage in run.record.stages.values())
    return (
        f"{run.record.model.name}: study {ours / 60:.1f} min, peer at least {theirs / 60:.0f} min: "
        f"{theirs / ours:.1f}x"
    )


def measure():
    rows = []
    for model, dtype in product(MODELS, ("float32", "bfloat16")):
        config = AutoConfig.from_pretrained(model)
        work = Work.of(
            Tokens(AutoTokenizer.from_pretrained(model), 1024),
            config.num_hidden_layers,
            config.num_attention_heads,
        )
        for tool in ("unecho", *PEERS):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rows += process.submit(time_tool, tool, model, dtype, work).result()
    return rows


def show(rows):
    table = pd.DataFrame(rows).set_index(["model", "dtype", "work"]).sort_index()
    ours = table.query("tool == 'unecho'")
    table["difference"] = [
        np.abs(np.array(row["values"]) - ours["values"][key]).max(initial=0) for key, row in table.iterrows()
    ]
    ms = table.pivot(columns="tool", values="ms")
    summary = ms.assign(
        speedup=ms[["TransformerLens", "nnsight"]].min(axis=1) / ms["unecho"], share_of_rate=ours["share"]
    )
    print("Milliseconds for one search step, case, prompt or patch", summary.round(2).to_string(), sep="\n")
    for column, title in {
        "batch": "Best batch size",
        "difference": "Largest difference from unecho's values",
    }.items():
        print(
            title,
            table.query("tool != 'unecho'").pivot(columns="tool", values=column).round(4).to_string(),
            sep="\n",
        )
    print(
        "Peak memory in GB",
        table.pivot_table(index=["model", "dtype"], columns="tool", values="peak_gb").round(1).to_string(),
        sep="\n",
    )
    for folder in sys.argv[1:]:
        print(study_ratio(Run.open(folder), ms))


if __name__ == "__main__":
    show(measure())
