"""How comparisons between edits are worded and shown."""

from typing import Any

import pandas as pd

from unecho.pages.charts import bars
from unecho.pages.page import Chart, Table, Tokens, interval, number
from unecho.stats.comparison import BASELINE, PERPLEXITY, SHARING_EFFECT
from unecho.stats.intervals import Estimate, rows_where

NAMES = {
    "copies": "Copying",
    "clean_accuracy": "Clean accuracy",
    "distracted_accuracy": "Accuracy with distractors",
    "helped_accuracy": "Accuracy with helpful context",
    "reworded_accuracy": "Accuracy with reworded help",
    "shared_accuracy": "Accuracy when another subject shares the answer",
    SHARING_EFFECT: "Effect of a shared answer on accuracy",
    "probe_accuracy": "Accuracy on context-use probes",
    PERPLEXITY: "Perplexity",
    "kept_perplexity": "Perplexity on your text",
    "answer_loss": "Answer loss",
    "misled_accuracy": "Accuracy with a near miss",
    "retrieved_accuracy": "Accuracy among retrieved passages",
    "noisy_accuracy": "Accuracy with noise",
    "reply_length": "Length of a reply",
    "chat_drift": "Drift on chat",
    "kept_drift": "Drift on your conversations",
    "answer_accuracy": "Exact answers",
}
AS_ORIGINAL = {"edit": {BASELINE: "original"}}
_NOT_SHARES = dict.fromkeys((PERPLEXITY, "kept_perplexity", "answer_loss", "reply_length"), ".2f")
_NOT_SHARES |= dict.fromkeys(("chat_drift", "kept_drift"), ".3f")


def row(table: pd.DataFrame, **where: Any) -> Any:
    return rows_where(table, **where).iloc[0]


def relative_changes_labelled(table: pd.DataFrame) -> pd.DataFrame:
    """Perplexity changes by a share of itself, in the column where other measures have differences."""
    if not {"measure", "change"} <= set(table):
        return table
    relative = [name for key in NAMES if key.endswith(PERPLEXITY) for name in (key, NAMES[key])]
    return table.replace({"measure": {name: f"{name} (relative change)" for name in relative}})


def estimates(found: Any, *names: str) -> dict[str, float]:
    """Some of a row's figures, each with the bounds of its interval."""
    return {key: value for name in names for key, value in Estimate.read(found, name).columns(name).items()}


def comparison_headline(comparison: pd.DataFrame) -> dict[str, Any]:
    """By edit, then by measure."""
    return {
        str(edit): {each["measure"]: estimates(each, "value", "change") for each in own.to_dict("records")}
        for edit, own in comparison.groupby("edit", sort=False)
    }


def _value(measure: str, value: float) -> str:
    if measure == SHARING_EFFECT:
        return f"{number(100 * value, '+.1f')} points"
    return number(value, _NOT_SHARES.get(measure, ".1%"))


def _change(measure: str, change: Estimate) -> str:
    if measure in _NOT_SHARES:
        relative = measure.endswith(PERPLEXITY)
        return f"{interval(change, '+.1%')} relative" if relative else interval(change, "+.3f")
    return interval(Estimate(*(100 * part for part in change)), "+.1f") + " points"


def movement(comparison: pd.DataFrame, measure: str, edit: str) -> str:
    """Such as "falls from 41.0% to 20.5%", or "shows no clear change" where the interval holds zero."""
    before, after = (row(comparison, measure=measure, edit=name) for name in (BASELINE, edit))
    values = f"{_value(measure, before['value'])} to {_value(measure, after['value'])}"
    if after["change_low"] > 0 or after["change_high"] < 0:
        return f"{'rises' if after['change'] > 0 else 'falls'} from {values}"
    return f"shows no clear change ({values})"


def comparison_table(caption: str, comparison: pd.DataFrame) -> Table:
    def cell(each: Any) -> str:
        if each["measure"] == SHARING_EFFECT:  # a difference already: what matters is how far it is from zero
            return _change(SHARING_EFFECT, Estimate.read(each, "value"))
        if each["edit"] == BASELINE:
            return interval(Estimate.read(each, "value"), _NOT_SHARES.get(each["measure"], ".1%"))
        change = _change(each["measure"], Estimate.read(each, "change"))
        return f"{_value(each['measure'], each['value'])}\n{change}"

    cells = comparison.assign(cell=comparison.apply(cell, axis=1)).pivot(
        index="measure", columns="edit", values="cell"
    )
    ordered = cells.loc[comparison["measure"].unique(), comparison["edit"].unique()].fillna("not measured")
    return Table.of(caption, ordered.rename(index=NAMES, columns={BASELINE: "original"}).reset_index())


def comparison_chart(name: str, caption: str, comparison: pd.DataFrame) -> Chart:
    is_share = ~comparison["measure"].isin([*_NOT_SHARES, SHARING_EFFECT])
    shares = comparison[is_share].replace({"measure": NAMES, **AS_ORIGINAL})
    figure = bars(shares, "measure", "value", "share of queries", by="edit", form=".0%")
    return Chart(name, caption, figure.update_layout(meta={"min_width": 560}))


def top_tokens_table(caption: str, tokens: pd.DataFrame) -> Table:
    """A column of tokens with their probabilities for each run."""
    columns = {
        name: [
            f"{token!r} {probability:.1%}"
            for token, probability in zip(own["token"], own["probability"], strict=True)
        ]
        for name, own in tokens.groupby("run", sort=False)
    }
    return Table.of(caption, pd.DataFrame(columns))


def claims_sentence(claims: pd.DataFrame, whose: str) -> str:
    counts = [f'{count} "{name}"' for name, count in claims["verdict"].value_counts().items()]
    return f"Verdicts on the {whose} {len(claims)} claims: {', '.join(counts)}."


def attention_view(caption: str, rows: pd.DataFrame) -> Tokens:
    """One head's attention from the last token, which is framed."""
    return Tokens(caption, rows["token"].tolist(), rows["weight"].tolist(), marked=len(rows) - 1)
