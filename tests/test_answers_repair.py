"""The repair of generated answers: its material, its loss by an independent route, its budget and its run."""

import json
import random
from itertools import islice

import pandas as pd
import pytest
import torch
from conftest import scorer_for
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from tiny import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import unecho
from unecho.data.questions import Asked, Passage
from unecho.edits.format import NO_EDIT, Edit
from unecho.engine.packing import Ask
from unecho.engine.tokens import Tokens
from unecho.studies.repair.adjustment import Adjustment, adjustable_linears
from unecho.studies.repair.answers import training
from unecho.studies.repair.answers.budget import failures
from unecho.studies.repair.answers.drift import drift_observations
from unecho.studies.repair.answers.evidence import evidence_of
from unecho.studies.repair.answers.examples import examples
from unecho.studies.repair.answers.invented import invented_rows
from unecho.studies.repair.answers.lesson import Lesson
from unecho.studies.repair.answers.material import answers_material
from unecho.studies.repair.answers.own_replies import own_lessons
from unecho.studies.repair.answers.scenes import Scene, plant, scenes, trial_scenes
from unecho.studies.repair.answers.statements import statement
from unecho.studies.repair.commands import FixSettings
from unecho.studies.retrieval.bot import Bot, Written
from unecho.studies.retrieval.grading import holds_any

CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}<s>assistant:"
TEMPLATE = "{% for p in passages %}[{{ p }}]{% endfor %} Q: {{ question }}"
THINGS = [
    f"{owner}'s {thing}" for owner in ("Ann", "Bob", "Eve", "Ian") for thing in ("car", "hat", "pen", "cup")
]
ROWS = pd.DataFrame(
    {"question": f"What colour is {each} {n}?", "answers": "red", "passage": f"{each} {n} is red."}
    for each in THINGS
    for n in range(5)
)
SHORT = {"steps": 20, "held_out": 6, "max_new_tokens": 1, "quiet": True}
LOOSE = SHORT | {"max_drift": 99, "max_perplexity_rise": 99}


def lessons_of(rows):
    return [Lesson(a, statement(a.question, a.answers[0]), a.answers[0], evidence_of(a).text) for a in rows]


LESSONS = lessons_of(invented_rows(60, seed=0))


def bot_for(tokenizer, family="llama"):
    model = tiny_model(family, vocab_size=len(tokenizer))
    return model, Bot(scorer_for(model), Tokens(tokenizer, 512), None, 8)


@pytest.mark.parametrize(
    ("question", "answer", "made"),
    [
        ("Who wrote Emma?", "Austen", "Austen wrote Emma."),
        ("When was the mill built?", "1802", "The mill was built in 1802."),
        ("How many legs does it have?", "6 legs", "It have 6 legs."),
        ("谁写了它", "鲁迅", "谁写了它: 鲁迅."),
    ],
)
def test_a_question_and_its_answer_make_a_statement(question, answer, made):
    assert statement(question, answer) == made


@settings(max_examples=6)
@given(st.integers(0, 10_000))
def test_a_lessons_evidence_is_in_its_scene_and_holds_its_answer(seed):
    for scene in islice(scenes(LESSONS, 2048, seed), 6):
        for lesson in scene.lessons:
            assert any(lesson.evidence in each.text for each in scene.passages)
            assert holds_any(lesson.evidence, lesson.asked.answers)
            assert holds_any(lesson.reply, lesson.asked.answers)


def test_held_out_questions_are_each_asked_clean_and_among_whole_passages():
    found = list(trial_scenes(LESSONS, 2048, 0))
    for kind in ("clean", "retrieved"):
        asked = [(each, scene) for name, scene in found if name == kind for each in scene.lessons]
        assert sorted(each.asked.id for each, _ in asked) == sorted(each.asked.id for each in LESSONS)
        assert all(each.asked.passages[0] in scene.passages for each, scene in asked)
        assert all((len(scene.passages) == 1) == (kind == "clean") for _, scene in asked)
    misled = [scene for name, scene in found if name == "misled"]
    assert len(misled) > len(LESSONS) / 2
    assert all(scene.passages != list(scene.lessons[0].asked.passages) for scene in misled)


@pytest.mark.parametrize(
    ("right", "for_the_wrong"),
    [("Paris.", "Rome"), ("The Louvre stands in the city of Paris.", "It is in Rome.")],
)
def test_a_lesson_is_the_models_own_reply_or_else_in_its_style(tokenizer, monkeypatch, right, for_the_wrong):
    rows = [
        Asked("Where is the Louvre?", ("Paris",), (Passage("Hello there. The Louvre is in Paris."),)),
        Asked("Where is the Forum?", ("Rome",), (Passage("It is in Rome. Go early."),)),
        Asked("Why?", (), (Passage("Because."),)),
    ]
    read = []

    def write(bot, prompts, _edit):
        read.extend(bot.tokens.text(*ids) for ids in prompts)
        return [Written(text, (), False) for text in (right, "In Oslo.", "Just so.")]

    monkeypatch.setattr(Bot, "write", write)
    lessons = own_lessons(Bot(None, Tokens(tokenizer, 512), None, 8), rows, 0)
    assert [each.reply for each in lessons] == [right, for_the_wrong, "Just so."]
    assert "Paris" in read[0]
    assert "Hello" not in read[0]


SCENE = Scene(
    [Passage("The mill is red. The barn is blue."), Passage("The shed is green.")],
    [
        Lesson(Asked("What colour is the barn?", ("blue",), ()), "It is blue.", "blue", "The barn is blue."),
        Lesson(
            Asked("And the shed?", ("green",), ()), "Plain green, as", "green", "The shed is green.", True
        ),
    ],
)


def test_an_example_knows_where_its_answer_and_evidence_stand(tokenizer):
    bot = Bot(None, Tokens(tokenizer, 512), None, 8)
    example, cut_off = examples(bot, SCENE)

    def text(ids, part):
        return bot.tokens.text(*ids[part.start : part.stop]).strip()

    assert text(example.ask.answer, example.answer) == text(example.ask.prompt, example.source) == "blue"
    assert text(example.ask.prompt, example.evidence) == "The barn is blue."
    assert text(example.ask.prompt, example.passages).endswith("blue.\n\nDocument 2: The shed is green.")
    assert (example.ends, cut_off.ends) == (True, False)
    assert bot.tokens.text(*cut_off.ask.answer) == " Plain green, as"


def plain_loss(model, example, heads, endings):
    output = model(torch.tensor([example.ask.ids]), output_attentions=bool(heads))
    first = len(example.ask.prompt) - 1
    predicted = output.logits[0, first:].log_softmax(-1)
    losses = [-predicted[at, token] for at, token in enumerate(example.ask.answer)]
    if example.ends:
        losses[-1] = -predicted[-1, endings].exp().sum().log()
    losses = torch.stack(losses)
    if heads:
        weights = output.attentions[1][0, heads, first:]
        on = [weights[..., list(part)].sum(-1) for part in (example.evidence, example.passages)]
        losses = losses - training.READING_WEIGHT * (on[0] / on[1]).log().mean(0)
    return losses.mean() + losses[list(example.answer)[:2]].mean()


@pytest.mark.parametrize(("family", "recompute"), [("llama", False), ("llama", True), ("bloom", False)])
def test_the_gradient_is_that_of_plain_transformers(tokenizer, family, recompute):
    model, bot = bot_for(tokenizer, family)
    engine, shown = bot.scorer.engine, examples(bot, SCENE)
    engine.recompute = recompute
    (name,) = [each for each in adjustable_linears(engine.layout) if each.startswith("0.")][:1]
    adjustment = Adjustment(engine, "none", 2, [name], 0)
    heads = {engine.layout.sites[1].attention: torch.tensor([0, 3])}
    _, found = training.Trainer(bot, adjustment, [], [])._scene_gradients(shown, heads)

    endings = [tokenizer.eos_token_id, *tokenizer.encode("\n")]
    sum(plain_loss(model, each, [0, 3] * (family == "llama"), endings) for each in shown).backward()
    (weight,) = [each for path, each in model.named_parameters() if path.endswith(f".{name}.weight")]
    down, _ = adjustment.updates()[name]
    expected = weight.grad @ down.detach().T
    torch.testing.assert_close(found / found.norm(), expected / expected.norm(), atol=1e-4, rtol=0)


def test_drift_is_the_kl_of_plain_transformers(tokenizer):
    model, bot = bot_for(tokenizer)
    asks, edit = [Ask((5, 6, 7), (8, 9)), Ask((5, 6), (4,))], Edit(heads=["L1H1"])
    found = drift_observations(bot.scorer, asks, {"none": NO_EDIT, "cut": edit}, "drift")

    def predicted(ask):
        return model(torch.tensor([ask.ids])).logits[0, len(ask.prompt) - 1 :].detach().log_softmax(-1)

    before = list(map(predicted, asks))
    with unecho.edited(model, edit):
        after = list(map(predicted, asks))
    expected = [
        float(torch.nn.functional.kl_div(new, old, reduction="sum", log_target=True))
        for old, new in zip(before, after, strict=True)
    ]
    assert found["amount"].tolist() == pytest.approx([0, 0, *expected], abs=1e-4)
    assert found["size"].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize("place", range(4))
def test_a_near_miss_stands_before_the_evidence_as_often_as_after_it(place):
    sentences = ["Otters swim.", "Herons wade.", "Moles dig.", "Swifts fly."]
    draw, before = random.Random(0), 0
    for _ in range(1000):
        passages = [Passage(" ".join(sentences), "", True)]
        plant(passages, "Carp sleep.", sentences[place], draw)
        text = " ".join(each.text for each in passages)
        assert all(each in text for each in sentences)
        before += text.index("Carp") < text.index(sentences[place])
    assert 450 < before < 550


def test_kept_inputs_weigh_alike_whatever_their_length(tokenizer):
    _, bot = bot_for(tokenizer)
    engine, asks = bot.scorer.engine, [Ask((5, 6, 7), (8, 9, 3, 4)), Ask((5, 6), (4,))]
    adjustment = Adjustment(engine, "head", 0, [], 0)
    adjustment.parameters[0].data[1] = -1
    edit = Edit(fingerprint=engine.layout.fingerprint, **adjustment.content())
    drift = drift_observations(bot.scorer, asks, {"none": NO_EDIT, "cut": edit}, "")
    (batch,) = engine.batches(asks)
    expected = training.KEEP_WEIGHT * (drift["amount"] / drift["size"]).sum()
    assert (
        0
        < training.Trainer(bot, adjustment, [], [])._kept_loss(batch).item()
        == pytest.approx(expected, 1e-3)
    )


WITHIN = {
    "clean_accuracy": (0.5, -0.01, -0.1),
    "retrieved_accuracy": (0.5, 0.0, -0.1),
    "noisy_accuracy": (0.5, 0.1, 0.01),
    "reply_length": (15, -5, -6),
    "chat_drift": (0.02, 0.02, 0.01),
    "perplexity": (20, 0.02, 0.01),
}
BEYOND = [
    ("clean_accuracy", (0.5, -0.02, -0.1)),
    ("retrieved_accuracy", (0.5, -0.02, -0.1)),
    ("noisy_accuracy", (0.5, 0.1, 0.0)),
    ("reply_length", (14, -6, -7)),
    ("reply_length", (26, 6, 5)),
    ("chat_drift", (0.03, 0.03, 0.02)),
    ("kept_drift", (0.03, 0.03, 0.02)),
    ("perplexity", (20, 0.03, 0.01)),
]


@pytest.mark.parametrize(("measure", "figures"), BEYOND)
def test_each_measure_can_break_the_budget(measure, figures):
    def failed(measures):
        rows = [("1.0", name, *own) for name, own in measures.items()]
        return failures(
            pd.DataFrame(rows, columns=["edit", "measure", "value", "change", "change_low"]), FixSettings()
        )

    assert failed(WITHIN) == []
    assert failed(WITHIN | {measure: figures}) == [measure]


@given(st.integers(0, 1000), st.integers(1, 80))
def test_no_passage_or_question_is_in_two_parts(seed, count):
    rows = ROWS.sample(count, replace=True, random_state=seed)
    rows["passage"] += [random.Random(seed + n).choice(["", " So it is."]) for n in range(count)]
    data = answers_material(FixSettings(train_questions=rows, seed=seed, steps=8, held_out=6))
    parts = [{each.question for each in part} for part in (data.train, data.validation, data.test)]
    assert sum(map(len, parts)) == len(set.union(*parts))
    assert (len(data.train), len(data.validation)) == (60, 6)


def test_facts_and_cases_become_questions():
    facts = pd.DataFrame({"relation": "r", "template": "{} lives in", "subject": ["Ann"], "answer": ["Oslo"]})
    cases = pd.DataFrame(
        [{"context": "Bob has tea.", "query": "Eve has", "gold": "milk", "distractor": "tea"}]
    )
    data = answers_material(FixSettings(facts=facts, cases=cases, steps=2, held_out=2))
    found = {each.answers: each for each in data.train + data.validation}
    assert found["Oslo",].question == "Complete the sentence. Ann lives in"
    assert [(p.text, p.useful) for p in found["milk",].passages] == [
        ("Bob has tea.", False),
        ("Eve has milk", True),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_questions": ROWS[["question", "answers"]]}, "No row to train on has a passage"),
        ({"train_questions": ROWS, "questions": ROWS[:1], "steps": 99}, "trains on every test question"),
        ({"keep": ROWS[["question"]][:1]}, "at least two different conversations"),
    ],
)
def test_useless_material_is_refused(options, message):
    with pytest.raises(unecho.UnechoError, match=message):
        answers_material(FixSettings(**options))


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory, model_folder):
    folder, tokenizer = (
        tmp_path_factory.mktemp("models") / "chat",
        AutoTokenizer.from_pretrained(model_folder),
    )
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(model_folder).save_pretrained(folder)
    return folder


def test_a_repair_mends_the_answers_that_peft_and_the_checkpoint_write(chat_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "KEEP_WEIGHT", 0)  # a random model cannot tell its questions from chat
    monkeypatch.setattr(training, "LEARNING_RATE", 0.4)
    monkeypatch.setattr("unecho.studies.repair.answers.material.ROWS_PER_STEP", 2)
    rows = ROWS.drop(columns="passage").assign(passages=[["It is blue.", each] for each in ROWS["passage"]])
    (tmp_path / "prompt.j2").write_text(TEMPLATE)
    chats = [{"messages": [{"role": "user", "content": f"Hello, {each}!"}]} for each in THINGS]
    (tmp_path / "keep.jsonl").write_text("\n".join(map(json.dumps, chats)))
    served = {"system": "Be brief.", "template": tmp_path / "prompt.j2", "keep": tmp_path / "keep.jsonl"}
    result = unecho.fix(chat_folder, tmp_path / "run", train_questions=rows, **served, **LOOSE)
    assert result.exit_code == 0, result.tables["tradeoff"]
    assert "kept_drift" in set(result.tables["tradeoff"]["measure"])
    assert result.tables["edits"]["mended"].tolist() == [6, 6]
    assert {"Failures", "Ordinary chat"} <= {each.title for each in result.page.sections}

    tokenizer, answers = AutoTokenizer.from_pretrained(chat_folder), result.tables["answers"]
    question = answers["question"].iloc[0]
    passage = ROWS.set_index("question")["passage"][question]
    text = f"<s>system: Be brief.\n<s>user: [It is blue.][{passage}] Q: {question}\n<s>assistant:"
    assert text in set(result.tables["model_input"]["text"])
    original, merged = (
        AutoModelForCausalLM.from_pretrained(each) for each in (chat_folder, result.written["model"])
    )
    ids = torch.tensor([tokenizer.encode(text)])
    assert tokenizer.decode(original(ids).logits[0, -1].argmax()) != " red"
    for model in (merged, PeftModel.from_pretrained(original, result.written["adapter"])):
        assert tokenizer.decode(model(ids).logits[0, -1].argmax()) == " red"


def test_nothing_is_written_where_nothing_clearly_helps(chat_folder):
    result = unecho.fix(chat_folder, **LOOSE | {"steps": 1, "held_out": 2})
    assert result.exit_code == 3
    assert "Strength 0.2 fails on a clear gain with noise." in result.verdict
    assert not {"adapter", "model", "edits"} & {path.name for path in result.folder.iterdir()}


def test_a_bare_answer_and_a_sentence_can_weigh_alike_where_they_part():
    bare, sentence = (3, range(2)), (20, range(10, 14))
    assert training.token_weights(*bare, False).tolist() == pytest.approx([5 / 6, 5 / 6, 1 / 3])
    assert training.token_weights(*sentence, False).tolist() == pytest.approx(
        [0.05] * 10 + [0.55] * 2 + [0.05] * 8
    )
    assert training.token_weights(*bare, True)[0] == training.token_weights(*sentence, True)[0]
