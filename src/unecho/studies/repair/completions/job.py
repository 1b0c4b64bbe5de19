"""What the stages of this method share."""

from collections.abc import Sequence

import pandas as pd

from unecho.data.facts import Fact
from unecho.data.passages import Question, passages_of
from unecho.data.trials import Trial, trials
from unecho.edits.labels import Edits
from unecho.engine.margins import single_token_facts
from unecho.errors import UnechoError
from unecho.stats.comparison import (
    answer_observations,
    sharing_observations,
    text_observations,
    trial_observations,
)
from unecho.studies.evaluation import answer_outcomes, text_outcomes, trial_outcomes
from unecho.studies.job import Job
from unecho.studies.repair.completions.material import RepairMaterial
from unecho.studies.repair.job import RepairJob

TRIALS_PER_RELATION = 60


class CompletionsJob(RepairJob[RepairMaterial]):
    def trials(self, facts: Sequence[Fact]) -> list[Trial]:
        found = trials(single_token_facts(self.tokens, facts), TRIALS_PER_RELATION, self.seed)
        if not found:
            raise UnechoError(
                "No test relation has four facts with different one-token answers, as a trial needs."
            )
        return found


def side_by_side(
    job: Job, planned: Sequence[Trial], questions: Sequence[Question], edits: Edits
) -> pd.DataFrame:
    """Observations of each edit on trials, on the questions, and on their passages as text."""
    outcomes = trial_outcomes(job.scorer, job.tokens, planned, edits)
    parts = [
        trial_observations(outcomes),
        sharing_observations(outcomes),
        text_observations(text_outcomes(job.scorer, job.tokens.passages(passages_of(questions)), edits)),
        answer_observations(answer_outcomes(job.scorer, job.tokens, questions, edits)),
    ]
    return pd.concat(parts)
