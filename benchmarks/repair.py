"""A finished repair on outside data, beside a LoRA fine-tune with the same data, loss and training time.

python benchmarks/repair.py FIX_FOLDER LRE_FOLDER QUESTIONS_FILE [--dtype NAME] [--rivals NAME...]

Choose settings with --development only, which scores other relations and questions.
"""

from argparse import ArgumentParser
from pathlib import Path

import pandas as pd

import unecho
from unecho.data.facts import read_facts
from unecho.data.passages import read_questions
from unecho.data.trials import trials
from unecho.edits.format import NO_EDIT
from unecho.engine.margins import single_token_facts
from unecho.pages.measures import comparison_table
from unecho.runs.folder import Run
from unecho.stats.comparison import BASELINE, compare
from unecho.studies.job import signed
from unecho.studies.repair.adjustment import Adjustment, adjustable_linears
from unecho.studies.repair.commands import FixSettings
from unecho.studies.repair.completions.job import CompletionsJob, side_by_side
from unecho.studies.repair.completions.learning import training_set
from unecho.studies.repair.completions.material import repair_material
from unecho.studies.repair.completions.training import train

# The repair's defaults were chosen on these relations and on the first questions, so they are not tested on.
DEVELOPMENT = (
    *("adjective comparative", "city in country", "company hq", "country language", "food from country"),
    *("landmark on continent", "person occupation", "person sport position", "plays pro sport"),
    *("task person type", "verb past tense", "word first letter", "word sentiment"),
)
DEVELOPMENT_QUESTIONS, TEST_QUESTIONS, QUERIES_PER_RELATION = 40, 120, 36
RIVALS = {"LoRA": ("none", 8), "gains": ("channel", 0)}
LIKE_BUILT_IN = (
    "country capital city",
    "fruit inside color",
    "fruit outside color",
    "object superclass",
    "task done by tool",
    "work location",
)


def rival(job, name):
    """A LoRA's step costs what the repair's does, so it gets as many. Each is used at full strength."""
    gains, rank = RIVALS[name]
    adjustment = Adjustment(job.engine, gains, rank, adjustable_linears(job.layout), job.seed)
    train(job.scorer, training_set(job), adjustment)
    return signed(job.describe(), **adjustment.content())


def outside_data(lre, questions, development):
    facts = [fact for fact in read_facts(lre) if fact.relation not in LIKE_BUILT_IN]
    asked = read_questions(questions)
    asked = asked[:DEVELOPMENT_QUESTIONS] if development else asked[DEVELOPMENT_QUESTIONS:][:TEST_QUESTIONS]
    return [fact for fact in facts if (fact.relation in DEVELOPMENT) == development], asked


def main(folder, lre, questions, development, rivals, dtype):
    run = Run.open(folder)
    settings = FixSettings(**run.record.settings, dtype=dtype, quiet=True)
    job = CompletionsJob(
        unecho.load(run.record.model.name, dtype=dtype, quiet=True), settings, repair_material(settings)
    )
    facts, asked = outside_data(lre, questions, development)
    planned = trials(single_token_facts(job.tokens, facts), QUERIES_PER_RELATION, seed=0)
    saved = CompletionsJob(unecho.load(folder / "model", dtype=dtype, quiet=True), settings, None)
    parts = [
        side_by_side(job, planned, asked, {BASELINE: NO_EDIT}),
        side_by_side(saved, planned, asked, {"repair": NO_EDIT}),
        *(side_by_side(job, planned, asked, {name: rival(job, name)}) for name in rivals),
    ]
    table = comparison_table("", compare(pd.concat(parts), seed=0))
    relations = {trial.fact.relation for trial in planned}
    print(
        f"{sum(trial.kind == 'clean' for trial in planned)} queries from {len(relations)} relations: "
        f"{sorted(relations)}"
    )
    for row in (table.columns, *table.rows):
        print("|", " | ".join(cell.replace("\n", ", ") for cell in row), "|")


if __name__ == "__main__":
    parser = ArgumentParser()
    for path in ("folder", "lre", "questions"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=["LoRA"])
    parser.add_argument("--dtype")
    main(**vars(parser.parse_args()))
