import random
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import scorer_for
from tiny import PLANTED, VOCABULARY, echoing_model, tiny_model, with_heads_scaled

from unecho.engine.margins import Contest
from unecho.engine.packing import Ask
from unecho.studies.entrainment.mask_search import Search, run_searches


def attacks(count, seed=0):
    """Random prompts that hold the distractor and not the gold answer."""
    draws = [random.Random(seed * 1000 + number).sample(range(3, VOCABULARY), 6) for number in range(count)]
    return [Contest(Ask(tuple(prompt), (gold,)), Ask(tuple(prompt), (prompt[1],))) for gold, *prompt in draws]


def long_attacks(count):
    """Answers of one to three tokens, some of which begin alike."""
    return [
        Contest(
            gold._replace(answer=(1,) * (n % 2) + gold.answer),
            distractor._replace(answer=(1,) * (n % 2) + gold.prompt[1 : 2 + n % 3 // 2]),
        )
        for n, (gold, distractor) in enumerate(attacks(count))
    ]


def test_the_search_finds_planted_heads():
    scorer = scorer_for(echoing_model())
    (logits,) = run_searches(scorer, [Search("planted", [attacks(60)], 150, seed=0, start=-3)])
    assert {scorer.engine.layout.heads[number] for number in logits.argsort()[-2:]} == set(PLANTED)


def test_a_search_does_not_depend_on_its_neighbours():
    scorer = scorer_for(tiny_model())
    searches = [
        Search(f"s{n}", [attacks(9, n), attacks(4, n + 5)], 10 + 5 * n, seed=0, start=-1) for n in range(3)
    ]
    searches.append(Search("long", [long_attacks(6)], 4, seed=0, start=-1))
    together = run_searches(scorer, searches)
    np.testing.assert_allclose(
        together, [run_searches(scorer, [search])[0] for search in searches], atol=1e-3
    )
    assert np.abs(together[0] - together[1]).max() > 0.05


def log_probability(model, ask):
    logits = model(torch.tensor([ask.prompt + ask.answer])).logits[0, len(ask.prompt) - 1 : -1]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(ask.answer), reduction="sum")


@pytest.mark.parametrize("made", [attacks, long_attacks])
def test_the_search_equals_appendix_h_written_out_with_plain_transformers(made):
    model, search = tiny_model(), Search("plain", [made(8)], 5, seed=3, start=-1)
    logits = torch.full((12,), -1.0, requires_grad=True)
    optimiser = torch.optim.Adam([logits], lr=0.08)
    for step, temperature in enumerate(np.linspace(1, 0.25, 5)):
        batch, noise = search.draw(step, 12)
        soft = torch.sigmoid((logits + torch.from_numpy(noise)) / temperature)
        keep = 1 - ((soft > 0.5).float() + soft - soft.detach())
        masked = with_heads_scaled(model, "llama", [])
        for layer, gates in zip(masked.model.layers, keep.view(3, 4), strict=True):
            layer.self_attn.o_proj.register_forward_pre_hook(
                lambda _, x, g=gates: x[0] * g.repeat_interleave(8)
            )
        margin = (
            sum(log_probability(masked, gold) - log_probability(masked, other) for gold, other in batch) / 2
        )
        optimiser.zero_grad()
        (-margin + 0.025 * logits.sigmoid().mean()).backward()
        optimiser.step()
    np.testing.assert_allclose(run_searches(scorer_for(model), [search])[0], logits.detach(), atol=1e-4)


def test_a_mixture_is_balanced_whatever_the_sizes_of_its_relations():
    pools = [attacks(1, 1), attacks(50, 2), attacks(5, 3)]
    search = Search("mix", pools, 30, seed=0, start=-3)
    drawn = [attack for step in range(30) for attack in search.draw(step, 4)[0]]
    assert Counter(next(n for n, pool in enumerate(pools) if attack in pool) for attack in drawn) == {
        0: 20,
        1: 20,
        2: 20,
    }
