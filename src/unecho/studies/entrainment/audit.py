"""`audit` and `search`: from a model to its entrainment heads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from unecho.data.facts import Fact, built_in, read_facts
from unecho.data.passages import built_in_questions, passages_of, read_paragraphs
from unecho.engine.loading import ModelSource
from unecho.runs.result import Result
from unecho.studies.entrainment.ablations import save_ablations
from unecho.studies.entrainment.commands import AuditBasics, AuditSettings, SearchBasics, SearchSettings
from unecho.studies.entrainment.job import EntrainmentJob, Material
from unecho.studies.entrainment.stages.ablation import costs, examples, recovery
from unecho.studies.entrainment.stages.benchmark import benchmark
from unecho.studies.entrainment.stages.budgeted import budgeted_search, extended_sweep, unseen_cases
from unecho.studies.entrainment.stages.scrutiny import (
    costs_of_both,
    methods,
    own_effects,
    paper_search,
    repeated_searches,
)
from unecho.studies.entrainment.stages.searching import search_heads, sweep_k
from unecho.studies.pipeline import Pipeline

PAPER_SEARCH = Pipeline("search", [benchmark, search_heads, sweep_k], EntrainmentJob, save_ablations)
PAPER_AUDIT = replace(PAPER_SEARCH, command="audit", stages=[*PAPER_SEARCH.stages, recovery, costs, examples])
SEARCH = replace(PAPER_SEARCH, stages=[benchmark, budgeted_search, unseen_cases, extended_sweep])
# The heads of one family or subtype are not meant for other relations, so those do not choose their K.
SCOPED_SEARCH = replace(PAPER_SEARCH, stages=[benchmark, budgeted_search, sweep_k])
AUDIT = replace(
    PAPER_AUDIT,
    stages=[
        *SEARCH.stages,
        *(recovery, examples, repeated_searches, own_effects, paper_search, methods, costs_of_both),
    ],
)


def audit(
    model: ModelSource, out: str | Path | None = None, *, tokenizer: Any = None, **options: Any
) -> Result:
    """How distractible is the model, which heads do it, and what does ablating them gain and cost?

    `options` are those of the command.
    """
    settings = AuditSettings.parse(options, model)
    pipeline = PAPER_AUDIT if settings.method == "paper" else AUDIT
    material = Material(chosen_facts(settings), chosen_texts(settings), _unseen_facts(pipeline))
    return pipeline.run(model, tokenizer, settings, material, out)


def search(
    model: ModelSource, out: str | Path | None = None, *, tokenizer: Any = None, **options: Any
) -> Result:
    """Rank the heads whose ablation restores the margin. `options` are those of the command."""
    settings = SearchSettings.parse(options, model)
    budgeted = SEARCH if settings.scope == "global" else SCOPED_SEARCH
    pipeline = PAPER_SEARCH if settings.method == "paper" else budgeted
    material = Material(chosen_facts(settings), outside=_unseen_facts(pipeline))
    return pipeline.run(model, tokenizer, settings, material, out)


def _unseen_facts(pipeline: Pipeline) -> list[Fact]:
    return built_in("outside") if unseen_cases in pipeline.stages else []


def chosen_facts(settings: SearchBasics) -> list[Fact]:
    return built_in("benchmark") if settings.facts is None else read_facts(settings.facts)


def chosen_texts(settings: AuditBasics) -> list[str]:
    return passages_of(built_in_questions("all")) if settings.text is None else read_paragraphs(settings.text)
