"""`fix`: learn a repair that ignores irrelevant context and still reads."""

from pathlib import Path
from typing import Any

from unecho.engine.loading import ModelSource
from unecho.engine.tokenizer_loading import load_tokenizer
from unecho.loaded import LoadedModel
from unecho.runs.graph import Stage
from unecho.runs.result import Result
from unecho.studies.pipeline import Pipeline
from unecho.studies.repair.answers import pipeline as answers
from unecho.studies.repair.answers.material import answers_material
from unecho.studies.repair.commands import FixSettings
from unecho.studies.repair.completions.evaluation import evaluation_stages
from unecho.studies.repair.completions.job import CompletionsJob
from unecho.studies.repair.completions.learning import strengths, training
from unecho.studies.repair.completions.material import repair_material
from unecho.studies.repair.saving import SAVING, publish


def fix(
    model: ModelSource, out: str | Path | None = None, *, tokenizer: Any = None, **options: Any
) -> Result:
    """The repair goes to `out/adapter` and, merged, to `out/model`, unless none meets the budget.

    `options` are those of the command.
    """
    settings = FixSettings.parse(options, model)
    if settings.chat is None:
        settings = settings.model_copy(update={"chat": _has_chat_template(model, tokenizer, settings)})
    if settings.repairs_answers:
        return answers.pipeline(settings.ablation).run(
            model, tokenizer, settings, answers_material(settings), out
        )
    stages: list[Stage] = [training, strengths, *SAVING, *evaluation_stages(settings.ablation)]
    pipeline = Pipeline("fix", stages, CompletionsJob, publish)
    return pipeline.run(model, tokenizer, settings, repair_material(settings), out)


def _has_chat_template(model: ModelSource, tokenizer: Any, settings: FixSettings) -> bool:
    if tokenizer is None:
        tokenizer = model.tokenizer if isinstance(model, LoadedModel) else load_tokenizer(model, settings)
    return bool(tokenizer.chat_template)
