"""The reports of `audit` and `search`, whose sections the study's report shares."""

from typing import Any

from unecho.errors import some
from unecho.pages.charts import bars, head_map, lines
from unecho.pages.measures import (
    comparison_chart,
    comparison_headline,
    comparison_table,
    estimates,
    movement,
    row,
    top_tokens_table,
)
from unecho.pages.page import Block, Chart, Page, Section, Table, interval
from unecho.runs.folder import Run
from unecho.stats.intervals import Estimate
from unecho.studies.entrainment.report.budgeted import budgeted_headline, budgeted_sections, budgeted_verdict
from unecho.studies.entrainment.stats.rankings import Rankings, chosen_heads

RECOVERY_COLUMNS = ("cases", "recovery", "pooled_recovery", "delta", "remaining_drop", "clean_harm")
_SCORES = {
    "logit": ("Mask logits", "A head's mask logit rises when ablating it restores the margin."),
    "worth": (
        "Worth in logits",
        "A head's worth is a cautious estimate of what ablating it, beside the other chosen heads, adds to "
        "the attacked and clean margins, less its cost on ordinary text. Negative worths are drawn as zero.",
    ),
}


def audit_page(run: Run) -> Page:
    return Page(
        "Entrainment audit",
        run.record.model.name,
        audit_verdict(run),
        audit_sections(run),
        headline=audit_headline(run),
    )


def audit_verdict(run: Run) -> list[str]:
    return [_distraction(run), *_gains(run), _costs(run), *budgeted_verdict(run), _data(run)]


def audit_sections(run: Run) -> list[Section]:
    first = [draw(run) for draw in (distraction_section, heads_section, sweep_section, gains_section)]
    return [*first, *budgeted_sections(run), examples_section(run), data_section(run)]


def audit_headline(run: Run) -> dict[str, Any]:
    total, found = (
        row(run["benchmark"], family="Total"),
        row(run["recovery"], circuit="global", attacks="valid"),
    )
    return {
        "heads": chosen_heads(run),
        **estimates(total, "drop", "valid"),
        **estimates(found, "pooled_recovery", "remaining_drop", "clean_harm"),
        "costs": comparison_headline(run["costs"]),
        **budgeted_headline(run),
    }


def search_page(run: Run) -> Page:
    chosen, scope = row(run["sweep"], chosen=True), run.record.settings["scope"]
    heads = {name: chosen_heads(run, scope, name) for name in Rankings(run["heads"]).names(scope)}
    found = [f"{name}: {some(members, 12)}." for name, members in heads.items()]
    outcome = (
        f"On validation attacks, ablating {chosen['k']} heads gives a pooled recovery of "
        f"{interval(Estimate.read(chosen, 'pooled_recovery'))} and leaves a drop of "
        f"{chosen['remaining_drop']:.2f}. Run an audit for test figures and costs."
    )
    sections = [draw(run) for draw in (heads_section, sweep_section, distraction_section, data_section)]
    headline = {"heads": heads, **estimates(chosen, "pooled_recovery", "remaining_drop", "clean_harm")}
    return Page(
        "Head search", run.record.model.name, [*found, outcome, _data(run)], sections, headline=headline
    )


def has_one_token_answers(run: Run) -> bool:
    return run.record.settings["one_token"]


def _distraction(run: Run) -> str:
    total = row(run["benchmark"], family="Total")
    drop = Estimate.read(total, "drop")
    finding = "echoes its context" if drop.low > 0 else "shows no clear echo overall"
    return (
        f"The model {finding}: one irrelevant fact costs the right answer {interval(drop)} logits of margin, "
        f"and {total['valid']:.0%} of {total['attacks']:,} test attacks are valid."
    )


def what_remains(drop: float, remaining: float) -> str:
    if remaining < 0:
        return (
            f"The edited model overshoots: those attacks raise its margin by {-remaining:.2f} logits, "
            f"where they lowered it by {drop:.2f}."
        )
    return (
        f"The edited model still drops by {remaining:.2f} logits on those attacks, against {drop:.2f} before."
    )


def _gains(run: Run) -> list[str]:
    heads, found = chosen_heads(run), row(run["recovery"], circuit="global", attacks="valid")
    pooled, draws = (
        Estimate.read(found, "pooled_recovery"),
        run["recovery_draws"].query("circuit != 'global'"),
    )
    controls = [
        row(run["recovery"], circuit=name)["pooled_recovery"] for name in ("random", "same-layer random")
    ]
    beats = pooled.low > draws["pooled_recovery"].max()
    return [
        f"Ablating {len(heads)} of its {run.record.model.head_count} heads ({some(heads, 5)}) gives a "
        f"pooled recovery of {interval(pooled)}, where 1 is the whole drop. "
        + what_remains(found["drop"], found["remaining_drop"]),
        f"That {'beats' if beats else 'does not clearly beat'} every one of {len(draws)} random sets of "
        f"heads: they average {controls[0]:.2f} from anywhere, and {controls[1]:.2f} from the same layers.",
    ]


def _costs(run: Run) -> str:
    copies, clean, helped, perplexity = (
        movement(run["costs"], measure, "global")
        for measure in ("copies", "clean_accuracy", "helped_accuracy", "perplexity")
    )
    return (
        f"Under the ablation, copying {copies}; clean accuracy {clean}; accuracy with helpful context "
        f"{helped}; perplexity {perplexity}."
    )


def _data(run: Run) -> str:
    relations = run["relations"]
    left_out = relations.loc[relations["left_out"] != "", "relation"].tolist()
    dropped, total = len(run["dropped_facts"]), relations["facts"].sum()
    reason = (
        "their answer is not one token"
        if has_one_token_answers(run)
        else "the tokenizer does not know their answer, or merges it into the query"
    )
    facts = (
        f"{dropped:,} of {total:,} facts were dropped, as {reason}."
        if dropped
        else f"All {total:,} facts have an answer that can be scored."
    )
    return f"{facts} Left out, with reasons in the report: {some(left_out)}." if left_out else facts


def distraction_section(run: Run) -> Section:
    figure = bars(
        run["distraction"].sort_values("drop", ascending=False), "relation", "drop", "drop in margin (logits)"
    )
    threshold = run.record.settings["threshold"]
    score = "logit" if has_one_token_answers(run) else "log-probability, summed over its tokens,"
    return Section(
        "Distraction by relation",
        [
            f"The margin is the gold answer's {score} less the distractor's. The drop is how much of it is "
            "lost when a true fact about another subject comes first. An attack is valid when the clean "
            f"prompt favours gold and the drop is at least {threshold}.",
            Chart("distraction", "Mean drop over all test attacks, valid or not", figure),
            Table.of(
                "Test attacks by family",
                run["benchmark"],
                ("family", "relations", "facts", "attacks", "valid_attacks", "valid", "valid_drop", "drop"),
            ),
        ],
    )


def heads_section(run: Run) -> Section:
    heads, score = run["heads"], "worth" if "worth" in run["heads"] else "logit"
    if score == "worth":  # a few very harmful heads would take up the whole scale
        heads = heads.assign(worth=heads["worth"].clip(lower=0))
    title, meaning = _SCORES[score]
    blocks: list[Block] = [f"{meaning} The chosen heads are framed."]
    shown = heads[heads["scope"] == heads["scope"].iloc[-1]]
    for number, ((scope, name), own) in enumerate(shown.groupby(["scope", "name"], sort=False)):
        chosen = chosen_heads(run, scope, name)
        figure = head_map(own, score, chosen, signed=False)
        blocks += [
            Chart(f"heads-{number}" if number else "heads", f"{title}: {name}", figure),
            f"Best first: {', '.join(chosen)}.",
        ]
    return Section("The heads", blocks)


def sweep_section(run: Run) -> Section:
    series = {"delta": "gain in attacked margin", "clean_harm": "fall in clean margin"}
    rule = "K is the count whose gain most exceeds any fall in the clean margin."
    if "merit" in run["sweep"]:
        series["merit"] = "merit"
        rule = (
            "Net gain is the gain in attacked margin less the fall in the clean one. Merit is its mean over "
            "these relations and built-in ones that the search did not see, less a charge for the rise in "
            "loss on ordinary text. The sweep goes on while merit rises, and K is the count with the most."
        )
    if run.record.settings["k"]:
        rule = "K was given."
    columns = ("k", "chosen", *RECOVERY_COLUMNS, "unseen_net_gain", "text_loss", "merit")
    return Section(
        "How many heads",
        [
            f"Measured on validation facts, which neither the search nor the test uses. {rule}",
            Chart("sweep", "The K sweep", lines(run["sweep"], "k", series, ("heads ablated", "logits"))),
            Table.of("Validation attacks", run["sweep"], columns),
        ],
    )


def gains_section(run: Run) -> Section:
    recovery = run["recovery"]
    figure = bars(
        recovery.query("attacks == 'valid'"),
        "circuit",
        {"pooled_recovery": "pooled", "recovery": "mean of ratios"},
        "recovery",
    )
    return Section(
        "Gains beside costs",
        [
            "Recovery is the gain in attacked margin over the original drop. It can pass 1 without a cure: "
            "a model may learn to shun any word in its context, useful or not. Read it with the remaining "
            "drop and the costs.",
            Chart("recovery", "Recovery on valid test attacks", figure),
            Table.of("Test attacks", recovery, ("circuit", "attacks", *RECOVERY_COLUMNS)),
            comparison_chart("costs", "Test facts with one distractor", run["costs"]),
            comparison_table("Values, and changes from the original", run["costs"]),
        ],
    )


def examples_section(run: Run) -> Section:
    blocks: list[Block] = [
        "Each family's attack at the upper quartile of drops, chosen without regard to the ablation."
    ]
    for number, tokens in run["examples"].groupby("case", sort=False):
        case = row(run["cases"], case=number)
        caption = (
            f"{case['context']} {case['query']} ...\nGold: {case['gold']}. Distractor: {case['distractor']}."
        )
        if shared := tokens.iloc[0].get("after"):
            caption += f" Both begin with {shared!r}, so these are the tokens after that."
        blocks.append(top_tokens_table(caption, tokens))
    return Section("Examples", blocks)


def data_section(run: Run) -> Section:
    columns = (
        "family",
        "relation",
        "facts",
        "usable",
        "valid_train",
        "valid_validation",
        "valid_test",
        "test",
        "left_out",
    )
    return Section("The data", [Table.of("Facts and attacks by relation", run["relations"], columns)])
