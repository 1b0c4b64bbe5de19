"""The options of `export`."""

from pathlib import Path

from unecho.registry import EDIT_HELP, MODEL, Argument, Command
from unecho.settings import Settings, option


class ExportSettings(Settings, frozen=True):
    adapter: bool = option(False, "Write a PEFT adapter instead of a whole checkpoint.")


EXPORT = Command(
    "Write a plain checkpoint with an edit folded into its weights.",
    "unecho.studies.export.export:export",
    [
        MODEL,
        Argument("edit", str, EDIT_HELP, "--edit"),
        Argument("out", Path, "The new folder to write.", "--out"),
    ],
    ExportSettings,
)
