"""Noisy contexts, each with several questions. They share its tokens, so a further question is cheap."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

from unecho.data.questions import Passage
from unecho.data.splits import stream
from unecho.studies.repair.answers.evidence import useful_of
from unecho.studies.repair.answers.lesson import Lesson
from unecho.studies.repair.answers.near_misses import NearMisses, statements, supports
from unecho.studies.retrieval.neighbours import Neighbours
from unecho.studies.retrieval.sentences import sentence_spans

SIZES = (1, 2, 3, 3, 4, 4, 5, 5)
"""Passages in a context."""
NEAR_MISS, TWIN_ASKED, RESTATED, TRIMMED = 0.8, 0.2, 0.08, 0.5
"""Shares of the lessons."""
_AT_THE_EDGE = 0.6  # of its passage; other near misses go between any two sentences
_CANDIDATES = 12
_MOST_QUESTIONS = 6  # in a scene
_CHARACTERS_OF_A_TOKEN = 3  # fewer than in English, which leaves room for the question and the reply
_Useful = tuple[Passage, ...]


@dataclass
class Scene:
    passages: list[Passage]
    lessons: list[Lesson]


def scenes(lessons: Sequence[Lesson], window: int, seed: int) -> Iterator[Scene]:
    """Endless. Each passage comes once before any comes again, with new noise."""
    stage = _Stage(lessons, window)
    for epoch in count():
        draw = stream(seed, "scenes", epoch)
        found = [stage.noisy(scene, draw) for scene in stage.grouped(draw, SIZES, _MOST_QUESTIONS)]
        yield from draw.sample(found, len(found))


def trial_scenes(lessons: Sequence[Lesson], window: int, seed: int) -> Iterator[tuple[str, Scene]]:
    """Each lesson without noise, with a near miss, and among retrieved passages, which are left whole."""
    stage, draw = _Stage(lessons, window), stream(seed, "trials")
    for lesson in lessons:
        passages = list(useful_of(lesson.asked))
        yield "clean", Scene(list(passages), [lesson])
        if twin := stage.near_misses.twin(lesson, draw):
            plant(passages, twin.evidence, lesson.evidence, draw)
            yield "misled", Scene(passages, [lesson])
    own = [each for each in lessons if len(each.asked.passages) > len(useful_of(each.asked))]
    yield from (("retrieved", Scene(list(each.asked.passages), [each])) for each in own)
    if rest := [each for each in lessons if each not in own]:
        for scene in _Stage(rest, window).grouped(draw, (max(SIZES),), len(rest)):
            yield "retrieved", Scene(draw.sample(scene.passages, len(scene.passages)), scene.lessons)


class _Stage:
    def __init__(self, lessons: Sequence[Lesson], window: int) -> None:
        self._room = _CHARACTERS_OF_A_TOKEN * window
        self._by_useful: dict[_Useful, list[Lesson]] = defaultdict(list)
        for each in lessons:
            self._by_useful[useful_of(each.asked)].append(each)
        self._owners = {(p.title, p.text): useful for useful in self._by_useful for p in useful}
        self._neighbours = Neighbours([each.asked for each in lessons])
        self.near_misses = NearMisses(lessons)

    def grouped(self, draw: random.Random, sizes: Sequence[int], most_questions: int) -> Iterator[Scene]:
        """A row's own noise is the real thing. Other rows meet the rows that a retriever would confuse."""
        waiting = dict.fromkeys(draw.sample(list(self._by_useful), len(self._by_useful)))
        while waiting:
            group = [waiting.popitem()[0]]
            first = draw.choice(self._by_useful[group[0]])
            if len(first.asked.passages) > len(group[0]) and draw.random() < 0.7:
                yield Scene(list(first.asked.passages), [first])
                continue
            self._join(group, first, draw.choice(sizes), waiting)
            asked = [each for useful in group for each in self._by_useful[useful]]
            lessons = draw.sample(asked, min(len(asked), most_questions))
            yield Scene(list(dict.fromkeys(p for useful in group for p in useful)), lessons)

    def _join(self, group: list[_Useful], first: Lesson, size: int, waiting: dict[_Useful, None]) -> None:
        """Move neighbours from `waiting` to the group, and others once those have been used up."""
        near = self._neighbours.nearest(first.asked, _CANDIDATES) if size > 1 else []
        owners = [self._owners.get((each.title, each.text), ()) for each in near]
        for owner in [*owners, *islice(reversed(waiting), size - 1)]:
            length = sum(len(each.text) for useful in (*group, owner) for each in useful)
            if len(group) < size and owner in waiting and length <= self._room:
                group.append(owner)
                del waiting[owner]

    def noisy(self, scene: Scene, draw: random.Random) -> Scene:
        evidence = [each.evidence for each in scene.lessons]
        passages = [_trimmed(p, evidence) if draw.random() < TRIMMED else p for p in scene.passages]
        noisy = Scene(_retitled(draw.sample(passages, len(passages)), draw), [])
        for lesson in scene.lessons:
            if draw.random() < RESTATED and evidence.count(lesson.evidence) == 1:
                lesson = _restated(noisy, lesson, draw)
            noisy.lessons.append(lesson)
            if draw.random() < NEAR_MISS and (twin := self.near_misses.twin(lesson, draw)):
                plant(noisy.passages, twin.evidence, lesson.evidence, draw)
                # Asked in its turn, a near miss is the evidence: it must be read, not merely spotted.
                noisy.lessons += [twin] * (draw.random() < TWIN_ASKED and bool(twin.reply))
        return noisy


def plant(passages: list[Passage], sentence: str, evidence: str, draw: random.Random) -> None:
    """Put a sentence in the evidence's own passage, in another, or alone."""
    own = next((at for at, each in enumerate(passages) if evidence in each.text), 0)
    where = draw.choices([own, draw.randrange(len(passages)), None], [7, 2, 1])[0]
    if where is None:
        passages.insert(draw.randint(0, len(passages)), Passage(sentence, passages[own].title, False))
        return
    text = passages[where].text
    cut = _gap(text, evidence, draw)
    before, after = text[:cut].rstrip(), text[cut:].lstrip()
    passages[where] = passages[where]._replace(text=" ".join(filter(None, [before, sentence, after])))


def _gap(text: str, evidence: str, draw: random.Random) -> int:
    """As often before the evidence as after it. Otherwise the model learns to trust one side."""
    start = max(0, text.find(evidence))
    gaps = [end for _, end in sentence_spans(text)]
    before, after = [0, *(at for at in gaps if at <= start)], [len(text), *(at for at in gaps if at > start)]
    side = draw.choice([before, after])
    return side[0] if draw.random() < _AT_THE_EDGE else draw.choice(side)


def _trimmed(passage: Passage, evidence: Sequence[str]) -> Passage:
    """The evidence and a sentence on each side: fewer tokens for each question."""
    spans = sentence_spans(passage.text)
    needed = [at for at, (start, end) in enumerate(spans) if passage.text[start:end] in evidence]
    if not needed:
        return passage
    kept = spans[max(0, needed[0] - 1) : needed[-1] + 2]
    return passage._replace(text=passage.text[kept[0][0] : kept[-1][1]])


def _retitled(passages: list[Passage], draw: random.Random) -> list[Passage]:
    """Chunks of one document have one title, or none, so titles must not be the only cue."""
    title = draw.choice([None, None, "", passages[0].title])
    return passages if title is None else [each._replace(title=title) for each in passages]


def _restated(scene: Scene, lesson: Lesson, draw: random.Random) -> Lesson:
    """Evidence in the question's own words, as in a list of common questions, must still count."""
    sentence = draw.choice(statements(lesson)) if lesson.evidence else ""
    if not sentence or not supports(sentence, lesson):
        return lesson
    scene.passages[:] = [p._replace(text=p.text.replace(lesson.evidence, sentence)) for p in scene.passages]
    return lesson._replace(evidence=sentence)
