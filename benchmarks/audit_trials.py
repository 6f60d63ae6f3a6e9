"""The audit on trial: planted faults and healthy servers on the real vLLM, and its cost on the scripted one.

`planted` patches each fault into SmolLM2-135M in float32, with ngram speculation and a default presence
penalty of 1.5, and gives the audit no baseline. `batch` repeats the faults of a batch in bfloat16 with 32
rows. `lossy` plants a KV cache of 4 bits, alone and under other faults. `sampled` tries vLLM's CPU sampling
bug with and without a patch.

`healthy` runs float32 and bfloat16, each with no speculation, with ngram and with a draft model. Under
speculation the path `sampled` is left out, for that bug. `price` compares with a baseline in float32. Its
weights are rounded by our own script, and the damaged copy has the rows of one matrix shifted.

usage: audit_trials.py planted|batch|lossy|healthy [NAME ...] | sampled | price | cost
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from pytest_vllmbench.presets.flags import merge
from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.records.results import PresetResult
from pytest_vllmbench.records.store import Store
from pytest_vllmbench.servers.environment import ensure_environment

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))
from forked import run_module  # noqa: E402
from support import SPECULATION, script_env, write_vllm  # noqa: E402

FAULTS = "lost_writes kv_4_bit shifted_positions lenient batch_leak one_row mixed_batch deep cache hot cool no_top_k late"
SMALL, SMALL_REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
LARGE, LARGE_REVISION = "HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951"
DRAFTER = {"method": "draft_model", "model": SMALL, "revision": SMALL_REVISION}
DRAFTED = {
    "revision": LARGE_REVISION,
    "tokenizer-revision": LARGE_REVISION,
    "speculative-config": DRAFTER | {"prompt_lookup_max": None, "prompt_lookup_min": None},
}
SPECULATING: dict[str, dict[str, Any]] = {
    "ngram": {"server": {}},
    "plain": {"server": {"speculative-config": None}},
    "draft": {"model": LARGE, "server": DRAFTED},
}
PENALISED = {"override-generation-config": {"presence_penalty": 1.5, "frequency_penalty": 0.5}}
AUDITED: dict[str, Any] = {"extends": ["smollm2-cpu"], "quality": {"audit": {"depth": 2048}}}
HEALTHY = {
    f"{dtype}-{name}": keys | {"server": keys["server"] | {"dtype": dtype}}
    for dtype in ("float32", "bfloat16")
    for name, keys in SPECULATING.items()
}
DECODE_TPS, PREFILL_TPS = 30, 1500  # the reference server


class Trial:
    """A fresh project with the shipped suites."""

    def __init__(self, folder: str) -> None:
        self.folder, self.store = Path(folder), Store(Path(folder) / ".vllmbench")
        self.call("pytest_vllmbench.cli", "init")

    def call(self, module: str, *args: str) -> None:
        os.chdir(self.folder)
        with open("output.txt", "a") as output, redirect_stdout(output):
            run_module(module, *args, timeout=None)

    def write(self, preset: dict[str, Any]) -> None:
        (self.folder / "suites" / "presets" / "trial.yaml").write_text(yaml.safe_dump(preset))

    def run(self, preset: dict[str, Any], *args: str) -> PresetResult:
        self.write(preset)
        self.call("pytest", "suites", "--preset=trial", *args)
        return self.store.load("latest").presets[0]

    def scripted(self, **script: Any) -> dict[str, Any]:
        launch = {"command": [str(write_vllm(self.folder / "bin")), "serve"]}
        server = SPECULATION | {"max-num-seqs": 8, "max-model-len": 32768}
        return {
            "model": "tiny",
            "launch": launch,
            "server": server,
            "env": script_env(**script),
            "hardware": {"gpus": 0},
        }


def show(name: str, result: PresetResult) -> None:
    wrong = dict.fromkeys(
        r.metric.partition(".")[2] or r.key for r in result.rulings if r.status != "held" and r.key
    )
    audits = [found for found in result.measurements() if found.paths]
    tries = [found for audit in audits for path in audit.paths.values() for found in path]
    print(
        f"{name}: {result.verdict}; not held: {', '.join(wrong) or 'nothing'};",
        f"worst KL {max((found.kl or 0 for found in tries), default=float('nan')):.2g};",
        f"floor {max((found.floor for found in tries), default=float('nan')):.2g};",
        f"{sum(found.forbidden for found in tries)} forbidden;",
        f"surprise {max((found.surprise for found in tries), key=abs, default=float('nan')):+.1f};",
        f"not tried: {', '.join(path for audit in audits for path in audit.not_covered) or 'nothing'}",
        flush=True,
    )
    for ruling in result.rulings:
        if said := ruling.reason.partition("\n")[0] or ruling.price:
            print(f"  {said}", flush=True)
    for found in tries:
        if found.worst_row:
            print(
                f"  {found.label}: KL {found.kl:.2g}, {found.worst_row}, cache gap {found.cache_gap}",
                flush=True,
            )


def one_after_another(trial: Trial, faults: Sequence[str], keys: dict[str, Any]) -> None:
    """Audits one boot under each fault."""
    switch = trial.folder / "fault"
    switch.write_text(faults[0])
    env = {"PYTHONPATH": str(HERE / "planted"), "PLANTED_FAULT": str(switch)}
    preset = merge(AUDITED, keys | {"env": env})
    trial.write(preset)
    trial.call("pytest_vllmbench.cli", "up", "trial")
    try:
        for fault in faults:
            switch.write_text(fault)
            show(fault, trial.run(preset, "-k", "audit"))
    finally:
        trial.call("pytest_vllmbench.cli", "down")


def planted(trial: Trial, *names: str) -> None:
    one_after_another(trial, names or ["none", *FAULTS.split()], {"server": PENALISED})


def batch(trial: Trial, *names: str) -> None:
    server = {"dtype": "bfloat16", "max-num-seqs": 32}
    audit = {"depth": 1024, "paths": ["alone", "short", "batch", "beside", "depth", "cache"]}
    faults = names or ["none", "batch_leak", "one_row", "mixed_batch"]
    one_after_another(trial, faults, {"server": server, "quality": {"audit": audit}})


def lossy(trial: Trial, *names: str) -> None:
    faults = names or ["lossy_cache", "lossy_cache+lost_writes", "lossy_cache+cache"]
    audit = {"depth": 1024, "paths": ["alone", "short", "batch", "depth", "cache"]}
    one_after_another(trial, faults, {"gate": {"max_kl": 0.1}, "quality": {"audit": audit}})


def sampled(trial: Trial) -> None:
    one_after_another(trial, ["mended_sampling", "none"], {"quality": {"audit": {"paths": ["sampled"]}}})


def healthy(trial: Trial, *names: str) -> None:
    for name in names or HEALTHY:
        show(name, trial.run({**AUDITED, **HEALTHY[name]}, "-k", "audit"))


def price(trial: Trial) -> None:
    base = {"extends": ["smollm2-cpu"]}
    launch = Library(trial.folder / "suites" / "presets").load("smollm2-cpu").launch
    python = ensure_environment(launch, print) / "bin" / "python"
    trial.run(base, "-k", "drift", "--vllmbench-update")
    changes: dict[str, dict[str, Any]] = {"unchanged": {}, "bfloat16": {"server": {"dtype": "bfloat16"}}}
    for name in ("8-bit", "5-bit", "damaged"):
        folder = trial.folder / name
        subprocess.run(
            [python, HERE / "planted" / "lossy_weights.py", SMALL, SMALL_REVISION, name, folder], check=True
        )
        changes[name] = {"model": str(folder), "server": {"revision": None, "tokenizer-revision": None}}
    for name, keys in changes.items():
        result = trial.run(base | keys, "-k", "drift")
        print(name, result.verdict, *(ruling.price for ruling in result.rulings if ruling.price), flush=True)


def cost(trial: Trial) -> None:
    """Each stream decodes at the same rate, so a batch of requests takes as long as its longest lane."""
    for label, quality in (
        ("with memory to spare", {"score_limit": 1 << 20}),
        ("with none", {"score_limit": 640}),
    ):
        journal = trial.folder / f"{len(label)}.jsonl"
        trial.run(trial.scripted(journal=str(journal)) | {"quality": quality}, "-k", "audit")
        bodies = [
            entry["body"] for entry in map(json.loads, journal.read_text().splitlines()) if "body" in entry
        ]
        prefilled = sum(len(body["prompt"]) for body in bodies if "prompt_logprobs" in body)
        steps: float = sum("prompt_logprobs" in body for body in bodies)
        batches: list[list[dict[str, Any]]] = []
        for line in trial.store.requests(trial.store.load("latest").id, "trial"):
            batches.append([]) if "key" in line else batches[-1].append(line["reply"])
        for replies in batches:
            prefilled += sum(reply["prompt_tokens"] - reply.get("cached_tokens", 0) for reply in replies)
            at_once = max(sum(o["sent"] <= r["sent"] < o["ended"] for o in replies) for r in replies)
            lengths = [reply["output_tokens"] for reply in replies]
            steps += max(*lengths, sum(lengths) / min(8, at_once))
        seconds = prefilled / PREFILL_TPS + steps / DECODE_TPS
        print(
            f"{label}: {len(bodies)} requests, {prefilled} tokens of prefill, {steps:.0f} steps: {seconds:.0f} s"
        )


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (planted, batch, lossy, sampled, healthy, price, cost)}
    if sys.argv[1:2] not in ([name] for name in trials):
        sys.exit(__doc__)
    os.environ.pop("CI", None)
    with tempfile.TemporaryDirectory() as scratch:
        trials[sys.argv[1]](Trial(scratch), *sys.argv[2:])
