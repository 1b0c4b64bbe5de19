"""Search within a budget of heads, and choose how many to ablate with unseen relations and text in view."""

import pandas as pd

from unecho.data.facts import packaged
from unecho.data.splits import stream
from unecho.edits.format import NO_EDIT, ablation
from unecho.engine.packing import Ask
from unecho.runs.graph import Tables, stage
from unecho.studies.entrainment.budget_search import TEXT_WEIGHT, BudgetSearch, Pair, run_budget_search
from unecho.studies.entrainment.job import CASES, Ablation, EntrainmentJob, case_table, cases_in
from unecho.studies.entrainment.stages.searching import given_k, in_scope, ranking, validation_cases
from unecho.studies.entrainment.stats.rankings import Rankings, shares_of
from unecho.studies.entrainment.stats.recovery import summarise

STEPS = {"subtype": 25, "family": 36, "global": 36}
"""Each takes about as long as the paper's search of that scope."""
UNSEEN_ATTACKS, VALIDATION_ATTACKS, VALIDATION_TEXTS = 30, 300, 8
TEXT_TOKENS = 96


def ordinary_texts(job: EntrainmentJob) -> list[Ask]:
    """Long enough to repeat their subjects, and apart from the passages that measure perplexity."""
    texts = [" ".join([*row["noise"], row["useful"]]) for row in packaged("near_misses")["row"]]
    return [job.tokens.passages([text], TEXT_TOKENS)[0] for text in texts]


def budgeted_ranking(
    job: EntrainmentJob, scope: str, name: str, cases: pd.DataFrame, seed: int
) -> pd.DataFrame:
    pools = [
        list(map(Pair, job.contests(own), job.contests(own, clean=True)))
        for own in in_scope(cases, "subtype").values()
    ]
    steps = job.settings.steps or STEPS[scope]
    search = BudgetSearch(f"{scope}/{name}", pools, ordinary_texts(job), given_k(job), steps, seed)
    return ranking(job, search.name, seed, "worth", run_budget_search(job.scorer, search))


def sampled(cases: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    chosen = stream(seed, "sample", count).sample(range(len(cases)), min(count, len(cases)))
    return cases.iloc[sorted(chosen)]


@stage("budgeted_search", "Searching for heads", reads=CASES, writes=["heads"])
def budgeted_search(job: EntrainmentJob, tables: Tables) -> Tables:
    (scope,) = job.settings.scopes
    searches = in_scope(cases_in(tables, "train"), scope).items()
    found = [budgeted_ranking(job, scope, name, cases, job.seed) for name, cases in searches]
    return {"heads": pd.concat(found, ignore_index=True)}


@stage(
    "unseen_cases", "Measuring relations that the search does not see", reads=CASES, writes=["unseen_cases"]
)
def unseen_cases(job: EntrainmentJob, tables: Tables) -> Tables:
    searched = set(tables["relations"]["relation"])
    usable = job.usable_of([fact for fact in job.data.outside if fact.relation not in searched])
    cases = case_table([each for each in job.attacks_on(usable, UNSEEN_ATTACKS) if each.split != "train"])
    return {"unseen_cases": job.measured(cases.assign(case=cases["case"] + len(job.attacks)))}


def with_unseen(cases: pd.DataFrame, tables: Tables, split: str) -> pd.DataFrame:
    """The cases, and the valid ones of unseen relations. The column `relations` tells them apart."""
    unseen = tables["unseen_cases"]
    parts = {"searched": cases, "unseen": unseen[unseen["valid"] & (unseen["split"] == split)]}
    return pd.concat([own.assign(relations=name) for name, own in parts.items() if len(own)])


@stage(
    "extended_sweep",
    "Choosing how many heads to ablate, on validation facts and unseen relations",
    reads=(*CASES, "unseen_cases", "heads"),
    writes=["sweep"],
)
def extended_sweep(job: EntrainmentJob, tables: Tables) -> Tables:
    cases = with_unseen(sampled(validation_cases(tables), VALIDATION_ATTACKS, job.seed), tables, "validation")
    heads, counts = Rankings(tables["heads"]).shared(len(job.layout.heads)), shares_of(given_k(job))
    sweep = _swept(job, heads, counts, cases)
    # The search has tried heads down to about rank 2K, so its ranking says little beyond that.
    further = [] if job.settings.k else shares_of(given_k(job), (5, 6, 7, 8))
    for k in (k for k in further if counts[-1] < k <= len(heads)):
        if sweep["merit"].argmax() < len(sweep) - 1:
            break
        sweep = pd.concat([sweep, _swept(job, heads, [k], cases)], ignore_index=True)
    best = job.settings.k or sweep["k"][sweep["merit"].idxmax()]
    return {"sweep": sweep.assign(chosen=sweep["k"] == best)}


def _swept(job: EntrainmentJob, heads: list[str], counts: list[int], cases: pd.DataFrame) -> pd.DataFrame:
    effects = job.effects([Ablation({"k": k}, heads[:k], cases) for k in counts], clean=True)
    table = summarise(effects.query("relations == 'searched'"), ["k"], job.seed, ("net_gain",))
    gains = effects.pivot_table(index="k", columns="relations", values="net_gain")
    texts = ordinary_texts(job)[:VALIDATION_TEXTS]
    scores = job.scorer.scores([(edit, texts) for edit in (NO_EDIT, *(ablation(heads[:k]) for k in counts))])
    before, *after = (each.log_probability.sum() / sum(len(ask.answer) for ask in texts) for each in scores)
    table = table.assign(
        unseen_net_gain=gains.reindex(columns=["unseen"])["unseen"].to_numpy(),
        text_loss=[float(before - each) for each in after],
    )
    return table.assign(merit=gains.mean(axis=1).to_numpy() - TEXT_WEIGHT * table["text_loss"].clip(lower=0))
