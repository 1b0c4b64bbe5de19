"""Sentences that look like a question's evidence, but answer another question."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import regex

from unecho.data.questions import normalise
from unecho.studies.repair.answers.lesson import Lesson, as_words
from unecho.studies.repair.answers.statements import statement
from unecho.studies.retrieval.grading import holds_any

_WORD = regex.compile(r"\p{L}+|\d+")
_NAME = regex.compile(r"(?<=[\p{L},] )\p{Lu}\p{L}+")
_COMMONEST = 60  # words, which carry grammar and no subject
_OPPOSITE_PAIRS = """first last  largest smallest  most least  highest lowest  longest shortest  new old
    oldest youngest  north south  east west  northern southern  eastern western  before after  start end
    won lost  win lose  early late  major minor  high low  large small  long short  good bad  best worst
    original final  main secondary  male female  king queen  father mother  son daughter  husband wife
    open close  opened closed  increase decrease  top bottom  upper lower  left right  public private
    national international  black white  born buried  current former  more less  inner outer  war peace
    begin finish  second third  modern ancient  common rare  legal illegal  bought sold  maximum minimum"""
_OPPOSITES = dict(zip(*[iter(_OPPOSITE_PAIRS.split())] * 2, strict=True))
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}


class NearMisses:
    """Makes the twin of a lesson: its question about something else, with another answer."""

    def __init__(self, lessons: Sequence[Lesson]) -> None:
        texts = [each.evidence for each in lessons]
        counts = Counter(
            word for each in lessons for word in _words(f"{each.asked.question} {each.evidence}")
        )
        self._common = {word for word, _ in counts.most_common(_COMMONEST)}
        self._names = sorted({name for text in texts for name in _NAME.findall(text)})
        self._by_ending, self._answers = defaultdict(list), defaultdict(list)
        for word in sorted({word for text in texts for word in _WORD.findall(text) if word.islower()}):
            self._by_ending[word[-2:]].append(word)
        for each in filter(lambda lesson: lesson.answer, lessons):
            self._answers[_kind(each)].append(each.answer)

    def twin(self, lesson: Lesson, draw: random.Random) -> Lesson | None:
        """None where the question has no term to change, or the change leaves the answer in place."""
        if not lesson.evidence:
            return None
        sentence = draw.choice(statements(lesson))
        swaps, answer = self._swaps(lesson, sentence, draw), self._other_answer(lesson, draw)

        def changed(text: str) -> str:
            parts = as_words(lesson.answer).split(text)
            return answer.join(_swapped(part, swaps) for part in parts)

        evidence = changed(sentence)
        if not swaps or answer not in evidence or holds_any(evidence, lesson.asked.answers):
            return None
        asked = replace(lesson.asked, question=_swapped(lesson.asked.question, swaps), answers=(answer,))
        # It can be asked only where the model's own reply carries over, and no log fixes the question.
        reply = changed(lesson.reply) if supports(sentence, lesson) and not asked.messages else ""
        return Lesson(asked, reply, answer, evidence[:1].upper() + evidence[1:], lesson.cut_off)

    def _swaps(self, lesson: Lesson, sentence: str, draw: random.Random) -> dict[str, str]:
        """New words for some of the terms that the question and the sentence share."""
        shared = _words(lesson.asked.question) & _words(sentence) - _words(lesson.answer)
        names = {name.lower() for name in _NAME.findall(f"{lesson.asked.question} {lesson.evidence}")}
        telling, plain = {}, {}
        for word in sorted(shared):
            if word.isdigit():
                telling[word] = _other_number(word, draw)
            elif word in _OPPOSITES:
                telling[word] = _OPPOSITES[word]
            elif word in names and word not in self._common and self._names:
                telling[word] = draw.choice(self._names)
            elif len(word) > 3 and word not in self._common:
                plain[word] = draw.choice(self._by_ending.get(word[-2:], [word]))
        swaps = {word: new for word, new in telling.items() if draw.random() < 0.7}
        if (spare := plain or telling) and (not swaps or draw.random() < 0.2):
            swaps |= draw.sample(sorted(spare.items()), min(len(spare), draw.randint(1, 2)))
        return {word: new for word, new in swaps.items() if new.lower() != word}

    def _other_answer(self, lesson: Lesson, draw: random.Random) -> str:
        if regex.search(r"\d", lesson.answer) and draw.random() < 0.6:
            return regex.sub(r"\d+", lambda found: _other_number(found[0], draw), lesson.answer)
        return draw.choice(self._answers[_kind(lesson)])


def statements(lesson: Lesson) -> list[str]:
    """Sentences that give the lesson's answer, made from its question, reply or passage."""
    made = statement(lesson.asked.question, lesson.answer)
    asked = set(normalise(lesson.asked.question))
    reply = regex.sub(r"^(?:Answer: |The (?:documents?|answer)\b.{0,30}? that )", "", lesson.reply)
    restates = 2 * len(asked & set(normalise(reply))) > len(asked) and "\n" not in reply
    own = reply if restates and not reply.lower().startswith(("the document", "the answer")) else made
    return [made, own, own, own, lesson.evidence if len(lesson.evidence) < 200 else made]


def supports(sentence: str, lesson: Lesson) -> bool:
    """Whether the reply says next to nothing beyond the question and this sentence."""
    return len(_words(lesson.reply) - _words(f"{sentence} {lesson.asked.question}")) <= 2


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _swapped(text: str, swaps: Mapping[str, str]) -> str:
    return _WORD.sub(lambda found: swaps.get(found[0].lower(), found[0]), text)


def _kind(lesson: Lesson) -> tuple[str, bool, bool]:
    """Answers of one kind can stand in for each other."""
    opening = "".join(lesson.asked.question.lower().split()[:1])
    return opening, lesson.answer[:1].isupper(), bool(regex.search(r"\d", lesson.answer))


def _other_number(digits: str, draw: random.Random) -> str:
    """Years stay years."""
    number = int(digits[-2:])
    other = draw.choice(
        [each for each in range(max(1, number - 12), min(100, number + 13)) if each != number]
    )
    return digits[:-2] + str(other).zfill(len(digits[-2:]))
