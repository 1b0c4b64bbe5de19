import csv
import shutil

import pytest
from hypothesis import settings
from tiny import answer_echoing_model, tiny_model, tiny_tokenizer

import unecho
from unecho.data.facts import built_in
from unecho.data.passages import built_in_questions
from unecho.engine.checks import checked_engine
from unecho.engine.loading import load_model, source_name
from unecho.engine.scorer import Scorer
from unecho.journal import Journal
from unecho.progress import Progress
from unecho.settings import ModelSettings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

HOSTILE = "=<img src=x onerror=alert(1)> & 50% \\x [red]"
"""A relation's name that must stay text in every output."""
QUICK = {"steps": 6, "attacks": 30, "draws": 2, "k": 4, "threshold": 0.25, "quiet": True}
AS_THE_PAPER = QUICK | {"method": "paper"}
LOOSE_FIX = {
    "steps": 25,
    "max_perplexity_rise": 99,
    "max_accuracy_fall": 1,
    "max_answer_loss_rise": 99,
    "quiet": True,
}
SHORT_REPAIRS = {
    "unecho.studies.repair.completions.learning.TEXT_TOKENS": 30,
    "unecho.studies.repair.completions.evaluation.GENERATIONS": 1,
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a finished run share a process, so that each run is made once."""
    for item in items:
        if item.path.stem in (
            "test_browser",
            "test_budget_search",
            "test_cluster",
            "test_command_line",
            "test_runs",
            "test_workflows",
        ):
            item.add_marker(pytest.mark.xdist_group("runs"))


@pytest.fixture(scope="session", autouse=True)
def short_repairs():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SHORT_REPAIRS.items():
            patch.setattr(name, value)
        yield


def scorer_for(model, **options):
    engine = checked_engine(load_model(model, ModelSettings(**options)), source_name(model))
    return Scorer(engine, Journal(), Progress(quiet=True))


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def cache_as_hub(folder, repository, branch, cache, monkeypatch):
    """Go offline, with `folder` cached as if it came from the hub. Returns its commit."""
    root, commit = cache / f"models--{repository.replace('/', '--')}", "a" * 40
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return commit


def results(folder):
    paths = [path for part in ("tables", "edits", "adapter", "model") for path in folder.glob(f"{part}/*")]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def facts_file(tmp_path_factory):
    names = {"task-tool": HOSTILE, "sport-equipment": "sport", "animal": "animal", "food": "food"}
    rows = [
        (fact.family, names[fact.relation], template, fact.subject, fact.answer)
        for fact in built_in("benchmark")
        for template in fact.templates
        if fact.relation in names
    ]
    rows += [("taxonomy", "small", "{} is", "this", "that"), ("taxonomy", "small", "{} is", "here", "there")]
    return write_csv(
        tmp_path_factory.mktemp("data") / "facts.csv", "family,relation,template,subject,answer", rows
    )


@pytest.fixture(scope="session")
def audit_run(tmp_path_factory, model_folder, facts_file):
    return unecho.audit(model_folder, tmp_path_factory.mktemp("audit"), facts=facts_file, **AS_THE_PAPER)


@pytest.fixture(scope="session")
def budget_run(tmp_path_factory, echo_folder, facts_file):
    return unecho.audit(
        echo_folder, tmp_path_factory.mktemp("budget"), facts=facts_file, **QUICK | {"k": None}
    )


@pytest.fixture(scope="session")
def study_run(tmp_path_factory, model_folder, facts_file):
    return unecho.study(model_folder, tmp_path_factory.mktemp("study"), facts=facts_file, **QUICK)


@pytest.fixture(scope="session")
def induction_run(tmp_path_factory, model_folder, audit_run):
    return unecho.induction(
        model_folder, tmp_path_factory.mktemp("induction"), count=6, entrainment=audit_run.folder, quiet=True
    )


@pytest.fixture(scope="session")
def patch_run(tmp_path_factory, model_folder):
    return unecho.patch(model_folder, tmp_path_factory.mktemp("patch"), count=6, quiet=True)


@pytest.fixture(scope="session")
def questions_file(tmp_path_factory):
    rows = [(each.question, each.answers[0], each.passage[:120]) for each in built_in_questions("test")[::3]]
    return write_csv(tmp_path_factory.mktemp("data") / "questions.csv", "question,answers,passage", rows)


@pytest.fixture(scope="session")
def echo_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models") / "echo"
    answer_echoing_model(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def fix_run(tmp_path_factory, echo_folder, facts_file):
    return unecho.fix(echo_folder, tmp_path_factory.mktemp("fix"), facts=facts_file, **LOOSE_FIX)


@pytest.fixture(scope="session")
def retrieval_run(tmp_path_factory, model_folder, questions_file):
    return unecho.retrieval(
        model_folder,
        questions_file,
        "L1H1",
        tmp_path_factory.mktemp("retrieval"),
        limit=3,
        max_new_tokens=4,
        quiet=True,
    )
