"""Noisy contexts, each with several questions. They share its tokens, so a further question is cheap."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from unecho.data.questions import Passage
from unecho.data.splits import stream
from unecho.studies.repair.answers.lesson import Lesson
from unecho.studies.repair.answers.near_misses import NearMisses, statements, supports
from unecho.studies.retrieval.neighbours import Neighbours
from unecho.studies.retrieval.sentences import sentence_spans

SIZES = (1, 2, 3, 3, 4, 4, 5, 5)
"""Passages in a context."""
NEAR_MISS, TWIN_ASKED, RESTATED, TRIMMED = 0.65, 0.15, 0.08, 0.5
"""Shares of the lessons."""
_CANDIDATES = 12
_QUESTIONS_OF_A_PASSAGE = 4


@dataclass
class Scene:
    passages: list[Passage]
    lessons: list[Lesson]


def scenes(lessons: Sequence[Lesson], seed: int) -> Iterator[Scene]:
    """Endless. Each passage comes once before any comes again, with new noise."""
    stage = _Stage(lessons)
    for epoch in count():
        draw = stream(seed, "scenes", epoch)
        found = [stage.noisy(scene, draw) for scene in stage.grouped(draw)]
        yield from draw.sample(found, len(found))


class _Stage:
    def __init__(self, lessons: Sequence[Lesson]) -> None:
        self._by_useful: dict[tuple[Passage, ...], list[Lesson]] = defaultdict(list)
        for each in lessons:
            self._by_useful[_useful(each)].append(each)
        self._owners = {(p.title, p.text): useful for useful in self._by_useful for p in useful}
        self._neighbours = Neighbours([each.asked for each in lessons])
        self._near_misses = NearMisses(lessons)

    def grouped(self, draw: random.Random) -> Iterator[Scene]:
        """A row's own noise is the real thing. Other rows meet the rows that a retriever would confuse."""
        waiting = dict.fromkeys(draw.sample(list(self._by_useful), len(self._by_useful)))
        while waiting:
            group = [waiting.popitem()[0]]
            first = draw.choice(self._by_useful[group[0]])
            if len(first.asked.passages) > len(group[0]) and draw.random() < 0.7:
                yield Scene(list(first.asked.passages), [first])
                continue
            size = draw.choice(SIZES)
            for near in self._neighbours.nearest(first.asked, _CANDIDATES) if size > 1 else ():
                owner = self._owners.get((near.title, near.text), ())
                if len(group) < size and owner in waiting:
                    group.append(owner)
                    del waiting[owner]
            while waiting and len(group) < size - 1:
                group.append(waiting.popitem()[0])
            asked = [self._by_useful[useful] for useful in group]
            lessons = [
                each for own in asked for each in draw.sample(own, min(len(own), _QUESTIONS_OF_A_PASSAGE))
            ]
            yield Scene(list(dict.fromkeys(p for useful in group for p in useful)), lessons)

    def noisy(self, scene: Scene, draw: random.Random) -> Scene:
        evidence = [each.evidence for each in scene.lessons]
        passages = [_trimmed(p, evidence) if draw.random() < TRIMMED else p for p in scene.passages]
        noisy = Scene(_retitled(draw.sample(passages, len(passages)), draw), [])
        for lesson in scene.lessons:
            if draw.random() < RESTATED and evidence.count(lesson.evidence) == 1:
                lesson = _restated(noisy, lesson, draw)
            noisy.lessons.append(lesson)
            if draw.random() < NEAR_MISS and (twin := self._near_misses.twin(lesson, draw)):
                plant(noisy.passages, twin.evidence, lesson.evidence, draw)
                # Asked in its turn, a near miss is the evidence: it must be read, not merely spotted.
                noisy.lessons += [twin] * (draw.random() < TWIN_ASKED)
        return noisy


def plant(passages: list[Passage], sentence: str, evidence: str, draw: random.Random) -> None:
    """Put a sentence in the evidence's own passage, in another, or alone."""
    own = next((at for at, each in enumerate(passages) if evidence in each.text), 0)
    where = draw.choices([own, draw.randrange(len(passages)), None], [7, 2, 1])[0]
    if where is None:
        passages.insert(draw.randint(0, len(passages)), Passage(sentence, passages[own].title, False))
        return
    text = passages[where].text
    cut = draw.choice([0, len(text), len(text), draw.choice(sentence_spans(text))[1]])
    before, after = text[:cut].rstrip(), text[cut:].lstrip()
    passages[where] = passages[where]._replace(text=" ".join(filter(None, [before, sentence, after])))


def _useful(lesson: Lesson) -> tuple[Passage, ...]:
    return tuple(each for each in lesson.asked.passages if each.useful is not False)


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
