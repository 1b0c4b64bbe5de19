"""What the repaired model should write: its own reply when nothing distracts it, which keeps its style."""

import random
from collections.abc import Sequence
from dataclasses import replace

import regex

from unecho.data.questions import Asked, Passage, holds, normalise
from unecho.data.splits import stream
from unecho.edits.format import NO_EDIT
from unecho.studies.repair.answers.evidence import evidence_of, useful_of
from unecho.studies.repair.answers.lesson import Lesson
from unecho.studies.repair.answers.statements import statement
from unecho.studies.retrieval.bot import Bot, Written
from unecho.studies.retrieval.grading import grade

_TIDIED = 0.75  # the share of questions in lower case that get their capitals, so that both ways are learned
_TERSE = 3  # words beyond the answer
_LONGEST_QUOTED = 30  # words


def own_lessons(bot: Bot, rows: Sequence[Asked], seed: int) -> list[Lesson]:
    """Where the model is wrong even on the evidence alone, it gets the answer in the form that it prefers."""
    draw = stream(seed, "tidying")
    rows = [_tidied(each, draw) for each in rows]
    evidence = [evidence_of(each) for each in rows]
    shown = [
        (each, [found] if found else useful_of(each)) for each, found in zip(rows, evidence, strict=True)
    ]
    written = bot.write(bot.encode(shown), NO_EDIT)
    lessons = [_lesson(*each) for each in zip(rows, evidence, written, strict=True)]
    is_terse = terse_share(lessons) > 0.5
    return [
        each if each.reply else _answered(each, is_terse) for each in lessons if each.reply or each.answer
    ]


def terse_share(lessons: Sequence[Lesson]) -> float:
    """Of the replies that give an answer, those that say next to nothing else. All, if there are none."""
    answering = [each for each in lessons if each.answer and each.reply]
    terse = sum(len(normalise(each.reply)) - len(normalise(each.answer)) <= _TERSE for each in answering)
    return terse / len(answering) if answering else 1.0


def _lesson(asked: Asked, evidence: Passage | None, reply: Written) -> Lesson:
    """A wrong reply is left blank."""
    if not evidence:
        return Lesson(asked, reply.text, cut_off=reply.cut_off)
    held = [each for each in asked.answers if holds(evidence.text, each)]
    given = [each for each in held if holds(reply.text, each)]
    if given and grade(reply.text, asked, [evidence]).right:
        return Lesson(asked, reply.text, given[0], evidence.text, reply.cut_off)
    return Lesson(asked, "", held[0], evidence.text)


def _answered(lesson: Lesson, is_terse: bool) -> Lesson:
    """A quotation is sure to be good prose, and a sentence made by rule is not."""
    if is_terse:
        return lesson._replace(reply=lesson.answer)
    is_short = len(normalise(lesson.evidence)) <= _LONGEST_QUOTED
    made = statement(lesson.asked.question, lesson.answer)
    return lesson._replace(reply=lesson.evidence.strip() if is_short else made)


def _tidied(asked: Asked, draw: random.Random) -> Asked:
    """A search query as a sentence. Its names are the words that the passages never put in lower case."""
    if asked.messages or not asked.question.islower() or draw.random() > _TIDIED:
        return asked
    text = " ".join(each.text for each in asked.passages)
    lower = set(regex.findall(r"\b\p{Ll}+\b", text))
    names = {each.lower(): each for each in regex.findall(r"(?<=[\p{L},] )\p{Lu}\p{L}+", text)}
    question = regex.sub(
        r"\p{L}+", lambda word: word[0] if word[0] in lower else names.get(word[0], word[0]), asked.question
    )
    return replace(asked, question=question[0].upper() + question[1:] + "?" * question[-1].isalnum())
