"""What the stages of this method share."""

from functools import cached_property

from unecho.data.passages import built_in_questions
from unecho.studies.repair.answers.material import AnswersMaterial
from unecho.studies.repair.job import RepairJob
from unecho.studies.repair.rounding import Arithmetic, training_arithmetic
from unecho.studies.retrieval.bot import Bot


class AnswersJob(RepairJob[AnswersMaterial]):
    @property
    def bot(self) -> Bot:
        return Bot(self.scorer, self.tokens, self.data.template, self.settings.max_new_tokens)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """For training and the budget's replies. The test's keep the model's own precision."""
        text = self.tokens.passages([built_in_questions("train")[0].passage])[0]
        return training_arithmetic(self.engine, text)
