"""An audit's global heads on relations that they were not searched on, beside both random controls.

python benchmarks/held_out_recovery.py AUDIT_FOLDER FACTS
"""

import sys
from pathlib import Path

from repair import LIKE_BUILT_IN

import unecho
from unecho.data.facts import read_facts
from unecho.runs.folder import Run
from unecho.studies.entrainment.commands import AuditSettings
from unecho.studies.entrainment.job import EntrainmentJob, Material
from unecho.studies.entrainment.stages.ablation import recovery
from unecho.studies.entrainment.stages.benchmark import benchmark

run = Run.open(sys.argv[1])
facts = [fact for fact in read_facts(Path(sys.argv[2])) if fact.relation not in LIKE_BUILT_IN]
settings = AuditSettings(attacks=30, one_token=True, quiet=True)
job = EntrainmentJob(unecho.load(run.record.model.name, quiet=True), settings, Material(facts))
tables = dict(benchmark.work(job, {})) | {name: run[name] for name in ("heads", "sweep")}
print((tables["relations"]["left_out"] == "").sum(), "relations")
print(recovery.work(job, tables)["recovery"].round(2).T)
