"""What other studies may ask of this one: a saved run's global heads, or a search for them."""

from dataclasses import dataclass, field
from pathlib import Path

from unecho.data.facts import built_in
from unecho.edits.format import Fingerprint
from unecho.engine.layout import Layout
from unecho.errors import UnechoError
from unecho.runs.folder import Run
from unecho.runs.graph import Tables
from unecho.studies.entrainment.audit import PAPER_SEARCH
from unecho.studies.entrainment.commands import SearchSettings
from unecho.studies.entrainment.job import EntrainmentJob, Material
from unecho.studies.entrainment.stats.rankings import chosen_heads as chosen_heads
from unecho.studies.entrainment.stats.rankings import chosen_k
from unecho.studies.job import Job


@dataclass(frozen=True)
class FoundHeads:
    ranking: list[str]
    """Every head, best first."""
    k: int
    fingerprint: Fingerprint = field(repr=False)
    folder: Path = field(repr=False)

    def require_model(self, layout: Layout) -> None:
        if not self.fingerprint.matches(layout.fingerprint):
            raise UnechoError(f"{self.folder} is a run of another model than {layout.name}.")


def read_found_heads(folder: Path) -> FoundHeads:
    run = Run.open(folder)
    ranking = run["heads"].query("scope == 'global'")["head"].tolist() if "sweep" in run else []
    if not ranking:
        raise UnechoError(
            f"{folder} has no global entrainment heads. Give the folder of an audit or a study."
        )
    return FoundHeads(ranking, chosen_k(run), run.record.model.fingerprint, folder)


def search_built_in_facts(job: Job, steps: int | None) -> Tables:
    """The tables `heads` and `sweep` of the paper's global search, with the job's prompts and journal."""
    settings = SearchSettings(
        seed=job.seed, steps=steps, one_token=True, quiet=job.settings.quiet, recompute=job.engine.recompute
    )
    searching = EntrainmentJob(job.model, settings, Material(built_in("benchmark")))
    searching.tokens, searching.journal = job.tokens, job.journal
    tables = PAPER_SEARCH.graph.evaluate(searching)
    return {name: tables[name] for name in ("heads", "sweep")}
