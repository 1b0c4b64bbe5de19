"""The part of the induction report that `--sae` adds."""

from typing import Any

import pandas as pd

from unecho.errors import some
from unecho.pages.charts import bars, heatmap
from unecho.pages.measures import estimates
from unecho.pages.page import Block, Chart, Section, Table, interval
from unecho.runs.folder import Run
from unecho.stats.intervals import Estimate
from unecho.studies.induction.features.responses import COMPARABLE, FEWEST_PAIRS, GENERAL, MIXED, RANKED
from unecho.studies.induction.statistics import NO_SHADOW

_IN_THE_MAP, _IN_EACH_CATEGORY = 6, 3


def feature_sections(run: Run) -> list[Section]:
    parts = {"autoencoder": _fit, "features": _responses, "feature_ablation": _ablation}
    return [draw(run) for table, draw in parts.items() if table in run]


def feature_headline(run: Run) -> dict[str, Any]:
    return {**estimates(run["autoencoder"].iloc[0], "unexplained"), "features": _groups(run)}


def feature_verdict(run: Run) -> list[str]:
    fit = run["autoencoder"].iloc[0]
    verdict = [
        f"The autoencoder has {fit['features']:,} features at {fit['hook']}. On ordinary text it leaves "
        f"{interval(Estimate.read(fit, 'unexplained'), '.0%')} of the variance unexplained, and its "
        f"reconstruction takes the model's loss from {fit['loss']:.2f} to {fit['reconstructed_loss']:.2f}."
    ]
    if "features" in run:
        verdict += [_found(run), *_left_out(run)]
    if "feature_ablation" in run:
        verdict += [_effect(*each) for each in run["feature_ablation"].groupby("group", sort=False)]
    return verdict


def _groups(run: Run) -> dict[str, list[int]]:
    if "features" not in run:
        return {}
    return {
        str(group): own.tolist() for group, own in run["features"].groupby("group", sort=False)["feature"]
    }


def _found(run: Run) -> str:
    groups = _groups(run)
    if not groups:
        return "No feature clearly responds more to a repeat than to its control."
    counts = [
        f"{len(members)} {group}" + f" ({some(members, 3)})" * bool(members and group != MIXED)
        for group, members in {GENERAL: groups.get(GENERAL, []), **groups}.items()
    ]
    return f"Features that respond more to a repeat than to its control: {'; '.join(counts)}."


def _left_out(run: Run) -> list[str]:
    used = {*run["reconstruction"]["category"], NO_SHADOW}
    missing = [category for category in run["prompts"]["category"].unique() if category not in used]
    reason = f"No features were sought in {some(missing)}, for want of {FEWEST_PAIRS} repeats with controls."
    return [reason] if missing else []


def _effect(group: object, rows: pd.DataFrame) -> str:
    """Clear only where the change and its excess over the controls' both are."""
    moved = {
        "weakens": rows[(rows["change_high"] < 0) & (rows["beyond_control_high"] < 0)],
        "strengthens": rows[(rows["change_low"] > 0) & (rows["beyond_control_low"] > 0)],
    }
    clauses = [f"{verb} the prediction in {_changes(own)}" for verb, own in moved.items() if len(own)]
    outcome = " and ".join(clauses) or "has no clear effect"
    return f'Beyond what as many equally active features do, ablating the group "{group}" {outcome}.'


def _changes(rows: pd.DataFrame) -> str:
    return some(f"{each.category} ({each.change:+.2f})" for each in rows.itertuples())


def _fit(run: Run) -> Section:
    fit = run["autoencoder"]
    described = ["name", "library", "trained_on", "hook", "architecture", "features", "centred"]
    blocks: list[Block] = [
        "A sparse autoencoder writes the model's state at each token as a sum of a few features. What it "
        "leaves unexplained is its squared error over the states' variance, and no feature can speak for "
        "that part. The loss is the model's, in nats a token, before and after the reconstruction takes the "
        "state's place. Active is the number of features on a token.",
        Table.of("The autoencoder", fit[described]),
        Table.of("On ordinary text", fit.drop(columns=described)),
    ]
    if "reconstruction" in run:
        blocks.append(Table.of("At the repeated word and its stand-in", run["reconstruction"]))
    return Section("The sparse autoencoder", blocks)


def _responses(run: Run) -> Section:
    features, responses = run["features"], run["feature_responses"]
    groups = features.set_index("feature")["group"]
    best = responses[responses["rank"] <= _IN_EACH_CATEGORY]
    blocks: list[Block] = [
        "A feature's response is its activation on the repeated word, less that on the control's stand-in. "
        "A general feature responds in every kind of text, and in none by under "
        f"{COMPARABLE:.0%} of its strongest. A feature of one kind only is clearly below that share in all "
        "the others. The rest are mixed. Half of the pairs choose, rank and group the features, and the "
        "figures here are from the other half.",
        *(_leaders(run) if len(features) else []),
        Table.of(
            "The strongest in each category",
            best.assign(group=best["feature"].map(lambda feature: groups.get(feature, ""))),
            ("category", "rank", "feature", "group", "response", "active_on_repeats", "active_on_controls"),
        ),
    ]
    return Section("Which features respond to a repeat?", blocks)


def _leaders(run: Run) -> list[Block]:
    features = run["features"]
    drawn = features[features["rank"] <= _IN_THE_MAP]
    responses = run["feature_responses"]
    grid = responses.pivot(index="feature", columns="category", values="response")
    grid = grid.loc[drawn["feature"], responses["category"].unique()]
    grid.index = [f"{each.feature} ({each.group})" for each in drawn.itertuples()]
    listed = features[features["rank"] <= RANKED]
    for kind, own in run["feature_kinds"].groupby("kind", sort=False):
        columns = Estimate.read(own.set_index("feature"), "response").columns(f"in {kind}")
        listed = listed.join(pd.DataFrame(columns), on="feature")
    return [
        Chart(
            "features",
            "Responses of each group's strongest",
            heatmap(grid, ("category", "feature"), width=560),
        ),
        Table.of(f"Responses by kind of text, for up to {RANKED} features of each group", listed),
    ]


def _ablation(run: Run) -> Section:
    table = run["feature_ablation"]
    figure = bars(table, "category", "change", "change in margin or log-probability", by="group")
    return Section(
        "Does the prediction need them?",
        [
            "A group's features are subtracted from the state at every token but the first, and the rest of "
            "the state stays. The control subtracts as many features that do not respond, each about as "
            "active as a member on those prompts. A margin is the right answer's logit less a wrong one's; "
            "a log-probability is that of the token which followed the word the first time. Removed is the "
            "summed activation that an average token loses.",
            Chart("feature-ablation", "Ablating each group", figure),
            Table.of("Each group beside its control", table.drop(columns=["prompts", "features"])),
        ],
    )
