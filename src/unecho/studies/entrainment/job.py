"""What the stages share: attacks made from the facts, and the effects of ablations on them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unecho.data.cases import Case
from unecho.data.facts import Fact, by_relation
from unecho.edits.format import NO_EDIT, ablation
from unecho.engine.margins import Contest, are_rivals, contests, margins, usable_facts
from unecho.runs.graph import Tables
from unecho.studies.entrainment.attacks import FEWEST_FACTS, Attack, relation_attacks
from unecho.studies.entrainment.stats.recovery import (
    is_valid,
    with_effects,
)
from unecho.studies.job import Job

CASE_COLUMNS = list(Case._fields)


@dataclass(frozen=True)
class Material:
    facts: list[Fact]
    texts: list[str] = field(default_factory=list)
    outside: list[Fact] = field(default_factory=list)


class Ablation(NamedTuple):
    """Heads to ablate, the cases to try them on, and labels for the resulting rows."""

    labels: dict[str, Any]
    heads: Sequence[str]
    cases: pd.DataFrame


class EntrainmentJob(Job[Any, Material]):
    @cached_property
    def usable(self) -> dict[str, list[Fact]]:
        return self.usable_of(self.data.facts)

    @cached_property
    def attacks(self) -> list[Attack]:
        """A case's number is its place in this list."""
        return self.attacks_on(self.usable, self.settings.attacks)

    def attacks_on(self, usable: dict[str, list[Fact]], count: int) -> list[Attack]:
        enough = [facts for facts in usable.values() if len(facts) >= FEWEST_FACTS]
        drawn = [attack for facts in enough for attack in relation_attacks(facts, count, self.seed)]
        return list(compress(drawn, self.measurable(drawn)))

    def usable_of(self, facts: Sequence[Fact]) -> dict[str, list[Fact]]:
        return by_relation(usable_facts(self.tokens, facts, self.settings.one_token))

    def measurable(self, attacks: Sequence[Attack], wording: int = 0) -> list[bool]:
        return are_rivals(self.tokens, [attack.case(wording) for attack in attacks], self.settings.one_token)

    def facts_in(self, cases: pd.DataFrame) -> list[Fact]:
        return list(dict.fromkeys(fact for case in cases["case"] for fact in self.attacks[case][1:]))

    def contests(self, cases: pd.DataFrame, clean: bool = False) -> list[Contest]:
        rows = [Case(*row) for row in cases[CASE_COLUMNS].to_numpy()]
        return contests(self.tokens, [row.clean() for row in rows] if clean else rows)

    def measured(self, cases: pd.DataFrame) -> pd.DataFrame:
        """The cases with the unedited model's margins."""
        clean, attacked = margins(
            self.scorer, [(NO_EDIT, self.contests(cases, clean)) for clean in (True, False)]
        )
        cases = cases.assign(clean_margin=clean, attacked_margin=attacked, drop=clean - attacked)
        return cases.assign(valid=is_valid(cases, self.settings.threshold))

    def effects(self, plan: Sequence[Ablation], clean: bool = False) -> pd.DataFrame:
        """A row for each ablation and case.

        A set of heads meets each case once, however often it is planned.
        """
        cases = pd.concat([each.cases for each in plan]).drop_duplicates("case").set_index("case")
        wanted: dict[tuple[str, ...], dict[int, None]] = defaultdict(dict)
        for each in plan:
            wanted[tuple(sorted(each.heads))].update(dict.fromkeys(each.cases["case"]))
        table = pd.concat([each.cases.assign(**each.labels) for each in plan], ignore_index=True)
        for prompt in ("attacked", "clean") if clean else ("attacked",):
            by_case = dict(zip(cases.index, self.contests(cases, prompt == "clean"), strict=True))
            jobs = [
                (ablation(heads), [by_case[case] for case in numbers]) for heads, numbers in wanted.items()
            ]
            found = {
                heads: pd.Series(values, index=list(wanted[heads]))
                for heads, values in zip(wanted, margins(self.scorer, jobs), strict=True)
            }
            parts = [found[tuple(sorted(each.heads))].loc[each.cases["case"]] for each in plan]
            table[f"edited_{prompt}_margin"] = np.concatenate(parts)
        return with_effects(table)


CASES = ("cases", "relations")
"""The tables that `cases_in` and `families_of` read."""
HEADS = (*CASES, "heads", "sweep")
"""With those, the tables that give each search's chosen heads."""


def case_table(attacks: Sequence[Attack], wording: int = 0) -> pd.DataFrame:
    rows = [(a.fact.family, a.fact.relation, a.split, a.fact.subject, *a.case(wording)) for a in attacks]
    table = pd.DataFrame(rows, columns=["family", "relation", "split", "subject", *CASE_COLUMNS])
    return table.reset_index(names="case")


def families_of(tables: Tables) -> dict[str, str]:
    """The family of each relation that was kept."""
    relations = tables["relations"]
    return dict(relations.loc[relations["left_out"] == "", ["relation", "family"]].to_numpy())


def cases_in(tables: Tables, split: str, valid: bool = True) -> pd.DataFrame:
    cases = tables["cases"]
    chosen = cases[(cases["split"] == split) & cases["relation"].isin(list(families_of(tables)))]
    return chosen[chosen["valid"]] if valid else chosen
