"""The audit on scripted servers that are as noisy as healthy GPUs, with and without a fault in the batch.

Each run has its own seed. An alarm is any ruling but `held`.

The servers have the published gap between decode and prefill of bfloat16, hybrid models, gpt-oss, NVFP4,
and caches in fp8 or TurboQuant. The manual's healthy runs are half with 64 rows and half with 256. The
slight leak has a KL of 0.026.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from math import sqrt
from pathlib import Path
from typing import Any

from pytest_vllmbench import Bench, Preset
from pytest_vllmbench.bench.call import References
from pytest_vllmbench.bench.notebook import Notebook
from pytest_vllmbench.servers.deployment import Deployment
from pytest_vllmbench.servers.resources import Site

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from builders import gated, run
from support import SPECULATION, deviation_for, script_env, write_vllm

Script = dict[str, Any]


def wavering(kl: float, ties: float = 0.03) -> Script:
    """Any two ratings differ by so much, which the floor shows."""
    return {"noise": deviation_for(kl) / sqrt(2), "ties": ties}


def steady(kl: float) -> Script:
    """Decoding differs from prefill, in the same way each time. The floor is 0."""
    return {"gap": deviation_for(kl), "ties": 0.03}


def compressed(kl: float) -> Script:
    return {"cache_gap": deviation_for(kl), "ties": 0.03}


SERVERS: dict[str, Script] = {
    "bf16": wavering(0.0006),
    "bf16-moe": wavering(0.0015),
    "hybrid-mtp": steady(0.008),
    "hybrid-reuse": steady(0.0025) | {"state_fault": "cached", "damage": deviation_for(0.0095)},
    "deepseek": steady(0.01),
    "gpt-oss": steady(0.02),
    "nvfp4": wavering(0.036, ties=0.1),
    "fp8": compressed(0.003),
    "turboquant_k8v4": compressed(0.012),
    "turboquant_4bit_nc": compressed(0.042),
    "turboquant_3bit_nc": compressed(0.19),
}
PRICES = {"turboquant_4bit_nc": 0.06, "turboquant_3bit_nc": 0.25}
FAULTS: dict[str, Script] = {
    "none": {},
    "row": {"state_fault": "row", "damage": deviation_for(0.4)},
    "leak": {"state_fault": "crowd", "damage": deviation_for(0.026)},
}


@contextmanager
def booted(name: str, rows: int, folder: Path) -> Iterator[Deployment]:
    cache = {"kv-cache-dtype": name} if "cache_gap" in SERVERS[name] else {}
    keys = {
        "name": "p",
        "model": "tiny",
        "launch": {"command": [str(write_vllm(folder)), "serve"]},
        "server": SPECULATION | cache | {"max-num-seqs": rows},
        "env": script_env(exact=True, live=str(folder / "live.json")),
        "hardware": {"gpus": 0},
        "quality": {"audit": {"batch": rows, "depth": 256}, "score_limit": 640},
        "gate": {"max_kl": PRICES.get(name)},
    }
    deployment = Deployment(Preset.model_validate(keys), Site(folder, lambda _: None), folder / "server.log")
    deployment.start()
    try:
        yield deployment
    finally:
        deployment.stop()


def alarms(name: str, fault: str, rows: int, seeds: range) -> list[str]:
    found = []
    with tempfile.TemporaryDirectory() as scratch, booted(name, rows, Path(scratch)) as deployment:
        preset = deployment.preset
        for seed in seeds:
            luck = {"noise_seed": seed, "bad_row": 1 + seed * 37 % rows}
            (Path(scratch) / "live.json").write_text(json.dumps(SERVERS[name] | FAULTS[fault] | luck))
            deployment.learned.clear()  # as on a new boot
            notebook = Notebook("t::audit", {})
            Bench(deployment, preset, notebook, References()).audit()
            rulings = gated(run(*notebook.measurements), gate=preset.gate.model_dump()).rulings
            if wrong := [r for r in rulings if r.check == "audit" and r.status != "held"]:
                found.append(f"seed {seed}: {wrong[0]}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", default=list(SERVERS), help=", ".join(SERVERS))
    parser.add_argument("--fault", choices=FAULTS, default="none")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.servers:
        seeds = range(options.first_seed, options.first_seed + options.runs)
        found = alarms(name, options.fault, options.rows, seeds)
        print(
            f"{name}, {options.rows} rows, fault {options.fault}: {len(found)} of {len(seeds)} raise an alarm"
        )
        for line in found[:3]:
            print(f"  {line}")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
