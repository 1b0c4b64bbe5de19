"""The report of `induction`, as an article."""

from typing import Any

import pandas as pd

from unecho.errors import some
from unecho.pages.charts import bars, head_map, lines, points
from unecho.pages.measures import attention_view, claims_sentence, row
from unecho.pages.page import Block, Chart, Page, Section, Table, interval
from unecho.runs.folder import Run
from unecho.stats.intervals import Estimate
from unecho.studies.induction.report.features import feature_headline, feature_sections, feature_verdict
from unecho.studies.induction.report.patch import EFFECT, NO_GAP, effect_maps, pair_blocks
from unecho.studies.induction.statistics import NO_SHADOW, RANDOM


def induction_page(run: Run) -> Page:
    parts = {"prompts": _categories, "head_scores": _scores, "layers": _layers, "attention": _attention}
    parts |= {"composition": _composition, "causes": _causes, "link": _link, "claims": _claims}
    sections = [draw(run) for table, draw in parts.items() if table in run]
    verdict, headline = _summary(run), _headline(run)
    if "autoencoder" in run:
        verdict += feature_verdict(run)
        sections += feature_sections(run)
        headline |= feature_headline(run)
    return Page("Induction study", run.record.model.name, verdict, sections, headline=headline)


def _headline(run: Run) -> dict[str, Any]:
    heads, scores = _heads(run, "induction"), _labelled(run["head_scores"])
    means = scores[scores["head"].isin(heads)].groupby("category", sort=False)["induction"].mean()
    return {"heads": heads, "mean_scores": means.to_dict()}


def _heads(run: Run, role: str) -> list[str]:
    return run["roles"].query("role == @role")["head"].tolist()


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    suffix = (table["control"] & (table["category"] != NO_SHADOW)).map({True: " (control)", False: ""})
    return table.assign(category=table["category"] + suffix)


def _main(table: pd.DataFrame) -> pd.DataFrame:
    """Repeats, and the controls that are a category of their own."""
    return table[~table["control"] | ~table["category"].isin(table.loc[~table["control"], "category"])]


def _summary(run: Run) -> list[str]:
    heads, scores = _heads(run, "induction"), run["head_scores"]
    best = Estimate.read(row(scores, category=RANDOM, control=False, head=heads[0]), "induction")
    means = (
        scores[scores["head"].isin(heads) & (scores["category"] != RANDOM)]
        .groupby(["control", "category"])["induction"]
        .mean()
    )
    summary = [
        f"On repeated random tokens the strongest induction heads are {some(heads)}; {heads[0]} scores "
        f"{interval(best)}."
    ]
    for control, found in means.groupby("control"):
        ranked = [
            f"{category} {score:.2f}" for (_, category), score in found.sort_values(ascending=False).items()
        ]
        summary.append(
            f"Without a repeat, their mean score is at most {found.max():.2f}."
            if control
            else f"Their mean score on text: {some(ranked, 10)}."
        )
    if "causes" in run:
        effects = run["causes"].query("heads == 'induction heads'")
        shares = [f"{each['category']} {_share(each)}" for each in effects.to_dict("records")]
        summary.append(f"Patching them together undoes this share of the prediction: {', '.join(shares)}.")
    if "link" in run:
        link = run["link"].iloc[0]
        summary.append(
            f"{link['overlap']} of the {link['k']} entrainment heads are among the {link['k']} best "
            f"induction heads, which is {'more' if link['overlap_p'] < 0.05 else 'not clearly more'} than "
            f"the {link['expected']:.1f} of chance (p = {link['overlap_p']:.2g})."
        )
    return summary + ([claims_sentence(run["claims"], "post's")] if "claims" in run else [])


def _share(effect: dict) -> str:
    if pd.isna(effect["effect"]):
        return f"n/a ({NO_GAP})"
    return f"{effect['effect']:.2f}" + " (not clearly above 0)" * (not effect["effect_low"] > 0)


def _categories(run: Run) -> Section:
    groups = _labelled(_main(run["prompts"])).groupby("category", sort=False, as_index=False)
    table = groups.agg(
        prompts=("text", "size"),
        example=("text", "first"),
        word=("word", "first"),
        same_token=("same_token", "mean"),
    )
    return Section(
        "The prompts",
        [
            "An induction head, on meeting a word again, looks at what followed it the first time. Each "
            "prompt repeats a word; in a control, another word stands in for the repeat. A word may be two "
            "different tokens in one prompt, with and without its space, so the last column gives the "
            "share in which the tokens match.",
            Table.of("Categories", table.assign(example=table["example"].str.slice(0, 300))),
        ],
    )


def _scores(run: Run) -> Section:
    scores = run["head_scores"]
    featured = list(dict.fromkeys(_heads(run, "post") + _heads(run, "induction")[:3]))
    own = scores[scores["head"].isin(featured)]
    return Section(
        "Induction scores",
        [
            "The score is the attention from the second occurrence to the token after the first. It is "
            "also given as a share of the same head's score on IOI and on repeated random tokens. Where "
            "the reference is not clearly above zero, the share is not given.",
            Chart(
                "scores",
                "Induction score by category",
                bars(_labelled(_main(own)), "category", "induction", "attention", by="head"),
            ),
            Table.of(
                "Scores, with controls",
                _labelled(own),
                ("category", "head", "induction", "of_ioi", "of_random"),
            ),
        ],
    )


def _layers(run: Run) -> Section:
    random = run["head_scores"].query("category == @RANDOM and not control")
    profile = lines(
        _labelled(_main(run["layers"])),
        "layer",
        "best_head",
        ("layer", "score of the layer's best head"),
        by="category",
    )
    roles = {"induction": "induction", "previous": "previous-token", "duplicate": "duplicate-token"}
    maps = [
        Chart(
            f"{role}-heads",
            f"{role.capitalize()} score on repeated random tokens",
            head_map(random, kind, _heads(run, role), signed=False),
        )
        for kind, role in roles.items()
    ]
    return Section(
        "Where the heads are",
        [Chart("layers", "The layer profile", profile.update_layout(height=480)), *maps],
    )


def _attention(run: Run) -> Section:
    blocks: list[Block] = [
        "Each text ends at the second occurrence, which is framed. Shading is its attention."
    ]
    for (prompt, head), rows in run["attention"].groupby(["prompt", "head"], sort=False):
        blocks.append(attention_view(f"{row(run['prompts'], prompt=prompt)['category']}: {head}", rows))
    return Section("Attention on the tokens", blocks)


def _composition(run: Run) -> Section:
    return Section(
        "Composition",
        [
            "From the weights alone: how much of a previous-token head's output an induction head reads. "
            "The usual account of induction predicts that it does so through its keys.",
            Table.of(
                "Composition scores; chance is that of random matrices",
                run["composition"].sort_values("key", ascending=False),
            ),
        ],
    )


def _causes(run: Run) -> Section:
    blocks: list[Block] = [f"Attention is not yet a cause. {EFFECT}", *pair_blocks(run)]
    blocks.append(
        Chart(
            "causes",
            "Patching the outputs of several heads together",
            bars(run["causes"], "category", "effect", "effect", by="heads"),
        )
    )
    for number, (category, effects) in enumerate(run["activations"].groupby("category", sort=False)):
        blocks += effect_maps(effects, f"patching-{number}", f"Patching each head's {{}}: {category}")
    return Section("Do they cause the prediction?", blocks)


def _link(run: Run) -> Section:
    heads = run["link_heads"].assign(
        group=lambda table: table["ablated"].map({True: "entrainment heads", False: "others"})
    )
    figure = points(heads, "rank", "induction", "head", ("entrainment rank", "induction score"), by="group")
    return Section(
        "Are entrainment heads induction heads?",
        [Chart("link", "Score against rank", figure), Table.of("Overlap and rank correlation", run["link"])],
    )


def _claims(run: Run) -> Section:
    heads = ", ".join(_heads(run, "post") or _heads(run, "induction"))
    return Section(
        "The post's claims",
        [
            f"Claims of CircuitScope Research (2025) about GPT-2, tested on {heads}. A stated score holds "
            "when our whole interval lies within 0.1 of it.",
            Table.of("Claims and verdicts", run["claims"].rename(columns={"source": "post"})),
        ],
    )
