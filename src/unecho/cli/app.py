"""The commands. Their options come from `unecho.settings`, and their work from the Python functions."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import unecho
from unecho import settings
from unecho.cli.printing import fail, show
from unecho.errors import UnechoError

app = typer.Typer(
    help="Measure, explain and repair how causal language models echo their context.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a local folder.")]
Folder = Annotated[Path, typer.Option("--out", help="The run folder. Run the same command again to resume.")]
EDIT_HELP = "Heads to ablate, such as L5H1,L6H9, or the path of a saved edit."
Edits = Annotated[list[str] | None, typer.Option("--edit", help=f"{EDIT_HELP} May be repeated.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


def command(options: type[settings.Settings], without: str = "") -> Callable[[Callable[..., None]], None]:
    """Register a command whose **options are the fields of a settings class, its own fields first."""

    def register(function: Callable[..., None]) -> None:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[:-1]
        for name, field in options.model_fields.items():
            general = name in settings.TrainingSettings.model_fields
            flag = [f"--{name.replace('_', '-')}"] if field.default is False else []
            option = typer.Option(*flag, help=field.description, rich_help_panel="Model" if general else None)
            kind: Any = Annotated[field.annotation, option]
            if name != without:
                parameters.append(
                    inspect.Parameter(
                        name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=kind
                    )
                )
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        app.command()(function)

    return register


@command(settings.AuditSettings)
def audit(model: Model, out: Folder, **options: Any) -> None:
    """How distractible is the model, which heads do it, and what does ablating them gain and cost?"""
    show(unecho.audit(model, out, **options))


@command(settings.StudySettings, without="seed")
def study(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Hugging Face ids or local folders.")
    ],
    out: Folder,
    seed: Annotated[
        list[int] | None, typer.Option(help="Seed of every random choice. May be repeated.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the stages on this Dask scheduler.")
    ] = None,
    **options: Any,
) -> None:
    """Run every experiment of the entrainment paper, and weigh its claims."""
    show(unecho.study(models, out, seeds=seed or (), cluster=cluster, **options))


@command(settings.InductionSettings)
def induction(model: Model, out: Folder, **options: Any) -> None:
    """Score every head for induction across prose and code, and test which cause the prediction."""
    show(unecho.induction(model, out, **options))


@command(settings.FixSettings)
def fix(model: Model, out: Folder, **options: Any) -> None:
    """Learn a repair that ignores irrelevant context and still reads. The checkpoint goes to OUT/model."""
    result = unecho.fix(model, out, **options)
    show(result)
    if not result.edits:
        raise typer.Exit(3)


@command(settings.PromptSettings)
def measure(
    model: Model,
    cases: Annotated[Path, typer.Option(help="A table with context, query, gold and distractor.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    edit: Edits = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Measure the margins of your own cases, under any number of edits."""
    show(unecho.measure(model, cases, edit or (), out, overwrite=overwrite, **options), f"Margins: {out}")


@command(settings.SearchSettings)
def search(model: Model, out: Folder, **options: Any) -> None:
    """Rank the heads whose ablation restores the margin."""
    show(unecho.search(model, out, **options))


@command(settings.PatchSettings)
def patch(model: Model, out: Folder, **options: Any) -> None:
    """Patch every head's output, query, key and value, and the paths between heads."""
    show(unecho.patch(model, out, **options))


@command(settings.ExplainSettings)
def explain(
    model: Model,
    context: Annotated[str, typer.Option(help="The text before the query.")],
    query: Annotated[str, typer.Option(help="The text that the model completes.")],
    edit: Annotated[str | None, typer.Option(help=EDIT_HELP)] = None,
    out: Annotated[
        Path | None, typer.Option(help="The page to write. Default: a new explain.html here.")
    ] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Show what one context does to one query, and which heads do it."""
    names = (Path(f"explain{f'-{number}' * (number > 1)}.html") for number in range(1, sys.maxsize))
    page = out or next(name for name in names if overwrite or not name.exists())
    show(unecho.explain(model, context, query, edit, page, overwrite=overwrite, **options), tables=True)


@command(settings.RetrievalSettings)
def retrieval(
    model: Model,
    questions: Annotated[
        Path, typer.Option(help="A table with question, answers, passage and optionally title.")
    ],
    out: Folder,
    edit: Edits = None,
    **options: Any,
) -> None:
    """Score answers with the right passage alone, among others, and missing."""
    show(unecho.retrieval(model, questions, edit or (), out, **options))


@command(settings.ExportSettings)
def export(
    model: Model,
    edit: Annotated[str, typer.Option(help=EDIT_HELP)],
    out: Annotated[Path, typer.Option(help="The new folder to write.")],
    **options: Any,
) -> None:
    """Write a plain checkpoint with an edit folded into its weights."""
    typer.echo(f"Exported: {unecho.export(model, edit, out, **options)}")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to write. Default: the run's folder, or ./comparison.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Redraw a report without the model. Several runs give a comparison."""
    show(
        unecho.report(*runs, out=out or (Path("comparison") if len(runs) > 1 else None), overwrite=overwrite)
    )


def main() -> None:
    try:
        app()
    except UnechoError as error:
        fail(str(error))
    except OSError as error:
        fail(
            f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}. Finished work is "
            "kept."
        )
