"""Does a repair mend real answers? Beside a plain LoRA and a reranker, on data that neither has met.

    python benchmarks/answers.py MODEL DATA --plain-lora 1500
    python benchmarks/answers.py MODEL DATA --edit repair=runs/fix/adapter --reranker --served runs/fix
    python benchmarks/answers.py MODEL DATA --edit plain=runs/answers-benchmark/plain-lora

DATA holds squad/addsent.json, squad/xquad.en.json, nq/questions.jsonl, nq/train.jsonl and chat/prompts.jsonl.
Run the same command again to resume. It prints the Markdown tables of docs/repair.md.
"""

import argparse
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from retrieval import added_sentence, best_passage, share, show
from transformers import AutoModelForCausalLM

from unecho.data.prompt import Prompt
from unecho.data.questions import Asked, read_asked
from unecho.edits.format import NO_EDIT, Edit, read_edit
from unecho.engine.cpu import rounding_pays
from unecho.engine.packing import Ask
from unecho.journal import Journal, digest
from unecho.stats.comparison import BASELINE, compare, text_observations
from unecho.studies.evaluation import text_outcomes
from unecho.studies.job import Job
from unecho.studies.repair.answers.drift import drift_observations
from unecho.studies.retrieval.bot import Bot, Shown
from unecho.studies.retrieval.commands import RetrievalSettings
from unecho.studies.retrieval.grading import grade
from unecho.studies.retrieval.neighbours import Neighbours
from unecho.studies.retrieval.template import read_template

REPLY_TOKENS, CHAT_TOKENS, NEIGHBOURS = 32, 64, 4
CLEAN, END, START = "No noise", "Sentence at the end", "Sentence at the start"
ARTICLE, BM25 = "The article's paragraphs", "BM25 neighbours"
Sets = dict[str, list[Shown]]


def half(rows: Sequence[Asked], titles: Sequence[str]) -> list[Asked]:
    return [each for each in rows if each.passages[0].title in titles]


def question_sets(data: Path, tuning: bool, every: int) -> Sets:
    """Settings are chosen on the first six articles, and reported on the other six."""
    rows = read_asked(data / "squad/addsent.json")
    titles = list(dict.fromkeys(each.passages[0].title for each in rows))
    titles = titles[:6] if tuning else titles[6:]
    by_id = {each.id: each for each in half(rows, titles)}
    attacks = {name.partition("-")[0]: each for name, each in reversed(by_id.items()) if "-" in name}
    pairs = [(by_id[name], each) for name, each in attacks.items()]
    xquad, nq = (
        half(read_asked(data / "squad/xquad.en.json"), titles),
        read_asked(data / "nq/questions.jsonl"),
    )
    return {
        CLEAN: [(old, old.passages) for old, _ in pairs],
        END: [(old, new.passages) for old, new in pairs],
        START: [(old, [at_the_start(old, new)]) for old, new in pairs],
        ARTICLE: [
            (each, list(dict.fromkeys(row.passages[0] for row in half(xquad, [each.passages[0].title]))))
            for each in xquad
        ],
        BM25: among_neighbours(nq, NEIGHBOURS, every),
    }


def at_the_start(old: Asked, new: Asked):
    return old.passages[0]._replace(text=f"{added_sentence(old, new).text} {old.passages[0].text}")


def among_neighbours(rows: Sequence[Asked], count: int, every: int = 1) -> list[Shown]:
    """The useful passage takes each place in turn."""
    neighbours, shown = Neighbours(rows), []
    for number, asked in enumerate(rows[::every]):
        passages = neighbours.nearest(asked, count)
        passages.insert(number % (count + 1), asked.passages[0])
        shown.append((asked, passages))
    return shown


def reranked(bot: Bot, sets: Sets) -> Sets:
    """It keeps the best passage. A sentence within a passage is beyond its reach."""
    return {
        name: [
            (a, [best_passage(bot.scorer.journal, a.question, own)] if own[1:] else own) for a, own in shown
        ]
        for name, shown in sets.items()
    }


def answered(bot: Bot, sets: Sets, edit: Edit) -> dict[str, pd.DataFrame]:
    found = {}
    for name, shown in sets.items():
        replies = bot.write(bot.encode(shown), edit)
        rows = [
            (grade(r.text, *each).right, len(r.ids), r.text) for r, each in zip(replies, shown, strict=True)
        ]
        found[name] = pd.DataFrame(rows, columns=["right", "tokens", "text"])
    return found


def summary(found: dict[str, pd.DataFrame], original: dict[str, pd.DataFrame]) -> dict[str, str]:
    """Percentages, with each paired change from the original."""
    cells, clean = {}, found[CLEAN]["right"]
    for name, own in found.items():
        change = share(own["right"].astype(int) - original[name]["right"], 1, own.index)
        cells[f"{name} ({len(own)})"] = f"{100 * own['right'].mean():.1f}" + f"; {change}" * (
            found is not original
        )
    for name in (END, START):
        cells[f"Lost: {name.lower()}"] = share(clean & ~found[name]["right"], clean, clean.index)
    now, before = (pd.concat([each[name] for name in found])["tokens"].mean() for each in (found, original))
    return cells | {"Tokens of a reply": f"{now:.1f}; {now / before - 1:+.0%}"}


def side_effects(bot: Bot, data: Path, sets: Sets, edits: dict[str, Edit]) -> pd.DataFrame:
    """Drift on the original's own replies, and perplexity on the articles' paragraphs."""
    prompts = bot.tokens.encode(
        [Prompt.conversation(a.messages) for a in read_asked(data / "chat/prompts.jsonl")]
    )
    replies = replace(bot, max_new_tokens=CHAT_TOKENS).write(prompts, NO_EDIT)
    chats = [
        Ask(p, reply.ids + (0,) * (not reply.cut_off)) for p, reply in zip(prompts, replies, strict=True)
    ]
    texts = bot.tokens.passages(list(dict.fromkeys(p.text for _, own in sets[ARTICLE] for p in own)))
    observed = [
        drift_observations(bot.scorer, chats, edits, "drift"),
        text_observations(text_outcomes(bot.scorer, texts, edits)),
    ]
    return compare(pd.concat(observed), 0).pivot(index="edit", columns="measure", values="change")


def train_plain_lora(bot: Bot, name: str, data: Path, seconds: float, folder: Path) -> None:
    """PEFT's usual recipe: the reference as the reply, with two distractors, four rows to a step."""
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), config)
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    shown = among_neighbours(read_asked(data / "nq/train.jsonl"), 2)
    random.Random(0).shuffle(shown)
    began, seen = time.process_time(), 0
    while (spent := (time.process_time() - began) / seconds) < 1:
        asked, passages = shown[seen % len(shown)]
        (ask,) = bot.tokens.asks_after([bot.prompt(asked, passages)], asked.answers[:1])
        reply = torch.tensor([*ask.answer, bot.tokens.tokenizer.eos_token_id])
        with torch.autocast("cpu", torch.bfloat16, enabled=rounding_pays()):
            logits = model(torch.tensor([ask.prompt + ask.answer]), logits_to_keep=len(reply)).logits[0]
        torch.nn.functional.cross_entropy(logits.float(), reply).backward()
        seen += 1
        if seen % 4 == 0:
            optimiser.param_groups[0]["lr"] = 5e-4 * min(1, seen / 20) * (1 - spent)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 4)
            optimiser.step()
            optimiser.zero_grad()
    model.save_pretrained(folder)
    print(f"The plain LoRA met {seen} rows in {seconds:g} seconds of CPU time.")


@torch.no_grad()
def in_eight_bits(folder: Path):
    """Every matrix rounded as in llama.cpp's Q8_0: 32 weights to a scale."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in (each for each in model.parameters() if each.ndim == 2):
        blocks = weight.view(-1, 32)
        scales = (blocks.abs().amax(1, keepdim=True) / 127).half().float().clamp(min=1e-12)
        blocks.copy_((blocks / scales).round() * scales)
    return model


@torch.no_grad()
def agreement(bot: Bot, name: str, run: Path, shown: Sequence[Shown]) -> str:
    """Through transformers' own generate, in float32."""
    original, merged = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (name, run / "model")
    )
    adapted, same = PeftModel.from_pretrained(original, run / "adapter"), []
    for prompt in bot.encode(shown):
        replies = [
            each.generate(
                input_ids=torch.tensor([prompt]), max_new_tokens=REPLY_TOKENS, do_sample=False
            ).tolist()
            for each in (adapted, merged)
        ]
        same.append(replies[0] == replies[1])
    return f"PEFT with the adapter writes the merged model's reply to {np.sum(same)} of {len(same)} prompts."


def bot_of(job: Job, given: argparse.Namespace) -> Bot:
    job.journal = Journal(given.work / digest(job.describe().model_dump_json()))
    return Bot(job.scorer, job.tokens, read_template(given.template), REPLY_TOKENS)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--edit", action="append", default=[], help="NAME=PATH of a repair or an adapter.")
    parser.add_argument("--reranker", action="store_true", help="Also with the original and the first edit.")
    parser.add_argument("--plain-lora", type=float, help="Only train one, for this many seconds of CPU time.")
    parser.add_argument("--served", type=Path, help="A run of fix, to try in PEFT and in 8 bits.")
    parser.add_argument("--template", type=Path, help="Another prompt.")
    parser.add_argument("--sentences-only", action="store_true", help="Skip the sets of whole passages.")
    parser.add_argument("--tuning", action="store_true", help="The first six articles.")
    parser.add_argument("--every", type=int, default=1, help="Take every Nth of the Natural Questions.")
    parser.add_argument("--work", type=Path, default=Path("runs/answers-benchmark"), help="Finished work.")
    return parser.parse_args()


def main() -> None:
    given, settings = arguments(), RetrievalSettings(chat=True)
    edits = {name: read_edit(path) for name, _, path in (each.partition("=") for each in given.edit)}
    sets = question_sets(given.data, given.tuning, given.every)
    with Job.open(given.model, None, settings, None) as job:
        bot = bot_of(job, given)
        if given.plain_lora:
            return train_plain_lora(bot, given.model, given.data, given.plain_lora, given.work / "plain-lora")
        edits = {BASELINE: NO_EDIT} | edits
        paired = {name: sets[name] for name in (CLEAN, END, START)}
        asked = paired if given.sentences_only else sets
        found = {name: answered(bot, asked, edit) for name, edit in edits.items()}
        for name in list(edits)[:2] if given.reranker else ():
            found[f"{name}, reranked"] = answered(bot, reranked(bot, asked), edits[name])
        costs = side_effects(bot, given.data, sets, edits)
        if given.served:
            print(agreement(bot, given.model, given.served, sets[END][::5]))
            rounded = in_eight_bits(given.served / "model")
            with Job.open(rounded, job.tokens.tokenizer, settings, None) as served:
                found["merged, in 8 bits"] = answered(bot_of(served, given), paired, NO_EDIT)
    table = pd.DataFrame({name: summary(own, found[BASELINE]) for name, own in found.items()})
    table.loc["KL on chat"] = costs["drift"].map("{:.3f}".format)
    table.loc["Perplexity"] = costs["perplexity"].map("{:+.1%}".format)
    show(given.model, "Measure", table.fillna("").to_dict("index"))
    return None


if __name__ == "__main__":
    main()
