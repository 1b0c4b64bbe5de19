"""Turn facts into measured attacks."""

from typing import Any

import pandas as pd

from unecho.data.facts import Fact, by_relation
from unecho.data.splits import SPLITS
from unecho.errors import UnechoError, some
from unecho.pages.model_input import MODEL_INPUT
from unecho.runs.graph import Tables, stage
from unecho.studies.entrainment.attacks import FEWEST_FACTS
from unecho.studies.entrainment.job import CASES, EntrainmentJob, case_table
from unecho.studies.entrainment.stats.recovery import (
    benchmark_statistics,
    distraction,
)

FEWEST_VALID = 3


@stage(
    "benchmark",
    "Measuring clean and attacked prompts",
    writes=(*CASES, "dropped_facts", "benchmark", "distraction", MODEL_INPUT),
)
def benchmark(job: EntrainmentJob, _tables: Tables) -> Tables:
    if (job.settings.k or 0) > len(job.layout.heads):
        raise UnechoError(
            f"--k is {job.settings.k}, but {job.layout.name} has {len(job.layout.heads)} heads."
        )
    cases = job.measured(case_table(job.attacks))
    relations = pd.DataFrame(
        [
            _relation_row(facts, job.usable.get(name, []), cases, job.settings.one_token)
            for name, facts in by_relation(job.data.facts).items()
        ]
    )
    reasons = [f"{row.relation} ({row.left_out})" for row in relations.itertuples() if row.left_out]
    if len(reasons) == len(relations):
        problem = "No attack is valid" if len(cases) and not cases["valid"].any() else "No relation is usable"
        raise UnechoError(f"{problem}, so there is nothing to search on: {some(reasons)}.")
    for reason in reasons:
        job.say(f"  Left out: {reason}")
    usable = {fact for facts in job.usable.values() for fact in facts}
    dropped = [(fact.relation, fact.subject, fact.answer) for fact in job.data.facts if fact not in usable]
    tests = cases[cases["split"] == "test"]
    return {
        "cases": cases,
        "relations": relations,
        "dropped_facts": pd.DataFrame(dropped, columns=["relation", "subject", "answer"]),
        "benchmark": benchmark_statistics(tests, relations[relations["test"] > 0], job.seed),
        "distraction": distraction(tests, "relation", job.seed),
        **job.model_input(),
    }


def _relation_row(
    facts: list[Fact], usable: list[Fact], cases: pd.DataFrame, one_token: bool
) -> dict[str, Any]:
    own = cases[cases["relation"] == facts[0].relation]
    made = {split: int((own["split"] == split).sum()) for split in SPLITS}
    valid = {f"valid_{split}": int(own.loc[own["split"] == split, "valid"].sum()) for split in SPLITS}
    reason = ""
    if len(usable) < FEWEST_FACTS:
        answer = "a one-token answer" if one_token else "an answer that can be scored"
        reason = f"{len(usable)} of its {len(facts)} facts have {answer}, and {FEWEST_FACTS} are needed"
    elif not (made["train"] and made["test"]):
        reason = "its facts have too few different answers to distract each other"
    elif min(valid["valid_train"], valid["valid_test"]) < FEWEST_VALID:
        reason = (
            f"{valid['valid_train']} train and {valid['valid_test']} test attacks are valid, and "
            f"{FEWEST_VALID} of each are needed"
        )
    sizes = {
        "family": facts[0].family,
        "relation": facts[0].relation,
        "facts": len(facts),
        "usable": len(usable),
    }
    return sizes | made | valid | {"left_out": reason}
