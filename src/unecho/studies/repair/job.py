"""What the stages of every method of repair share."""

from unecho.edits.format import Edit, read_edit
from unecho.studies.job import Job
from unecho.studies.repair.adjustment import at_strength
from unecho.studies.repair.commands import FixSettings

TRAINED, ADAPTER, CHECKPOINT = "trained/", "adapter/", "model/"
TRAINED_FILE = f"{TRAINED}repair.json"
"""The repair at full strength."""


class RepairJob[D](Job[FixSettings, D]):
    def repair(self, strength: float) -> Edit:
        return at_strength(read_edit(self.folder / TRAINED_FILE), strength)
