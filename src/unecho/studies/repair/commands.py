"""The options of `fix`."""

from pathlib import Path
from typing import Literal

from unecho.registry import MODEL, RUN_FOLDER, Command
from unecho.settings import Finite, Source, TrainingSettings, option, source


class FixSettings(TrainingSettings, frozen=True):
    chat: bool | None = option(  # type: ignore[assignment]
        None, "Repair the answers written through the chat template. Default: where the model has one."
    )
    train_questions: Source = source("Rows to train on, in any form that retrieval reads. Default: built-in.")
    template: Path | None = source("A Jinja file over `question` and `passages` that writes the user's turn.")
    facts: Source = source("Your own relations, trained on beside the built-in ones.")
    cases: Source = source("Your own cases to train on: context, query, gold, distractor.")
    keep: Source = source("Text, or conversations as JSON, on which the model's behaviour must be kept.")
    test_facts: Source = source("Relations for the final comparison. Default: built-in unseen ones.")
    questions: Source = source("Questions with passages, for the final comparison.")
    gains: Literal["none", "channel", "head"] = option("none", "Also learn a gain for each channel or head.")
    rank: int = option(16, "The adapter's rank. 0 learns gains alone, by default by channel.", ge=0, le=64)
    ablation: bool = option(False, "Search for the paper's ablation, and compare the repair with it.")
    steps: int | None = option(None, "Training steps. Default: 200 for answers, 300 for completions.", ge=1)
    held_out: int = option(120, "Questions on which the strength is chosen, and as many for the test.", ge=2)
    max_new_tokens: int = option(64, "The longest reply, in tokens.", ge=1)
    max_drift: Finite = option(0.02, "Budget: KL on ordinary chat, in nats a token.", ge=0)
    max_perplexity_rise: Finite = option(0.02, "Budget: relative rise in perplexity.", ge=0)
    max_accuracy_fall: Finite = option(0.01, "Budget: fall in accuracy, in any kind of context.", ge=0)
    max_answer_loss_rise: Finite = option(0.05, "Budget: rise in answer loss given the right passage.", ge=0)

    @property
    def repairs_answers(self) -> bool:
        """Otherwise it repairs a base model's completions."""
        return bool(self.chat or self.template) or self.train_questions is not None

    @property
    def step_count(self) -> int:
        return self.steps or (200 if self.repairs_answers else 300)

    @property
    def learned_gains(self) -> str:
        return "channel" if self.gains == "none" and not self.rank else self.gains


FIX = Command(
    "Learn a repair that ignores irrelevant context and still reads. It goes to OUT/adapter and OUT/model.",
    "unecho.studies.repair.fix:fix",
    [MODEL, RUN_FOLDER],
    FixSettings,
    report="unecho.studies.repair.report:fix_page",
)
