"""The repair's examples and loss, against a step worked out with plain transformers."""

import copy
import random

import pytest
import torch
from conftest import scorer_for
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_model

from unecho.data.facts import built_in, by_relation
from unecho.data.passages import Question
from unecho.data.prompt import Prompt
from unecho.engine.packing import Ask
from unecho.engine.tokens import Tokens
from unecho.studies.repair.adjustment import Adjustment, adjustable_linears
from unecho.studies.repair.completions import loss as repair_loss
from unecho.studies.repair.completions.examples import Example, ExampleSampler
from unecho.studies.repair.completions.word_classes import word_classes

CITIES = ("Tokyo", "Paris", "Rome", "Berlin", "Madrid", "Cairo", "Lima", "Oslo", "Vienna")


def folded(model, gains, updates):
    """A copy whose weights hold the edit. A projection's update reads the gated outputs too."""
    model = copy.deepcopy(model)
    for name, (down, up) in updates.items():
        model.model.layers.get_submodule(name).weight += up @ down
    for layer, own in zip(model.model.layers, gains, strict=True):
        layer.self_attn.o_proj.weight *= own.flatten()
    return model


@torch.no_grad()
def test_the_loss_is_that_of_plain_transformers(tokenizer):
    model, context = tiny_model(vocab_size=len(tokenizer)), "The capital of Japan is Tokyo."
    engine, tokens = scorer_for(model).engine, Tokens(tokenizer, 512)
    examples = [
        Example("known", context, "The capital of France is", "Paris", ("Tokyo",), CITIES),
        Example("known", context, "The capital of Italy is", "Rome", ("Tokyo",), CITIES),
        Example("read", context, "The capital of Japan is", "Tokyo"),
    ]
    targets = repair_loss.Targets.of(tokens, examples, Ask((0,), (7, 8)))
    (batch,) = engine.batches(targets.asks)
    adjustment = Adjustment(engine, "channel", 2, adjustable_linears(engine.layout), 0)
    for number, parameter in enumerate(adjustment.parameters):
        parameter += torch.randn(parameter.shape, generator=torch.Generator().manual_seed(number))
    found = targets.loss(engine, adjustment, batch)
    edited = folded(model, adjustment.gains(), adjustment.updates())

    def predictions(model):
        prompts = ([0, *tokenizer.encode(f"{context} {example.query}")] for example in examples)
        return [model(torch.tensor([ids])).logits[0, -1].log_softmax(-1) for ids in prompts]

    (france, italy, _), (*recalled, japan) = predictions(model), predictions(edited)
    tokyo, *others = (tokenizer.encode(f" {city}")[0] for city in CITIES)
    expected = -repair_loss.LOSS_WEIGHTS["read"].weight * japan[tokyo] / 3
    for own, sibling, new in zip((france, italy), (italy, france), recalled, strict=True):
        wanted, rest = own.clone(), torch.cat([new[:tokyo], new[tokyo + 1 :]])
        inherited = (own[[tokyo, *others]].logsumexp(0) - own[others].logsumexp(0)).clamp(max=3)
        wanted[others] += inherited + repair_loss.OPTION_BONUS
        wanted[others] += repair_loss.CONTRAST * (own - sibling)[others] / 2
        wanted[tokyo] = -torch.inf
        copying = torch.nn.functional.softplus(new[tokyo] - rest.max())
        expected += (repair_loss.COPY_WEIGHT * copying - wanted.softmax(-1) @ new) / 3
    before, after = (each(torch.tensor([[0, 7]])).logits[0] for each in (model, edited))
    expected += repair_loss.KEEP_WEIGHT * torch.nn.functional.cross_entropy(after, before.softmax(-1))
    assert float(found) == pytest.approx(float(expected), rel=1e-5)


def test_a_chat_example_has_its_question_in_the_users_turn_and_no_cue_for_a_base_model():
    question = Question("Where?", ("Paris",), "In Paris.")
    sampler = ExampleSampler(list(by_relation(built_in("practice")).values()), [question], [])
    (example,) = sampler.passage(random.Random(0))
    assert example.prompt == Prompt.question("In Paris.\n\nQuestion: Where?")
    for chat in (False, True):
        contexts = [sampler.facts(random.Random(seed), chat)[0].context for seed in range(30)]
        assert any(context.endswith("Answer:") for context in contexts) != chat


@given(st.integers(0, 10**6))
def test_an_example_never_counts_its_own_answer_as_a_distractor(seed):
    sampler = ExampleSampler(list(by_relation(built_in("practice")).values()), [], [CITIES])
    for example in sampler.facts(random.Random(seed)):
        assert example.gold not in example.distractors
        assert all(word.lower() in (example.context + example.query).lower() for word in example.distractors)
        assert example.gold in (example.context if example.kind == "read" else example.options)


def test_word_classes_follow_the_output_embeddings(tokenizer):
    model = tiny_model(vocab_size=len(tokenizer))
    model.lm_head.weight.data[[tokenizer.encode(f" {city}")[0] for city in CITIES], 0] += 9
    classes = word_classes(scorer_for(model).engine, Tokens(tokenizer, 512), count=10**6, seed=0)
    around_cities = [members for members in classes if members[0] in CITIES]
    assert len(around_cities) == len(CITIES)
    assert all(set(members[: len(CITIES)]) == set(CITIES) for members in around_cities)


def test_a_repair_leaves_routers_alone_and_reaches_dense_mlps():
    dense, sparse = (
        adjustable_linears(scorer_for(tiny_model(f)).engine.layout) for f in ("llama", "qwen3_next")
    )
    assert {"0.self_attn.k_proj", "2.mlp.down_proj"} <= set(dense)
    assert not [name for name in sparse if name.endswith("gate")]
