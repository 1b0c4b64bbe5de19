"""Whole commands, start-up included, through the command line and the Python API.

python benchmarks/commands.py [NAME...]    by default, those that take under a minute
"""

import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from unecho.data.facts import built_in, by_relation
from unecho.data.passages import built_in_questions, passages_of

GPT2, SMALL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = {"context": "The capital of Japan is Tokyo.", "query": "The capital of China is"}


def cases(count, filler=0):
    """Cases from relations that no setting was tuned on. Filler words make every context different."""
    draw, relations = random.Random(0), list(by_relation(built_in("outside")).values())
    words = " ".join(passages_of(built_in_questions("all"))).split()
    rows = []
    while len(rows) < count:
        fact, other = draw.sample(draw.choice(relations), 2)
        if fact.is_distracted_by(other):
            rows.append(
                (
                    " ".join([*draw.choices(words, k=filler), other.statement()]),
                    fact.query(),
                    fact.answer,
                    other.answer,
                )
            )
    return pd.DataFrame(rows, columns=["context", "query", "gold", "distractor"])


QUICK = {
    "explain": ("explain", GPT2, PROMPT),
    "retrieval": ("retrieval", SMALL, {"limit": 2}),
    "report": ("report", "retrieval", {}),
    "10-cases": ("measure", GPT2, {"cases": (10,)}),
    "100-unshared": ("measure", GPT2, {"cases": (100, 4)}),
    "1000-unshared": ("measure", GPT2, {"cases": (1000, 4)}),
    "1000-unshared-busy": ("measure", GPT2, {"cases": (1000, 4)}),
}
JOBS = QUICK | {
    "1-long": ("measure", SMALL, {"cases": (1, 6000)}),  # nearly 8,000 tokens each
    "10-long": ("measure", SMALL, {"cases": (10, 6000)}),
    "audit": ("audit", GPT2, {}),
    "fix": ("fix", GPT2, {}),
    "induction": ("induction", GPT2, {}),
}


@contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def run(arguments, folder):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {arguments}")
    return f"{time.perf_counter() - start:7.1f} s {usage.ru_maxrss / 2**20:4.1f} GB"


def time_job(name, folder):
    command, target, options = JOBS[name]
    if "cases" in options:
        cases(*options["cases"]).to_csv(folder / "cases.csv", index=False)
        options = {"cases": "cases.csv"}
    quiet, suffix = command != "report", ".csv" * (command == "measure")
    flags = [f"--{key}={value}" for key, value in (options | {"out": f"{name}-cli{suffix}"}).items()] + [
        "--quiet"
    ] * quiet
    target = target if quiet else f"{target}-cli"
    keywords = options | {"out": f"{name}-api{suffix}"} | ({"quiet": True} if quiet else {})
    api = f"import unecho; unecho.{command}({target!r}, **{keywords!r})"
    return (
        f"{name:18} command line {run(['-m', 'unecho', command, target, *flags], folder)}   Python "
        f"{run(['-c', api], folder)}"
    )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for job in sys.argv[1:] or QUICK:
            with busy_neighbour() if job.endswith("-busy") else nullcontext():
                print(time_job(job, Path(scratch)), flush=True)
