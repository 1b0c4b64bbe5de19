"""The training of a repair beside PEFT with transformers' Trainer, on the same examples and layers.

    python benchmarks/training.py [--model ID] [--steps N] [--batch-sizes N...]

Useful tokens are those of each example's prompt and reply. The peer has cross-entropy alone: it is spared our
loss on attention, and the original's pass that our KL term needs.
"""

from argparse import ArgumentParser
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)
from workloads import timed

from unecho.engine.cpu import rounding_pays
from unecho.studies.repair.adjustment import Adjustment
from unecho.studies.repair.answers import training
from unecho.studies.repair.answers.examples import examples
from unecho.studies.repair.answers.invented import invented_rows
from unecho.studies.repair.answers.job import AnswersJob
from unecho.studies.repair.answers.learning import upper_linears
from unecho.studies.repair.answers.ordinary import TEXT_TOKENS
from unecho.studies.repair.answers.scenes import scenes
from unecho.studies.repair.answers.validation import stated_lessons
from unecho.studies.repair.commands import FixSettings
from unecho.studies.retrieval.bot import Bot

RANK = 16


def our_training(job, bot, staged, kept):
    adjustment = Adjustment(job.engine, "none", RANK, upper_linears(job.layout), 0)
    training.Trainer(bot, adjustment, staged, [[each] for each in kept], job.arithmetic).train()


def their_training(model, tokenizer, linears, asks, per_step, size):
    """Batches hold examples of similar length, and a step takes about as many as ours does."""
    rows = [
        {"input_ids": [*ask.prompt, *ask.answer], "labels": [-100] * len(ask.prompt) + [*ask.answer]}
        for ask in asks
    ]
    adapted = get_peft_model(model, LoraConfig(r=RANK, target_modules=linears, task_type="CAUSAL_LM"))
    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=max(1, per_step // size),
            num_train_epochs=1,
            train_sampling_strategy="group_by_length",
            bf16=model.device.type == "cpu" and rounding_pays(),
            use_cpu=model.device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(adapted, arguments, DataCollatorForSeq2Seq(tokenizer), rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    adapted.unload().eval()


def beside_peft(model, tokenizer, steps, sizes):
    settings = FixSettings(chat=True, quiet=True)
    with AnswersJob.open(model, tokenizer, settings, None) as job:
        bot, rows = Bot(job.scorer, job.tokens, None, 64), invented_rows(20 * steps, 0)
        endless = scenes(list(stated_lessons(rows)), job.tokens.window, 0)
        staged = list(islice(endless, steps * training.SCENES_PER_STEP))
        kept = job.tokens.passages([each.passages[0].text for each in rows], TEXT_TOKENS)[:steps]
        asks = [each.ask for scene in staged for each in examples(bot, scene)] + kept
        our_training(job, bot, staged[: training.SCENES_PER_STEP], kept[:1])  # warm up
        seconds, _ = timed(partial(our_training, job, bot, staged, kept))
        theirs = partial(their_training, model, tokenizer, upper_linears(job.layout))
    theirs(asks[:2], 2, 2)
    runs = {size: timed(partial(theirs, asks, len(asks) // steps, size))[0] for size in sizes}
    best = min(runs, key=runs.get)
    return {
        "work": f"training, {sum(len(ask.ids) for ask in asks):,} useful tokens",
        "unecho (s)": seconds,
        "peer (s)": runs[best],
        "its batch size": best,
        "ratio": runs[best] / seconds,
    }


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4])
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    row = beside_peft(model, AutoTokenizer.from_pretrained(options.model), options.steps, options.batch_sizes)
    print(f"{options.model}, {model.dtype}, {device}, {torch.get_num_threads()} threads")
    print(pd.DataFrame([row]).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
