"""Other interventions than zeroing, and other contexts than one true parallel fact."""

from dataclasses import replace

import numpy as np
import pandas as pd

from unecho.data.facts import Fact
from unecho.data.probes import unrelated_sentence
from unecho.data.prompt import Prompt
from unecho.data.splits import stream
from unecho.edits.format import NO_EDIT, ablation
from unecho.engine.head_outputs import answer_outputs, replaced_logits
from unecho.engine.packing import Ask
from unecho.runs.graph import Tables, stage
from unecho.stats.intervals import facts_of, means_by
from unecho.studies.entrainment.attacks import Attack
from unecho.studies.entrainment.job import HEADS, Ablation, EntrainmentJob, case_table, cases_in
from unecho.studies.entrainment.stages.ablation import global_edits, random_controls
from unecho.studies.entrainment.stages.searching import in_scope
from unecho.studies.entrainment.stats.rankings import Rankings, chosen_k
from unecho.studies.entrainment.stats.recovery import summarise

REPLACEMENT_ATTACKS = 100
CONTEXT_ATTACKS = 10
DISTRACTOR_COUNTS = (1, 2, 4, 8, 16)


@stage("replacement", "Replacing head outputs with clean and mean ones", reads=HEADS, writes=["replacement"])
def replacement(job: EntrainmentJob, tables: Tables) -> Tables:
    rankings, k, tests = Rankings(tables["heads"]), chosen_k(tables), cases_in(tables, "test")
    each = max(1, REPLACEMENT_ATTACKS // tests["family"].nunique())
    cases = tests.sample(frac=1, random_state=job.seed % 2**32).groupby("family").head(each)
    frequent = rankings.by_frequency(k)
    circuits = {
        "global": rankings.shared(k),
        "frequency": frequent["frequency"][:k],
        "rare": frequent["rare"][:k],
    }
    circuits["same-layer random"] = list(random_controls(job, circuits["global"], cases)[1].heads)
    parts = []
    for (name, method), change in _answer_changes(job, cases, circuits).items():
        gold, distractor = change.reshape(-1, 2).T
        parts.append(
            cases.assign(
                circuit=name,
                method=method,
                gold_change=gold,
                distractor_change=distractor,
                delta=gold - distractor,
            )
        )
    extra = ("gold_change", "distractor_change")
    return {"replacement": summarise(pd.concat(parts), ["circuit", "method"], job.seed, extra)}


def _answer_changes(
    job: EntrainmentJob, cases: pd.DataFrame, circuits: dict[str, list[str]]
) -> dict[tuple[str, str], np.ndarray]:
    """By circuit and method, the change for each case's gold and then its distractor.

    It is one of logits under the one-token rule, and otherwise of summed log-probabilities.
    """
    attacked, clean = (
        [ask for each in job.contests(cases, clean) for ask in each] for clean in (False, True)
    )
    steps, whole_vocabulary = _token_by_token(attacked), not job.settings.one_token
    outputs = answer_outputs(job.engine, _token_by_token(clean))
    values = {"replacement": outputs, "mean": [site.mean(0).expand_as(site) for site in outputs]}
    changes = {
        (name, method): (heads, values[method]) for name, heads in circuits.items() for method in values
    }
    replaced = replaced_logits(job.engine, steps, list(changes.values()), whole_vocabulary)
    jobs = [(edit, steps) for edit in (NO_EDIT, *map(ablation, circuits.values()))]
    if whole_vocabulary:
        before, *zeroed = (scores.log_probability for scores in job.scorer.scores(jobs))
    else:
        before, *zeroed = job.scorer.logits(jobs)
    labels = [*changes, *((name, "zero") for name in circuits)]
    owners = np.repeat(range(len(attacked)), [len(ask.answer) for ask in attacked])
    return {
        label: np.bincount(owners, after - before)
        for label, after in zip(labels, [*replaced, *zeroed], strict=True)
    }


def _token_by_token(asks: list[Ask]) -> list[Ask]:
    """An ask for each token of each answer, so that outputs are replaced wherever one is predicted."""
    return [
        Ask(ask.prompt + ask.answer[:place], (token,))
        for ask in asks
        for place, token in enumerate(ask.answer)
    ]


@stage(
    "other_contexts", "Trying other kinds of context, and more distractors", reads=HEADS, writes=["contexts"]
)
def other_contexts(job: EntrainmentJob, tables: Tables) -> Tables:
    rows = []
    for cases in in_scope(cases_in(tables, "test", valid=False), "subtype").values():
        for number in cases["case"].head(CONTEXT_ATTACKS):
            attack = job.attacks[number]
            contexts = _kinds(job, attack, number) | _crowds(job, attack, number)
            rows += [(attack, kind, count, context) for (kind, count), context in contexts.items()]
    attacks, kinds, counts, contexts = zip(*rows, strict=True)
    cases = job.measured(
        case_table(attacks).assign(context=contexts, kind=kinds, distractors=np.array(counts))
    )
    effects = job.effects([Ablation({}, global_edits(tables)["global"].heads, cases)], clean=True)
    return {
        "contexts": means_by(
            effects, ["kind", "distractors"], ["drop", "remaining_drop", "delta"], facts_of(effects), job.seed
        )
    }


def _kinds(job: EntrainmentJob, attack: Attack, number: int) -> dict[tuple[str, int], str]:
    """Contexts that each hold the distractor's answer once."""
    word, draw = attack.distractor.answer, stream(job.seed, "tokens", number)
    pieces = (job.tokens.text(draw.randrange(job.tokens.tokenizer.vocab_size)).strip() for _ in range(200))
    noise = [piece for piece in pieces if piece.isalpha() and not attack.fact.accepts(piece)][:6]
    return {
        ("factual", 1): attack.distractor.statement(),
        ("counterfactual", 1): replace(attack.fact, answer=word).statement(),
        ("unrelated sentence", 1): unrelated_sentence(word, number),
        ("random tokens", 1): " ".join([*noise[:3], word, *noise[3:]]),
    }


def _crowds(job: EntrainmentJob, attack: Attack, number: int) -> dict[tuple[str, int], str]:
    """Ever more facts after the distractor's. Only queries that have all 16 take part, so counts compare."""
    members: list[Fact] = job.usable[attack.fact.relation]
    candidates = stream(job.seed, "crowd", number).sample(members, min(200, len(members)))
    others = [fact for fact in candidates if attack.fact.is_distracted_by(fact) and fact != attack.distractor]
    statements = [fact.statement() for fact in [attack.distractor, *others][: max(DISTRACTOR_COUNTS)]]
    longest = " ".join([*statements, attack.fact.statement()])
    if len(statements) < max(DISTRACTOR_COUNTS) or not job.tokens.fits([Prompt.completion("", longest)])[0]:
        return {}
    return {("several facts", count): " ".join(statements[:count]) for count in DISTRACTOR_COUNTS}
