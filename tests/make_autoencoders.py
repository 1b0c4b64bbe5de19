"""Save tests/fixtures/autoencoders.zip: tiny autoencoders, each written by its own library, with that
library's encodings and reconstructions of some states. Needs eai-sparsify and sae-lens, which CI lacks.
"""

import json
import zipfile
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import sae_lens
import sparsify
import torch
from safetensors.torch import save_file

WIDTH, FEATURES = 8, 12
LENS = {
    "standard": ("standard", {}),
    "unbiased": ("standard", {"apply_b_dec_to_input": False}),
    "layer-norm": ("standard", {"normalize_activations": "layer_norm"}),
    "constant-norm": ("standard", {"normalize_activations": "constant_norm_rescale"}),
    "gated": ("gated", {}),
    "jumprelu": ("jumprelu", {}),
    "topk": ("topk", {"k": 3}),
    "topk-rescaled": ("topk", {"k": 3, "rescale_acts_by_decoder_norm": True}),
}
# As SAELens wrote its configuration before version 6. Today's SAELens says what such a file means.
BEFORE_6 = {
    "old": {"hook_point": "blocks.1.attn.hook_z", "reshape_activations": "none"},
    "old-topk": {
        "hook_name": "blocks.1.hook_mlp_out",
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": 3},
        "normalize_activations": "layer_norm",
        "model_from_pretrained_kwargs": {"center_writing_weights": False},
    },
}


def randomised(autoencoder):
    for weight in autoencoder.parameters():
        weight.normal_(std=0.5)
    return autoencoder


def new_lens(architecture, options):
    config = {"architecture": architecture, "d_in": WIDTH, "d_sae": FEATURES, **options}
    return sae_lens.SAE.from_dict(config | {"metadata": {"hook_name": "blocks.1.hook_resid_post"}})


def save_expected(folder, encoded, rebuilt):
    save_file({"states": states, "encoded": encoded, "rebuilt": rebuilt}, folder / "expected.safetensors")


def save_what_lens_computes(folder):
    loaded = sae_lens.SAE.load_from_disk(folder)
    encoded = loaded.encode(states)
    save_expected(folder, encoded, loaded.decode(encoded))


torch.manual_seed(0)
torch.set_grad_enabled(False)
states = 3 * torch.randn(10, WIDTH) + 1
with TemporaryDirectory() as scratch:
    root = Path(scratch)
    for activation in ("topk", "groupmax"):
        folder = root / "sparsify" / activation / "layers.1"
        config = sparsify.SaeConfig(activation=activation, num_latents=FEATURES, k=3)
        randomised(sparsify.Sae(WIDTH, config)).save_to_disk(folder)
        found = sparsify.Sae.load_from_disk(folder)(states)
        encoded = torch.zeros(len(states), FEATURES).scatter(1, found.latent_indices, found.latent_acts)
        save_expected(folder, encoded, found.sae_out)
    for name, made in LENS.items():
        randomised(new_lens(*made)).save_model(root / "saelens" / name)
    for name, options in BEFORE_6.items():
        _, path = randomised(new_lens("standard", {})).save_model(root / "saelens" / name)
        path.write_text(json.dumps({"d_in": WIDTH, "d_sae": FEATURES, "dtype": "torch.float32", **options}))
    config = sae_lens.BatchTopKTrainingSAEConfig(d_in=WIDTH, d_sae=FEATURES, k=3)
    config.metadata.hook_name = "blocks.1.hook_resid_post"
    training = randomised(sae_lens.BatchTopKTrainingSAE(config))
    training.topk_threshold.fill_(1.5)
    training.save_inference_model(root / "saelens" / "batchtopk")
    for folder in (root / "saelens").iterdir():
        save_what_lens_computes(folder)
    (root / "versions.json").write_text(
        json.dumps({each: version(each) for each in ("eai-sparsify", "sae-lens")})
    )
    archive = Path(__file__).resolve().parent / "fixtures" / "autoencoders.zip"
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as saved:
        for path in sorted(root.rglob("*.*")):
            if path.is_file():
                saved.write(path, path.relative_to(root))
