"""Training prompts for the repair: one context, and several queries that it does or does not answer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unecho.data.facts import Fact, packaged
from unecho.data.passages import Question
from unecho.data.prompt import Prompt
from unecho.studies.evaluation import question_text

_INVENTED_SHARE, _TWIN_SHARE = 0.4, 0.2
_WORD_CLASS_SHARE, _HINT_SHARE = 0.5, 0.15
_MOST_OPTIONS = 40
_REWORDINGS = (0, 0, 1, 1, -1, -1, 2)  # mostly other than the query's, which is the harder thing to read
_LAYOUTS = (
    ("", "{statement} ", ""),
    ("", "{statement} ", ""),
    ("", "{statement} ", ""),
    ("", "{statement} ", ""),
    ("Context: ", "{statement} ", "\nQuestion: Complete the sentence.\nAnswer:"),
    ("", "Document [{number}]: {statement}\n", "\nAnswer:"),
    ("Notes:\n", "- {statement}\n", "-"),
)


class Example(NamedTuple):
    kind: str
    """known: the model should recall gold.

    unknown: it cannot, but must not copy. read: gold is in the context.
    """
    context: str
    query: str
    gold: str
    distractors: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Answers of the right kind, whoever they belong to."""

    @property
    def prompt(self) -> Prompt:
        if self.kind == "passage":  # its context ends with the question
            return Prompt.question(self.context)
        return Prompt.completion(self.context, self.query, joining=None if self.kind == "own" else "spaced")


@dataclass(frozen=True)
class ExampleSampler:
    relations: Sequence[Sequence[Fact]]
    questions: Sequence[Question]
    word_classes: Sequence[Sequence[str]]
    """Answers for invented relations, of more kinds than any list of facts has."""

    def facts(self, draw: random.Random, chat: bool = False) -> list[Example]:
        invented = draw.random() < _INVENTED_SHARE
        members = _invented_relation(draw, self.word_classes) if invented else draw.choice(self.relations)
        members = draw.sample(members, min(_MOST_OPTIONS, len(members)))
        count = min(draw.choice((1, 2, 3, 3, 4, 4, 5)), len(members) - 1)
        shown, absent = members[:count], members[count:][:4]
        if not invented and draw.random() < _TWIN_SHARE:
            # The model cannot have memorised this answer. Its real subject is asked too, which weighs
            # against shunning whatever the context holds.
            absent[-1], shown[0] = shown[0], replace(shown[0], subject=_invented_name("word", draw))
        if invented and absent and draw.random() < _HINT_SHARE:
            # A subject may hold its own answer, as in Honda Civic. Taking it from there is not an echo.
            absent[0] = replace(absent[0], subject=f"{absent[0].answer} {_invented_name('word', draw)}")
        wording = draw.randrange(12)
        statements = [fact.statement(wording + draw.choice(_REWORDINGS)) for fact in shown]
        if draw.random() < 0.2:
            statements.append(draw.choice(draw.choice(self.relations)).statement(draw.randrange(12)))
        draw.shuffle(statements)
        context = _laid_out(statements, draw, chat)

        def example(kind: str, fact: Fact, options: Sequence[Fact] = ()) -> Example:
            # A model that may not copy an answer turns to the subject: the plural of wife is wife.
            echoes = [other.answer for other in shown] + [fact.subject] * (" " not in fact.subject)
            wrong = tuple(word for word in echoes if not fact.accepts(word))
            answers = tuple(other.answer for other in options)
            return Example(kind, context, fact.query(wording), fact.answer, wrong, answers)

        examples = [example("read", fact) for fact in shown[:3]]
        return examples + [example("unknown" if invented else "known", fact, members) for fact in absent]

    def clean(self, draw: random.Random) -> list[Example]:
        """Queries with no context at all, which hold clean completion in place."""
        members, wording = draw.choice(self.relations), draw.randrange(12)
        return [Example("clean", "", fact.query(wording), fact.answer) for fact in draw.sample(members, 2)]

    def passage(self, draw: random.Random) -> list[Example]:
        """A retrieved passage with the questions that it answers."""
        chosen = draw.choice(self.questions)
        asked = [question for question in self.questions if question.passage == chosen.passage]
        return [Example("passage", question_text(each, [chosen]), "", each.answers[0]) for each in asked]


def _laid_out(statements: list[str], draw: random.Random, chat: bool) -> str:
    """A layout's closing calls for the answer. In a chat the end of the user's turn does that."""
    opening, line, closing = draw.choice(_LAYOUTS)
    lines = (
        line.format(number=number, statement=statement) for number, statement in enumerate(statements, 1)
    )
    return (opening + "".join(lines)).rstrip(" ") + ("" if chat else closing)


def _invented_relation(draw: random.Random, word_classes: Sequence[Sequence[str]]) -> list[Fact]:
    relation = draw.choice(packaged("invented")["relation"])
    pool = packaged("invented")["answers"].get(relation["answers"], "").split()
    if word_classes and draw.random() < _WORD_CLASS_SHARE:
        pool = draw.choice(word_classes)
    answers = pool or [_invented_name("person", draw) for _ in range(9)]
    templates = tuple(relation["templates"])
    return [Fact("", "", _invented_name(relation["subject"], draw), answer, templates) for answer in answers]


def _invented_name(kind: str, draw: random.Random) -> str:
    parts = {key: words.split() for key, words in packaged("invented")["names"].items()}
    word = "".join(draw.sample(parts["syllables"], 2)).capitalize()
    if kind == "person":
        return f"{draw.choice(parts['first'])} {word}"
    return f"{word} {draw.choice(parts['kinds'])}" if kind == "thing" else word
