"""What a comparison takes from a run. The tables that the run holds decide, whichever command made it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from unecho.pages.measures import NAMES, row
from unecho.runs.folder import Run
from unecho.stats.comparison import BASELINE
from unecho.stats.intervals import Estimate, is_clear_of_zero

_NEGLIGIBLE_RECOVERY = 0.01
_FOUND = "circuit == 'global'"
_RANDOM_TOKENS = "category == 'random-tokens' and not control"
KEYS = (
    "family",
    "circuit",
    "condition",
    "others",
    "measure",
    "edit",
    "strength",
    "k",
    "category",
    "role",
    "layer",
    "group",
)
"""The columns that say what a row is about, in any topic."""


class Plot(NamedTuple):
    """One column of a topic's table, from run to run."""

    name: str
    title: str
    column: str
    by: str | None = None
    """The column that tells its series apart."""
    where: str | None = None
    form: str = ".2f"
    along: str | None = None
    """Makes it a curve over this column, with a line for each run."""
    in_verdict: bool = False


class Topic(NamedTuple):
    name: str
    title: str
    needs: str
    """A table of the run."""
    select: Callable[[Run], pd.DataFrame]
    plots: Sequence[Plot] = ()


def _estimates(*names: str) -> list[str]:
    return [name + part for name in names for part in ("", "_low", "_high")]


def _part(table: str, where: str | None, *columns: str) -> Callable[[Run], pd.DataFrame]:
    return lambda run: (run[table].query(where) if where else run[table])[list(columns)]


def _by_edit(table: str, *keys: str, where: str | None = None) -> Callable[[Run], pd.DataFrame]:
    """From a table of measures by edit, the form in which every study compares edits."""
    select = _part(table, where, *keys, "measure", "edit", *_estimates("value", "change"))
    return lambda run: select(run).replace({"measure": NAMES})


def _is(measure: str) -> str:
    return f"measure == {NAMES.get(measure, measure)!r}"


def _cost_plots(prefix: str, when: str, by: str | None = None) -> list[Plot]:
    forms = {"copies": ".1%", "clean_accuracy": ".1%", "helped_accuracy": ".1%", "perplexity": ".2f"}
    return [
        Plot(
            f"{prefix}-{measure.replace('_', '-')}",
            f"{NAMES[measure]} {when}",
            "value",
            by,
            _is(measure),
            form,
            in_verdict=measure == "copies",
        )
        for measure, form in forms.items()
    ]


def _replication(run: Run) -> pd.DataFrame:
    shared, overlaps = run["rediscovery"].query("is_global"), run["overlaps"]
    found: dict[str, Any] = {
        "global_heads_rediscovered": f"{(shared['searches'] > 0).sum()}/{len(shared)}",
        "expected_overlap": overlaps["expected"].iloc[0],
        "family_overlap": overlaps.query("scope == 'family'")["overlap"].mean(),
    }
    if "regression" in run:
        found |= {
            f"{model}_R2": row(run["regression"], model=model, term="R2")["value"]
            for model in ("additive", "interaction")
        }
        found["prediction_correlation"] = row(run["regression"], model="both")["value"]
    return pd.DataFrame([found])


def _transfer(run: Run) -> pd.DataFrame:
    table = run["conditions"][["condition", *_estimates("recovery")]]
    by_condition = table.set_index("condition").reindex(["different-family"])
    different = Estimate.read(by_condition.iloc[0], "recovery")
    usable = different.value > 0 and is_clear_of_zero(different, _NEGLIGIBLE_RECOVERY)
    return table.assign(relative=table["recovery"] / different.value if usable else float("nan"))


def _strengths(run: Run) -> pd.DataFrame:
    table = _by_edit("tradeoff")(run).replace({"edit": {BASELINE: "0"}})
    return table.rename(columns={"edit": "strength"}).astype({"strength": float}).sort_values("strength")


def _best_heads(scores: pd.DataFrame, column: str) -> pd.DataFrame:
    """Each category's head with the highest value."""
    best = scores.dropna(subset=column).groupby("category", sort=False)[column].idxmax()
    return scores.loc[best, ["category", "head", *_estimates(column)]]


def _head_roles(run: Run) -> pd.DataFrame:
    scores, roles = run["head_scores"].query(_RANDOM_TOKENS), []
    for role, column in {"induction": "induction", "previous-token": "previous"}.items():
        best = _best_heads(scores, column).set_axis(["role", "head", *_estimates("score")], axis=1)
        roles.append(best.assign(role=role))
    return pd.concat(roles)


def _feature_counts(run: Run) -> pd.DataFrame:
    counts = run["features"].groupby("group", sort=False).size()
    return pd.DataFrame({"features": {"general": 0} | counts.to_dict()}).reset_index(names="group")


_ENTRAINMENT = [
    Topic(
        "distraction",
        "What one irrelevant fact costs",
        "benchmark",
        _part("benchmark", None, "family", "attacks", *_estimates("drop", "valid")),
        [Plot("distraction", "Drop in margin", "drop", where="family == 'Total'", in_verdict=True)],
    ),
    Topic(
        "sweep",
        "Recovery on validation attacks, by the number of heads ablated",
        "sweep",
        _part("sweep", None, "k", "chosen", *_estimates("pooled_recovery", "remaining_drop", "clean_harm")),
        [Plot("sweep", "Pooled recovery", "pooled_recovery", along="k")],
    ),
    Topic(
        "recovery",
        "Recovery on valid test attacks",
        "recovery",
        _part(
            "recovery",
            "attacks == 'valid'",
            "circuit",
            *_estimates("recovery", "pooled_recovery", "remaining_drop"),
        ),
        [
            Plot("recovery", "Recovery", "recovery", "circuit"),
            Plot("pooled-recovery", "Pooled recovery", "pooled_recovery", where=_FOUND, in_verdict=True),
            Plot("remaining-drop", "Remaining drop", "remaining_drop", where=_FOUND, in_verdict=True),
        ],
    ),
    Topic("replication", "Rediscovery, overlap and additivity", "overlaps", _replication),
    Topic(
        "transfer",
        "Recovery by relatedness, and relative to different-family transfer",
        "conditions",
        _transfer,
        [Plot("transfer", "Recovery", "recovery", "condition")],
    ),
]
_EDITS = [
    Topic(
        "unedited",
        "The models before any edit",
        "costs",
        lambda run: _by_edit("costs", where=f"edit == {BASELINE!r}")(run)[["measure", *_estimates("value")]],
        _cost_plots("unedited", "before any edit"),
    ),
    Topic(
        "costs",
        "What each edit changes",
        "costs",
        _by_edit("costs", where=f"edit != {BASELINE!r}"),
        _cost_plots("edited", "under the edit", "edit"),
    ),
    Topic(
        "tradeoff",
        "Repairs on validation data, by strength",
        "tradeoff",
        _strengths,
        [
            Plot("tradeoff-copies", "Copying", "value", None, _is("copies"), ".1%", "strength"),
            Plot("tradeoff-perplexity", "Perplexity", "value", None, _is("perplexity"), along="strength"),
        ],
    ),
]
_ANSWERS = [
    Topic(
        "noise",
        "What noise does to answers",
        "noise",
        _by_edit("noise"),
        [
            Plot(name.replace("_", "-"), title, "value", "edit", _is(name), ".1%", in_verdict=True)
            for name, title in {
                "without_noise": "Accuracy without noise",
                "with_noise": "Accuracy with noise",
                "lost": "Right answers lost to noise",
            }.items()
        ],
    ),
    Topic(
        "retrieval",
        "Answers by condition",
        "retrieval",
        _by_edit("retrieval", "condition"),
        [
            Plot(
                "conditions",
                "Accuracy before any edit",
                "value",
                "condition",
                f"{_is('accuracy')} and edit == {BASELINE!r}",
                ".1%",
            )
        ],
    ),
    Topic(
        "answer_loss",
        "Answer loss by the number of other passages",
        "retrieval_by_count",  # of format 1
        _by_edit("retrieval_by_count", "condition", "others", where="measure == 'answer_loss'"),
        [
            Plot(
                "answer-loss",
                "Answer loss",
                "value",
                "condition",
                f"edit == {BASELINE!r} and others == others.max()",
            )
        ],
    ),
]
_INDUCTION = [
    Topic(
        "roles",
        "The best heads on repeated random tokens",
        "head_scores",
        _head_roles,
        [Plot("roles", "Best head's score", "score", "role", in_verdict=True)],
    ),
    Topic(
        "induction",
        "The best induction head in each category",
        "head_scores",
        lambda run: _best_heads(run["head_scores"].query("not control"), "induction"),
        [Plot("induction", "Best induction score", "induction", "category")],
    ),
    Topic(
        "layers",
        "Induction on repeated random tokens, by layer",
        "layers",
        _part("layers", _RANDOM_TOKENS, "layer", "best_head", "mean"),
        [Plot("layers", "Best induction score", "best_head", along="layer")],
    ),
    Topic(
        "causes",
        "Patching the induction heads together",
        "causes",
        _part("causes", "heads == 'induction heads'", "category", *_estimates("effect"), "margin_change"),
        [Plot("causes", "Share of the prediction undone", "effect", "category")],
    ),
    Topic(
        "margins",
        "Margins on the patching pairs",
        "margins",
        lambda run: run["margins"],
        [Plot("margins", "Clean margin", "clean_margin", "category")],
    ),
    Topic(
        "direct",
        "The head with the strongest path to the logits",
        "direct",
        lambda run: _best_heads(run["direct"], "effect"),
        [Plot("direct", "Strongest direct effect", "effect", "category", in_verdict=True)],
    ),
    Topic(
        "autoencoder",
        "The sparse autoencoders",
        "autoencoder",
        _part("autoencoder", None, "name", "hook", "features", "active", *_estimates("unexplained")),
        [Plot("unexplained", "Variance unexplained", "unexplained", form=".1%", in_verdict=True)],
    ),
    Topic(
        "features",
        "Features that respond to a repeat",
        "features",
        _feature_counts,
        [Plot("features", "Features", "features", "group", form=".0f")],
    ),
    Topic(
        "feature_ablation",
        "Ablating each group of features",
        "feature_ablation",
        _part("feature_ablation", None, "category", "group", *_estimates("change", "beyond_control")),
        [
            Plot(
                "feature-ablation",
                "Change without general features",
                "change",
                "category",
                "group == 'general'",
            )
        ],
    ),
]
TOPICS = [*_ENTRAINMENT, *_EDITS, *_ANSWERS, *_INDUCTION]
