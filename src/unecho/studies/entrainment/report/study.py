"""The report of `study`: a section for each analysis that the data supported."""

import pandas as pd

from unecho.pages.charts import bars, head_map, heatmap, lines
from unecho.pages.measures import AS_ORIGINAL, claims_sentence, comparison_table
from unecho.pages.page import Block, Chart, Page, Section, Table, interval
from unecho.runs.folder import Run
from unecho.stats.intervals import Estimate
from unecho.studies.entrainment.report.audit import (
    RECOVERY_COLUMNS,
    audit_headline,
    audit_sections,
    audit_verdict,
    has_one_token_answers,
)
from unecho.studies.entrainment.report.seeds import claims_of_one_seed, one_seed_verdict
from unecho.studies.entrainment.stats.claims import with_caveats


def study_page(run: Run) -> Page:
    *audited, data = audit_sections(run)
    analyses = {
        "transfer": _transfer,
        "transfer_tests": _significance,
        "circuits": _circuits,
        "overlaps": _rediscovery,
        "regression": _additivity,
        "outside": _outside,
        "probes": _probes,
        "replacement": _replacement,
        "templates": _templates,
        "seed_tests": _seeds,
        "contexts": _contexts,
    }
    sections = [draw(run) for table, draw in analyses.items() if table in run]
    claims = run["claims"]
    verdict = [
        claims_sentence(claims, "paper's"),
        *one_seed_verdict(claims),
        *_transfer_verdict(run),
        *audit_verdict(run),
    ]
    headline = audit_headline(run) | {
        "claims": claims.set_index("claim")["verdict"].to_dict(),
        "claims_of_one_seed": claims_of_one_seed(claims),
    }
    sections = [_claims(run), *audited, *sections, data]
    return Page("Entrainment study", run.record.model.name, verdict, sections, headline=headline)


def _transfer_verdict(run: Run) -> list[str]:
    if "conditions" not in run:
        return []
    means = [
        f"{each['condition']} {interval(Estimate.read(each, 'recovery'))}"
        for each in run["conditions"].to_dict("records")
    ]
    return [f"Recovery from one relation's heads: {'; '.join(means)}."]


def _claims(run: Run) -> Section:
    return Section(
        "The paper's claims",
        [
            "Claims of Zheng and Shi (2026), with their figure for Llama-3.1-8B. A claim holds when our "
            "whole 95% interval lies in the range that it needs, and does not hold when none of the "
            "interval does. The intervals cover the choice of facts, but not the randomness of the searches. "
            'That matters most where one searched set is compared with another, which is marked "one seed".',
            Table.of("Claims and verdicts", with_caveats(run["claims"]).rename(columns={"source": "paper"})),
        ],
    )


def _transfer(run: Run) -> Section:
    cells, order = run["transfer"], run["transfer"]["source"].unique()
    blocks: list[Block] = ["Heads searched on one relation (the source) are ablated on another (the target)."]
    for column, caption in {
        "centered_recovery": "Recovery less the target's mean",
        "recovery": "Recovery",
        "delta": "Gain in margin",
    }.items():
        grid = cells.pivot(index="source", columns="target", values=column).loc[order, order]
        blocks.append(Chart(f"transfer-{column}", caption, heatmap(grid, ("target", "source"), width=620)))
    controls = run["transfer_controls"]
    return Section(
        "Transfer",
        [
            *blocks,
            Chart(
                "conditions",
                "Centred recovery by relatedness",
                bars(run["conditions"], "condition", "centered_recovery", "centred recovery"),
            ),
            Table.of("Means of cells; intervals resample sources and targets", run["conditions"]),
            Chart(
                "controls",
                "Searched and random heads, on a sample of the attacks",
                bars(controls, "condition", "recovery", "recovery", by="circuit"),
            ),
            Table.of("Random controls", controls, ("circuit", "condition", "recovery", "delta")),
        ],
    )


def _significance(run: Run) -> Section:
    tests = run["transfer_tests"]
    return Section(
        "Is the family advantage real?",
        [
            "The advantage is same-family less different-family centred recovery. All p-values are "
            "two-sided. The Welch test treats cells as independent, which they are not; the other two do "
            "not assume it.",
            Chart(
                "thresholds",
                "The advantage at each threshold",
                lines(tests, "threshold", "advantage", ("smallest valid drop", "advantage")),
            ),
            Table.of("Three tests", tests.drop(columns=["main", "same_subtype"])),
        ],
    )


def _circuits(run: Run) -> Section:
    circuits = run["circuits"]
    scoped = circuits[circuits["circuit"].isin(["global", "family", "family-residual", "subtype"])]
    return Section(
        "Global, family and subtype circuits",
        [
            "A family residual is the family's ranking without the global heads. The mix takes half of its "
            "heads from the global ranking, and a quarter each from the family's and the subtype's.",
            Chart(
                "circuits", "Recovery by family", bars(scoped, "family", "recovery", "recovery", by="circuit")
            ),
            Table.of(
                "Every circuit of K heads",
                circuits.query("family == 'Total'"),
                ("circuit", *RECOVERY_COLUMNS[1:]),
            ),
            comparison_table(
                "Costs: each circuit on its own relations, and on a sample of the text", run["circuit_costs"]
            ),
        ],
    )


def _rediscovery(run: Run) -> Section:
    found, overlaps = run["rediscovery"], run["overlaps"]
    shared = found[found["is_global"]]
    return Section(
        "Do narrow searches find the global heads?",
        [
            f"{(shared['searches'] > 0).sum()} of the {len(shared)} global heads are in at least one "
            f"subtype's top K. Two sets drawn at random would share {overlaps['expected'].iloc[0]:.2f} "
            "heads.",
            Chart(
                "overlaps",
                "Heads shared with the global circuit",
                bars(
                    overlaps.assign(search=overlaps["scope"] + ": " + overlaps["name"]),
                    "search",
                    "overlap",
                    "heads",
                ),
            ),
            Chart(
                "rediscovery",
                "Subtype searches that choose each head; global heads are framed",
                head_map(found, "searches", shared["head"].tolist(), signed=False),
            ),
            Chart(
                "budgets",
                "Recovery at each budget",
                lines(run["budgets"], "k", "recovery", ("heads ablated", "recovery"), by="circuit"),
            ),
            Table.of("Head sets by budget", run["budgets"], ("circuit", "k", *RECOVERY_COLUMNS[1:4])),
        ],
    )


def _additivity(run: Run) -> Section:
    cells, terms = (
        run["combinations"],
        run["regression"].query("model == 'additive'").set_index("term")["value"],
    )
    means = cells.groupby(["G", "F", "S"], as_index=False)["delta"].mean()
    means["heads"] = [
        "+".join(name for name in "GFS" if each[name]) or "none" for each in means.to_dict("records")
    ]
    means["additive"] = terms["Intercept"] + means[["G", "F", "S"]] @ terms[["G", "F", "S"]]
    return Section(
        "Do the components add up?",
        [
            "G, F and S are the disjoint global, family and subtype parts of the mix. Intervals resample "
            "relations.",
            Chart(
                "additivity",
                "All eight combinations",
                bars(
                    means,
                    "heads",
                    {"delta": "measured", "additive": "additive model"},
                    "gain in margin (logits)",
                ),
            ),
            Table.of("Regressions on the gain in margin", run["regression"]),
        ],
    )


def _outside(run: Run) -> Section:
    table = run["outside"].replace(AS_ORIGINAL)
    return Section(
        "Clean completion on other relations",
        [
            "No context, and relations that no search saw. Family and subtype figures average their "
            "circuits.",
            Chart(
                "outside",
                "Top-3 accuracy",
                bars(
                    table.query("measure == 'top-3'"), "relation", "value", "accuracy", by="edit", form=".0%"
                ),
            ),
            comparison_table("All outside relations", run["outside"].query("relation == 'Total'")),
            Table.of(
                "Facts, and those with a usable answer; a searched relation is left out",
                run["outside_relations"],
            ),
        ],
    )


def _probes(run: Run) -> Section:
    shots = run["probe_shots"].query("measure == 'top-1'").replace(AS_ORIGINAL)
    labelled = shots.assign(task=shots["probe"] + ", " + shots["shots"].astype(str) + "-shot")
    return Section(
        "Use of context",
        [
            Chart(
                "probes",
                "Top-1 accuracy on few-shot tasks",
                bars(labelled, "task", "value", "accuracy", by="edit", form=".0%"),
            ),
            comparison_table("All probes", run["probes"].query("probe == 'Total'")),
        ],
    )


def _replacement(run: Run) -> Section:
    table, one_token = run["replacement"], has_one_token_answers(run)
    score = "logit" if one_token else "log-probability"
    note = (
        "Logits are raw, so a change includes any shift that all tokens share."
        if one_token
        else "Each token of a longer answer has its own answer position, and their changes are summed."
    )
    logits = bars(
        table.query("method == 'replacement'"),
        "circuit",
        {"gold_change": "gold", "distractor_change": "distractor"},
        f"change in {score}",
    )
    return Section(
        "Replacing instead of zeroing",
        [
            "At the answer position, the heads get their output on the clean prompt (replacement) or its "
            f"mean over the clean prompts. Zero ablation acts at every position. {note}",
            Chart(
                "replacement",
                "Pooled recovery",
                bars(table, "circuit", "pooled_recovery", "pooled recovery", by="method"),
            ),
            Chart("replacement-logits", f"What replacement does to each {score}", logits),
            Table.of(
                "A sample of attacks, balanced by family",
                table,
                ("circuit", "method", "cases", "pooled_recovery", "gold_change", "distractor_change"),
            ),
        ],
    )


def _templates(run: Run) -> Section:
    figure = bars(run["templates"], "family", "recovery", "recovery", by="template")
    return Section(
        "Another template",
        [
            Chart(
                "templates", "Each relation's heads, on the template of their search and on the other", figure
            )
        ],
    )


def _seeds(run: Run) -> Section:
    tests: pd.DataFrame = run["seed_tests"]
    series = {name: name.replace("_", "-") for name in ("same_subtype", "same_family", "different_family")}
    return Section(
        "Other seeds",
        [
            Chart(
                "seeds",
                "A small transfer matrix, searched anew",
                bars(tests, "seed", series, "centred recovery"),
            ),
            Table.of("By seed", tests),
        ],
    )


def _contexts(run: Run) -> Section:
    table, series = run["contexts"], {"drop": "original", "remaining_drop": "global heads ablated"}
    several = table["kind"] == "several facts"
    blocks: list[Block] = [
        "Every context holds the distractor's answer. The counterfactual one states it about the queried "
        "subject. Attacks are not filtered.",
        Chart(
            "contexts", "The drop by kind of context", bars(table[~several], "kind", series, "drop (logits)")
        ),
    ]
    if several.any():
        figure = lines(table[several], "distractors", series, ("facts in the context", "drop (logits)"))
        blocks.append(
            Chart("distractors", "The drop against the first distractor, as more facts follow it", figure)
        )
    return Section("Other contexts", [*blocks, Table.of("All contexts", table)])
