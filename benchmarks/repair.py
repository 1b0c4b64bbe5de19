"""A finished repair on outside data, beside a LoRA fine-tune with the same data, loss and training time.

python benchmarks/repair.py FIX_FOLDER LRE_FOLDER QUESTIONS_FILE [--gains-alone] [--bfloat16]
"""

import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
from workloads import timed

from unecho.edits import NO_EDIT
from unecho.methods.adjustment import Adjustment
from unecho.methods.margins import single_token_facts
from unecho.methods.repair import train
from unecho.pages.measures import comparison_table
from unecho.prompts.facts import read_facts
from unecho.prompts.passages import read_questions
from unecho.prompts.trials import trials
from unecho.runs import Run
from unecho.settings import FixSettings
from unecho.stats.comparison import BASELINE, compare
from unecho.workflows.fix import repair_material
from unecho.workflows.lab import signed
from unecho.workflows.stages.training import RepairLab, side_by_side

# The repair's defaults were chosen on these relations and on the first questions, so they are not tested on.
DEVELOPMENT = (
    *("adjective comparative", "city in country", "company hq", "country language", "food from country"),
    *("landmark on continent", "person occupation", "person sport position", "plays pro sport"),
    *("task person type", "verb past tense", "word first letter", "word sentiment"),
)
DEVELOPMENT_QUESTIONS, TEST_QUESTIONS, QUERIES_PER_RELATION = 40, 120, 36
LIKE_BUILT_IN = (
    "country capital city",
    "fruit inside color",
    "fruit outside color",
    "object superclass",
    "task done by tool",
    "work location",
)


def lora(lab):
    """Rank 8 on every linear layer of the blocks, for as many steps as fit in the repair's training time."""
    course, layout = lab.course(), lab.layout

    def fresh():
        return Adjustment(lab.engine, "none", 8, list(layout.linears), lab.seed)

    sample = replace(course, steps=6)
    train(lab.scorer, sample, fresh())
    ours, theirs = (
        timed(lambda a=each: train(lab.scorer, sample, a))[0] for each in (lab.untrained(), fresh())
    )
    adjustment, steps = fresh(), round(course.steps * min(1, ours / theirs))
    train(lab.scorer, replace(course, steps=steps), adjustment)
    print(f"LoRA: {steps} steps in the time of the repair's {course.steps}")
    return signed(lab.describe(), **adjustment.content(1.0))


def gains_alone(lab):
    adjustment = Adjustment(lab.engine, "channel", 0, [], lab.seed)
    train(lab.scorer, lab.course(), adjustment)
    return signed(lab.describe(), **adjustment.content(1.0))


def main(folder, lre, questions, with_gains, dtype):
    run = Run.open(folder)
    settings = FixSettings(**run.record.settings, dtype=dtype, quiet=True)
    lab = RepairLab.open(run.record.model.name, None, settings, repair_material(settings))
    held_out = [fact for fact in read_facts(lre) if fact.relation not in DEVELOPMENT + LIKE_BUILT_IN]
    planned = trials(single_token_facts(lab.tokens, held_out), QUERIES_PER_RELATION, seed=0)
    asked = read_questions(questions)[DEVELOPMENT_QUESTIONS:][:TEST_QUESTIONS]
    edits = {BASELINE: NO_EDIT, "LoRA": lora(lab)} | ({"gains alone": gains_alone(lab)} if with_gains else {})
    parts = [side_by_side(lab, planned, asked, edits)]
    parts.append(
        side_by_side(
            RepairLab.open(folder / "model", None, settings, None), planned, asked, {"repair": NO_EDIT}
        )
    )
    table = comparison_table("", compare(pd.concat(parts), seed=0))
    relations = {trial.fact.relation for trial in planned}
    print(
        f"{sum(trial.kind == 'clean' for trial in planned)} queries from {len(relations)} relations: "
        f"{sorted(relations)}"
    )
    for row in (table.columns, *table.rows):
        print("|", " | ".join(cell.replace("\n", ", ") for cell in row), "|")


if __name__ == "__main__":
    main(
        *map(Path, sys.argv[1:4]),
        "--gains-alone" in sys.argv,
        "bfloat16" if "--bfloat16" in sys.argv else None,
    )
