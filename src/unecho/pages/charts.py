"""The few kinds of chart that reports use. Labels are escaped, since Plotly reads tags in them."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import pandas as pd
from plotly import graph_objects as go

from unecho.heads import Head

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#7F7F7F",
    "#332288",
    "#999933",
    "#000000",
    "#882255",
)


def _labels(values: Iterable[Any]) -> list[str]:
    return [escape(str(value), quote=False) for value in values]


def _figure(
    traces: Sequence[Any], x: dict[str, Any], y: dict[str, Any], height: int = 360, width: int = 340
) -> go.Figure:
    axis = {"automargin": True, "gridcolor": "#e8ecf1", "zerolinecolor": "#8a94a3"}
    layout = {
        "template": "none",
        "height": height,
        "meta": {"min_width": width},  # on a narrower screen the chart scrolls
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1c2430"},
        "colorway": COLOURS,
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "x": 0},
        "xaxis": axis | x,
        "yaxis": axis | y,
    }
    return go.Figure(list(traces), layout)


def _title(text: str) -> dict[str, Any]:
    return {"title": {"text": text, "standoff": 8}}


def _series(
    table: pd.DataFrame, values: str | dict[str, str], by: str | None
) -> Iterator[tuple[pd.DataFrame, str, dict[str, Any]]]:
    """A series for each value of `by`, or for each column named in `values`."""
    if isinstance(values, dict):
        found = [(name, table, column) for column, name in values.items()]
    else:
        found = [
            (str(name), group, values)
            for name, group in (table.groupby(by, sort=False) if by else [("", table)])
        ]
    for name, group, column in found:
        yield group, column, {"name": _labels([name])[0], "showlegend": bool(name)}


def _errors(table: pd.DataFrame, column: str, **style: Any) -> dict[str, Any] | None:
    if f"{column}_low" not in table:
        return None
    above, below = table[f"{column}_high"] - table[column], table[column] - table[f"{column}_low"]
    return {"array": above.tolist(), "arrayminus": below.tolist(), "thickness": 1, "width": 2, **style}


def bars(
    table: pd.DataFrame,
    labels: str,
    values: str | dict[str, str],
    title: str,
    by: str | None = None,
    form: str = "",
) -> go.Figure:
    """Horizontal bars with their intervals, so that long labels stay readable on a phone."""
    traces = [
        go.Bar(
            y=_labels(group[labels]),
            x=group[column].tolist(),
            error_x=_errors(group, column, color="#1c2430"),
            orientation="h",
            **style,
        )
        for group, column, style in _series(table, values, by)
    ]
    height = 110 + table[labels].nunique() * (12 + 12 * len(traces))
    rows = {"type": "category", "autorange": "reversed", "dtick": 1, "showgrid": False, "ticksuffix": " "}
    return _figure(traces, _title(title) | {"tickformat": form, "showgrid": True}, rows, height)


def lines(
    table: pd.DataFrame, x: str, values: str | dict[str, str], titles: tuple[str, str], by: str | None = None
) -> go.Figure:
    traces = [
        go.Scatter(
            x=group[x].tolist(),
            y=group[column].tolist(),
            error_y=_errors(group, column),
            mode="lines+markers",
            **style,
        )
        for group, column, style in _series(table, values, by)
    ]
    ticks = {"tickvals": sorted(set(table[x]))} if table[x].nunique() <= 16 else {}
    return _figure(traces, _title(titles[0]) | ticks | {"zeroline": False}, _title(titles[1]))


def trend(
    table: pd.DataFrame, labels: str, values: str, title: str, by: str | None = None, form: str = ""
) -> go.Figure:
    """Lines over named steps, evenly spaced in the table's order."""
    figure = lines(table.assign(**{labels: _labels(table[labels])}), labels, values, ("", title), by)
    steps = {"type": "category", "categoryarray": _labels(table[labels].unique()), "tickvals": None}
    return figure.update_xaxes(steps).update_yaxes(tickformat=form)


def points(
    table: pd.DataFrame,
    x: str,
    y: str,
    labels: str,
    titles: tuple[str, str],
    by: str | None = None,
    mode: str = "markers",
) -> go.Figure:
    traces = [
        go.Scatter(
            x=group[x].tolist(),
            y=group[y].tolist(),
            text=_labels(group[labels]),
            mode=mode,
            textposition="top right",
            cliponaxis=False,
            marker={"size": 8},
            **style,
        )
        for group, _, style in _series(table, y, by)
    ]
    return _figure(traces, _title(titles[0]), _title(titles[1]))


def heatmap(grid: pd.DataFrame, titles: tuple[str, str], signed: bool = True, width: int = 340) -> go.Figure:
    scale = {"colorscale": "RdBu", "zmid": 0} if signed else {"colorscale": "Blues"}
    trace = go.Heatmap(
        z=grid.to_numpy().tolist(),
        x=_labels(grid.columns),
        y=_labels(grid.index),
        xgap=1,
        ygap=1,
        colorbar={"thickness": 12, "outlinewidth": 0},
        hovertemplate=f"{titles[1]} %{{y}}, {titles[0]} %{{x}}: %{{z:.3f}}<extra></extra>",
        **scale,
    )
    cells = {"type": "category", "showgrid": False, "zeroline": False}
    height = min(900, (220 if width > 340 else 130) + 18 * len(grid))
    return _figure(
        [trace],
        _title(titles[0]) | cells,
        _title(titles[1]) | cells | {"autorange": "reversed"},
        height,
        width,
    )


def head_map(table: pd.DataFrame, column: str, marked: Sequence[str] = (), signed: bool = True) -> go.Figure:
    """A value for each head, by layer, with a frame round the marked heads."""
    places = pd.DataFrame([Head.parse(head) for head in table["head"]], index=table.index)
    figure = heatmap(
        places.assign(value=table[column]).pivot(index="layer", columns="index", values="value"),
        ("head", "layer"),
        signed,
    )
    for layer, index in map(Head.parse, marked):
        row = sorted(set(places["layer"])).index(layer)
        figure.add_shape(
            type="rect",
            x0=index - 0.5,
            x1=index + 0.5,
            y0=row - 0.5,
            y1=row + 0.5,
            line={"color": "#E69F00", "width": 2.5},
        )
    return figure
