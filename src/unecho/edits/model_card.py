"""The README of an exported model."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from unecho.edits.format import Edit
from unecho.edits.origin import Origin
from unecho.files import write_file

_CARD = "README.md"
_UNMEASURED = "Not measured. `unecho audit` and `unecho measure` give the gains and costs of an ablation."


def note_licence(origin: Origin, folder: Path) -> None:
    """Start the card with the original's licence, which many models state nowhere else."""
    if _CARD in origin.files and (licence := _licence_in(origin.fetch(_CARD))):
        write_file(folder / _CARD, "\n".join(["---", *licence, "---\n"]))


def write_model_card(folder: Path, edit: Edit, base: str, adapter: bool = False) -> None:
    path = folder / _CARD
    write_file(path, model_card(edit, base, adapter, _licence_in(path) if path.exists() else []))


def _licence_in(card: Path) -> list[str]:
    header = re.match(r"\s*---\n(.*?\n)---", card.read_text("utf-8-sig", "replace"), re.DOTALL)
    return re.findall(r"^license(?:_name|_link)?:.*(?:\n[ -].*)*", header[1], re.MULTILINE) if header else []


def model_card(edit: Edit, base: str, adapter: bool = False, licence: Sequence[str] = ()) -> str:
    if adapter and edit.updates:
        use = "Load it with `peft.PeftModel.from_pretrained`, merged or not."
    elif adapter:
        use = (
            "Load it with `peft.PeftModel.from_pretrained`, and call `merge_and_unload()`: only then is it "
            "exact."
        )
    else:
        use = "The edit is folded into the weights, so the model loads and runs as the original does."
    lines = [
        *(
            "---",
            f"base_model: {json.dumps(base)}",
            f"library_name: {'peft' if adapter else 'transformers'}",
            *licence,
            "tags: [unecho]",
            "---",
        ),
        f"\n# {_text(base)}, edited by unecho\n",
        f"{_change(edit)} {use} The original's licence and limits still apply.",
        "\n## Measured gains and costs\n",
        *([f"- {_text(sentence)}" for sentence in edit.measured] or [_UNMEASURED]),
    ]
    return "\n".join(lines) + "\n"


def _change(edit: Edit) -> str:
    if edit.head_gains:
        gains = ", ".join(f"{head} by {gain}" for head, gain in edit.head_gains.items())
        return f"The outputs of these attention heads are multiplied (layer and head, from zero): {gains}."
    if edit.gains is None and edit.updates:
        return "Weights inside the blocks have the low-rank updates of a LoRA adapter."
    if edit.gains is None:
        return f"These attention heads are ablated (layer and head, from zero): {', '.join(edit.heads)}."
    change = (
        "The attention outputs are scaled by learned gains, one for each "
        f"{'channel' if edit.gain_array.shape[-1] > 1 else 'head'}"
    )
    return change + (
        ", and weights inside the blocks have learned low-rank updates." if edit.updates else "."
    )


def _text(words: str) -> str:
    """Markdown that shows as typed."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(words.split()))
