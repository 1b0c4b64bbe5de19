"""Replies, a whole retrieval and blame beside batched transformers, in one run.

python benchmarks/generation.py [--model ID] [--rows N] [--batch-sizes N...] [--max-new-tokens N]

The peer's prompts are sorted by length. Replies are also timed in llama.cpp, if llama-server is on the PATH.
"""

import random
import shutil
from argparse import ArgumentParser
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import timed

import unecho
from unecho.data.passages import built_in_questions, passages_of
from unecho.edits.format import NO_EDIT
from unecho.engine.generation import replies, stop_tokens
from unecho.engine.packing import Ask
from unecho.engine.scorer import Scorer
from unecho.journal import Journal
from unecho.loaded import load
from unecho.progress import Progress
from unecho.studies.retrieval import bot

SYSTEM = "You answer questions for a help desk. Use only the passages that you are given, and be brief."


def chat(tokenizer, context, question):
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"{context}\n\n{question}"}]
    return tuple(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])


def rows(tokenizer, count):
    """Each has its passage and up to one other. A number comes first, so that only SYSTEM is shared."""
    questions, draw = built_in_questions("all"), random.Random(0)
    for number, each in enumerate(draw.sample(questions, count)):
        passages = [each.passage, *draw.sample(passages_of(questions), number % 2)]
        yield chat(tokenizer, f"{number}. " + "\n\n".join(passages), each.question)


def left_out(tokenizer):
    """One reply, after three passages that lack each of their sentences in turn."""
    questions = built_in_questions("all")
    sentences = " ".join(passages_of(questions)[:3]).split(". ")
    reply = tuple(tokenizer.encode(sentences[0], add_special_tokens=False))
    contexts = [". ".join(sentences[:gap] + sentences[gap + 1 :]) for gap in range(len(sentences) + 1)]
    return [Ask(chat(tokenizer, context, questions[0].question), reply) for context in contexts]


def in_batches(model, sequences, size, work):
    """`work` takes left-padded ids and their mask, and gives a result for each row."""
    order, found = sorted(range(len(sequences)), key=lambda n: len(sequences[n])), {}
    for start in range(0, len(order), size):
        batch = [torch.tensor(sequences[n]) for n in order[start : start + size]]
        ids = pad_sequence(batch, True, -1, padding_side="left").to(model.device)
        found.update(zip(order[start : start + size], work(ids.clamp(min=0), (ids >= 0).long()), strict=True))
    return [found[n] for n in range(len(sequences))]


def their_replies(model, prompts, most, stops, size):
    def work(ids, mask):
        settings = {"max_new_tokens": most, "eos_token_id": list(stops), "pad_token_id": stops[0]}
        written = model.generate(ids, attention_mask=mask, do_sample=False, repetition_penalty=1, **settings)
        return [
            tuple(token for token in row if token not in stops) for row in written[:, ids.shape[1] :].tolist()
        ]

    return in_batches(model, prompts, size, work)


@torch.no_grad()
def their_scores(model, asks, size):
    reply = list(asks[0].answer)

    def work(ids, mask):
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        logits = model(ids, **inputs, logits_to_keep=len(reply), use_cache=False).logits.float()
        return logits.log_softmax(-1)[:, range(len(reply)), reply].sum(1).tolist()

    return in_batches(model, [ask.ids for ask in asks], size, work)


def compare(name, ours, theirs, sizes, same):
    return table_row(name, timed(ours), {size: timed(partial(theirs, size)) for size in sizes}, same)


def table_row(name, ours, runs, same):
    """Each run is its seconds and its results. The peer's are by batch size."""
    seconds, found = ours
    best = min(runs, key=lambda size: runs[size][0])
    their_seconds, expected = runs[best]
    return {
        "work": name,
        "unecho (s)": seconds,
        "peer (s)": their_seconds,
        "its batch size": best,
        "ratio": their_seconds / seconds,
        "same": f"{sum(map(same, found, expected))} of {len(found)}",
    }


def beside_transformers(model, tokenizer, count, sizes, most):
    engine = load(model, tokenizer=tokenizer, quiet=True).engine
    scorer, stops = Scorer(engine, Journal(), Progress(quiet=True)), stop_tokens(engine, tokenizer)
    prompts, asks = list(rows(tokenizer, count)), left_out(tokenizer)
    replies(scorer, prompts[:1], NO_EDIT, 2, stops), their_replies(model, prompts[:1], 2, stops, 1)  # warm up
    return [
        compare(
            f"{len(prompts)} replies, prompts of {np.mean([len(each) for each in prompts]):.0f} tokens",
            lambda: [reply.ids for reply in replies(scorer, prompts, NO_EDIT, most, stops)],
            partial(their_replies, model, prompts, most, stops),
            sizes,
            tuple.__eq__,
        ),
        compare(
            f"blame, {len(asks) - 1} sentences in {len(asks[-1].prompt)} tokens",
            lambda: scorer.scores([(NO_EDIT, asks)])[0].log_probability,
            partial(their_scores, model, asks),
            [1, min(sizes)],
            lambda a, b: abs(a - b) < (1e-3 if model.dtype == torch.float32 else 0.5),
        ),
    ]


def whole_retrieval(model, tokenizer, count, size, most):
    """Ours also loads, grades and writes its report. The peer only answers each distinct prompt once."""
    written = {}

    def recorded(scorer, prompts, *settings):
        found = replies(scorer, prompts, *settings)
        written.update(zip(prompts, (reply.ids for reply in found), strict=True))
        return found

    options = {"limit": count, "max_blamed": 0, "max_new_tokens": most, "quiet": True}
    with patch.object(bot, "replies", recorded):
        seconds, _ = timed(partial(unecho.retrieval, model, tokenizer=tokenizer, **options))
    theirs = timed(partial(their_replies, model, list(written), most, [tokenizer.eos_token_id], size))
    name = f"retrieval, {count} questions in {len(written)} prompts"
    return table_row(name, (seconds, list(written.values())), {size: theirs}, tuple.__eq__)


def beside_llama_cpp(model, tokenizer, count, sizes, most):
    import llamacpp

    engine = load(model, tokenizer=tokenizer, quiet=True).engine
    scorer, stops = Scorer(engine, Journal(), Progress(quiet=True)), stop_tokens(engine, tokenizer)
    prompts, runs = list(rows(tokenizer, count)), {}
    ours = timed(lambda: [reply.ids for reply in replies(scorer, prompts, NO_EDIT, most, stops)])
    for size in sizes:
        with llamacpp.served(model, tokenizer, size) as address:
            runs[size] = timed(partial(llamacpp.replies, address, prompts, most, stops))
    return table_row(f"{count} replies, beside llama.cpp", ours, runs, tuple.__eq__)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 24])
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    table = beside_transformers(model, tokenizer, options.rows, options.batch_sizes, options.max_new_tokens)
    sizes, most = options.batch_sizes, options.max_new_tokens
    table.append(whole_retrieval(model, tokenizer, options.rows // 3, min(sizes), most))
    if shutil.which("llama-server") and device == "cpu":
        table.append(beside_llama_cpp(model, tokenizer, options.rows, sizes, most))
    print(f"{options.model}, {model.dtype}, {device}, {torch.get_num_threads()} threads")
    print(pd.DataFrame(table).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
