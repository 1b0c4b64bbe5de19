"""What the stages of `induction` receive."""

from dataclasses import dataclass, field
from functools import cached_property

from unecho.studies.entrainment.found_heads import FoundHeads
from unecho.studies.induction.commands import InductionSettings
from unecho.studies.induction.features.saved import SavedAutoencoder
from unecho.studies.induction.repeats import Repeat
from unecho.studies.induction.scores import Located, locate, random_repeats
from unecho.studies.job import Job


@dataclass(frozen=True)
class Prompts:
    repeats: list[Repeat]
    built_in: bool
    entrainment: FoundHeads | None
    places: list[str] = field(repr=False)


@dataclass(frozen=True)
class PromptsAndAutoencoder(Prompts):
    saved: SavedAutoencoder


class InductionJob(Job[InductionSettings, Prompts]):
    @cached_property
    def located(self) -> list[Located]:
        """The given prompts in their order, then random tokens, on which induction heads are found."""
        given = [locate(self.tokens, *each) for each in zip(self.data.repeats, self.data.places, strict=True)]
        return given + random_repeats(self.tokens, self.settings.count, self.seed)

    @property
    def is_gpt2(self) -> bool:
        return self.engine.model.config.model_type == "gpt2" and self.layout.shape == (12, 12)
