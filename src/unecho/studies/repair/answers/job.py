"""What the stages of this method share."""

from unecho.studies.repair.answers.material import AnswersMaterial
from unecho.studies.repair.job import RepairJob
from unecho.studies.retrieval.bot import Bot


class AnswersJob(RepairJob[AnswersMaterial]):
    @property
    def bot(self) -> Bot:
        return Bot(self.scorer, self.tokens, self.data.template, self.settings.max_new_tokens)
