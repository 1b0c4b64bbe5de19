"""`report` on several runs, and charts as files. The runs are those that released versions saved."""

import json
import shutil
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from conftest import HOSTILE, cache_as_hub
from typer.testing import CliRunner

import unecho
from unecho.cli.app import app
from unecho.runs.folder import Run
from unecho.studies.comparison.side_by_side import compose_comparison

CHARTS = {
    "search": {"distraction", "sweep"},
    "audit": {"distraction", "sweep", "recovery", "unedited-copies", "edited-perplexity"},
    "study": {"recovery", "transfer"},
    "fix": {"edited-copies", "tradeoff-copies"},
    "retrieval": {"with-noise", "conditions", "answer-loss"},
    "induction": {"roles", "induction", "layers", "causes"},
    "patch": {"margins", "direct"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for version in "12":
        zipfile.ZipFile(Path(__file__).parent / "fixtures" / f"format-{version}.zip").extractall(
            folder / version
        )
    return folder


def copy_of(run, folder, command=None, **model):
    shutil.copytree(run, folder)
    record = json.loads((folder / "run.json").read_text())
    record["model"] |= model
    record["command"] = command or record["command"]
    (folder / "run.json").write_text(json.dumps(record))
    return folder


@pytest.mark.parametrize("command", CHARTS)
def test_every_kind_of_run_is_compared_in_numbers_and_charts(saved, command):
    result = unecho.report(saved / "1" / command, saved / "2" / command)
    assert CHARTS[command] <= set(result.figures)
    assert len(result.verdict) > 1 and set(result.headline) == set(result.tables)


def test_the_tables_decide_what_is_compared_and_not_the_command(saved, tmp_path):
    repair = copy_of(saved / "2/retrieval", tmp_path / "repair", "fix", name="mended")
    noise = unecho.report(saved / "2/retrieval", repair, saved / "2/patch").tables["noise"]
    own = pd.read_csv(repair / "tables/noise.csv")
    assert noise["run"].nunique() == 2
    pd.testing.assert_series_equal(noise["value"][: len(own)], own["value"])


def test_checkpoints_are_followed_in_the_order_of_their_steps(saved, tmp_path):
    sources = {"step1000": "1", "step16": "2", "step200": "1"}
    folders = [
        copy_of(saved / v / "induction", tmp_path / step, revision_name=step) for step, v in sources.items()
    ]
    result = unecho.report(*folders)
    curve = result.figures["roles"].data[0]
    assert (curve.mode, curve.name, curve.x) == (
        "lines+markers",
        "induction",
        ("step16", "step200", "step1000"),
    )
    scores = [pd.read_csv(tmp_path / step / "tables/head_scores.csv") for step in curve.x]
    best = [each.query("category == 'random-tokens' and not control")["induction"].max() for each in scores]
    assert curve.y == pytest.approx(best)
    assert f"{best[0]:.2f} (step16)" in result.verdict[0]
    assert result.tables["roles"]["run"][0] == "model, step16, seed 0"
    assert [trace.name for trace in result.figures["layers"].data] == list(curve.x)
    same = result.tables["shared_heads"].iloc[-1]
    assert same["shared"] == same["heads"] > 0


def test_other_models_keep_their_order_and_get_bars(saved, tmp_path):
    folders = [
        copy_of(saved / "2/search", tmp_path / n, name=n, heads_per_layer=len(n)) for n in ("zeta", "pi")
    ]
    page, tables = compose_comparison([Run.open(folder) for folder in folders])
    assert page.figures["distraction"].data[0].y == ("zeta", "pi")
    assert "shared_heads" not in tables


def test_a_run_records_the_revision_that_was_asked_for(model_folder, tmp_path, monkeypatch):
    commit = cache_as_hub(model_folder, "owner/model", "step7", tmp_path, monkeypatch)
    pairs = pd.DataFrame({"clean": ["a cat"], "corrupted": ["a dog"], "gold": ["a"], "distractor": ["b"]})
    result = unecho.patch("owner/model", pairs=pairs, revision="step7", quiet=True)
    model = Run.open(result.folder).record.model
    assert (model.revision_name, model.revision) == ("step7", commit)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH, so no figure is drawn")
def test_every_chart_is_written_as_a_file(saved, tmp_path):
    pytest.importorskip("kaleido")
    name = f"$x$ {HOSTILE}"
    folders = [str(saved / "2/patch"), str(copy_of(saved / "1/patch", tmp_path / "other", name=name))]
    command = ["report", *folders, "--out", str(tmp_path / "out"), "--figures", "svg", "--json"]
    written = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["written"]
    files = sorted(Path(written["figures"]).iterdir())
    assert [path.name for path in files] == ["direct.svg", "margins.svg"]
    assert name in ElementTree.parse(files[1]).getroot().itertext()


def test_figures_are_refused_before_anything_is_written(saved, tmp_path, monkeypatch):
    run, out = copy_of(saved / "2/search", tmp_path / "run"), tmp_path / "out"

    def refused(message, *folders, **options):
        with pytest.raises(unecho.UnechoError, match=message):
            unecho.report(run, *folders, **options)
        assert not out.exists() and not (run / "report.html").exists()

    monkeypatch.setitem(sys.modules, "kaleido", None)
    refused(r"pip install '\.\[figures\]'", out=out, figures="pdf")
    refused("Choose from svg, pdf, png", out=out, figures="gif")
    refused("Give `out`", saved / "2/patch", figures="svg")
    (run / "figures").mkdir()
    (run / "figures/sweep.png").write_text("retouched")
    refused(r"sweep\.png already exists", figures="png")


def test_a_missing_browser_is_named(saved, tmp_path, monkeypatch):
    pytest.importorskip("kaleido")
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "none"))
    with pytest.raises(unecho.UnechoError, match="Chrome or Chromium"):
        unecho.report(saved / "2/search", out=tmp_path / "out", figures="png")
