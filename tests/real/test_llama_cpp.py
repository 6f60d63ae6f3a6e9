"""The shipped suites on a real llama-server."""

import json
from pathlib import Path

import gguf
import numpy
import pytest
from huggingface_hub import hf_hub_download
from support import ROOT, program, said, write_files

from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.records.store import Store

pytestmark = [pytest.mark.real, pytest.mark.nightly]


def tensors(path):
    data = numpy.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if "shape" in entry:  # bfloat16 is the upper half of a float32
            halves = data[start:][slice(*entry["data_offsets"])].view("<u2")
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


@pytest.fixture
def model(tmp_path):
    """The CPU preset's model as a GGUF file, which its makers do not publish."""
    preset = Library(ROOT / "suites" / "presets").load("smollm2-cpu")

    def fetch(name):
        return Path(hf_hub_download(preset.model, name, revision=preset.server["revision"]))

    config, tokenizer, chat = (
        json.loads(fetch(f"{n}.json").read_bytes()) for n in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    vocabulary, special = (
        tokenizer["model"]["vocab"],
        {token["content"] for token in tokenizer["added_tokens"]},
    )
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer = gguf.GGUFWriter(tmp_path / "smollm2.gguf", "llama")
    for key, value in {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "head_count": heads["q_proj"],
        "head_count_kv": heads["k_proj"],
        "rope_freq_base": config["rope_theta"],
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens],
        "token_merges": [
            merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]
        ],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
        "add_bos_token": False,
        "chat_template": chat["chat_template"],
    }.items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in tensors(fetch("model.safetensors")):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and not halves
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        # conda-forge's build converts 16-bit floats in software, which is several times slower.
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "smollm2.gguf"


def test_the_shipped_suites_pass(model, pytester, cli):
    cli("init")
    preset = {
        "engine": "llama.cpp",
        "model": str(model),
        "launch": {"command": [program("llama-server")]},
        "server": {
            "ctx-size": 2048,
            "parallel": 2,
            "threads": 2,
            "cache-type-k": "f32",
            "cache-type-v": "f32",
        },
        "hardware": {"gpus": 0},
        "workload": {
            "rounds": 1,
            "prompt_tokens": 64,
            "output_tokens": 12,
            "concurrency": [2],
            "cached_depths": [128],
        }
        | {"realistic_tokens": 8, "prompts_per_class": 1, "deep_tokens": 128},
        "quality": {
            "canaries": ["copy"],
            "needle_lengths": [256, 4096],
            "tools": False,
            "output_tokens": 8,
            "consistency": [],
        },
    }
    write_files(pytester.path, {"suites/presets/llama.yaml": json.dumps(preset)})
    result = pytester.runpytest_subprocess("suites/", "--preset", "llama", "-rs", timeout=600)
    assert result.ret == 0, said(result)
    assert "the server's limit is 1024" in said(result)
    measured = Store(pytester.path / ".vllmbench").load("latest").presets[0]
    cold, cached = (m.metrics for m in measured.measurements() if "depth" in m.params)
    assert (measured.identity["engine"], cold["output_tokens"].value) == ("llama.cpp", 12)
    (full,) = (m for m in measured.measurements() if "case=full" in m.key)
    assert full.params["concurrency"] == 2
    assert cached["cache_hit_rate"].value > 0.4
