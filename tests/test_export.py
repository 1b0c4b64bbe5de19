import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import scorer_for
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, tiny_model, with_heads_scaled

import unecho
from unecho.edits.format import Edit, read_edit
from unecho.engine.packing import Ask
from unecho.studies.repair.adjustment import Adjustment, adjustable_linears

IDS = torch.tensor([[5, 6, 7, 8, 9]])
PLAIN_PROCESS = """
import pathlib, sys, torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
sys.modules["unecho"] = None
root, ids = pathlib.Path(sys.argv[1]), torch.tensor([[5, 6, 7, 8, 9]])
load = AutoModelForCausalLM.from_pretrained
models = {path.name: load(path, attn_implementation="eager") for path in root.iterdir()}
save_file({name: model(ids).logits.detach() for name, model in models.items()}, root / "logits")
"""


def random_repair(engine, gains="channel"):
    adjustment = Adjustment(engine, gains, 2, adjustable_linears(engine.layout), seed=0)
    for parameter in adjustment.parameters:
        parameter.data.normal_()
    return Edit(fingerprint=engine.layout.fingerprint, **adjustment.content())


@torch.no_grad()
def test_exports_of_every_family_give_the_edited_logits_without_unecho(tmp_path):
    expected = {}
    for family in FAMILIES:
        model, name = tiny_model(family), family.replace("/", "-")
        model.save_pretrained(tmp_path / name)
        scorer = scorer_for(model)
        repair = random_repair(scorer.engine)
        repair.save(tmp_path / "repair.json")
        unecho.export(tmp_path / name, tmp_path / "repair.json", tmp_path / "out" / name, quiet=True)
        with unecho.edited(model, repair):
            expected[name] = model(IDS).logits
        assert not torch.allclose(expected[name], model(IDS).logits, atol=0.01)
        (scored,) = scorer.logits([(repair, [Ask(tuple(IDS[0].tolist()), (3,))])])
        assert scored[0] == pytest.approx(float(expected[name][0, -1, 3]), abs=1e-4), family
    subprocess.run([sys.executable, "-c", PLAIN_PROCESS, tmp_path / "out"], check=True, capture_output=True)
    torch.testing.assert_close(load_file(tmp_path / "out" / "logits"), expected, atol=2e-4, rtol=0)


def test_an_export_keeps_the_source_files_names_dtype_and_shards(tmp_path, tokenizer):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model("gpt2").bfloat16().save_pretrained(source)
    tokenizer.save_pretrained(source)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    (source / ".env").write_text("HF_TOKEN=secret")
    # GPT-2's published file lacks the prefix that transformers would write.
    original = {
        key.removeprefix("transformer."): value
        for key, value in load_file(source / "model.safetensors").items()
    }
    save_file(original, tmp_path / "renamed", {"format": "pt"})
    (tmp_path / "renamed").replace(source / "model.safetensors")
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    unecho.export(source, "L1H2", out, quiet=True)
    assert {path.name: path.read_bytes() for path in source.iterdir()} == before
    assert {path.name for path in out.iterdir()} == {*before, "README.md"} - {".env"}
    assert all(
        (out / name).read_bytes() == before[name]
        for name in before
        if name not in (".env", "model.safetensors")
    )
    original["h.1.attn.c_proj.weight"] = original["h.1.attn.c_proj.weight"].index_fill(
        0, torch.arange(16, 24), 0
    )
    torch.testing.assert_close(load_file(out / "model.safetensors"), original, atol=0, rtol=0)
    assert "L1H2" in (out / "README.md").read_text()

    tiny_model().save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    sharded = unecho.export(tmp_path / "shards", "L0H0,L2H1", tmp_path / "shards-out", quiet=True)
    reloaded = type(tiny_model()).from_pretrained(sharded)
    torch.testing.assert_close(
        reloaded.state_dict(), with_heads_scaled(tiny_model(), "llama", ["L0H0", "L2H1"]).state_dict()
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_merged_adapter_is_the_ablation(tmp_path, family):
    heads, model = ["L0H0", "L0H3", "L2H1"], tiny_model(family)
    unecho.export(model, heads, tmp_path / "adapter", adapter=True, quiet=True)
    expected = with_heads_scaled(model, family, heads)(IDS).logits
    torch.testing.assert_close(
        PeftModel.from_pretrained(model, tmp_path / "adapter").merge_and_unload()(IDS).logits, expected
    )


@torch.no_grad()
@pytest.mark.filterwarnings("error:.*(adapter keys|fan_in_fan_out)")
@pytest.mark.parametrize(("family", "gains"), [("gpt2", "none"), ("gpt2", "channel"), ("llama", "head")])
def test_a_repairs_adapter_gives_the_logits_of_its_checkpoint(tmp_path, family, gains):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "base")
    repair = random_repair(scorer_for(model).engine, gains)
    adapter = unecho.export(tmp_path / "base", repair, tmp_path / "adapter", adapter=True, quiet=True)
    merged = unecho.export(tmp_path / "base", repair, tmp_path / "model", quiet=True)
    expected = type(model).from_pretrained(merged)(IDS).logits
    assert not torch.allclose(model(IDS).logits, expected, atol=0.01)
    with unecho.edited(model, adapter):
        torch.testing.assert_close(model(IDS).logits, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        PeftModel.from_pretrained(model, adapter)(IDS).logits, expected, atol=2e-4, rtol=0
    )


def test_a_failed_export_leaves_nothing_and_an_existing_folder_is_refused(
    tmp_path, model_folder, monkeypatch
):
    with pytest.raises(unecho.UnechoError, match="already exists"):
        unecho.export(model_folder, "L0H0", model_folder, quiet=True)
    monkeypatch.setattr(shutil, "copyfile", lambda *_: Path("/dev/full").write_text("weights"))
    with pytest.raises(OSError, match="No space"):
        unecho.export(model_folder, "L0H0", tmp_path / "out", quiet=True)
    assert not list(tmp_path.iterdir())


def test_edited_ablates_and_leaves_the_model_as_it_was_after_an_error():
    model = tiny_model()
    before = model(IDS).logits
    with pytest.raises(ZeroDivisionError), unecho.edited(model, "l1h2, L0H0"):
        torch.testing.assert_close(
            model(IDS).logits, with_heads_scaled(tiny_model(), "llama", ["L1H2", "L0H0"])(IDS).logits
        )
        raise ZeroDivisionError
    assert torch.equal(model(IDS).logits, before)


def test_an_edit_fits_its_model_in_any_dtype_and_no_other():
    repair = random_repair(scorer_for(tiny_model()).engine)
    for dtype in (torch.bfloat16, torch.float16):
        with unecho.edited(tiny_model().to(dtype), repair) as model:
            assert model(IDS).logits.isfinite().all()
    for other in (tiny_model(seed=1), with_heads_scaled(tiny_model(), "llama", ["L0H0"], 0.9)):
        with pytest.raises(unecho.UnechoError, match="weights differ"), unecho.edited(other, repair):
            pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a file that unecho saved"),
        (json.dumps({"format_version": 99}), "Upgrade unecho"),
        (json.dumps({"format_version": 1, "heads": ["five"]}), "is not a head"),
        (json.dumps({"format_version": 1, "gains": [[[1]]]}), "fingerprint"),
    ],
)
def test_a_bad_edit_file_is_named(tmp_path, content, message):
    (tmp_path / "edit.json").write_text(content)
    with pytest.raises(unecho.UnechoError, match=f"edit.json.*{message}"):
        read_edit(tmp_path / "edit.json")
