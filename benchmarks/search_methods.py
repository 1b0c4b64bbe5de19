"""Both searches at the paper's K, on LRE relations that they never saw, and how far their seeds agree.

python benchmarks/search_methods.py MODEL LRE [--seeds 3] [--dtype float32]

Relations that resemble the built-in ones are left out, as are those on which our search was developed.
"""

import argparse
import time
from itertools import combinations

import pandas as pd
from repair import DEVELOPMENT, LIKE_BUILT_IN

import unecho
from unecho.data.facts import built_in, read_facts
from unecho.data.passages import built_in_questions, passages_of
from unecho.data.trials import trials
from unecho.edits.format import NO_EDIT, ablation
from unecho.stats.comparison import BASELINE, compare, text_observations, trial_observations
from unecho.stats.intervals import facts_of, mean
from unecho.studies.entrainment.commands import AuditSettings
from unecho.studies.entrainment.job import Ablation, EntrainmentJob, Material, case_table
from unecho.studies.entrainment.stages.benchmark import FEWEST_VALID
from unecho.studies.entrainment.stages.budgeted import budgeted_ranking
from unecho.studies.entrainment.stages.searching import STEPS, given_k, planned_search, ranked_heads
from unecho.studies.evaluation import text_outcomes, trial_outcomes

ATTACKS, HELPED, PASSAGES = 16, 6, 12
METHODS = {
    "paper": lambda job, cases: ranked_heads(
        job, [planned_search(job, "global", "global", cases, STEPS["global"], job.seed)]
    ),
    "budget": lambda job, cases: budgeted_ranking(job, "global", "global", cases, job.seed),
}


def valid_cases(job, split):
    cases = job.measured(case_table(job.attacks).query("split == @split")).query("valid")
    return cases.groupby("relation").filter(lambda own: len(own) >= FEWEST_VALID)


def searched(model, seed):
    job = EntrainmentJob(model, AuditSettings(seed=seed, quiet=True), Material(built_in("benchmark")))
    cases = valid_cases(job, "train")
    for method, search in METHODS.items():
        began = time.process_time()
        heads = search(job, cases)["head"].tolist()[: given_k(job)]
        print(method, seed, *heads, flush=True)
        yield {"method": method, "seed": seed, "cpu_seconds": time.process_time() - began, "heads": heads}


def costs(job, cases, found):
    edits = {BASELINE: NO_EDIT} | {str(row): ablation(heads) for row, heads in found["heads"].items()}
    helped = [each for each in trials(job.facts_in(cases), HELPED, 0, distractors=1) if each.kind == "helped"]
    texts = job.tokens.passages(passages_of(built_in_questions("all"))[:PASSAGES])
    observed = [
        trial_observations(trial_outcomes(job.scorer, job.tokens, helped, edits)),
        text_observations(text_outcomes(job.scorer, texts, edits)),
    ]
    table = compare(pd.concat(observed), 0).pivot(index="edit", columns="measure", values="value")
    print(f"Unedited, on {len(helped)} helped queries:", table.loc[BASELINE].round(3).to_dict())
    return table.drop(BASELINE).rename(index=int)


def main(model, lre, seeds, dtype):
    loaded = unecho.load(model, dtype=dtype, quiet=True)
    found = pd.DataFrame([row for seed in range(seeds) for row in searched(loaded, seed)])
    facts = [fact for fact in read_facts(lre) if fact.relation not in (*LIKE_BUILT_IN, *DEVELOPMENT)]
    job = EntrainmentJob(loaded, AuditSettings(attacks=ATTACKS, quiet=True), Material(facts))
    cases = valid_cases(job, "test")
    relations = cases["relation"].nunique()
    print(f"{len(cases)} valid attacks in {relations} relations drop {cases['drop'].mean():.2f}")
    plan = [
        Ablation({"row": row, "method": each.method}, each.heads, cases) for row, each in found.iterrows()
    ]
    effects = job.effects(plan, clean=True)
    gains = effects.groupby("row")[["delta", "clean_harm", "net_gain"]].mean()
    table = found.drop(columns="heads").join(gains).join(costs(job, cases, found))
    print(
        table.round(3).to_string(),
        table.drop(columns="seed").groupby("method").mean().round(3).to_string(),
        sep="\n",
    )
    by_method = effects.assign(fact=facts_of(effects)).pivot_table("net_gain", ["fact", "case"], "method")
    advantage = mean(by_method["budget"] - by_method["paper"], by_method.index.get_level_values("fact"), 0)
    print("Net gain, budget less paper: {:.2f} ({:.2f} to {:.2f})".format(*advantage))
    for method, sets in found.groupby("method")["heads"]:
        print(f"{method}: pairs of seeds share", *(len({*a} & {*b}) for a, b in combinations(sets, 2)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("lre")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    main(**vars(parser.parse_args()))
