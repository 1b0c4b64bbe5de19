"""The stages of a repair of answers."""

from unecho.studies.pipeline import Pipeline
from unecho.studies.repair.answers.evaluation import evaluation_stages
from unecho.studies.repair.answers.job import AnswersJob
from unecho.studies.repair.answers.learning import training
from unecho.studies.repair.answers.validation import strengths
from unecho.studies.repair.saving import SAVING, publish


def pipeline(with_ablation: bool) -> Pipeline:
    return Pipeline(
        "fix", [training, strengths, *SAVING, *evaluation_stages(with_ablation)], AnswersJob, publish
    )
