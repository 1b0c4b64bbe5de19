"""`report`: redraw a run's report without the model, or compare several runs."""

from collections.abc import Sequence
from pathlib import Path

from unecho.errors import UnechoError
from unecho.files import require_new, user_path, write_file, write_table
from unecho.pages.figure_files import rendered
from unecho.pages.latex import latex
from unecho.pages.page import Page
from unecho.runs.folder import RECORD, Run, require_usable
from unecho.runs.graph import Tables
from unecho.runs.result import Result, Shown
from unecho.studies.comparison.side_by_side import compose_comparison
from unecho.studies.entrainment.report.seeds import with_claims_over_seeds


def report(
    *folders: str | Path, out: str | Path | None = None, overwrite: bool = False, figures: str | None = None
) -> Shown:
    """Redraw a run's report from its saved tables. Several runs give a comparison, in the folder `out`.

    `figures` is svg, pdf or png, and writes every chart as a file beside the report.
    """
    runs = _finished(folders)
    folder = None if out is None else user_path(out)
    if len(runs) == 1 and (folder is None or folder.resolve() == runs[0].folder.resolve()):
        result = Result(runs[0])
        files = _figure_files(result.page, figures, result.folder, overwrite)
        result.save()
        return _with_figures(result, files)
    page, tables = _compared(runs) if len(runs) > 1 else (Result(runs[0]).page, dict(runs[0]))
    if folder is None:
        if figures:
            raise UnechoError("Give `out`, a folder for the comparison's figures.")
        return Shown(page, tables)
    _require_free(folder, overwrite)
    files = _figure_files(page, figures, folder, overwrite)
    return _with_figures(Shown(page, tables, _write(page, tables, folder)), files)


def _finished(folders: Sequence[str | Path]) -> list[Run]:
    runs = [Run.open(folder) for folder in folders]
    if not runs:
        raise UnechoError("Give at least one run folder.")
    if unfinished := [run.folder for run in runs if not run.record.finished]:
        raise UnechoError(f"{unfinished[0]} is not finished. Run its command again to resume it.")
    return runs


def _compared(runs: Sequence[Run]) -> tuple[Page, Tables]:
    page, tables = compose_comparison(runs)
    page, over_seeds = with_claims_over_seeds(page, runs)
    return page, over_seeds | tables


def _require_free(folder: Path, overwrite: bool) -> None:
    if (folder / RECORD).exists():
        raise UnechoError(f"{folder} holds a run, whose tables this would replace. Choose another folder.")
    require_new(folder / "report.html", overwrite)
    if not (folder / "report.html").exists():
        require_usable(folder)


def _figure_files(page: Page, form: str | None, folder: Path, overwrite: bool) -> dict[Path, bytes]:
    """Drawn before anything is written, so that a failure leaves the folder as it was."""
    if form is None:
        return {}
    paths = [folder / "figures" / f"{name}.{form}" for name in page.figures]
    if (found := next(filter(Path.exists, paths), None)) and not overwrite:
        raise UnechoError(f"{found} already exists. Pass --overwrite to replace the figures.")
    return dict(zip(paths, rendered(list(page.figures.values()), form), strict=True))


def _with_figures(shown: Shown, files: dict[Path, bytes]) -> Shown:
    for path, content in files.items():
        write_file(path, content)
        shown.written["figures"] = path.parent
    return shown


def _write(page: Page, tables: Tables, folder: Path) -> Path:
    path = folder / "report.html"
    for earlier in list(folder.glob("latex/*.tex")):  # tables of the report that this one replaces
        if (twin := folder / "tables" / f"{earlier.stem}.csv").exists():
            twin.unlink()
            earlier.unlink()
    for name, table in tables.items():
        write_table(folder / "tables" / f"{name}.csv", table)
        write_file(folder / "latex" / f"{name}.tex", latex(table))
    write_file(path, page.html())
    return path
