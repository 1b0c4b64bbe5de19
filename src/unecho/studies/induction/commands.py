"""The options of `induction` and `patch`."""

from unecho.registry import MODEL, RUN_FOLDER, Command
from unecho.settings import Finite, ModelSettings, Source, incidental, option, source


class InductionSettings(ModelSettings, frozen=True):
    prompts: Source = source("Your own prompts: category, text, word, and optionally second_word.")
    entrainment: Source = source("An audit or study of the same model, to compare its heads with.")
    count: int = option(50, "Built-in prompts in each category.", ge=2, le=200)
    sae: Source = source("A sparse autoencoder of sparsify or SAELens: a folder, or OWNER/REPOSITORY/FOLDER.")
    sae_hook: str | None = incidental(None, "Where it reads, such as h.5. Default: as it was saved.")
    sae_max_error: Finite = incidental(
        0.5, "Refuse an autoencoder that leaves more than this share of the variance unexplained.", gt=0
    )


class PatchSettings(ModelSettings, frozen=True):
    pairs: Source = source("Your own pairs: clean, corrupted, gold, distractor.")
    verbatim: bool = option(False, "Take texts as they are, and put no space before an answer.")
    count: int = option(16, "Built-in pairs of each kind.", ge=2, le=200)
    receivers: str | None = option(
        None, "Heads that paths lead to. Default: those that act most on the logits."
    )


INDUCTION = Command(
    "Score every head for induction across prose and code, and test which cause the prediction.",
    "unecho.studies.induction.induction:induction",
    [MODEL, RUN_FOLDER],
    InductionSettings,
    report="unecho.studies.induction.report.induction:induction_page",
)
PATCH = Command(
    "Patch every head's output, query, key and value, and the paths between heads.",
    "unecho.studies.induction.patch:patch",
    [MODEL, RUN_FOLDER],
    PatchSettings,
    report="unecho.studies.induction.report.patch:patch_page",
)
