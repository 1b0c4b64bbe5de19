"""`induction`: which heads attend to what followed a repeated word, in which kinds of text, and to what
effect.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unecho.data.splits import stream
from unecho.engine.loading import ModelSource
from unecho.errors import UnechoError, Unsupported
from unecho.heads import same_layer_random
from unecho.pages.model_input import MODEL_INPUT
from unecho.runs.graph import Tables, stage
from unecho.runs.result import Result
from unecho.studies.entrainment.found_heads import read_found_heads
from unecho.studies.evaluation import attention_table
from unecho.studies.induction.commands import InductionSettings
from unecho.studies.induction.features.saved import read_autoencoder
from unecho.studies.induction.features.stages import feature_ablation, features, fit
from unecho.studies.induction.job import InductionJob, Prompts, PromptsAndAutoencoder
from unecho.studies.induction.patch import Pairs, by_head, patch_pairs
from unecho.studies.induction.patching import OUTPUT, Patch, Patcher
from unecho.studies.induction.reading import read_repeats
from unecho.studies.induction.repeats import built_in_repeats
from unecho.studies.induction.scores import KINDS, attention_scores, composition
from unecho.studies.induction.statistics import (
    POST_HEADS,
    RANDOM,
    entrainment_link,
    head_scores,
    layer_profile,
    post_claims,
    resampled_scores,
    strongest,
)
from unecho.studies.pipeline import Pipeline

PAIRS_PER_CATEGORY = 12
MOST_SHOWN_CATEGORIES = 12


@stage(
    "scores",
    "Scoring every head's attention",
    writes=["prompts", "scores", "head_scores", "layers", "roles", "claims", MODEL_INPUT],
)
def scores(job: InductionJob, _tables: Tables) -> Tables:
    if job.data.entrainment:
        job.data.entrainment.require_model(job.layout)
    prompts, heads, found = (
        _prompt_table(job),
        job.layout.heads,
        attention_scores(job.scorer, job.located).astype(float),
    )
    samples = {
        kind: resampled_scores(prompts, found[..., number], job.seed) for number, kind in enumerate(KINDS)
    }
    summary = head_scores(samples, heads)
    roles = {
        "induction": strongest(summary, "induction"),
        "previous-token": strongest(summary, "previous", 4),
    }
    roles |= {"duplicate-token": strongest(summary, "duplicate", 4), "post": list(POST_HEADS) * job.is_gpt2}
    given = len(job.data.repeats) if not job.data.built_in else len(prompts)
    each = prompts.loc[: given - 1, ["prompt", "category"]].merge(pd.DataFrame({"head": heads}), how="cross")
    tables = {
        **job.model_input(),
        "prompts": prompts,
        "scores": each.assign(score=found[:given, :, 0].ravel().round(6)),
        "head_scores": summary,
        "layers": layer_profile(summary),
        "roles": pd.DataFrame(
            [(role, head) for role, members in roles.items() for head in members], columns=["role", "head"]
        ),
    }
    if job.data.built_in:
        tables["claims"] = post_claims(samples["induction"], heads, roles["post"] or roles["induction"])
    return tables


def _prompt_table(job: InductionJob) -> pd.DataFrame:
    rows = [
        (each.category, each.control, each.text, each.text[slice(*each.first)]) for each in job.data.repeats
    ]
    for number, (ids, first) in enumerate(job.located[len(rows) :]):
        text = job.tokens.text(*ids[len(job.tokens.bos) :]).replace("\0", " ")
        rows.append(
            (RANDOM, number >= job.settings.count, text, job.tokens.text(ids[first]).replace("\0", " "))
        )
    table = pd.DataFrame(rows, columns=["category", "control", "text", "word"]).reset_index(names="prompt")
    positions = [(first, len(ids) - 1, ids[first] == ids[-1]) for ids, first in job.located]
    return table.join(pd.DataFrame(positions, columns=["first_position", "second_position", "same_token"]))


def _heads(tables: Tables, *roles: str) -> list[str]:
    return tables["roles"].query("role in @roles")["head"].unique().tolist()


@stage("attention", "Drawing attention on examples", reads=["roles", "prompts"], writes=["attention"])
def attention(job: InductionJob, tables: Tables) -> Tables:
    heads = list(dict.fromkeys(_heads(tables, "induction")[:1] + _heads(tables, "post")))
    shown = (
        tables["prompts"]
        .query("category != @RANDOM")
        .groupby("category")["prompt"]
        .min()
        .nsmallest(MOST_SHOWN_CATEGORIES)
    )
    parts = [
        attention_table(job.engine, job.tokens, job.located[number].ids, heads).assign(prompt=number)
        for number in shown
    ]
    if not parts:
        raise Unsupported("There is no text to show.")
    return {"attention": pd.concat(parts)}


@stage(
    "composition_scores",
    "Measuring how previous-token heads feed induction heads",
    reads=["roles"],
    writes=["composition"],
)
def composition_scores(job: InductionJob, tables: Tables) -> Tables:
    table = composition(job.engine, _heads(tables, "previous-token"), _heads(tables, "induction", "post"))
    if table.empty:
        raise Unsupported("No previous-token head lies below an induction head.")
    return {"composition": table}


@stage(
    "causes",
    "Patching, to see whether the heads that attend cause the prediction",
    reads=["roles"],
    writes=["pairs", "margins", "activations", "causes"],
)
def causes(job: InductionJob, tables: Tables) -> Tables:
    if not job.data.built_in:
        raise Unsupported("Your prompts have no corrupted twins to patch from. Give pairs to `unecho patch`.")
    found, post = _heads(tables, "induction"), _heads(tables, "post")
    sets = {
        "induction heads": found,
        "same-layer others": same_layer_random(found, job.layout.heads_per_layer, stream(job.seed, "causes")),
    }
    sets |= {" and ".join(post): post} if post else {}
    together = [Patch(OUTPUT, job.layout.numbers(heads)) for heads in sets.values()]

    def work(patcher: Patcher) -> np.ndarray:
        return np.c_[patcher.every_head([OUTPUT])[..., 0], patcher.activations(together)]

    usable, listed = Pairs.packaged(min(PAIRS_PER_CATEGORY, job.settings.count), job.seed).tokenise(job)
    labels = pd.concat(
        [by_head(job, [OUTPUT]), pd.DataFrame({"head": list(sets), "component": "set"})], ignore_index=True
    )
    patched = {name: patch_pairs(job, pairs, together, False, work) for name, pairs in usable.items()}
    effects = pd.concat([each.effects(labels, name, job.seed) for name, each in patched.items()])
    return {
        "pairs": listed,
        "margins": pd.DataFrame([each.summary(name) for name, each in patched.items()]),
        "activations": effects.query("component != 'set'"),
        "causes": effects.query("component == 'set'")
        .drop(columns="component")
        .rename(columns={"head": "heads"}),
    }


@stage("link", "Comparing with the entrainment heads", reads=["head_scores"], writes=["link", "link_heads"])
def link(job: InductionJob, tables: Tables) -> Tables:
    if job.data.entrainment is None:
        return {}
    ranking = pd.DataFrame({"head": job.data.entrainment.ranking}).assign(rank=lambda table: table.index + 1)
    return entrainment_link(ranking, job.data.entrainment.k, tables["head_scores"])


INDUCTION = Pipeline("induction", [scores, attention, composition_scores, causes, link], InductionJob)
# The fit comes first, so that a wrong autoencoder is refused before any other work.
WITH_FEATURES = Pipeline("induction", [fit, *INDUCTION.stages, features, feature_ablation], InductionJob)


def induction(
    model: ModelSource, out: str | Path | None = None, *, tokenizer: Any = None, **options: Any
) -> Result:
    """The induction study across kinds of text. `options` are those of the command."""
    settings = InductionSettings.parse(options, model)
    if settings.prompts is not None:
        by_place = read_repeats(settings.prompts)
    else:
        by_place = {
            f"Built-in prompt {n}": each
            for n, each in enumerate(built_in_repeats(settings.count, settings.seed))
        }
    entrainment = read_found_heads(settings.entrainment) if settings.entrainment else None
    data = list(by_place.values()), settings.prompts is None, entrainment, list(by_place)
    if settings.sae is not None:
        saved = read_autoencoder(settings.sae, settings.sae_hook)
        return WITH_FEATURES.run(model, tokenizer, settings, PromptsAndAutoencoder(*data, saved), out)
    if settings.sae_hook:
        raise UnechoError("--sae-hook needs an autoencoder. Give one with --sae.")
    return INDUCTION.run(model, tokenizer, settings, Prompts(*data), out)
