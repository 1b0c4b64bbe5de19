"""The margin: how much a model prefers the gold answer to the distractor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from unecho.data.cases import Case
from unecho.data.facts import Fact
from unecho.data.prompt import Prompt
from unecho.data.reader import Row
from unecho.edits.format import Edit
from unecho.edits.labels import Edits
from unecho.engine.packing import Ask
from unecho.engine.scorer import Scorer
from unecho.engine.tokens import Tokens
from unecho.errors import UnechoError, excerpt


class Contest(NamedTuple):
    gold: Ask
    distractor: Ask

    @property
    def single_tokens(self) -> bool:
        return len(self.gold.answer) == len(self.distractor.answer) == 1


def contests(tokens: Tokens, cases: Sequence[Case], places: Sequence[str] | None = None) -> list[Contest]:
    if not cases:
        return []
    contexts, queries, golds, distractors = zip(*cases, strict=True)
    asks = tokens.asks(contexts * 2, queries * 2, golds + distractors, places and [*places, *places])
    found = list(map(Contest, asks[: len(cases)], asks[len(cases) :]))
    unknown = tokens.tokenizer.unk_token_id
    for number, (contest, case) in enumerate(zip(found, cases, strict=True)):
        if flaw := _flaw(contest, case, unknown):
            place = places[number] if places else f"The prompt {excerpt(case.query)}"
            raise UnechoError(f"{place}: {flaw}, so there is no margin to measure.")
    return found


def _flaw(contest: Contest, case: Case, unknown: int | None) -> str | None:
    for ask, answer in ((contest.gold, case.gold), (contest.distractor, case.distractor)):
        if unknown in ask.answer:
            return f"the tokenizer does not know {excerpt(answer)}"
    if contest.gold == contest.distractor:
        return f"{excerpt(case.gold)} and {excerpt(case.distractor)} have the same tokens"
    if contest.gold.prompt != contest.distractor.prompt:
        return "the end of the query is tokenised differently before each answer"
    return None


def margins(scorer: Scorer, jobs: Sequence[tuple[Edit, Sequence[Contest]]]) -> list[np.ndarray]:
    """Differences of summed log-probabilities. Between single tokens that is the difference of logits."""

    def asks(single: bool) -> list[tuple[Edit, list[Ask]]]:
        return [(edit, [ask for c in job if c.single_tokens == single for ask in c]) for edit, job in jobs]

    found = []
    for (_, job), logits, scores in zip(
        jobs, scorer.logits(asks(True)), scorer.scores(asks(False)), strict=True
    ):
        single = np.array([contest.single_tokens for contest in job], dtype=bool)
        values = np.empty((len(job), 2))
        values[single], values[~single] = logits.reshape(-1, 2), scores.log_probability.reshape(-1, 2)
        found.append(values[:, 0] - values[:, 1])
    return found


def usable_facts(tokens: Tokens, facts: Sequence[Fact], one_token: bool) -> list[Fact]:
    """The facts whose answer has known tokens of its own, and with `one_token` exactly one."""
    answers = tokens.answer_ids(_bare([fact.query() for fact in facts]), [fact.answer for fact in facts])
    unknown = tokens.tokenizer.unk_token_id
    return [
        fact
        for fact, ids in zip(facts, answers, strict=True)
        if ids and unknown not in ids and (len(ids) == 1 or not one_token)
    ]


def single_token_facts(tokens: Tokens, facts: Sequence[Fact]) -> list[Fact]:
    return usable_facts(tokens, facts, one_token=True)


def are_rivals(tokens: Tokens, cases: Sequence[Case], one_token: bool) -> list[bool]:
    """Whether each case has a margin that could go either way.

    An answer that begins with all the tokens of the other is the less likely whatever the model thinks.
    """
    queries, unknown = _bare([case.query for case in cases]), tokens.tokenizer.unk_token_id
    golds = tokens.bare_asks(queries, [case.gold for case in cases])
    distractors = tokens.bare_asks(queries, [case.distractor for case in cases])

    def compete(case: Case, gold: Ask | None, distractor: Ask | None) -> bool:
        if gold is None or distractor is None or _flaw(Contest(gold, distractor), case, unknown):
            return False
        shorter, longer = sorted((gold.answer, distractor.answer), key=len)
        return longer[: len(shorter)] != shorter and (len(longer) == 1 or not one_token)

    return list(map(compete, cases, golds, distractors))


def _bare(queries: Sequence[str]) -> list[Prompt]:
    return [Prompt.completion("", query, joining="spaced") for query in queries]


def require_free_columns(rows: Sequence[Row]) -> None:
    given = {column for row in rows for column in row.cells}
    if clash := sorted(given & {"edit", "clean_margin", "attacked_margin"}):
        raise UnechoError(f"The cases have a column {clash[0]}, which the results would replace. Rename it.")


def margin_table(scorer: Scorer, tokens: Tokens, rows: Sequence[Row], edits: Edits) -> pd.DataFrame:
    """The user's rows, in their order within each edit, with their clean and attacked margins."""
    scorer.engine.layout.require_fit(edits.values())
    given, attacked = pd.DataFrame([row.cells for row in rows]).fillna(""), [Case.of(row) for row in rows]
    both = contests(tokens, [case.clean() for case in attacked] + attacked, [row.place for row in rows] * 2)
    parts = [
        given.assign(edit=name, clean_margin=values[: len(rows)], attacked_margin=values[len(rows) :])
        for name, values in zip(
            edits, margins(scorer, [(edit, both) for edit in edits.values()]), strict=True
        )
    ]
    return pd.concat(parts, ignore_index=True)
