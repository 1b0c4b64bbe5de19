"""What each circuit does to abilities that no search looked at."""

import pandas as pd

from unecho.data.facts import by_relation
from unecho.data.splits import stream
from unecho.data.trials import Trial
from unecho.edits.format import NO_EDIT, Edit, ablation
from unecho.errors import Unsupported
from unecho.runs.graph import Tables, stage
from unecho.stats.comparison import BASELINE, compare, compare_by, text_observations, top_k_observations
from unecho.stats.intervals import facts_of, with_total
from unecho.studies.entrainment.job import HEADS, EntrainmentJob, cases_in
from unecho.studies.entrainment.stages.ablation import accuracy_observations, global_edits
from unecho.studies.entrainment.stages.searching import SCOPES, in_scope
from unecho.studies.entrainment.stats.rankings import Rankings, chosen_k
from unecho.studies.evaluation import probe_outcomes, text_outcomes, trial_outcomes

OUTSIDE_FACTS = 200
PASSAGES_PER_CIRCUIT = 8


def _every_circuit(tables: Tables) -> dict[str, Edit]:
    rankings, k = Rankings(tables["heads"]), chosen_k(tables)
    found = {
        f"{scope}/{name}": ablation(rankings.top(scope, name, k))
        for scope in SCOPES
        for name in rankings.names(scope)
    }
    return {BASELINE: NO_EDIT, **found}


def _by_scope(observed: pd.DataFrame) -> pd.DataFrame:
    """Pool the circuits of a scope, which averages them."""
    return observed.assign(edit=observed["edit"].str.split("/").str[0])


@stage(
    "outside_relations",
    "Checking clean completion on relations outside the search",
    reads=HEADS,
    writes=["outside", "outside_circuits", "outside_against_global", "outside_relations"],
)
def outside_relations(job: EntrainmentJob, tables: Tables) -> Tables:
    searched = set(tables["relations"]["relation"])
    usable = job.usable_of(job.data.outside)
    facts = [
        fact
        for name, members in usable.items()
        if name not in searched
        for fact in stream(job.seed, "outside", name).sample(members, min(OUTSIDE_FACTS, len(members)))
    ]
    if not facts:
        raise Unsupported("Every outside relation was searched on, or has no usable answer.")
    table = trial_outcomes(
        job.scorer, job.tokens, [Trial("clean", fact, "") for fact in facts], _every_circuit(tables)
    )
    observed = top_k_observations(table, facts_of(table), (3, 10), ["relation"])
    sizes = [
        (name, len(members), len(usable.get(name, [])))
        for name, members in by_relation(job.data.outside).items()
    ]
    return {
        "outside": compare_by(with_total(_by_scope(observed), "relation"), ["relation"], job.seed),
        "outside_circuits": compare(observed, job.seed),
        "outside_against_global": compare(_by_scope(observed), job.seed, baseline="global"),
        "outside_relations": pd.DataFrame(sizes, columns=["relation", "facts", "usable"]).assign(
            searched=lambda table: table["relation"].isin(searched)
        ),
    }


@stage("context_use", "Probing the use of context", reads=HEADS, writes=["probes", "probe_shots"])
def context_use(job: EntrainmentJob, tables: Tables) -> Tables:
    table = probe_outcomes(job.scorer, job.tokens, global_edits(tables), job.seed)
    observed = top_k_observations(table, table["item"], (1, 3, 10), ["probe", "shots"])
    return {
        "probes": compare_by(with_total(observed, "probe"), ["probe"], job.seed),
        "probe_shots": compare_by(observed, ["probe", "shots"], job.seed),
    }


@stage("circuit_costs", "Measuring what each circuit costs", reads=HEADS, writes=["circuit_costs"])
def circuit_costs(job: EntrainmentJob, tables: Tables) -> Tables:
    edits, tests = _every_circuit(tables), cases_in(tables, "test", valid=False)
    parts = []
    for relation, cases in in_scope(tests, "subtype").items():
        own = (BASELINE, "global/global", f"family/{cases['family'].iloc[0]}", f"subtype/{relation}")
        parts.append(accuracy_observations(job, job.facts_in(cases), {name: edits[name] for name in own}))
    parts.append(
        text_observations(
            text_outcomes(job.scorer, job.tokens.passages(job.data.texts)[:PASSAGES_PER_CIRCUIT], edits)
        )
    )
    return {"circuit_costs": compare(_by_scope(pd.concat(parts)), job.seed)}
