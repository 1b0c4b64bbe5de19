"""The report of a repair of answers: that of `retrieval`, before and after, with what the repair cost."""

from unecho.pages.measures import AS_ORIGINAL, NAMES, comparison_headline, comparison_table, movement, row
from unecho.pages.page import Page, Section, Table
from unecho.runs.folder import Run
from unecho.stats.comparison import BASELINE
from unecho.studies.repair.answers.budget import GOAL, MOST_LENGTH_CHANGE
from unecho.studies.repair.budget import chosen_strength
from unecho.studies.retrieval.cells import cell_numbers
from unecho.studies.retrieval.report import retrieval_page


def answers_page(run: Run) -> Page:
    name, notes = run.record.model.name, run["notes"]["note"].tolist()
    if "answers" not in run:
        verdict = ["No repair clearly helped within the budget, so no adapter or checkpoint was written."]
        verdict += [
            f"Strength {each.strength:g} fails on {_named(each.fails_on)}."
            for each in run["strengths"].itertuples()
        ]
        return Page("Repair", name, verdict + notes, [_choice(run)], headline={"strength": None})
    compared = retrieval_page(run)
    headline = {
        "strength": chosen_strength(run),
        "costs": comparison_headline(run["costs"]),
        **compared.headline,
    }
    sections = [*compared.sections, _chat(run), _choice(run)]
    return Page("Repair", name, _verdict(run) + compared.verdict + notes, sections, headline=headline)


def _named(measures: str) -> str:
    return ", ".join(
        "a clear gain with noise" if name == GOAL else NAMES[name].lower()
        for name in measures.split(", ")
        if name
    )


def _verdict(run: Run) -> list[str]:
    noise, costs, answers = run["noise"], run["costs"], run["answers"]
    verdict = [f"The repair met its budget on held-out questions at strength {chosen_strength(run):g}."]
    if len(noise):
        noisy, clean = (movement(noise, name, "repair") for name in ("with_noise", "without_noise"))
        verdict.append(
            f"On {row(noise, measure='with_noise')['units']:,} further questions, accuracy with noise "
            f"{noisy}, and without noise it {clean}."
        )
    lengths = answers["reply_ids"].map(cell_numbers).map(len).groupby(answers["edit"]).mean()
    drift = row(costs, measure="chat_drift", edit="repair")["value"]
    return [
        *verdict,
        f"A reply has {lengths['repair']:.0f} tokens on average, and had {lengths[BASELINE]:.0f}. Ordinary "
        f"chat drifts by {drift:.3f} nats a token, and perplexity {movement(costs, 'perplexity', 'repair')}.",
    ]


def _chat(run: Run) -> Section:
    replies = run["chat"].replace(AS_ORIGINAL)
    wide = replies.pivot(index="request", columns="edit", values="reply")[replies["edit"].unique()]
    return Section(
        "Ordinary chat",
        [
            "Drift is the KL divergence from the original's predictions, per token of its replies.",
            comparison_table("Requests and text that the repair has not met", run["costs"]),
            Table.of("Greedy replies", wide.reset_index()),
        ],
    )


def _choice(run: Run) -> Section:
    settings, strengths = run.record.settings, run["strengths"]
    return Section(
        "The choice of strength",
        [
            "Strength scales the learned change, and the strongest that meets the budget is chosen. Accuracy "
            "with noise must rise, by a change whose interval excludes zero. No accuracy may fall by more "
            f"than {100 * settings['max_accuracy_fall']:g} in 100, chat may drift by "
            f"{settings['max_drift']:g} nats a token, perplexity may rise by "
            f"{settings['max_perplexity_rise']:.1%}, and a reply's length may change by "
            f"{MOST_LENGTH_CHANGE:.0%}. The near misses are made by the rules that training used, so expect "
            "a smaller gain on those that people write.",
            comparison_table("Held-out data, by strength", run["tradeoff"]),
            Table.of("The choice", strengths.assign(fails_on=strengths["fails_on"].map(_named))),
        ],
    )
