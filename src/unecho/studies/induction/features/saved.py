"""Read an autoencoder that sparsify or SAELens saved: a cfg.json beside one safetensors file."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError
from safetensors.torch import load_file
from torch import Tensor

from unecho.engine.hub import find_file, reading
from unecho.engine.loading import public_name
from unecho.errors import UnechoError, excerpt, some
from unecho.studies.induction.features.autoencoder import ARCHITECTURES, Autoencoder

_CONFIG = "cfg.json"
_WEIGHTS = {"sparsify": "sae.safetensors", "SAELens": "sae_weights.safetensors"}
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)/?(.*)")


@dataclass(frozen=True)
class SavedAutoencoder:
    digest: str
    hook: str
    name: str = field(repr=False)
    library: str = field(repr=False)
    trained_on: str = field(repr=False)
    autoencoder: Autoencoder = field(repr=False)


class _Content(NamedTuple):
    autoencoder: Autoencoder
    hook: str | None
    trained_on: str = ""


class _Sparsify(BaseModel):
    k: int = Field(gt=0)
    activation: Literal["topk", "groupmax"] = "topk"
    transcode: Literal[False] = False
    skip_connection: Literal[False] = False
    signed: Literal[False] = False


def _metadata(default: Any, name: str, *older: str) -> Any:
    """SAELens 6 moved these from the top level into `metadata`."""
    return Field(default, validation_alias=AliasChoices(AliasPath("metadata", name), name, *older))


class _Lens(BaseModel):
    architecture: Literal["standard", "gated", "jumprelu", "topk"] = "standard"
    activation: Literal["relu", "topk"] = Field(
        "relu", validation_alias=AliasChoices("activation_fn_str", "activation_fn")
    )
    k: int = Field(0, validation_alias=AliasChoices("k", AliasPath("activation_fn_kwargs", "k")))
    signed: Literal[False] = Field(False, validation_alias=AliasPath("activation_fn_kwargs", "signed"))
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: (
        Literal[
            "none", "constant_norm_rescale", "layer_norm", "expected_average_only_in", "covariance_whitening"
        ]
        | bool
        | None
    ) = None
    metadata: dict[str, Any] | None = None
    hook: str | None = _metadata(None, "hook_name", "hook_point")
    model_name: str | None = _metadata(None, "model_name")
    loaded_with: dict[str, Any] | None = _metadata(None, "model_from_pretrained_kwargs")

    @property
    def centred(self) -> bool:
        """The oldest files say nothing, and date from when TransformerLens always centred."""
        oldest = self.metadata is None and self.loaded_with is None
        written = re.search(r"hook_(resid_\w+|attn_out|mlp_out)$", self.hook or "")
        return bool(written and (self.loaded_with or {}).get("center_writing_weights", oldest))


def read_autoencoder(source: Path, hook: str | None = None) -> SavedAutoencoder:
    """`source` is a folder, or OWNER/REPOSITORY/FOLDER on the hub. `hook` replaces the saved hook point."""
    if not isinstance(source, Path):
        raise UnechoError(f"The option sae must be a folder or a hub id, not a {type(source).__name__}.")
    library, config_file, weights_file = _files(source)
    with reading(str(source)):
        text, tensors = config_file.read_bytes(), load_file(weights_file)
        config = json.loads(text)
    weights = {name: each.float() for name, each in tensors.items()}
    try:
        if library == "sparsify":
            content = _from_sparsify(_Sparsify.model_validate(config), weights, source)
        else:
            content = _from_lens(_Lens.model_validate(config), weights, source)
    except ValidationError as error:
        raise UnechoError(f"Cannot use {source}: {_objection(error)}") from None
    if not (hook := hook or content.hook):
        raise UnechoError(f"{source} does not say where in the model it reads. Give --sae-hook.")
    with weights_file.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(text)).hexdigest()
    name = public_name(source.as_posix())
    return SavedAutoencoder(digest, hook, name, library, content.trained_on, content.autoencoder)


def _objection(error: ValidationError) -> str:
    problem = error.errors()[0]
    if not problem["loc"]:
        return f"its {_CONFIG} is not a JSON object."
    if problem["type"] == "missing":
        return f"its {_CONFIG} has no {problem['loc'][0]}."
    return f"its {_CONFIG} has {problem['loc'][0]} {excerpt(str(problem['input']))}. {problem['msg']}."


def _files(source: Path) -> tuple[str, Path, Path]:
    """The library that saved it, its configuration and its weights."""
    on_hub = _ON_THE_HUB.fullmatch(source.as_posix())
    if source.is_file():
        raise UnechoError(f"{source} is a file. --sae needs the folder that holds it.")
    if not source.is_dir() and not on_hub:
        raise UnechoError(f"There is no folder {source}. On the hub, write OWNER/REPOSITORY/FOLDER.")

    def find(file: str) -> Path | None:
        if on_hub and not source.is_dir():
            return find_file(on_hub[1], file, None, on_hub[2])
        return source / file if (source / file).is_file() else None

    config = find(_CONFIG)
    if config is None:
        inner = sorted(path.parent for depth in ("*", "*/*") for path in source.glob(f"{depth}/{_CONFIG}"))
        advice = f"Choose one of {some(inner, 4)}" if inner else "Give the folder of one autoencoder"
        raise UnechoError(f"Found no {_CONFIG} in {source}. {advice}.")
    for library, file in _WEIGHTS.items():
        if weights := find(file):
            return library, config, weights
    raise UnechoError(f"Found neither {' nor '.join(_WEIGHTS.values())} in {source}. Pickles are not read.")


def _from_sparsify(config: _Sparsify, weights: dict[str, Tensor], source: Path) -> _Content:
    names = {"encoder.weight": "W_enc", "encoder.bias": "b_enc"}
    renamed = {names.get(name, name): each for name, each in weights.items()}
    if "W_enc" in renamed:
        renamed["W_enc"] = renamed["W_enc"].movedim(0, -1)
    _require_sound(renamed, config.activation, config.k, source)
    # Only its folder's name tells the hook point. Under it, there may be a folder for each seed.
    folder = Path(os.path.abspath(source))  # noqa: PTH100 (resolving a link would lose that name)
    hook = folder.parent.name if re.fullmatch(r"seed\d+", folder.name) else folder.name
    return _Content(Autoencoder(config.activation, renamed, config.k), hook)


def _from_lens(config: _Lens, weights: dict[str, Tensor], source: Path) -> _Content:
    architecture = "topk" if config.activation == "topk" else config.architecture
    if "scaling_factor" in weights and (weights["scaling_factor"] == 1).all():  # old files carry it unused
        del weights["scaling_factor"]
    _require_sound(weights, architecture, config.k, source)
    if architecture == "topk" and config.rescale_acts_by_decoder_norm:
        lengths = weights["W_dec"].norm(dim=1)
        weights |= {name: weights[name] * lengths for name in ("W_enc", "b_enc")}
        weights["W_dec"] = weights["W_dec"] / lengths.clamp(min=1e-12)[:, None]
    # SAELens folds its other normalisations into the weights when it saves them.
    per_token = config.normalize_activations in ("constant_norm_rescale", "layer_norm")
    scaling: Any = config.normalize_activations if per_token else "none"
    autoencoder = Autoencoder(
        architecture, weights, config.k, config.apply_b_dec_to_input, scaling, config.centred
    )
    return _Content(autoencoder, config.hook, config.model_name or "")


def _require_sound(weights: dict[str, Tensor], architecture: str, k: int, source: Path) -> None:
    def refuse(reason: str) -> UnechoError:
        return UnechoError(f"Cannot use {source} as a {architecture} autoencoder: {reason}.")

    if "W_dec" not in weights or weights["W_dec"].ndim != 2:
        raise refuse("it has no matrix W_dec")
    features, width = weights["W_dec"].shape
    shapes = {"W_dec": (features, width), "W_enc": (width, features), "b_dec": (width,)}
    shapes |= dict.fromkeys(ARCHITECTURES[architecture][1], (features,))
    if unknown := sorted(set(weights) - set(shapes)):
        raise refuse(f"it also has {some(unknown)}")
    for name, shape in shapes.items():
        if name not in weights or weights[name].shape != shape:
            raise refuse(f"it has no {name} of the shape {shape}")
        # An infinite threshold only silences its feature.
        if (weights[name].isnan() if name == "threshold" else ~weights[name].isfinite()).any():
            raise refuse(f"its {name} holds NaN or infinite values")
    if architecture in ("topk", "groupmax") and not 0 < k <= features:
        raise refuse(f"its k is {k}, and it has {features} features")
    if architecture == "groupmax" and features % k:
        raise refuse(f"its {features} features do not fall into {k} equal groups")
