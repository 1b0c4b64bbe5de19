"""The stage that trains a repair of answers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, islice

from unecho.data.questions import Asked
from unecho.engine.layout import Layout
from unecho.errors import UnechoError
from unecho.runs.graph import Tables, stage
from unecho.studies.job import signed
from unecho.studies.repair.adjustment import Adjustment, adjustable_linears
from unecho.studies.repair.answers.evidence import useful_of
from unecho.studies.repair.answers.job import AnswersJob
from unecho.studies.repair.answers.ordinary import kept_in_training
from unecho.studies.repair.answers.own_replies import own_lessons, terse_share
from unecho.studies.repair.answers.scenes import scenes
from unecho.studies.repair.answers.training import SCENES_PER_STEP, Trainer
from unecho.studies.repair.job import TRAINED, TRAINED_FILE
from unecho.studies.repair.saving import require_savable
from unecho.studies.retrieval.bot import Bot

_OFTEN_TERSE = 0.2
_LONGEST_LESSON = 40  # tokens of a reply


@stage("answers_training", "Training the repair", writes=[TRAINED])
def training(job: AnswersJob, _tables: Tables) -> Tables:
    for note in job.data.notes:
        job.say(f"  {note}")
    settings, bot = job.settings, job.bot
    # Whatever would fail after the training is refused before it.
    require_savable(job)
    rows, _, _ = (fitting(bot, each) for each in (job.data.train, job.data.validation, job.data.test))
    job.say("  The model's own replies, without noise")
    with job.arithmetic():
        lessons = own_lessons(
            replace(bot, max_new_tokens=min(_LONGEST_LESSON, bot.max_new_tokens)), rows, job.seed
        )
        kept = kept_in_training(job)
    job.say("  The same replies, among noise")
    adjustment = Adjustment(
        job.engine, settings.learned_gains, settings.rank, upper_linears(job.layout), job.seed
    )
    Trainer(
        bot,
        adjustment,
        list(islice(scenes(lessons, job.tokens.window, job.seed), settings.step_count * SCENES_PER_STEP)),
        kept,
        job.arithmetic,
        even_openings=terse_share(lessons) > _OFTEN_TERSE,
    ).train()
    signed(job.describe(), **adjustment.content()).save(job.drafts / TRAINED_FILE)
    return {}


def fitting(bot: Bot, rows: Sequence[Asked]) -> list[Asked]:
    """The rows that fit the model's window without noise."""
    found = list(compress(rows, bot.fits([(each, useful_of(each)) for each in rows])))
    if not found:
        raise UnechoError(
            f"{rows[0].place} is too long: with room for a reply, it must fit in the model's window of "
            f"{bot.tokens.window:,} tokens. No row fits."
        )
    return found


def upper_linears(layout: Layout) -> list[str]:
    """Heads that read passages sit above the lowest third of the layers, so that needs no backward pass."""
    upper = set(layout.blocks[len(layout.blocks) // 3 :].modules())
    return [name for name in adjustable_linears(layout) if layout.linears[name] in upper]
