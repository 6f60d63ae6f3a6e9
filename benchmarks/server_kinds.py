"""The shipped suites on each kind of real vLLM that runs on a CPU: a recorded boot, and then a gated one.

It uses the small test sizes of `smollm2-cpu`. Its baselines have one boot, so on a noisy machine a timed
test often ends as `inconclusive`.

usage: server_kinds.py [base|embeddings|reranker|draft|attached|sampled ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from audit_trials import DRAFTED, LARGE, Trial

from pytest_vllmbench.presets.changes import with_settings
from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.servers.environment import ensure_environment
from pytest_vllmbench.servers.ports import LOOPBACK, free_port
from pytest_vllmbench.servers.process import LAUNCH_ENV

KEY = "a-key-for-this-trial"
OTHER_MODEL = {
    "speculative-config": None,
    "revision": None,
    "tokenizer-revision": None,
    "max-model-len": None,
}
POOLING = {**OTHER_MODEL, "runner": "pooling", "enable-prompt-tokens-details": None}
PARSERS = {
    "speculative-config": None,
    "max-model-len": 4096,
    "max-num-batched-tokens": 2048,
    "enable-auto-tool-choice": True,
    "tool-call-parser": "hermes",
    "reasoning-parser": "qwen3",
    "enable-lora": True,
}
KINDS: dict[str, dict[str, Any]] = {
    "base": {"model": "distilbert/distilgpt2", "server": OTHER_MODEL},
    "embeddings": {"model": "sentence-transformers/all-MiniLM-L6-v2", "server": POOLING},
    "reranker": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "server": POOLING},
    "draft": {"model": LARGE, "server": DRAFTED},
    "attached": {"server": PARSERS},
    # The CPU build dies where it samples under speculation, or with a seed in a chunked prefill.
    "sampled": {
        "server": {"speculative-config": None, "max-num-batched-tokens": 2048},
        "sampling": {"temperature": 0.7},
    },
}
# Of the CPU preset, only the sizes of its tests stay: nothing says what a model gets right, or must reach.
UNTAILORED = {"expect": None, "quality": {"canaries": None}}
MAKE_LORA = """
import json, sys, torch
from safetensors.torch import save_file
torch.manual_seed(0)
name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"
shapes = {"A": (8, 576), "B": (576, 8)}
weights = {name.format(n, side): 0.05 * torch.randn(shape) for n in range(30) for side, shape in shapes.items()}
save_file(weights, f"{sys.argv[1]}/adapter_model.safetensors")
config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"], "bias": "none"}
json.dump(config, open(f"{sys.argv[1]}/adapter_config.json", "w"))
"""
OWN_TESTS = """
import json
from openai import OpenAI

def test_the_lora_answers_otherwise(vllm_bench):
    assert vllm_bench.outputs(model="lora").outputs != vllm_bench.outputs().outputs
    vllm_bench.audit(["alone"], model="lora")

def test_a_forced_call_is_parsed(vllm_bench):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Cairo"]}}, "required": ["city"]}
    row = {"prompt": "Weather in Oslo?", "tools": [{"name": "weather", "strict": True, "parameters": city | {"additionalProperties": False}}]}
    row["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    (call,) = vllm_bench.throughput(prompts=[row], output_tokens=48).replies[0].tool_calls
    assert call.name == "weather" and json.loads(call.arguments)

def test_the_sdk(vllm_server):
    sdk = OpenAI(base_url=vllm_server.url, api_key=vllm_server.api_key)
    assert sdk.completions.create(model="lora", prompt="One, two,", max_tokens=3).choices[0].text
"""


@contextmanager
def running_already(trial: Trial) -> Iterator[dict[str, Any]]:
    """Starts the server as its owner would, and gives the keys that attach to it."""
    flags = PARSERS | {"lora-modules": f"lora={trial.folder}"}
    preset = with_settings(
        Library(trial.folder / "suites" / "presets").load("smollm2-cpu"), {"server": flags}, ""
    )
    programs, port = ensure_environment(preset.launch, print) / "bin", free_port()
    subprocess.run([programs / "python", "-c", MAKE_LORA, trial.folder], check=True)
    (trial.folder / "suites" / "test_own.py").write_text(OWN_TESTS)
    env = (
        os.environ
        | LAUNCH_ENV
        | preset.env
        | {"VLLM_API_KEY": KEY, "PATH": f"{programs}:{os.environ['PATH']}"}
    )
    with (
        (trial.folder / "server.log").open("w") as log,
        subprocess.Popen(preset.command_line(LOOPBACK, port), env=env, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.HTTPError):
                    httpx.get(f"http://{LOOPBACK}:{port}/health", trust_env=False)
                    break
                time.sleep(1)
            yield {
                "server": flags,
                "launch": {"url": f"http://{LOOPBACK}:{port}/v1"},
                "client": {"api_key": KEY},
            }
        finally:
            server.terminate()


def record_and_gate(trial: Trial, name: str, keys: dict[str, Any]) -> None:
    for arguments in (["--vllmbench-update"], []):
        began = time.monotonic()
        result = trial.run({"extends": ["smollm2-cpu"], **UNTAILORED, **keys}, *arguments)
        ran = [case for case in result.cases if case.outcome != "skipped"]
        print(f"{name}: {result.verdict}; {len(ran)} tests in {time.monotonic() - began:.0f} s", flush=True)
        for ruling in [ruling for ruling in result.rulings if ruling.status != "held"][:5]:
            print(f"  {ruling.status}: {ruling}", flush=True)


if __name__ == "__main__":
    if not KINDS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    os.environ.pop("CI", None)
    for kind in sys.argv[1:] or KINDS:
        project = Trial(tempfile.mkdtemp(prefix=f"vllmbench-{kind}-"))
        print(f"{kind}: its results are in {Path(project.folder)}", flush=True)
        if kind == "attached":
            with running_already(project) as attaching:
                record_and_gate(project, kind, attaching)
        else:
            record_and_gate(project, kind, KINDS[kind])
