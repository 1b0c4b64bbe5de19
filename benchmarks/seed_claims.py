"""The claims that need only the global search, over several seeds. A whole `study` weighs them all.

python benchmarks/seed_claims.py MODEL [--seeds 3]
"""

from argparse import ArgumentParser

import unecho
from unecho.data.facts import built_in
from unecho.runs.graph import Graph
from unecho.studies.entrainment.audit import PAPER_SEARCH
from unecho.studies.entrainment.commands import AuditSettings
from unecho.studies.entrainment.job import EntrainmentJob, Material
from unecho.studies.entrainment.stages.ablation import recovery
from unecho.studies.entrainment.stages.side_effects import context_use
from unecho.studies.entrainment.stats.claims import claims_over_seeds, claims_table

STAGES = Graph([*PAPER_SEARCH.stages, recovery, context_use])


def measured(model, seed):
    settings = AuditSettings(method="paper", one_token=True, seed=seed)
    return STAGES.evaluate(EntrainmentJob(model, settings, Material(built_in("benchmark"))))


def claims(tables, seed):
    valid = tables["cases"].query("valid")["case"]
    circuits = tables["recovery_cases"][lambda table: table["case"].isin(valid)]
    return claims_table({**tables, "circuit_cases": circuits}, seed)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    loaded = unecho.load(given.model, dtype="float32")
    table = claims_over_seeds([claims(measured(loaded, seed), seed) for seed in range(given.seeds)])
    print(table.query("seeds > 0").round(3).to_string(index=False))
