"""The options of `fix`."""

from typing import Literal

from unecho.registry import MODEL, RUN_FOLDER, Command
from unecho.settings import Finite, Source, TrainingSettings, option, source


class FixSettings(TrainingSettings, frozen=True):
    facts: Source = source("Your own relations, trained on beside the built-in ones.")
    cases: Source = source("Your own cases to train on: context, query, gold, distractor.")
    keep: Source = source("A text file on which the model's behaviour must be kept.")
    test_facts: Source = source("Relations for the final comparison. Default: built-in unseen ones.")
    questions: Source = source("Questions with passages, for the final comparison.")
    gains: Literal["none", "channel", "head"] = option("none", "Also learn a gain for each channel or head.")
    rank: int = option(16, "The adapter's rank. 0 learns gains alone, by default by channel.", ge=0, le=64)
    ablation: bool = option(False, "Search for the paper's ablation, and compare the repair with it.")
    steps: int = option(300, "Training steps.", ge=1)
    max_perplexity_rise: Finite = option(0.02, "Budget: relative rise in perplexity.", ge=0)
    max_accuracy_fall: Finite = option(0.01, "Budget: fall in accuracy, clean or with helpful context.", ge=0)
    max_answer_loss_rise: Finite = option(0.05, "Budget: rise in answer loss given the right passage.", ge=0)

    @property
    def learned_gains(self) -> str:
        return "channel" if self.gains == "none" and not self.rank else self.gains


FIX = Command(
    "Learn a repair that ignores irrelevant context and still reads. It goes to OUT/adapter and OUT/model.",
    "unecho.studies.repair.fix:fix",
    [MODEL, RUN_FOLDER],
    FixSettings,
    report="unecho.studies.repair.completions.report:fix_page",
)
