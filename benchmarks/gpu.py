"""Time the CUDA path on random weights in the shape of real models. It downloads nothing.

    python benchmarks/gpu.py [--shapes NAME...] [--parts NAME...]
    python benchmarks/gpu.py --shapes toy    the same steps on any machine

Random weights neither copy their passages nor stop, so replies run to their limit and drafts gain nothing.
"""

from argparse import ArgumentParser
from functools import partial

import numpy as np
import pandas as pd
import torch
from generation import beside_transformers
from peers import Hooks
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from training import beside_peft
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from workloads import Ours, Theirs, Work, timed

import unecho
from unecho.data.facts import built_in
from unecho.data.passages import built_in_questions, passages_of
from unecho.settings import ModelSettings
from unecho.studies.entrainment.mask_search import run_searches
from unecho.studies.job import Job
from unecho.studies.repair.answers.invented import invented_rows

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "Llama-3.1-8B": ((4096, 14336, 32, 32, 8), 128256, torch.bfloat16),
    "SmolLM2-360M": ((960, 2560, 32, 15, 5), 49152, torch.float32),
    "toy": ((32, 32, 2, 4, 2), 16000, torch.float32),
}
"""Each in the dtype that it gets by default on a GPU."""
CHAT = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def trained_tokenizer():
    """Most words of the built-in data become one token, as they are in a real vocabulary."""
    texts = [fact.statement(wording) for fact in built_in("benchmark") for wording in (0, 1)] * 5
    texts += passages_of(built_in_questions("all")) + [row.passages[0].text for row in invented_rows(500, 1)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=16000, show_progress=False, **options))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT, **special)


def random_model(shape):
    sizes, vocabulary, dtype = SHAPES[shape]
    config = LlamaConfig(
        **dict(zip(FIELDS, sizes, strict=True)),
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        initializer_range=1.28 / sizes[0] ** 0.5,  # 0.02 at the width of Llama, and as lively at any other
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


def within(gigabytes, work):
    """As on a smaller card: batches are sized to the free memory, so the rest of this one's is taken up."""
    if DEVICE == "cpu":
        return f"{timed(work)[0]:.0f} s"
    torch.cuda.empty_cache()
    spare = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - int(gigabytes * 1e9)
    ballast = torch.empty(max(0, spare), dtype=torch.uint8, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    seconds, _ = timed(work)
    peak = torch.cuda.max_memory_allocated() - len(ballast)
    return f"{seconds:.0f} s within {gigabytes} GB, peak {peak / 1e9:.1f} GB"


def audit(model, tokenizer, toy):
    work = partial(unecho.audit, model, tokenizer=tokenizer, quiet=True, steps=3 if toy else None)
    print(f"audit: {within(24, work)}")


def repair(model, tokenizer, toy):
    """A twentieth of the usual steps. Random weights meet no budget, so no checkpoint is written."""
    sizes = {"steps": 2, "held_out": 2, "max_new_tokens": 4} if toy else {"steps": 15, "held_out": 16}
    work = partial(unecho.fix, model, tokenizer=tokenizer, quiet=True, **sizes)
    print(f"fix, {sizes['steps']} steps: {within(40, work)}")


def searches(model, tokenizer, toy):
    with Job.open(model, tokenizer, ModelSettings(quiet=True), None) as job:
        work = Work.of(job.tokens, *job.layout.shape, repeats=False)
        ours, theirs = Ours(job.scorer, work), Theirs(Hooks(model), work, DEVICE)
        searching, _ = timed(
            partial(ours.search, 3) if toy else partial(run_searches, job.scorer, work.searches)
        )
        scoring, (cases, found) = timed(partial(ours.scoring, 19))
        print(
            f"24 searches {searching:.0f} s, transfer matrix {scoring:.0f} s; trees: {job.engine.packs_trees}"
        )
    steps = 3 * len(work.searches) if toy else sum(search.steps for search in work.searches)
    theirs.search(2), theirs.scoring(2)  # warm up
    (step_seconds, (step_count, _)), (case_seconds, (case_count, expected)) = (
        timed(partial(each, 2)) for each in (theirs.search, theirs.scoring)
    )
    loop = steps * step_seconds / step_count + cases * case_seconds / case_count
    error = np.abs(found - expected).mean() / expected.std()
    print(f"a batch-2 loop with hooks, from samples: {loop:.0f} s, or {loop / (searching + scoring):.1f}x")
    print(f"mean difference from its margins: {error:.4f} of their spread")
    if not error < (1e-3 if model.dtype == torch.float32 else 0.1):
        raise SystemExit("The margins differ from those of plain hooks.")


def peers(model, tokenizer, toy):
    table = beside_transformers(model, tokenizer, *((4, [2], 4) if toy else (96, [32, 96], 64)))
    table.append(beside_peft(model, tokenizer, *((2, [2]) if toy else (10, [4, 8]))))
    print(pd.DataFrame(table).round(2).fillna("").to_string(index=False))


def main():
    parts = {each.__name__: each for each in (audit, repair, searches, peers)}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:-1])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given, tokenizer = parser.parse_args(), trained_tokenizer()
    if DEVICE == "cpu" and given.shapes != ["toy"]:
        raise SystemExit("There is no GPU here. Pass --shapes toy to try this command on the CPU.")
    for shape in given.shapes:
        model = random_model(shape)
        print(f"{shape}, {model.dtype}, {torch.cuda.get_device_name() if DEVICE == 'cuda' else DEVICE}")
        for part in given.parts:
            parts[part](model, tokenizer, shape == "toy")
            torch.cuda.empty_cache()
        del model


if __name__ == "__main__":
    main()
