"""llama.cpp as a peer, in float32, for SmolLM2. It needs llama-server on the PATH, and the gguf package."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import URLError
from urllib.request import Request, urlopen

import gguf
import torch

CONTEXT = 1024


def write_gguf(model, tokenizer, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_vocabulary(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, tokenizer):
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


@contextmanager
def served(model, tokenizer, slots):
    """The address of a server of our own, whose cache is empty."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with TemporaryDirectory() as folder:
        write_gguf(model, tokenizer, path := Path(folder, "model.gguf"))
        options = f"--port {port} -np {slots} -c {slots * CONTEXT} -t {torch.get_num_threads()}"
        command = ["llama-server", "-m", path, "-ctk", "f32", "-ctv", "f32", *options.split()]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                yield _when_ready(server, f"http://127.0.0.1:{port}")
            finally:
                server.terminate()


def _when_ready(server, address):
    while server.poll() is None:
        with suppress(URLError), urlopen(f"{address}/health"):
            return address
        time.sleep(0.1)
    raise SystemExit("llama-server did not start.")


def replies(address, prompts, most, stops):
    asked = {"prompt": prompts, "n_predict": most, "top_k": 1, "return_tokens": True}
    with urlopen(Request(f"{address}/completion", json.dumps(asked).encode())) as response:
        found = sorted(json.load(response), key=lambda each: each["index"])
    return [tuple(token for token in each["tokens"] if token not in stops) for each in found]
