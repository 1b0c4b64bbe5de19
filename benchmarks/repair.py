"""A finished repair on outside data, against the targets in docs/results.md.

python benchmarks/repair.py FIX_FOLDER LRE_FOLDER QUESTIONS_FILE [--dtype NAME]

Choose settings with --development only, which scores other relations and questions.
"""

from argparse import ArgumentParser
from collections import Counter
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
from unecho.stats.comparison import BASELINE, SHARING_EFFECT, compare
from unecho.studies.repair.commands import FixSettings
from unecho.studies.repair.completions.job import CompletionsJob, side_by_side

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


def outside_data(lre, questions, development):
    facts = [fact for fact in read_facts(lre) if fact.relation not in LIKE_BUILT_IN]
    asked = read_questions(questions)
    asked = asked[:DEVELOPMENT_QUESTIONS] if development else asked[DEVELOPMENT_QUESTIONS:][:TEST_QUESTIONS]
    return [fact for fact in facts if (fact.relation in DEVELOPMENT) == development], asked


def targets(comparison):
    """Each target's figure, and whether it is met."""
    by_edit = comparison.set_index(["edit", "measure"]).sort_index()
    value, change = by_edit.loc["repair", "value"], by_edit.loc["repair", "change"]
    copying = value["copies"] / by_edit.loc[(BASELINE, "copies"), "value"]
    reading = value[["helped_accuracy", "reworded_accuracy"]].min()
    at_most = {
        "Copying, as a share of the original's": (copying, 0.4),
        "Fall in clean accuracy": (-change["clean_accuracy"], 0.01),
        "Rise in perplexity": (change["perplexity"], 0.02),
        "Rise in answer loss": (change["answer_loss"], 0.05),
    }
    at_least = {
        "Rise in accuracy with distractors": (change["distracted_accuracy"], 0.05),
        "Accuracy with the needed fact, in any wording": (reading, 0.75),
        "Effect of a shared answer": (value[SHARING_EFFECT], 0),
    }
    return [(f"{name} at most {bar}", found, found <= bar) for name, (found, bar) in at_most.items()] + [
        (f"{name} at least {bar}", found, found >= bar) for name, (found, bar) in at_least.items()
    ]


def main(folder, lre, questions, development, dtype):
    settings = FixSettings(dtype=dtype, quiet=True)
    facts, asked = outside_data(lre, questions, development)
    original, saved = (
        CompletionsJob(unecho.load(source, dtype=dtype, quiet=True), settings, None)
        for source in (Run.open(folder).record.model.name, folder / "model")
    )
    planned = trials(single_token_facts(original.tokens, facts), QUERIES_PER_RELATION, seed=0)
    parts = [
        side_by_side(original, planned, asked, {BASELINE: NO_EDIT}),
        side_by_side(saved, planned, asked, {"repair": NO_EDIT}),
    ]
    comparison = compare(pd.concat(parts), seed=0)
    table, kinds = comparison_table("", comparison), Counter(trial.kind for trial in planned)
    relations = sorted({trial.fact.relation for trial in planned})
    print(f"{kinds['clean']} queries, {kinds['shared']} with a twin, {len(relations)} relations: {relations}")
    for row in (table.columns, *table.rows):
        print("|", " | ".join(cell.replace("\n", ", ") for cell in row), "|")
    for target, found, met in targets(comparison):
        print(f"{target}: {found:.3f}, {'met' if met else 'missed'}")


if __name__ == "__main__":
    parser = ArgumentParser()
    for path in ("folder", "lre", "questions"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--dtype")
    main(**vars(parser.parse_args()))
