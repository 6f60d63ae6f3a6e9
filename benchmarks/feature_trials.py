"""`features()` on the real vLLM: on healthy servers of several kinds, and with planted faults.

The healthy servers are SmolLM2-135M with ngram speculation, that model with a LoRA and a tool parser, and
SmolVLM-256M. None of them thinks. The faults ignore penalties, stop strings, `n`, a LoRA or aborts, or drop
the schema of some requests in a batch.

usage: feature_trials.py KIND [FAULT ...] | cost
"""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from audit_trials import HERE, Trial
from server_kinds import MAKE_LORA, OTHER_MODEL, PARSERS

from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.servers.environment import ensure_environment

OTHER = {**OTHER_MODEL, "max-model-len": 2048, "revision": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"}
KINDS: dict[str, dict[str, Any]] = {
    "ngram": {},
    "lora": {"server": PARSERS | {"reasoning-parser": None, "lora-modules": "lora=."}},
    "vision": {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "server": OTHER
        | {"max-num-batched-tokens": 2048, "mm-processor-kwargs": {"do_image_splitting": False}},
    },
}


def show(trial: Trial, fault: str, preset: dict[str, Any]) -> None:
    began = time.monotonic()
    result = trial.run(preset, "-k", "test_features")
    tries = {name: found for run in result.measurements() for name, found in run.features.items()}
    working = sum(found.state == "works" for found in tries.values())
    print(f"{fault}: {result.verdict} after {time.monotonic() - began:.0f} s; {working} features work")
    for name, found in tries.items():
        if found.state == "broken" or (found.story and fault == "none"):
            print(f"  {name}: {found.state}: {found.story}")
    for ruling in result.rulings:
        if ruling.fails and ruling.metric not in tries:
            print(f"  {ruling.reason}")
    sys.stdout.flush()


def main(trial: Trial, kind: str, faults: list[str]) -> None:
    switch = trial.folder / "fault"
    switch.write_text("none")
    env = {"PYTHONPATH": str(HERE / "planted"), "PLANTED_FAULT": str(switch)}
    preset = {"extends": ["smollm2-cpu"], "expect": None, "env": env, **KINDS[kind]}
    if kind == "lora":
        launch = Library(trial.folder / "suites" / "presets").load("smollm2-cpu").launch
        python = ensure_environment(launch, print) / "bin" / "python"
        subprocess.run([python, "-c", MAKE_LORA, trial.folder], check=True)
    trial.write(preset)
    trial.call("pytest_vllmbench.cli", "up", "trial")
    try:
        for fault in faults or ["none"]:
            switch.write_text(fault)
            show(trial, fault, preset)
    finally:
        trial.call("pytest_vllmbench.cli", "down")


def cost(trial: Trial) -> None:
    """Times it on a scripted 27B model, which takes real time here: 30 tok/s for each of 8 streams."""
    pace = {"feature_tps": 30, "prefill": 1 / 1500, "slots": 8}
    thinker = {"template": "has_switch", "thinking": "reasoning", "thinking_tokens": 200, "sees": True}
    tools = {"enable-auto-tool-choice": True}
    everything = tools | {"reasoning-parser": "qwen3", "lora-modules": "lora=."}
    for name, script, flags in (
        ("tools", {}, tools),
        ("and thinking, images and a LoRA", thinker, everything),
    ):
        preset = trial.scripted(**pace, **script)
        show(trial, name, preset | {"server": preset["server"] | flags})


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in [*KINDS, "cost"]:
        sys.exit(f"{__doc__}\nThe kinds are {', '.join(KINDS)}.")
    os.environ.pop("CI", None)
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "cost":
            cost(Trial(scratch))
        else:
            main(Trial(scratch), sys.argv[1], sys.argv[2:])
