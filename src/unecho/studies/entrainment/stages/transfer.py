"""How far the heads of one relation help on another."""

from itertools import compress

import pandas as pd

from unecho.errors import Unsupported
from unecho.runs.graph import Tables, stage
from unecho.stats.intervals import with_total
from unecho.studies.entrainment.job import (
    CASES,
    HEADS,
    Ablation,
    EntrainmentJob,
    case_table,
    cases_in,
    families_of,
)
from unecho.studies.entrainment.stages.ablation import random_controls
from unecho.studies.entrainment.stages.searching import in_scope, planned_search, ranked_heads
from unecho.studies.entrainment.stats.rankings import Rankings, chosen_k
from unecho.studies.entrainment.stats.recovery import is_valid, summarise
from unecho.studies.entrainment.stats.transfer import Matrix, condition_table, transfer_cells

THRESHOLDS = (0.25, 0.5, 0.75, 1.0)
CONTROL_ATTACKS = 12
SEEDS, SEED_STEPS, SEED_RELATIONS = 3, 300, 8


def _from_each_source(rankings: Rankings, k: int, cases: pd.DataFrame) -> list[Ablation]:
    return [
        Ablation({"source": name}, rankings.top("subtype", name, k), cases)
        for name in rankings.names("subtype")
    ]


@stage(
    "transfer",
    "Ablating each relation's heads on every relation",
    reads=HEADS,
    writes=["transfer", "conditions", "transfer_cases"],
)
def transfer(job: EntrainmentJob, tables: Tables) -> Tables:
    families, tests = families_of(tables), cases_in(tables, "test", valid=False)
    if len(families) < 2:
        raise Unsupported("Transfer needs at least two relations.")
    cases = tests[is_valid(tests, min(*THRESHOLDS, job.settings.threshold))]
    effects = job.effects(_from_each_source(Rankings(tables["heads"]), chosen_k(tables), cases))
    cells = transfer_cells(effects[effects["valid"]], families)
    return {
        "transfer": cells,
        "conditions": condition_table(cells, families, job.seed),
        "transfer_cases": effects[["source", "case", "delta"]],
    }


@stage(
    "transfer_tests",
    "Testing the same-family advantage",
    reads=(*CASES, "transfer_cases"),
    writes=["transfer_tests"],
)
def transfer_tests(job: EntrainmentJob, tables: Tables) -> Tables:
    if "transfer_cases" not in tables:
        raise Unsupported("There is no transfer matrix to test.")
    effects, families = tables["transfer_cases"].merge(tables["cases"], on="case"), families_of(tables)
    rows = []
    for threshold in sorted({*THRESHOLDS, job.settings.threshold}):
        valid = effects[is_valid(effects, threshold)]
        cells = transfer_cells(valid, families)
        means = cells.groupby("condition")["recovery"].mean().rename(lambda name: name.replace("-", "_"))
        labels = {
            "threshold": threshold,
            "main": threshold == job.settings.threshold,
            "cases": valid["case"].nunique(),
        }
        rows.append(labels | means.to_dict() | Matrix.of(cells, families).tests(job.seed))
    return {"transfer_tests": pd.DataFrame(rows)}


@stage(
    "transfer_controls",
    "Repeating the transfer matrix with random heads",
    reads=(*HEADS, "transfer_cases"),
    writes=["transfer_controls"],
)
def transfer_controls(job: EntrainmentJob, tables: Tables) -> Tables:
    if "transfer_cases" not in tables:
        raise Unsupported("There is no transfer matrix to compare with.")
    # Each source has its own draws, so a sample of the attacks keeps this from outweighing the study.
    cases = cases_in(tables, "test").groupby("relation").head(CONTROL_ATTACKS)
    sources = _from_each_source(Rankings(tables["heads"]), chosen_k(tables), cases)
    plan = [control for each in sources for control in random_controls(job, each.heads, cases, **each.labels)]
    searched = tables["transfer_cases"].merge(cases, on="case").assign(circuit="searched")
    families = families_of(tables)
    parts = [
        condition_table(transfer_cells(effects, families), families, job.seed).assign(circuit=str(circuit))
        for circuit, effects in pd.concat([searched, job.effects(plan)]).groupby("circuit", sort=False)
    ]
    return {"transfer_controls": pd.concat(parts, ignore_index=True)}


@stage(
    "other_template", "Trying each relation's heads on its second template", reads=HEADS, writes=["templates"]
)
def other_template(job: EntrainmentJob, tables: Tables) -> Tables:
    tests = cases_in(tables, "test", valid=False)
    numbers = [case for case in tests["case"] if len(job.attacks[case].fact.templates) > 1]
    numbers = list(compress(numbers, job.measurable([job.attacks[case] for case in numbers], wording=1)))
    reworded = case_table([job.attacks[case] for case in numbers], wording=1)
    reworded = job.measured(reworded.assign(case=reworded["case"] + len(job.attacks)))
    if not reworded["valid"].any():
        raise Unsupported("No relation has a second template with valid attacks.")
    rankings, k = Rankings(tables["heads"]), chosen_k(tables)
    plan = [
        Ablation({"template": template}, rankings.top("subtype", name, k), own)
        for template, cases in {"same": tests[tests["case"].isin(numbers)], "other": reworded}.items()
        for name, own in in_scope(cases[cases["valid"]], "subtype").items()
    ]
    return {"templates": summarise(with_total(job.effects(plan), "family"), ["family", "template"], job.seed)}


@stage(
    "other_seeds",
    "Repeating a small transfer matrix with three seeds",
    reads=HEADS,
    writes=["seed_transfer", "seed_tests"],
)
def other_seeds(job: EntrainmentJob, tables: Tables) -> Tables:
    families = families_of(tables)
    paired = pd.Series(families)[lambda family: family.duplicated(keep=False)]
    chosen = paired.groupby(paired).head(2).sort_values(kind="stable").head(SEED_RELATIONS)
    if chosen.nunique() < 2:
        raise Unsupported("The seed check needs two families of at least two relations each.")
    train, tests = in_scope(cases_in(tables, "train"), "subtype"), cases_in(tables, "test")
    searches = [
        planned_search(job, "subtype", name, train[name], SEED_STEPS, seed)
        for seed in range(job.seed + 1, job.seed + 1 + SEEDS)
        for name in chosen.index
    ]
    cells, rows = [], []
    for seed, heads in ranked_heads(job, searches).groupby("seed"):
        plan = _from_each_source(
            Rankings(heads), chosen_k(tables), tests[tests["relation"].isin(chosen.index)]
        )
        cells.append(transfer_cells(job.effects(plan), families).assign(seed=seed))
        means = (
            cells[-1]
            .groupby("condition")["centered_recovery"]
            .mean()
            .rename(lambda name: name.replace("-", "_"))
        )
        rows.append({"seed": seed} | means.to_dict() | Matrix.of(cells[-1], families).tests(job.seed))
    return {"seed_transfer": pd.concat(cells, ignore_index=True), "seed_tests": pd.DataFrame(rows)}
