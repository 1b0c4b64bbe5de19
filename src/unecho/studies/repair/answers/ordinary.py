"""What a repair must leave as it was: ordinary chat, with the model's own replies, and text."""

from collections.abc import Sequence
from itertools import cycle, islice

from unecho.data.facts import packaged
from unecho.data.passages import built_in_questions, passages_of
from unecho.data.prompt import Prompt
from unecho.data.questions import Asked
from unecho.data.splits import split, stream
from unecho.edits.format import NO_EDIT
from unecho.engine.packing import Ask
from unecho.errors import UnechoError
from unecho.studies.repair.answers.job import AnswersJob

TEXT_TOKENS = 96
_MOST_UNANSWERABLE = 24


def requests(part: str) -> list[Asked]:
    """The built-in requests of training, validation or the test, with their kinds mixed."""
    texts = packaged("requests")["requests"]
    dealt = split(texts, str, ("train", "validation", "train", "train", "test", "train", "train"))[part]
    return [Asked(text, (), ()) for text in stream(0, "requests").sample(dealt, len(dealt))]


def built_in_texts(job: AnswersJob, part: str) -> list[Ask]:
    return job.tokens.passages(passages_of(built_in_questions(part)))


def own_chats(job: AnswersJob, rows: Sequence[Asked]) -> list[Ask]:
    """Each request that fits the model's window, with the original's reply and the token that ends it."""
    bot = job.bot
    prompts = [
        bot.prompt(each, each.passages) if each.passages or each.messages else Prompt.question(each.question)
        for each in rows
    ]
    fitting = [each for each, fits in zip(prompts, job.tokens.fits(prompts, 2), strict=True) if fits]
    if rows and not fitting:
        raise UnechoError(
            f"{rows[0].place} is too long for the model's window of {job.tokens.window:,} tokens."
        )
    encoded = job.tokens.encode(fitting)
    return [
        Ask(prompt, reply.ids + (0,) * (not reply.cut_off))
        for prompt, reply in zip(encoded, bot.write(encoded, NO_EDIT), strict=True)
    ]


def kept_in_training(job: AnswersJob) -> list[list[Ask]]:
    """A chat or the user's own for each step, and a text too: perplexity is the first limit to be met."""
    steps, kept, draw = job.settings.step_count, job.data.kept_train, stream(job.seed, "kept")
    chats = own_chats(job, requests("train")[: steps * 3 // 4 + 1] + _unanswerable(job.data.train, steps))
    own = own_chats(job, draw.sample(kept.conversations, min(steps, len(kept.conversations))))
    own += job.tokens.passages(kept.texts, TEXT_TOKENS)
    texts = cycle(job.tokens.passages([row.passages[0].text for row in job.data.train[:steps]], TEXT_TOKENS))
    turns = [cycle(draw.sample(pool, len(pool))) for pool in (chats, own) if pool]
    return [[next(turn), *islice(texts, 1)] for turn in islice(cycle(turns), steps)]


def _unanswerable(rows: Sequence[Asked], steps: int) -> list[Asked]:
    """Questions with another's passage: a model that declines to answer these must still do so."""
    pairs = zip(rows[: min(_MOST_UNANSWERABLE, steps // 10)], reversed(rows), strict=False)
    return [Asked(asked.question, (), other.passages[:1]) for asked, other in pairs]
