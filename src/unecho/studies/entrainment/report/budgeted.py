"""The parts of an audit's report that the budgeted search adds."""

from typing import Any

from unecho.pages.charts import bars
from unecho.pages.measures import estimates
from unecho.pages.page import Chart, Section, Table, interval
from unecho.runs.folder import Run
from unecho.stats.intervals import Estimate
from unecho.studies.entrainment.stats.rankings import Rankings, chosen_heads, chosen_k

_NET_GAIN = "gain in attacked margin less fall in clean margin"


def budgeted_verdict(run: Run) -> list[str]:
    return [_beside_the_paper(run), *_found_again(run)] if "methods" in run else []


def budgeted_sections(run: Run) -> list[Section]:
    return [_own_effects(run), _methods(run)] if "methods" in run else []


def budgeted_headline(run: Run) -> dict[str, Any]:
    if "methods" not in run:
        return {}
    ours = run["methods"].query("method == 'budget'").to_dict("records")
    return {"methods": {each["relations"]: estimates(each, "net_gain", "beyond_paper") for each in ours}}


def _beside_the_paper(run: Run) -> str:
    clauses = []
    for relations, both in run["methods"].groupby("relations", sort=False):
        ours, papers = (both.set_index("method").loc[method] for method in ("budget", "paper"))
        lead = interval(Estimate.read(ours, "beyond_paper"), "+.2f")
        clauses.append(
            f"{ours['net_gain']:.2f} against {papers['net_gain']:.2f} on {relations} relations, {lead}"
        )
    found = "; ".join(clauses)
    return f"Net gain in logits ({_NET_GAIN}), beside as many heads from the paper's search: {found}."


def _found_again(run: Run) -> list[str]:
    if "repeated_heads" not in run:
        return []
    heads, repeats = chosen_heads(run), run["repeated_heads"].groupby("seed")
    shared = " and ".join(str(len({*heads} & {*own["head"][: len(heads)]})) for _, own in repeats)
    return [f"Searching the same facts with other seeds finds {shared} of the {len(heads)} heads again."]


def _own_effects(run: Run) -> Section:
    table, repeats = run["own_effects"], run.record.settings["repeats"]
    again = f" Found again counts the searches, of {repeats} with other seeds, that chose it too." * bool(
        repeats
    )
    return Section(
        "Each head alone",
        [
            f"Each head is ablated alone, on {table['count'].iloc[0]} valid test attacks. Delta is the "
            "gain in attacked margin, and net gain is that less the harm to the clean margin. Heads "
            f"interact, so these need not add up to the effect of the set.{again}",
            Chart(
                "own-effects", "Net gain of each head", bars(table, "head", "net_gain", "net gain (logits)")
            ),
            Table.of("Best first", table.drop(columns="count")),
        ],
    )


def _methods(run: Run) -> Section:
    table, papers = run["methods"], Rankings(run["paper_heads"]).shared(chosen_k(run))
    columns = (
        "cases",
        "delta",
        "clean_harm",
        "net_gain",
        "beyond_paper",
        "pooled_recovery",
        "remaining_drop",
    )
    return Section(
        "Beside the paper's search",
        [
            f"The paper's search, on the same facts, puts these {len(papers)} heads first: "
            f"{', '.join(papers)}. Ours has {len({*papers} & {*chosen_heads(run)})} of them. Unseen "
            "relations are built-in ones that neither search trained on. Their validation facts helped to "
            "choose K, and these are their test facts.",
            Chart(
                "methods", "Net gain", bars(table, "relations", "net_gain", "net gain (logits)", by="method")
            ),
            Table.of("Valid test attacks", table, ("relations", "method", *columns)),
        ],
    )
