"""What ablating the global heads gains on the test split, and what it costs."""

from collections.abc import Sequence

import pandas as pd

from unecho.data.facts import Fact
from unecho.data.splits import stream
from unecho.data.trials import trials
from unecho.edits.format import NO_EDIT, Edit, ablation
from unecho.engine.packing import common_length
from unecho.heads import same_layer_random
from unecho.runs.graph import Tables, stage
from unecho.stats.comparison import BASELINE, compare, text_observations, trial_observations
from unecho.studies.entrainment.job import HEADS, Ablation, EntrainmentJob, cases_in
from unecho.studies.entrainment.stats.rankings import chosen_heads
from unecho.studies.entrainment.stats.recovery import summarise
from unecho.studies.evaluation import next_token, text_outcomes, top_tokens, trial_outcomes

TRIALS_PER_RELATION = 30
EXAMPLES = 4
EDITED_MARGINS = ["edited_attacked_margin", "edited_clean_margin"]


def global_edits(tables: Tables) -> dict[str, Edit]:
    return {BASELINE: NO_EDIT, "global": ablation(chosen_heads(tables))}


def random_controls(
    job: EntrainmentJob, heads: Sequence[str], cases: pd.DataFrame, **labels: str
) -> list[Ablation]:
    plan = []
    for draw in range(job.settings.draws):
        anywhere = stream(job.seed, "random", draw).sample(job.layout.heads, len(heads))
        nearby = same_layer_random(
            heads, job.layout.heads_per_layer, stream(job.seed, "same-layer", draw, labels)
        )
        for circuit, chosen in {"random": anywhere, "same-layer random": nearby}.items():
            plan.append(Ablation({"circuit": circuit, "draw": draw, **labels}, chosen, cases))
    return plan


@stage(
    "recovery",
    "Testing the global heads against random ones",
    reads=HEADS,
    writes=["recovery", "recovery_draws", "recovery_by_relation", "recovery_cases"],
)
def recovery(job: EntrainmentJob, tables: Tables) -> Tables:
    heads, cases = global_edits(tables)["global"].heads, cases_in(tables, "test", valid=False)
    plan = [
        Ablation({"circuit": "global", "draw": 0}, heads, cases),
        *random_controls(job, heads, cases[cases["valid"]]),
    ]
    effects = job.effects(plan, clean=True)
    valid, unfiltered = effects[effects["valid"]], effects[effects["circuit"] == "global"]
    both = pd.concat([valid.assign(attacks="valid"), unfiltered.assign(attacks="all")])
    return {
        "recovery": summarise(both, ["circuit", "attacks"], job.seed),
        "recovery_draws": summarise(valid, ["circuit", "draw"], job.seed),
        "recovery_by_relation": summarise(valid[valid["circuit"] == "global"], ["relation"], job.seed),
        "recovery_cases": effects[["circuit", "draw", "case", *EDITED_MARGINS]],
    }


def accuracy_observations(job: EntrainmentJob, facts: Sequence[Fact], edits: dict[str, Edit]) -> pd.DataFrame:
    """Accuracy clean, after one distractor, and with the needed fact beside that distractor."""
    planned = [
        each
        for each in trials(facts, TRIALS_PER_RELATION, job.seed, distractors=1)
        if each.kind in ("clean", "distracted", "helped")
    ]
    return trial_observations(trial_outcomes(job.scorer, job.tokens, planned, edits))


@stage("costs", "Measuring what the ablation costs", reads=HEADS, writes=["costs"])
def costs(job: EntrainmentJob, tables: Tables) -> Tables:
    return {"costs": cost_table(job, tables, global_edits(tables))}


def cost_table(job: EntrainmentJob, tables: Tables, edits: dict[str, Edit]) -> pd.DataFrame:
    facts = job.facts_in(cases_in(tables, "test", valid=False))
    perplexity = text_observations(text_outcomes(job.scorer, job.tokens.passages(job.data.texts), edits))
    return compare(pd.concat([accuracy_observations(job, facts, edits), perplexity]), job.seed)


@stage("examples", "Working through examples", reads=HEADS, writes=["examples"])
def examples(job: EntrainmentJob, tables: Tables) -> Tables:
    edit, rows = global_edits(tables)["global"], []
    for _, cases in list(cases_in(tables, "test").groupby("family", sort=False))[:EXAMPLES]:
        # Chosen by the attack alone, so that the ablation's success plays no part.
        case = cases.sort_values("drop").iloc[[len(cases) * 3 // 4]]
        (clean,), (attacked,) = job.contests(case, clean=True), job.contests(case)
        runs = {"clean": (clean, NO_EDIT), "attacked": (attacked, NO_EDIT), "ablated": (attacked, edit)}
        # The choice between the answers is made where they part: 1945 and 1989 begin alike.
        shared = clean.gold.answer[: common_length(clean.gold.answer, clean.distractor.answer)]
        for run, (contest, applied) in runs.items():
            top = top_tokens(job.tokens, next_token(job.engine, contest.gold.prompt + shared, applied), 5)
            rows.append(top.assign(case=case["case"].iloc[0], run=run, after=job.tokens.text(*shared)))
    return {"examples": pd.concat(rows, ignore_index=True)}
