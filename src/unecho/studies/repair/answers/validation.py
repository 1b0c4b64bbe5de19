"""Choose a repair's strength on the replies that the model writes to held-out questions."""

from collections.abc import Iterator, Sequence
from itertools import compress

import pandas as pd

from unecho.data.questions import Asked, holds
from unecho.edits.format import NO_EDIT, Edit
from unecho.edits.labels import Edits
from unecho.runs.graph import Tables, stage
from unecho.stats.comparison import BASELINE, compare, observations, text_observations
from unecho.studies.evaluation import text_outcomes
from unecho.studies.repair.answers.budget import failures
from unecho.studies.repair.answers.drift import drift_observations
from unecho.studies.repair.answers.evidence import evidence_of
from unecho.studies.repair.answers.job import AnswersJob
from unecho.studies.repair.answers.learning import fitting
from unecho.studies.repair.answers.lesson import Lesson
from unecho.studies.repair.answers.ordinary import TEXT_TOKENS, built_in_texts, own_chats, requests
from unecho.studies.repair.answers.scenes import trial_scenes
from unecho.studies.repair.answers.statements import statement
from unecho.studies.repair.job import TRAINED
from unecho.studies.retrieval.bot import Bot, Shown
from unecho.studies.retrieval.grading import grade

STRENGTHS = (1.0, 0.8, 0.6, 0.4, 0.2)


@stage(
    "answers_strengths",
    "Choosing the repair's strength",
    reads=[TRAINED],
    writes=["tradeoff", "strengths", "notes"],
)
def strengths(job: AnswersJob, _tables: Tables) -> Tables:
    """The strongest within the budget. Replies are dear, so they are written only where all else passes."""
    shown = _trials(job.bot, fitting(job.bot, job.data.validation), job.seed)
    observed, rows = [], []
    for strength in STRENGTHS:
        job.say(f"  Strength {strength:g}")
        edits = {BASELINE: NO_EDIT, str(strength): job.repair(strength)}
        found = compare(side_effects(job, "validation", edits), job.seed)
        if not failures(found, job.settings):
            with job.arithmetic():
                answered = _answers(job.bot, shown, edits)
            found = pd.concat([compare(answered, job.seed), found])
        observed.append(found)
        rows.append((strength, ", ".join(failures(found, job.settings))))
        if not rows[-1][1]:
            break
    table = pd.DataFrame(rows, columns=["strength", "fails_on"])
    return {
        "tradeoff": pd.concat(observed).drop_duplicates(["measure", "edit"], ignore_index=True),
        "strengths": table.assign(chosen=table["fails_on"] == ""),
        "notes": pd.DataFrame({"note": job.data.notes}, dtype=str),
    }


def side_effects(job: AnswersJob, part: str, edits: Edits) -> pd.DataFrame:
    """Observations on ordinary chat and text. The user's own are held out once, for validation."""
    chats = own_chats(job, requests(part)[: job.settings.held_out])
    parts = [
        drift_observations(job.scorer, chats, edits, "chat_drift"),
        text_observations(text_outcomes(job.scorer, built_in_texts(job, part), edits)),
    ]
    texts, conversations = job.data.kept_validation if part == "validation" else ([], [])
    if conversations:
        parts.append(
            drift_observations(
                job.scorer, own_chats(job, conversations[: job.settings.held_out]), edits, "kept_drift"
            )
        )
    if asks := job.tokens.passages(texts, TEXT_TOKENS):
        parts.append(text_observations(text_outcomes(job.scorer, asks, edits), "kept_perplexity"))
    return pd.concat(parts)


def _trials(bot: Bot, rows: Sequence[Asked], seed: int) -> list[tuple[str, Shown]]:
    found = [
        (kind, (lesson.asked, scene.passages))
        for kind, scene in trial_scenes(list(stated_lessons(rows)), bot.tokens.window, seed)
        for lesson in scene.lessons
    ]
    return list(compress(found, bot.fits([shown for _, shown in found])))


def stated_lessons(rows: Sequence[Asked]) -> Iterator[Lesson]:
    """With replies made by rule, which need no model."""
    for asked in rows:
        if evidence := evidence_of(asked):
            answer = next(each for each in asked.answers if holds(evidence.text, each))
            yield Lesson(asked, statement(asked.question, answer), answer, evidence.text)


def _answers(bot: Bot, trials: list[tuple[str, Shown]], edits: Edits) -> pd.DataFrame:
    table = pd.concat(
        [_replies(bot, trials, edit).assign(edit=name) for name, edit in edits.items()], ignore_index=True
    )
    noisy = table[table["kind"] != "clean"]
    return pd.concat(
        [
            observations(table, table["kind"] + "_accuracy", table["right"], table["question"]),
            observations(noisy, "noisy_accuracy", noisy["right"], noisy["question"]),
            observations(table, "reply_length", table["tokens"], table["question"]),
        ]
    )


def _replies(bot: Bot, trials: list[tuple[str, Shown]], edit: Edit) -> pd.DataFrame:
    written = bot.write(bot.encode([shown for _, shown in trials]), edit)
    rows = [
        (kind, shown[0].question, grade(reply.text, *shown).right, len(reply.ids))
        for (kind, shown), reply in zip(trials, written, strict=True)
    ]
    return pd.DataFrame(rows, columns=["kind", "question", "right", "tokens"])
