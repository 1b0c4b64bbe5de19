"""Replace heads' outputs at the answer position only (Zheng and Shi 2026, Appendix E)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unecho.edits.format import NO_EDIT, Edit
from unecho.engine.engine import Engine, Gating
from unecho.engine.packing import UNEDITED, Ask, Batch
from unecho.engine.passes import evaluate


def at_answer(ask: Ask, variant: int) -> Ask:
    return Ask(ask.prompt, ask.answer, variant, start=len(ask.prompt) - 1)


def answer_outputs(engine: Engine, asks: Sequence[Ask], edit: Edit = NO_EDIT) -> list[Tensor]:
    """For each site, the heads' outputs at each prompt's last position: (ask, head, channel)."""
    found: dict[int, Tensor] = {}
    gate = Gating(engine.layout.gains(edit)[None])

    def record(site: int, outputs: Tensor, batch: Batch) -> Tensor:
        outputs, variants = gate(site, outputs, batch), batch.variants.to(outputs.device)
        store = found.setdefault(site, outputs.new_zeros(len(asks), *outputs.shape[2:]))
        store[variants[variants != UNEDITED]] = outputs[variants != UNEDITED]
        return outputs

    evaluate(
        engine,
        [at_answer(ask, number) for number, ask in enumerate(asks)],
        record,
        updates=engine.layout.updates(edit),
    )
    return [found[site] for site in sorted(found)]


def replaced_logits(
    engine: Engine,
    asks: Sequence[Ask],
    changes: Sequence[tuple[Sequence[str], list[Tensor]]],
    whole_vocabulary: bool = False,
) -> np.ndarray:
    """Logits of one-token answers as (change, ask), or with the whole vocabulary their log-probabilities.

    A change is some heads, and their new outputs for each ask.
    """
    chosen = torch.zeros(len(changes), len(engine.layout.heads), dtype=torch.bool)
    for number, (heads, _) in enumerate(changes):
        chosen[number, engine.layout.numbers(heads)] = True
    chosen = chosen.view(len(changes), *engine.layout.shape, 1)

    def replace(site: int, outputs: Tensor, batch: Batch) -> Tensor:
        variants = batch.variants.to(outputs.device)
        change, ask = variants // len(asks), variants % len(asks)
        values = torch.stack([new[site] for _, new in changes])[change, ask]
        wanted = chosen[:, site].to(outputs.device)[change] & (variants != UNEDITED)[..., None, None]
        return torch.where(wanted, values, outputs)

    variants = [at_answer(ask, number) for number, ask in enumerate([*asks] * len(changes))]
    return evaluate(engine, variants, replace, whole_vocabulary)["value"].reshape(len(changes), len(asks))


def push_by_head(engine: Engine, ask: Ask) -> np.ndarray:
    """The log-probability that the answer loses when each head is silenced at the last position."""
    count = len(engine.layout.heads)
    gates = torch.cat([1 - torch.eye(count), torch.ones(1, count)]).view(-1, *engine.layout.shape, 1)
    found = evaluate(engine, [at_answer(ask, variant) for variant in range(count + 1)], Gating(gates), True)[
        "value"
    ]
    return (found[-1] - found[:-1]).astype(float)
