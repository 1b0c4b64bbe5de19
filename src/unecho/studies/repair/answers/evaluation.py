"""Ask the test questions before and after the repair, as `retrieval` does."""

from dataclasses import replace

import pandas as pd

from unecho.data.prompt import Prompt
from unecho.edits.format import NO_EDIT, ablation
from unecho.edits.labels import Edits
from unecho.pages.model_input import MODEL_INPUT
from unecho.runs.graph import Stage, Tables, stage
from unecho.stats.comparison import BASELINE, compare
from unecho.studies.entrainment.found_heads import chosen_heads
from unecho.studies.repair.answers.job import AnswersJob
from unecho.studies.repair.answers.ordinary import requests
from unecho.studies.repair.answers.validation import side_effects
from unecho.studies.repair.budget import chosen_strength
from unecho.studies.repair.completions.evaluation import paper_ablation
from unecho.studies.repair.job import TRAINED
from unecho.studies.retrieval.answering import ANSWER_TABLES, answer_tables
from unecho.studies.retrieval.arrangements import arrange
from unecho.studies.retrieval.conditions import AS_GIVEN, MIDDLE, USEFUL_ALONE
from unecho.studies.retrieval.measures import MEASURE_TABLES, measure_tables

_NOISE, _CHATS_SHOWN = 4, 8


@stage(
    "answers",
    "Asking the test questions, before and after",
    reads=[TRAINED, "strengths"],
    writes=[*ANSWER_TABLES, *MEASURE_TABLES, MODEL_INPUT],
)
def answers(job: AnswersJob, tables: Tables) -> Tables:
    edits, rows = _compared(job, tables), job.data.test
    arrangements, left_out = arrange(rows, (AS_GIVEN, USEFUL_ALONE, MIDDLE), _NOISE)
    # A row's own noise is the better test, and one noisy prompt for each row is enough.
    noisy = {
        each.number
        for each in arrangements
        if each.condition == AS_GIVEN and any(p.useful is False for p in each.passages)
    }
    asked = [each for each in arrangements if each.condition != MIDDLE or each.number not in noisy]
    left_out = [each for each in left_out if each.condition != MIDDLE or each.number not in noisy]
    found = answer_tables(job.bot, rows, asked, left_out, edits)
    return found | measure_tables(found["answers"], job.seed) | dict(job.model_input())


@stage("chat", "Comparing ordinary chat", reads=[TRAINED, "strengths"], writes=["costs", "chat"])
def chat(job: AnswersJob, tables: Tables) -> Tables:
    edits, shown = _compared(job, tables), [each.question for each in requests("test")[:_CHATS_SHOWN]]
    prompts = job.tokens.encode([Prompt.question(each) for each in shown])
    rows = [
        (request, name, reply.text)
        for name, edit in edits.items()
        for request, reply in zip(shown, job.bot.write(prompts, edit), strict=True)
    ]
    return {
        "costs": compare(side_effects(job, "test", edits), job.seed),
        "chat": pd.DataFrame(rows, columns=["request", "edit", "reply"]),
    }


def evaluation_stages(with_ablation: bool) -> list[Stage]:
    if not with_ablation:
        return [answers, chat]
    return [
        paper_ablation,
        *(replace(each, reads=[*each.reads, *paper_ablation.writes]) for each in (answers, chat)),
    ]


def _compared(job: AnswersJob, tables: Tables) -> Edits:
    repair = job.repair(chosen_strength(tables))
    others = {"ablation": ablation(chosen_heads(tables))} if "sweep" in tables else {}
    return {BASELINE: NO_EDIT, **others, "repair": repair}
