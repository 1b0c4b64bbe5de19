"""Search for heads, and choose how many to ablate."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from unecho.errors import UnechoError
from unecho.runs.graph import Tables, stage
from unecho.studies.entrainment.job import CASES, Ablation, EntrainmentJob, cases_in
from unecho.studies.entrainment.mask_search import Search, run_searches
from unecho.studies.entrainment.stats.rankings import Rankings, default_k, shares_of
from unecho.studies.entrainment.stats.recovery import choose_k, summarise

STEPS = {"subtype": 450, "family": 650, "global": 650}
SCOPES = tuple(STEPS)


def in_scope(cases: pd.DataFrame, scope: str) -> dict[str, pd.DataFrame]:
    """The cases of each search in a scope, by its name."""
    if scope == "global":
        return {"global": cases}
    return {
        str(name): group
        for name, group in cases.groupby("family" if scope == "family" else "relation", sort=False)
    }


def planned_search(
    job: EntrainmentJob, scope: str, name: str, cases: pd.DataFrame, steps: int, seed: int
) -> Search:
    pools = [job.contests(group) for group in in_scope(cases, "subtype").values()]
    return Search(f"{scope}/{name}", pools, job.settings.steps or steps, seed, job.settings.start)


def ranked_heads(job: EntrainmentJob, searches: Sequence[Search]) -> pd.DataFrame:
    found = zip(searches, run_searches(job.scorer, searches), strict=True)
    tables = [ranking(job, search.name, search.seed, "logit", logits) for search, logits in found]
    return pd.concat(tables, ignore_index=True)


def ranking(job: EntrainmentJob, search: str, seed: int, score: str, values: np.ndarray) -> pd.DataFrame:
    scope, name = search.split("/", 1)
    columns = {"scope": scope, "name": name, "seed": seed, "head": job.layout.heads}
    table = pd.DataFrame(columns | {score: values.astype(float)})
    return table.sort_values(score, ascending=False, kind="stable").assign(rank=range(1, len(table) + 1))


def given_k(job: EntrainmentJob) -> int:
    return job.settings.k or default_k(len(job.layout.heads))


def validation_cases(tables: Tables) -> pd.DataFrame:
    cases = cases_in(tables, "validation")
    if cases.empty:
        raise UnechoError(
            "No validation attack is valid, so K cannot be chosen. Add facts, or lower --threshold."
        )
    return cases


@stage("search_heads", "Searching for heads", reads=CASES, writes=["heads"])
def search_heads(job: EntrainmentJob, tables: Tables) -> Tables:
    train = cases_in(tables, "train")
    searches = [
        planned_search(job, scope, name, cases, STEPS[scope], job.seed)
        for scope in job.settings.scopes
        for name, cases in in_scope(train, scope).items()
    ]
    return {"heads": ranked_heads(job, searches)}


@stage(
    "sweep_k",
    "Choosing how many heads to ablate, on validation facts",
    reads=(*CASES, "heads"),
    writes=["sweep"],
)
def sweep_k(job: EntrainmentJob, tables: Tables) -> Tables:
    cases, rankings, scope = validation_cases(tables), Rankings(tables["heads"]), job.settings.scopes[-1]
    plan = [
        Ablation({"k": k}, rankings.top(scope, name, k), own)
        for k in shares_of(given_k(job))
        for name, own in in_scope(cases, scope).items()
    ]
    sweep = summarise(job.effects(plan, clean=True), ["k"], job.seed)
    return {"sweep": sweep.assign(chosen=sweep["k"] == (job.settings.k or choose_k(sweep)))}
