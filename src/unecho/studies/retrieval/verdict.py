"""What happened to the answers, in plain words."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from unecho.errors import excerpt, some
from unecho.pages.measures import row
from unecho.pages.page import interval
from unecho.runs.graph import Tables
from unecho.stats.comparison import BASELINE
from unecho.stats.intervals import Estimate, rows_where
from unecho.studies.retrieval.cells import cell_numbers
from unecho.studies.retrieval.conditions import (
    AS_GIVEN,
    FIRST,
    LAST,
    MIDDLE,
    NO_PASSAGES,
    NOISE_ALONE,
    POSITIONS,
    USEFUL_ALONE,
)
from unecho.studies.retrieval.measures import against_clean, headline_prompts, main_condition

PHRASES = {
    AS_GIVEN: "as given",
    USEFUL_ALONE: "with the useful passages alone",
    NOISE_ALONE: "with noise alone",
    NO_PASSAGES: "with no passages",
    FIRST: "with the useful passage first",
    MIDDLE: "with the useful passage in the middle",
    LAST: "with the useful passage last",
}
_LONG_REFERENCE = 8  # words


def verdict(tables: Tables) -> list[str]:
    parts = (_accuracy, _lost, _positions, _without_evidence, _edits, _blame, _link, _caveats, _left_out)
    return [sentence for part in parts for sentence in part(tables)]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def share(found: Any, name: str = "value") -> str:
    """With its interval, unless all resamples agree, which says nothing."""
    estimate = Estimate.read(found, name)
    return interval(estimate, ".0%") if estimate.low < estimate.high else f"{estimate.value:.0%}"


def _points(found: Any, name: str = "change") -> str:
    return interval(Estimate(*(100 * part for part in Estimate.read(found, name))), "+.0f") + " points"


def _accuracy(tables: Tables) -> Iterator[str]:
    if condition := main_condition(tables["retrieval"]):
        found = row(tables["retrieval"], condition=condition, measure="accuracy", edit=BASELINE)
        right = round(found["value"] * found["units"])
        yield (
            f"{PHRASES[condition].capitalize()}, the model answers {right:,} of "
            f"{counted(found['units'], 'question')} right: {share(found)}."
        )


def _lost(tables: Tables) -> Iterator[str]:
    if tables["retrieval"].empty:
        return
    noisy = headline_prompts(against_clean(rows_where(tables["answers"], edit=BASELINE)))
    if noisy.empty:
        yield "The share lost to noise is not measured: no question was asked both with noise and without it."
        return
    right = noisy[noisy["clean"] == 1]
    if right.empty:
        yield "No answer is right even without noise, so noise has none to lose."
        return
    count, lost = right["number"].nunique(), right.groupby("number")["lost"].mean().sum()
    average = "on average " if right["number"].duplicated().any() else ""
    yield (
        f"Noise loses {share(row(tables['noise'], measure='lost', edit=BASELINE))} of the right answers: of "
        f"the {count:,} right with the useful passages alone, {average}{round(lost, 1):,g} "
        f"{'is' if lost == 1 else 'are'} wrong {_noise_phrase(right)}."
    )


def _noise_phrase(noisy: pd.DataFrame) -> str:
    used = set(noisy["condition"])
    names = [name.split()[1] for name in POSITIONS if name in used]
    places = " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
    placed = f"with the useful passage {places} among noise"
    if AS_GIVEN not in used:
        return placed
    return (
        f"as given, or, where a row brings no noise, {placed}" if places else "with their passages as given"
    )


def _positions(tables: Tables) -> Iterator[str]:
    found = rows_where(tables["positions"], edit=BASELINE)
    if len(found):
        shares = ", ".join(f"{each.value:.0%} {each.condition.split()[1]}" for each in found.itertuples())
        is_clear = ((found["change_low"] > 0) | (found["change_high"] < 0)).any()
        yield (
            f"By the useful passage's place among noise, accuracy is {shares}, on the same "
            f"{counted(found['units'].iloc[0], 'question')}: "
            f"{'order matters' if is_clear else 'no clear difference'}."
        )


def _without_evidence(tables: Tables) -> Iterator[str]:
    found = rows_where(tables["retrieval"], measure="accuracy", edit=BASELINE)
    found = found[found["condition"].isin([USEFUL_ALONE, NOISE_ALONE, NO_PASSAGES])]
    found = found[found["condition"] != main_condition(tables["retrieval"])]
    parts = [
        f"{each.value:.0%} {PHRASES[each.condition]}"
        + f" ({counted(each.units, 'question')})" * (each.units < len(tables["questions"]))
        for each in found.itertuples()
    ]
    if parts:
        yield f"Accuracy is {', '.join(parts)}."


def _edits(tables: Tables) -> Iterator[str]:
    for edit, own in tables["edits"].groupby("edit", sort=False):
        condition = main_condition(tables["retrieval"]) or own["condition"].iloc[0]
        counts = row(own, condition=condition)
        sentence = (
            f"The edit {edit} changes {counts['changed']:,} of "
            f"{counted(counts['questions'], 'reply', 'replies')} {PHRASES[condition]}."
        )
        if len(tables["retrieval"]):
            found = row(tables["retrieval"], condition=condition, measure="accuracy", edit=edit)
            sentence += (
                f" It mends {counts['mended']:,} and breaks {counts['broke']:,}, for an accuracy of "
                f"{found['value']:.0%}: {_points(found)}."
            )
        for _, lost in rows_where(tables["noise"], measure="lost", edit=edit).dropna().iterrows():
            sentence += f" Noise loses {lost['value']:.0%} of its right answers: {_points(lost)}."
        yield sentence


def _blame(tables: Tables) -> Iterator[str]:
    if "blame" not in tables:
        return
    blamed = rows_where(tables["blame"], edit=BASELINE).merge(
        tables["answers"], on=["number", "edit", "condition"]
    )
    wrong = blamed[blamed["right"] == 0]
    if len(wrong):
        named = wrong[wrong["score"] > 0]
        in_noise = sum(
            cell_numbers(each.passages)[each.passage] not in cell_numbers(each.useful)
            for each in named.itertuples()
        )
        mended = (named["right_without"] == 1).sum()
        yield (
            f"Leaving out one blamed sentence mends {mended:,} of the {counted(len(wrong), 'wrong answer')} "
            f"examined. For {in_noise:,} of those examined, that sentence is in a noise passage."
        )
    heads = rows_where(tables["heads"], edit=BASELINE)
    if len(heads):
        best = ", ".join(heads.nlargest(3, "effect")["head"])
        yield f"The heads that most carry the blamed sentences into replies are {best}."
    if untraced := (blamed["score"] > 0).sum() - (heads["replies"].iloc[0] if len(heads) else 0):
        yield (
            f"Heads were not traced for {counted(untraced, 'reply', 'replies')}: in this model, each head "
            "would cost a pass over the whole prompt."
        )


def link_sentence(link: Any) -> str:
    answer = "more than chance" if link["overlap_p"] < 0.05 else "no more than chance could give"
    return (
        f"Of the {counted(link['k'], 'head')} that carry most, {link['overlap']} are among the audit's "
        f"{counted(link['k'], 'entrainment head')}, which is {answer} ({link['expected']:.1f} expected, "
        f"p = {link['overlap_p']:.2g})."
    )


def _link(tables: Tables) -> Iterator[str]:
    if "link" in tables:
        yield link_sentence(tables["link"].iloc[0])


def _named(numbers: pd.Series, questions: pd.DataFrame) -> str:
    """By their place in the user's file."""
    rows = questions[questions["number"].isin(numbers)]
    return some(
        (
            f"{each.place or f'row {each.number}'} ({excerpt(each.question, 40)})"
            for each in rows.itertuples()
        ),
        3,
    )


def _caveats(tables: Tables) -> Iterator[str]:
    answers, questions = tables["answers"], tables["questions"]
    references = questions["answers"].map(json.loads)
    if len(ungraded := questions.loc[references.map(len) == 0, "number"]):
        yield (
            f"No reference answer, so replies are shown but not graded, for {len(ungraded):,} of "
            f"{counted(len(questions), 'question')}: {_named(ungraded, questions)}."
        )
    is_long = references.map(
        lambda own: bool(own) and min(len(each.split()) for each in own) > _LONG_REFERENCE
    )
    if is_long.any():
        yield (
            f"A right reply must hold a reference word for word, and that is over {_LONG_REFERENCE} words "
            f"long for {counted(is_long.sum(), 'question')}: "
            f"{_named(questions.loc[is_long, 'number'], questions)}. Give short answers, or go by F1."
        )
    if cut_off := answers["cut_off"].sum():
        yield f"Cut off by --max-new-tokens: {cut_off:,} of {counted(len(answers), 'reply', 'replies')}."
    if recites := (answers["recites"] == 1).sum():
        yield f"Counted wrong for only repeating the prompt: {counted(recites, 'reply', 'replies')}."


def _left_out(tables: Tables) -> Iterator[str]:
    too_long = tables["too_long"].assign(reason="the prompt is too long for the model")
    for reason, own in pd.concat([too_long, tables["left_out"]]).groupby("reason", sort=False):
        yield (
            f"Left out of {', '.join(own['condition'].unique())}, because {reason}: "
            f"{counted(own['number'].nunique(), 'question')}, "
            f"at {_named(own['number'], tables['questions'])}."
        )
