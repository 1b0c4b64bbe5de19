"""The options of `report`."""

from pathlib import Path
from typing import Literal

from unecho.registry import OVERWRITE, Argument, Command

REPORT = Command(
    "Redraw a report without the model. Several runs give a comparison.",
    "unecho.studies.comparison.report:report",
    [
        Argument("folders", list[Path], "Run folders.", "DIR..."),
        Argument(
            "out", Path | None, "Where to write. Default: the run's folder, or ./comparison.", "--out", None
        ),
        Argument(
            "figures",
            Literal["svg", "pdf", "png"] | None,
            "Also write every chart as a file, in figures/. Needs the figures extra.",
            "--figures",
            None,
        ),
        OVERWRITE,
    ],
    default_out=lambda given: Path("comparison") if len(given["folders"]) > 1 else None,
)
