"""Validation recovery of the global search from several starting mask logits."""

import sys
from dataclasses import replace

import unecho
from unecho.data.facts import built_in
from unecho.studies.entrainment.commands import AuditSettings
from unecho.studies.entrainment.job import (
    Ablation,
    EntrainmentJob,
    Material,
    cases_in,
)
from unecho.studies.entrainment.stages.benchmark import benchmark
from unecho.studies.entrainment.stages.searching import STEPS, planned_search, ranked_heads
from unecho.studies.entrainment.stats.rankings import Rankings, default_k
from unecho.studies.entrainment.stats.recovery import summarise

STARTS = (0.0, -2.0, -3.0, -5.0)

for model in sys.argv[1:]:
    settings = AuditSettings(one_token=True, quiet=True)
    job = EntrainmentJob(unecho.load(model, quiet=True), settings, Material(built_in("benchmark")))
    tables = benchmark.work(job, {})
    search = planned_search(job, "global", "global", cases_in(tables, "train"), STEPS["global"], job.seed)
    rankings = Rankings(ranked_heads(job, [replace(search, name=f"start/{s}", start=s) for s in STARTS]))
    k, validation = default_k(len(job.layout.heads)), cases_in(tables, "validation")
    plan = [Ablation({"start": start}, rankings.top("start", str(start), k), validation) for start in STARTS]
    summary = summarise(job.effects(plan, clean=True), ["start"], job.seed)
    print(
        model, summary[["start", "recovery", "pooled_recovery", "clean_harm"]].round(2), sep="\n", flush=True
    )
