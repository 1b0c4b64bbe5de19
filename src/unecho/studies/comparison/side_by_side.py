"""Several runs side by side, or followed from checkpoint to checkpoint."""

from collections.abc import Callable, Sequence
from itertools import combinations

import pandas as pd

from unecho.errors import UnechoError, some
from unecho.pages.charts import bars, lines, trend
from unecho.pages.measures import AS_ORIGINAL, relative_changes_labelled
from unecho.pages.page import Chart, Page, Section, Table, number
from unecho.runs.folder import Run
from unecho.studies.comparison.run_names import Named, are_checkpoints, named
from unecho.studies.comparison.topics import KEYS, TOPICS, Plot

_MOST_IN_A_SENTENCE = 4
_FOOTER = "Intervals are each run's own 95% bootstrap intervals, and do not cover a change of seed."


def compose_comparison(runs: Sequence[Run]) -> tuple[Page, dict[str, pd.DataFrame]]:
    ordered, follows = named(runs), are_checkpoints(runs)
    short = {each.label: each.short for each in ordered}
    tables, sections, verdict = {}, [], []
    for topic in TOPICS:
        table = _stacked(ordered, topic.needs, topic.select)
        if table.empty:
            continue
        plotted = [(plot, rows) for plot in topic.plots if len(rows := _rows(plot, table, short))]
        verdict += [line for plot, rows in plotted if plot.in_verdict for line in _sentences(plot, rows)]
        charts = [_chart(plot, rows, follows) for plot, rows in plotted]
        tables[topic.name] = table
        sections.append(Section(topic.title, [*charts, _interleaved(table, short)]))
    if not tables:
        raise UnechoError("These runs hold no table that a comparison shows.")
    if len(shared := _shared_heads(ordered)):
        tables["shared_heads"] = shared
        sections.append(Section("Heads that two runs share", [Table.of("By pair of runs", shared)]))
    if len(claims := _stacked(ordered, "claims", lambda run: run["claims"][["claim", "verdict"]])):
        tables["claims"] = _verdicts_by_run(claims)
        sections.append(Section("Claims", [Table.of("Verdicts", tables["claims"])]))
        verdict.append(_claims_sentence(tables["claims"]))
    same = len({run.record.data_hash for run in runs}) == 1
    verdict.append(f"The runs used {'the same' if same else 'different'} data.")
    sections.append(Section("The runs", [Table.of("In the order shown", _described(ordered))]))
    headline = {name: table.to_dict("records") for name, table in tables.items()}
    return Page("Comparison", f"{len(runs)} runs", verdict, sections, [_FOOTER], headline), tables


def _stacked(runs: Sequence[Named], needs: str, select: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
    parts = {each.label: select(each.run) for each in runs if needs in each.run and len(each.run[needs])}
    if not parts:
        return pd.DataFrame()
    return pd.concat(parts, names=["run"]).reset_index("run").reset_index(drop=True)


def _interleaved(table: pd.DataFrame, short: dict[str, str]) -> Table:
    """The runs' rows about one thing follow each other."""
    if keys := [name for name in table if name in KEYS]:
        table = table.iloc[table.groupby(keys, sort=False).ngroup().argsort(kind="stable")]
    shown = relative_changes_labelled(table.assign(run=table["run"].map(short)).replace(AS_ORIGINAL))
    return Table.of("By run", shown, list(dict.fromkeys([*keys, *table])))


def _rows(plot: Plot, table: pd.DataFrame, short: dict[str, str]) -> pd.DataFrame:
    rows = (table.query(plot.where) if plot.where else table).replace(AS_ORIGINAL)
    return rows.assign(run=rows["run"].map(short)) if rows[plot.column].notna().any() else rows[:0]


def _chart(plot: Plot, rows: pd.DataFrame, follows: bool) -> Chart:
    title, ticks = plot.title.lower(), ".0%" * plot.form.endswith("%")
    if plot.along:
        figure = lines(rows, plot.along, plot.column, (plot.along, title), by="run")
        return Chart(plot.name, f"{plot.title} by {plot.along}", figure.update_yaxes(tickformat=ticks))
    if follows:
        figure = trend(rows, "run", plot.column, title, plot.by, ticks)
    else:
        figure = bars(rows, plot.by or "run", plot.column, title, plot.by and "run", ticks)
    return Chart(plot.name, plot.title, figure)


def _sentences(plot: Plot, rows: pd.DataFrame) -> list[str]:
    """Each series' values. Of many runs, the first and last, and the lowest and highest."""
    found = []
    for series, own in rows.groupby(plot.by, sort=False) if plot.by else [("", rows)]:
        values = own.set_index("run")[plot.column].dropna()
        if len(values) > _MOST_IN_A_SENTENCE:
            values = values[values.index.isin([*values.index[[0, -1]], values.idxmin(), values.idxmax()])]
        listed = some(f"{number(value, plot.form)} ({run})" for run, value in values.items())
        found += [f"{plot.title}{f', {series}' * bool(series)}: {listed}."] * bool(listed)
    return found


def _found_heads(run: Run) -> dict[str, set[str]]:
    found = {}
    if "sweep" in run and "heads" in run:
        k = run["sweep"].query("chosen")["k"].iloc[0]
        ranking = run["heads"].query("scope == 'global'")
        found["entrainment"] = set(ranking["head"][:k])
    if "roles" in run:
        found["induction"] = set(run["roles"].query("role == 'induction'")["head"])
    return {role: heads for role, heads in found.items() if heads}


def _shared_heads(runs: Sequence[Named]) -> pd.DataFrame:
    """Only between models of one shape, since a head's name means nothing in another."""
    heads, rows = {each.label: _found_heads(each.run) for each in runs}, []
    for first, second in combinations(runs, 2):
        models = first.run.record.model, second.run.record.model
        if len({(each.architecture, each.head_count, each.heads_per_layer) for each in models}) > 1:
            continue
        for role in sorted(heads[first.label].keys() & heads[second.label].keys()):
            own, other = heads[first.label][role], heads[second.label][role]
            counts = {"heads": len(own), "other_heads": len(other), "shared": len(own & other)}
            rows.append({"role": role, "run": first.label, "other": second.label, **counts})
    return pd.DataFrame(rows)


def _verdicts_by_run(claims: pd.DataFrame) -> pd.DataFrame:
    wide = claims.pivot_table(index="claim", columns="run", values="verdict", aggfunc="first", sort=False)
    return wide.fillna("not tested").reset_index()


def _claims_sentence(claims: pd.DataFrame) -> str:
    verdicts = claims.drop(columns="claim")
    everywhere, nowhere = ((verdicts == word).all(axis=1).sum() for word in ("holds", "does not hold"))
    return f"Of {len(verdicts)} claims, {everywhere} hold in every run and {nowhere} fail in every run."


def _described(runs: Sequence[Named]) -> pd.DataFrame:
    records = [(each.label, each.run.record) for each in runs]
    return pd.DataFrame(
        [
            (
                label,
                each.command,
                each.model.name,
                each.model.revision or "",
                each.model.dtype,
                each.data_hash[:8],
            )
            for label, each in records
        ],
        columns=["run", "command", "model", "commit", "dtype", "data"],
    )
