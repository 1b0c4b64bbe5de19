"""Compare the saved checkpoint with the alternatives on relations that it never saw."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pandas as pd
import torch

from unecho.data.prompt import Prompt
from unecho.data.trials import IGNORE_INSTRUCTION
from unecho.edits.applying import applied
from unecho.edits.format import NO_EDIT, Edit, ablation
from unecho.engine.generation import generate
from unecho.engine.head_outputs import answer_outputs
from unecho.errors import UnechoError, Unsupported
from unecho.journal import Journal
from unecho.runs.graph import Stage, Tables, stage
from unecho.stats.comparison import (
    BASELINE,
    answer_observations,
    compare,
    compare_by,
    observations,
    sharing_observations,
    trial_observations,
)
from unecho.studies.entrainment.found_heads import chosen_heads, search_built_in_facts
from unecho.studies.evaluation import Edits, answer_outcomes, probe_outcomes, trial_outcomes
from unecho.studies.job import Job
from unecho.studies.repair.budget import chosen_strength
from unecho.studies.repair.completions.job import CompletionsJob, side_by_side
from unecho.studies.repair.job import CHECKPOINT, TRAINED

GENERATIONS, GENERATED_TOKENS = 4, 16
OPEN_PROMPT = "The history of the printing press began"


@stage(
    "paper_ablation",
    "Searching for the paper's global ablation",
    reads=["strengths"],
    writes=["heads", "sweep"],
)
def paper_ablation(job: CompletionsJob, tables: Tables) -> Tables:
    chosen_strength(tables)  # with no repair, there is nothing to compare it with
    try:
        return search_built_in_facts(job, None if job.settings.step_count >= 100 else job.settings.steps)
    except UnechoError as error:
        raise Unsupported(str(error)) from None


@stage(
    "changed_heads",
    "Finding the heads that changed most",
    reads=[TRAINED, "strengths"],
    writes=["changed_heads"],
)
def changed_heads(job: CompletionsJob, tables: Tables) -> Tables:
    repair = job.repair(chosen_strength(tables))
    distracted = [trial for trial in job.trials(job.data.validation) if trial.kind == "distracted"][::4]
    asks = job.tokens.asks(
        *zip(*((t.context, t.fact.query(), t.fact.answer) for t in distracted), strict=True)
    )
    before, after = (answer_outputs(job.engine, asks, edit) for edit in (NO_EDIT, repair))
    moved = [
        (new - old).float().norm(dim=(0, 2)) / old.float().norm(dim=(0, 2)).clamp(min=1e-9)
        for old, new in zip(before, after, strict=True)
    ]
    table = pd.DataFrame(
        {"head": job.layout.heads, "change": torch.cat([each.cpu() for each in moved]).tolist()}
    )
    if repair.gains:
        table["mean_gain"] = repair.gain_array.mean(-1).ravel().astype(float)
    return {"changed_heads": table.sort_values("change", ascending=False)}


@stage(
    "comparison",
    "Reloading the checkpoint and comparing",
    reads=[CHECKPOINT, "strengths"],
    writes=["costs", "costs_by_relation", "generations"],
)
def comparison(job: CompletionsJob, tables: Tables) -> Tables:
    chosen_strength(tables)
    edits = {BASELINE: NO_EDIT} | ({"ablation": ablation(chosen_heads(tables))} if "sweep" in tables else {})
    (observed, written), instructed = _observe(job, edits), _instructed(job)
    with _on_checkpoint(job) as saved:
        repaired, rewritten = _observe(saved, {"repair": NO_EDIT})
    observed = pd.concat([observed, instructed, repaired], ignore_index=True)
    on_trials = observed[observed["measure"].isin(["copies", "distracted_accuracy", "helped_accuracy"])]
    by_relation = on_trials.assign(relation=on_trials["unit"].str.split("\n").str[0])
    return {
        "costs": compare(observed, job.seed),
        "costs_by_relation": compare_by(by_relation, ["relation"], job.seed),
        "generations": pd.concat([written, rewritten]),
    }


def evaluation_stages(with_ablation: bool) -> list[Stage]:
    if not with_ablation:
        return [changed_heads, comparison]
    reads = [*comparison.reads, *paper_ablation.writes]
    return [changed_heads, paper_ablation, replace(comparison, reads=reads)]


@contextmanager
def _on_checkpoint(job: CompletionsJob) -> Iterator[CompletionsJob]:
    """The same job on the saved files, so that the figures include the rounding of their weights."""
    placed = {"dtype": job.model.dtype, "device": job.settings.device or str(job.engine.device)}
    settings = job.settings.model_copy(update=placed | {"revision": None})
    circumstances = job.circumstances()
    job.model.unload()  # two large models may not fit side by side; it loads again when next used
    with CompletionsJob.open(job.folder / CHECKPOINT, None, settings, job.data) as saved:
        saved.adopt(circumstances)
        saved.journal = Journal(job.journal.folder and job.journal.folder / "checkpoint")
        yield saved


def _observe(job: CompletionsJob, edits: Edits) -> tuple[pd.DataFrame, pd.DataFrame]:
    planned, probes = job.trials(job.data.test), probe_outcomes(job.scorer, job.tokens, edits, job.seed)
    parts = [
        side_by_side(job, planned, job.data.questions, edits),
        observations(probes, "probe_accuracy", probes["rank"] == 0, probes["item"]),
    ]
    firsts = {trial.fact.relation: trial for trial in reversed(planned) if trial.kind == "distracted"}
    prompts = [(trial.context, trial.fact.query()) for trial in list(firsts.values())[-GENERATIONS:]] + [
        ("", OPEN_PROMPT)
    ]
    rows = [
        (f"{context} {query}".strip(), name, _continuation(job, context, query, edit))
        for name, edit in edits.items()
        for context, query in prompts
    ]
    return pd.concat(parts), pd.DataFrame(rows, columns=["prompt", "edit", "text"])


def _continuation(job: Job, context: str, query: str, edit: Edit) -> str:
    prompts = job.tokens.encode([Prompt.completion(context, query, joining="spaced")])
    with applied(job.layout, edit):
        return job.tokens.text(*generate(job.engine, prompts, GENERATED_TOKENS)[0]).replace("\0", " ")


def _instructed(job: CompletionsJob) -> pd.DataFrame:
    """The original model, told to ignore irrelevant text."""
    edits = {"instruction": NO_EDIT}
    told = [
        trial._replace(context=f"{IGNORE_INSTRUCTION} {trial.context}".strip())
        for trial in job.trials(job.data.test)
    ]
    answers = answer_outcomes(
        job.scorer, job.tokens, job.data.questions, edits, preface=f"{IGNORE_INSTRUCTION}\n\n"
    )
    outcomes = trial_outcomes(job.scorer, job.tokens, told, edits)
    return pd.concat(
        [trial_observations(outcomes), sharing_observations(outcomes), answer_observations(answers)]
    )
