"""What a study's verdicts owe to its seed: a caveat on those of one seed, and one table for several."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from unecho.errors import some
from unecho.pages.measures import claims_sentence
from unecho.pages.page import Page, Section, Table
from unecho.runs.folder import Run
from unecho.runs.record import content_hash
from unecho.studies.entrainment.stats.claims import claims_over_seeds, with_caveats

OVER_SEEDS = "claims_over_seeds"
_ADVICE = "Before you rely on them, give --seed three times or more."


def claims_of_one_seed(claims: pd.DataFrame) -> list[str]:
    """The claims whose verdicts carry a caveat."""
    return with_caveats(claims).query("caveat != ''")["claim"].tolist()


def one_seed_verdict(claims: pd.DataFrame) -> list[str]:
    count = len(claims_of_one_seed(claims))
    warning = (
        f"{count} of the verdicts compare searched sets of heads from one seed, and another seed may change "
        f"them. {_ADVICE}"
    )
    return [warning] if count else []


def with_claims_over_seeds(page: Page, runs: Sequence[Run]) -> tuple[Page, dict[str, pd.DataFrame]]:
    """A comparison of runs, led by the claims of each study over its seeds."""
    by_model = _labelled(_seeds_of_each_study(runs))
    if all(len(own) < 2 for own in by_model.values()):
        caveat = (
            f"Each study has one seed, and another may change verdicts that compare searched sets. {_ADVICE}"
        )
        return replace(page, verdict=page.verdict + [caveat] * bool(by_model)), {}
    pooled = {model: claims_over_seeds([run["claims"] for run in own]) for model, own in by_model.items()}
    verdict = [line for model, claims in pooled.items() for line in _verdict(model, by_model[model], claims)]
    headline = {model: claims.set_index("claim")["verdict"].to_dict() for model, claims in pooled.items()}
    page = replace(
        page,
        verdict=verdict + page.verdict,
        sections=[_section(pooled), *page.sections],
        headline={OVER_SEEDS: headline} | page.headline,
    )
    table = pd.concat(pooled, names=["model"]).reset_index("model").reset_index(drop=True)
    return page, {OVER_SEEDS: table}


def _seeds_of_each_study(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs are pooled only if nothing but their seed differs. A seed that is given twice counts once."""
    studies: dict[str, dict[int, Run]] = defaultdict(dict)
    for run in (run for run in runs if run.record.command == "study" and "claims" in run):
        record, model = run.record, run.record.model
        identity = [
            model.fingerprint,
            model.digests,
            model.dtype,
            record.data_hash,
            record.versions["unecho"],
        ]
        settings = sorted((record.settings | {"seed": None}).items())
        studies[content_hash([identity, settings])].setdefault(record.settings["seed"], run)
    return [list(seeds.values()) for seeds in studies.values()]


def _labelled(studies: Sequence[list[Run]]) -> dict[str, list[Run]]:
    """By the model's name. Where two studies have the same, by their number and folder."""
    labels = [first.record.model.name for first, *_ in studies]
    if len(set(labels)) < len(labels):
        folders = [re.sub(r"-seed\d+$", "", first.folder.resolve().name) for first, *_ in studies]
        labels = [f"{number}. {folder}" for number, folder in enumerate(folders, 1)]
    return dict(zip(labels, studies, strict=True))


def _verdict(model: str, runs: Sequence[Run], claims: pd.DataFrame) -> list[str]:
    seeds = some(run.record.settings["seed"] for run in runs)
    summary = f"{model}, over the seeds {seeds}. " + claims_sentence(claims, "paper's")
    if len(runs) == 2:
        summary += " Two seeds say little about their spread, so the intervals are wide: add a third."
    unsettled = claims.query("verdict == 'inconclusive' and seeds_holding > 0")["claim"].map('"{}"'.format)
    doubts = f"These hold for at least one seed alone, but are inconclusive over all: {some(unsettled, 4)}."
    return [summary, doubts] if len(unsettled) else [summary]


def _section(pooled: dict[str, pd.DataFrame]) -> Section:
    return Section(
        "The paper's claims over seeds",
        [
            'A seed decides the split of the facts, the searches and the random controls. "Ours" is the mean '
            "over the seeds that could test a claim, or the least for the claim about every seed. Its 95% "
            "interval covers both the choice of facts and the choice of seed. The spread is the standard "
            "deviation between seeds, and the last column counts those for which the claim holds alone. The "
            "sections below give each seed's own figures, whose intervals cover the facts alone.",
            *(
                Table.of(model, claims.rename(columns={"source": "paper"}))
                for model, claims in pooled.items()
            ),
        ],
    )
