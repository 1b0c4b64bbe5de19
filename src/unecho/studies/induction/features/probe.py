"""An autoencoder in its place in a model: what it reads there, and what changing that does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from unecho.engine.activations import Positions
from unecho.engine.chunks import runs_of
from unecho.engine.hook_points import Change, changed_log_probabilities, find_hook_point, states_at
from unecho.engine.packing import Ask, Ids
from unecho.engine.passes import require_finite
from unecho.engine.scorer import Scorer
from unecho.errors import UnechoError
from unecho.journal import Arrays
from unecho.studies.induction.features.saved import SavedAutoencoder

_BUDGETS_IN_A_CHUNK = 4
_ROWS = 512  # encoded at once, since a large autoencoder has a million features


class Probe:
    def __init__(self, scorer: Scorer, saved: SavedAutoencoder) -> None:
        self.scorer, self.engine, self.saved = scorer, scorer.engine, saved
        try:
            self.point = find_hook_point(self.engine.layout, saved.hook)
        except UnechoError as error:
            advice = "If the autoencoder is for this model, name its place with --sae-hook."
            raise UnechoError(f"{saved.name} does not fit. {error} {advice}") from None
        width = states_at(self.engine, self.point, [Positions((0, 0), [1])]).shape[1]
        if width != saved.autoencoder.width:
            raise UnechoError(
                f"{saved.name} does not fit {self.engine.layout.name}: it reads {saved.autoencoder.width} "
                f"channels, and {saved.hook} has {width}."
            )
        # TransformerLens centres nothing in a model whose norms keep the mean.
        can_centre = any(isinstance(each, nn.LayerNorm) for each in self.engine.layout.blocks.modules())
        centred = saved.autoencoder.centred and can_centre
        self.autoencoder = replace(saved.autoencoder, centred=centred).to(self.engine.device)

    def states(self, prompts: Sequence[Positions]) -> Tensor:
        def work(chunk: Sequence[Positions]) -> Arrays:
            found = states_at(self.engine, self.point, chunk).numpy()
            require_finite(self.engine, found)
            return {"states": found}

        chunks = [prompts[run] for run in self._runs([each.ids for each in prompts])]
        parts = self.scorer.each_chunk(chunks, lambda chunk: ("states", chunk), work, len)
        return torch.from_numpy(np.concatenate([part["states"] for part in parts]))

    def every_state(self, sequences: Sequence[Ids]) -> Tensor:
        """But for the first position, whose state is an outlier that autoencoders are seldom fit to."""
        return self.states([Positions(ids, range(1, len(ids))) for ids in sequences if len(ids) > 1])

    def activations(self, states: Tensor) -> sparse.csr_array:
        """(token, feature), each times the length of its feature's direction."""
        parts = (self.autoencoder.encode(rows) * self.autoencoder.lengths for rows in states.split(_ROWS))
        return sparse.vstack([sparse.csr_array(part.numpy(), dtype=float) for part in parts], format="csr")

    def squared_errors(self, states: Tensor) -> np.ndarray:
        """(token, 2): a state's squared distance from its reconstruction, and from the mean state."""
        rebuilt = torch.cat([self.autoencoder.reconstruct(rows) for rows in states.split(_ROWS)])
        return torch.stack([states - rebuilt, states - states.mean(0)], 1).double().square().sum(-1).numpy()

    def log_probabilities(self, asks: Sequence[Ask], changes: Sequence[Change], key: object) -> np.ndarray:
        """(1 + change, ask), the unchanged model first. `key` stands for the changes in the journal."""

        def work(chunk: Sequence[Ask]) -> Arrays:
            return {"values": changed_log_probabilities(self.engine, self.point, chunk, changes)}

        chunks = [asks[run] for run in self._runs([ask.ids for ask in asks])]
        parts = self.scorer.each_chunk(chunks, lambda chunk: (key, chunk), work, len)
        return np.concatenate([part["values"] for part in parts], axis=1).astype(float)

    def _runs(self, sequences: Sequence[Ids]) -> list[slice]:
        return runs_of(list(map(len, sequences)), _BUDGETS_IN_A_CHUNK * self.engine.budget)
