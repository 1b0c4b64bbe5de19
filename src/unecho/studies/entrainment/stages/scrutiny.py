"""An audit's checks of the budgeted search: each head's effect, other seeds, and the paper's method."""

import pandas as pd

from unecho.edits.format import ablation
from unecho.runs.graph import Tables, stage
from unecho.stats.intervals import facts_of, means_by
from unecho.studies.entrainment.job import CASES, HEADS, Ablation, EntrainmentJob, cases_in
from unecho.studies.entrainment.stages.ablation import cost_table, global_edits
from unecho.studies.entrainment.stages.budgeted import budgeted_ranking, sampled, with_unseen
from unecho.studies.entrainment.stages.searching import STEPS, planned_search, ranked_heads
from unecho.studies.entrainment.stats.rankings import Rankings, chosen_heads, chosen_k
from unecho.studies.entrainment.stats.recovery import summarise

ATTACKS_PER_HEAD, ATTACKS_PER_METHOD = 200, 500
_BOTH_METHODS = (*HEADS, "paper_heads")


@stage("repeated_searches", "Searching again with other seeds", reads=CASES, writes=["repeated_heads"])
def repeated_searches(job: EntrainmentJob, tables: Tables) -> Tables:
    seeds, train = range(job.seed + 1, job.seed + 1 + job.settings.repeats), cases_in(tables, "train")
    found = [budgeted_ranking(job, "global", "global", train, seed) for seed in seeds]
    return {"repeated_heads": pd.concat(found, ignore_index=True)} if found else {}


@stage("own_effects", "Ablating each head alone", reads=(*HEADS, "repeated_heads"), writes=["own_effects"])
def own_effects(job: EntrainmentJob, tables: Tables) -> Tables:
    heads, cases = chosen_heads(tables), sampled(cases_in(tables, "test"), ATTACKS_PER_HEAD, job.seed)
    effects = job.effects([Ablation({"head": head}, [head], cases) for head in heads], clean=True)
    table = means_by(effects, ["head"], ["delta", "clean_harm", "net_gain"], facts_of(effects), job.seed)
    if "repeated_heads" in tables:
        again = tables["repeated_heads"].query(f"rank <= {len(heads)}")["head"]
        table = table.assign(found_again=[int((again == head).sum()) for head in table["head"]])
    return {"own_effects": table}


@stage("paper_search", "Searching as the paper does, for comparison", reads=CASES, writes=["paper_heads"])
def paper_search(job: EntrainmentJob, tables: Tables) -> Tables:
    search = planned_search(job, "global", "global", cases_in(tables, "train"), STEPS["global"], job.seed)
    return {"paper_heads": ranked_heads(job, [search])}


def _papers_choice(tables: Tables) -> list[str]:
    return Rankings(tables["paper_heads"]).shared(chosen_k(tables))


@stage("methods", "Comparing the two searches", reads=(*_BOTH_METHODS, "unseen_cases"), writes=["methods"])
def methods(job: EntrainmentJob, tables: Tables) -> Tables:
    cases = with_unseen(sampled(cases_in(tables, "test"), ATTACKS_PER_METHOD, job.seed), tables, "test")
    sets = {"budget": chosen_heads(tables), "paper": _papers_choice(tables)}
    effects = job.effects(
        [Ablation({"method": name}, heads, cases) for name, heads in sets.items()], clean=True
    )
    papers = effects.query("method == 'paper'").set_index("case")["net_gain"]
    effects["beyond_paper"] = effects["net_gain"] - effects["case"].map(papers)
    table = summarise(effects, ["relations", "method"], job.seed, ("net_gain", "beyond_paper"))
    return {"methods": table.sort_values("relations", kind="stable")}


@stage("costs", "Measuring what each ablation costs", reads=_BOTH_METHODS, writes=["costs"])
def costs_of_both(job: EntrainmentJob, tables: Tables) -> Tables:
    return {
        "costs": cost_table(job, tables, global_edits(tables) | {"paper": ablation(_papers_choice(tables))})
    }
