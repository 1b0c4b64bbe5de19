"""Train a repair, and choose its strength on relations that it never saw."""

from dataclasses import replace

import numpy as np
import pandas as pd

from unecho.data.facts import by_relation
from unecho.data.passages import built_in_questions, passages_of
from unecho.data.splits import stream
from unecho.data.trials import Trial
from unecho.edits.format import NO_EDIT, Edit
from unecho.engine.generation import generate
from unecho.engine.margins import contests, single_token_facts
from unecho.engine.packing import Ask, Ids
from unecho.journal import Arrays
from unecho.pages.model_input import MODEL_INPUT
from unecho.runs.graph import Tables, stage
from unecho.stats.comparison import BASELINE, SHARING_EFFECT, compare, text_observations
from unecho.studies.evaluation import text_outcomes
from unecho.studies.job import signed
from unecho.studies.repair.adjustment import Adjustment, adjustable_linears
from unecho.studies.repair.budget import choose_strength
from unecho.studies.repair.commands import FixSettings
from unecho.studies.repair.completions.examples import Example, ExampleSampler
from unecho.studies.repair.completions.job import CompletionsJob, side_by_side
from unecho.studies.repair.completions.training import TrainingSet, train
from unecho.studies.repair.completions.word_classes import word_classes
from unecho.studies.repair.job import TRAINED, TRAINED_FILE
from unecho.studies.repair.saving import require_savable

STRENGTHS = (0.25, 0.5, 0.7, 0.85, 1.0)
_ACCURACIES = ("clean_accuracy", "distracted_accuracy", "helped_accuracy", SHARING_EFFECT)
WORD_CLASSES = 1000
OPENING_TOKENS, TEXT_TOKENS, TEXTS_PER_BATCH, MOST_TEXTS = 6, 106, 64, 128
# Cooler text repeats its names and terms, as real text does. Those are the tokens that a repair puts at risk.
TEXT_TEMPERATURE = 0.8


@stage("training", "Training the repair", writes=[TRAINED])
def training(job: CompletionsJob, _tables: Tables) -> Tables:
    for reason in job.data.left_out:
        job.say(f"  {reason}")
    # Whatever would fail after the training is refused before it.
    contests(job.tokens, job.data.cases, job.data.case_places), job.trials(job.data.test)
    require_savable(job)
    trained_repair(job).save(job.drafts / TRAINED_FILE)
    return {}


def trained_repair(job: CompletionsJob) -> Edit:
    settings = job.settings
    adjustment = Adjustment(
        job.engine, settings.learned_gains, settings.rank, adjustable_linears(job.layout), job.seed
    )
    train(job.scorer, training_set(job), adjustment)
    return signed(job.describe(), **adjustment.content())


def training_set(job: CompletionsJob) -> TrainingSet:
    sampler = ExampleSampler(
        list(by_relation(job.data.train).values()),
        built_in_questions("train"),
        word_classes(job.engine, job.tokens, WORD_CLASSES, job.seed),
    )
    own = [Example("own", case.context, case.query, case.gold, (case.distractor,)) for case in job.data.cases]
    texts = _sampled_texts(job) + job.tokens.passages(passages_of(sampler.questions))
    stream(job.seed, "texts").shuffle(texts)
    pools = [texts, job.tokens.passages(job.data.kept_train, TEXT_TOKENS)]
    return TrainingSet(
        job.tokens, sampler, own, [pool for pool in pools if pool], job.settings.step_count, job.seed
    )


def _sampled_texts(job: CompletionsJob) -> list[Ask]:
    """The model's own continuations of a few words, which stand in for ordinary text."""
    sentences = [each for text in passages_of(built_in_questions("train")) for each in text.split(". ")]
    long_enough = [ids for ids in job.tokens.split(sentences) if len(ids) >= OPENING_TOKENS]
    count = min(MOST_TEXTS, job.settings.step_count)
    openings = [job.tokens.bos + long_enough[n % len(long_enough)][:OPENING_TOKENS] for n in range(count)]
    batches = [
        (openings[start : start + TEXTS_PER_BATCH], job.seed * MOST_TEXTS + start)
        for start in range(0, count, TEXTS_PER_BATCH)
    ]

    def write(batch: tuple[list[Ids], int]) -> Arrays:
        prompts, seed = batch
        rest = generate(job.engine, prompts, TEXT_TOKENS - OPENING_TOKENS, TEXT_TEMPERATURE, seed)
        return {"ids": np.hstack([prompts, rest])}

    written = job.scorer.each_chunk(batches, lambda batch: batch, write, lambda batch: len(batch[0]))
    given = max(1, len(job.tokens.bos))
    return [Ask(tuple(ids[:given]), tuple(ids[given:])) for part in written for ids in part["ids"].tolist()]


@stage(
    "strengths",
    "Choosing the repair's strength",
    reads=[TRAINED],
    writes=["tradeoff", "strengths", "left_out", MODEL_INPUT],
)
def strengths(job: CompletionsJob, _tables: Tables) -> Tables:
    edits = {BASELINE: NO_EDIT} | {str(strength): job.repair(strength) for strength in STRENGTHS}
    parts = [side_by_side(job, _validation_trials(job), job.data.validation_questions, edits)]
    if kept := job.tokens.passages(job.data.kept_validation, TEXT_TOKENS):
        parts.append(text_observations(text_outcomes(job.scorer, kept, edits), "kept_perplexity"))
    tradeoff = compare(pd.concat(parts), job.seed)
    return {
        "tradeoff": tradeoff,
        "strengths": choose_strength(tradeoff, budget_limits(job.settings)),
        "left_out": pd.DataFrame({"reason": job.data.left_out}, dtype=str),
        **job.model_input(),
    }


def budget_limits(settings: FixSettings) -> dict[str, float]:
    return {
        **dict.fromkeys(("perplexity", "kept_perplexity"), settings.max_perplexity_rise),
        **dict.fromkeys(_ACCURACIES, settings.max_accuracy_fall),
        "answer_loss": settings.max_answer_loss_rise,
    }


def _validation_trials(job: CompletionsJob) -> list[Trial]:
    facts = job.data.validation
    planned = [trial for trial in job.trials(facts) if trial.kind != "reworded"]
    # A fall of one point shows only in many queries, and clean ones are cheap: ask them in every wording.
    return planned + [
        Trial("clean", replace(fact, templates=(template,)), "")
        for fact in single_token_facts(job.tokens, facts)
        for template in fact.templates[1:]
    ]
