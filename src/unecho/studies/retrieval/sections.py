"""The sections of the report."""

import pandas as pd

from unecho.pages.charts import bars, head_map
from unecho.pages.measures import AS_ORIGINAL
from unecho.pages.page import Block, Chart, Section, Table, interval, number
from unecho.runs.graph import Tables
from unecho.stats.comparison import BASELINE
from unecho.stats.intervals import Estimate, rows_where
from unecho.studies.retrieval.failures import failures

BLAME_NOTE = (
    "A sentence's blame score is how far leaving it out moves the odds from the reply to an accepted answer, "
    "in nats. The marked one has the best score, or is a runner-up whose removal mends the reply. Where a "
    "reply is right or has no reference, it is the sentence that the reply depends on most."
)
HEADS_NOTE = (
    "A head's effect is the log-probability that the reply's most affected token loses when that head alone "
    "acts as it does without the blamed sentence."
)
_MEASURES = {"accuracy": "right", "exact": "exact match", "f1": "F1", "lost": "lost to noise"}
_MOST_LISTED = 200


def sections(tables: Tables) -> list[Section]:
    makers = {"Failures": _failures, "Answers": _answers, "Heads": head_blocks, "Left out": _left_out}
    found = [Section(title, make(tables)) for title, make in makers.items()]
    return [section for section in found if section.blocks]


def _failures(tables: Tables) -> list[Block]:
    widget = failures(tables)
    note = f"{BLAME_NOTE} " * ("blame" in tables) + "Choose a condition to see its passages."
    return [note, widget] if widget else []


def _answers(tables: Tables) -> list[Block]:
    blocks: list[Block] = []
    if len(means := tables["retrieval"].replace(AS_ORIGINAL)):
        accuracy = rows_where(means, measure="accuracy")
        figure = bars(accuracy, "condition", "value", "share of questions", by="edit", form=".0%")
        blocks += [
            "A reply is right when it holds an accepted answer as whole words, and does more than recite the "
            "passages. Lost is the share of the answers that are right without noise and wrong with it. "
            "Useful passages are the labelled ones, else those that hold an answer; the rest are noise. "
            "A row that brings no noise is given its nearest other passages by BM25, except as given.",
            Chart("retrieval", "Right answers by condition", figure.update_xaxes(range=[0, 1.02])),
            Table.of("By condition", _by_condition(means)),
        ]
    if len(tables["edits"]):
        counts = tables["edits"] if len(means) else tables["edits"].drop(columns=["mended", "broke"])
        blocks.append(Table.of("Replies that each edit changed", counts))
    return blocks


def _by_condition(means: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (condition, edit), own in means.groupby(["condition", "edit"], sort=False):
        cells = dict.fromkeys(_MEASURES.values(), "")
        for each in own.to_dict("records"):
            estimate = Estimate.read(each, "value")
            varies = estimate.low < estimate.high
            cells[_MEASURES[each["measure"]]] = (
                interval(estimate, ".0%") if varies else number(estimate.value, ".0%")
            )
        rows.append({"condition": condition, "model": edit, "questions": own["units"].max(), **cells})
    table = pd.DataFrame(rows)
    return table if table["model"].nunique() > 1 else table.drop(columns="model")


def head_blocks(tables: Tables) -> list[Block]:
    if "blame" not in tables or (heads := rows_where(tables["heads"], edit=BASELINE)).empty:
        return []
    marked = heads.loc[heads["entrainment"], "head"].tolist() if "entrainment" in heads else []
    caption = f"Each head's mean effect on the original model's blamed replies ({heads['replies'].iloc[0]:,})"
    blocks: list[Block] = [HEADS_NOTE + " The audit's entrainment heads are framed." * bool(marked)]
    blocks.append(Chart("heads", caption, head_map(heads, "effect", marked)))
    if "link" in tables:
        blocks.append(Table.of("Against the audit's heads", tables["link"]))
    return blocks


def _left_out(tables: Tables) -> list[Block]:
    captions = {"too_long": "Too long for the model", "left_out": "Conditions that a row cannot be asked in"}
    blocks: list[Block] = []
    for name, caption in captions.items():
        table = tables[name]
        if len(table):
            rest = f": the first {_MOST_LISTED}, of those in tables/{name}.csv" * (len(table) > _MOST_LISTED)
            blocks.append(Table.of(caption + rest, table.head(_MOST_LISTED)))
    return blocks
