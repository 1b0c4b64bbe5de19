"""The options of `audit`, `search`, `study` and `measure`."""

from pathlib import Path
from typing import Literal

from unecho.registry import EDITS, MODEL, OVERWRITE, RUN_FOLDER, Argument, Command
from unecho.settings import Finite, PromptSettings, Source, TrainingSettings, option, source

_ONE_TOKEN = "Use only facts whose answer is one token, as the paper does."


class SearchBasics(TrainingSettings, frozen=True):
    facts: Source = source("Your own facts: a table, or LRE JSON (file or folder).")
    steps: int | None = option(
        None, "Steps of each search. Default: 36, or 650 for the paper's; fewer for a subtype.", ge=1
    )
    k: int | None = option(None, "Heads to ablate. Default: chosen on validation data.", ge=1)
    attacks: int = option(120, "Train attacks, and test attacks, for each relation.", ge=2, le=2000)
    threshold: Finite = option(0.5, "Smallest drop that makes an attack valid.", gt=0)
    start: Finite = option(-5.0, "Starting mask logit of the paper's search.")
    one_token: bool = option(False, _ONE_TOKEN)

    @property
    def scopes(self) -> tuple[str, ...]:
        """What to search. K is chosen on the last."""
        return ("global",)


class MethodSettings(SearchBasics, frozen=True):
    method: Literal["budget", "paper"] = option(
        "budget", "Our search, which closes K heads at a time and weighs their costs, or the paper's."
    )


class SearchSettings(MethodSettings, frozen=True):
    scope: Literal["global", "family", "subtype"] = option(
        "global", "One search, or one per family or subtype."
    )

    @property
    def scopes(self) -> tuple[str, ...]:
        return (self.scope,)


class AuditBasics(SearchBasics, frozen=True):
    text: Source = source("A text file to measure perplexity on. Default: built-in passages.")
    draws: int = option(3, "Draws of each random control.", ge=1, le=100)


class AuditSettings(AuditBasics, MethodSettings, frozen=True):
    repeats: int = option(
        2, "More searches with other seeds, to see which heads our search finds again.", ge=0, le=100
    )


class StudySettings(AuditBasics, frozen=True):
    lre: Source = source("The LRE folder, to test clean completion on the paper's eight relations.")
    one_token: bool = option(True, _ONE_TOKEN)

    @property
    def scopes(self) -> tuple[str, ...]:
        return ("subtype", "family", "global")


AUDIT = Command(
    "How distractible is the model, which heads do it, and what does ablating them gain and cost?",
    "unecho.studies.entrainment.audit:audit",
    [MODEL, RUN_FOLDER],
    AuditSettings,
    report="unecho.studies.entrainment.report.audit:audit_page",
)
SEARCH = Command(
    "Rank the heads whose ablation restores the margin.",
    "unecho.studies.entrainment.audit:search",
    [MODEL, RUN_FOLDER],
    SearchSettings,
    report="unecho.studies.entrainment.report.audit:search_page",
)
STUDY = Command(
    "Run every experiment of the entrainment paper, and weigh its claims.",
    "unecho.studies.entrainment.study:study",
    [
        Argument("model", list[str], "Hugging Face ids or local folders.", "MODEL..."),
        RUN_FOLDER,
        Argument(
            "seeds",
            list[int] | None,
            "Seed of every random choice. Repeat it for verdicts over seeds.",
            "--seed",
            None,
        ),
        Argument(
            "cluster", str | None, "Run the stages on the Dask scheduler at this address.", "--cluster", None
        ),
    ],
    StudySettings,
    report="unecho.studies.entrainment.report.study:study_page",
)
MEASURE = Command(
    "Measure the margins of your own cases, under any number of edits.",
    "unecho.studies.entrainment.measure:measure",
    [
        MODEL,
        Argument("cases", Path, "A table with context, query, gold and distractor.", "--cases"),
        Argument("out", Path, "The table to write: .csv, .tsv, .xlsx, .json, .jsonl or .parquet.", "--out"),
        EDITS,
        OVERWRITE,
    ],
    PromptSettings,
)
