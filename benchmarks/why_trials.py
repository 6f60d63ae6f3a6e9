"""`vllmbench why` on faults that are planted in the real vLLM, and on one of its own.

Each slowdown is hidden among three harmless changes, and the other faults have no baseline. Each `repro.py`
must exit with 1 on the fault, and with 0 on the cured server.

usage: why_trials.py slow [attention|sleep|steps ...] | wrong [lenient|cache ...] | sampling
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from audit_trials import HERE, Trial
from setup_trials import CPU, ONE_TEST, STEP, WORKER, last_lines, write_patch

from pytest_vllmbench.presets.flags import merge
from pytest_vllmbench.servers.kept import Kept

CLI = "pytest_vllmbench.cli"
MORE_ATTENTION = """_attend_once = cpu_attention_with_kv_cache
def cpu_attention_with_kv_cache(*args, **kwargs):
    for _ in range(80):
        _attend_once(*args, **kwargs)
"""


def why(trial: Trial, name: str, lines: int) -> Path:
    """Gives the folder for upstream."""
    began = time.monotonic()
    trial.call(CLI, "why")
    output = (trial.folder / "output.txt").read_text()
    print(f"{name}, in {time.monotonic() - began:.0f} s:")
    print(
        *re.findall(r"(?m)^(?:report, from|repro\.py|there is no|cure:|cause:|not found).*", output)[-lines:],
        sep="\n",
        flush=True,
    )
    return max(trial.store.folder.glob("experiments/2*/upstream"))


def slow(trial: Trial, names: Sequence[str]) -> None:
    comment = write_patch(
        trial, "comment.patch", "vllm/v1/core/sched/scheduler.py", "class Scheduler(", "# A comment.\n"
    )
    sleep = write_patch(trial, "sleep.patch", WORKER, STEP, "        __import__('time').sleep(0.15)\n")
    attention = write_patch(
        trial, "attention.patch", "vllm/_custom_ops.py", "def cpu_gemm_wna16(", MORE_ATTENTION
    )
    faults: dict[str, dict[str, Any]] = {
        "attention": {"launch": {"patches": [attention, comment]}},
        "sleep": {"launch": {"patches": [comment, sleep]}},
        "steps": {"server": {"max-num-batched-tokens": 8}},
    }
    harmless = {"server": {"max-num-seqs": 7}, "env": {"LAB_LOGGING": "2"}, "launch": {"patches": [comment]}}
    trial.write(CPU)
    trial.call(CLI, "record", "trial", "--boots=2", "--", *ONE_TEST)
    for name in names or faults:
        print(f"{name}: {trial.run(CPU | merge(harmless, faults[name]), *ONE_TEST).verdict}", flush=True)
        why(trial, name, 4)


def wrong(trial: Trial, names: Sequence[str]) -> None:
    planted = trial.folder / "fault.txt"
    env = {"PYTHONPATH": str(HERE / "planted"), "PLANTED_FAULT": str(planted)}
    scripts = {}
    for name in names or ("lenient", "cache"):
        planted.write_text(name)
        audit = {"paths": ["cache" if name == "cache" else "alone"]}
        print(
            f"{name}: {trial.run(CPU | {'env': env, 'quality': {'audit': audit}}, '-k', 'audit').verdict}",
            flush=True,
        )
        scripts[name] = why(trial, name, 4) / "repro.py"
    planted.write_text("none")
    trial.call(CLI, "up", "trial")
    try:
        state = Kept(trial.store.kept, "trial").state
        assert state, last_lines(trial, 5)
        for fault, name in [*(("none", name) for name in scripts), *((name, name) for name in scripts)]:
            planted.write_text(fault)
            done = subprocess.run([sys.executable, "-I", scripts[name], f"http://127.0.0.1:{state.port}"])
            print(f"the script of {name}, with the fault {fault}: exits with {done.returncode}", flush=True)
    finally:
        trial.call(CLI, "down")


def sampling(trial: Trial) -> None:
    """Follows the text of the report in an empty folder. Pip's own sources stand in for PyTorch's index."""
    keys = {"quality": {"audit": {"paths": ["sampled"]}}, "launch": {"extra_index": None}}
    print(trial.run(CPU | keys, "-k", "audit").verdict, flush=True)
    issue = (why(trial, "sampling", 4) / "issue.md").read_text()
    blocks = dict(re.findall(r"(?s)```(sh|python)\n(.*?)\n```", issue))
    folder = Path(tempfile.mkdtemp())
    (folder / "repro.py").write_text(blocks["python"])
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["UV_FIND_LINKS"] = env.get("PIP_FIND_LINKS", str(folder))
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            ["bash", "-ec", blocks["sh"]], cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while (
                server.poll() is None
                and "Application startup complete" not in (folder / "server.log").read_text()
            ):
                time.sleep(1)
            time.sleep(1)
            done = subprocess.run([folder / ".venv" / "bin" / "python", "repro.py"], cwd=folder, env=env)
            print(f"from the text alone, in {folder}: exits with {done.returncode}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    os.environ.pop("CI", None)
    if sys.argv[1:2] not in (["slow"], ["wrong"], ["sampling"]):
        sys.exit(__doc__)
    project = Trial(tempfile.mkdtemp(prefix="vllmbench-why-"))
    print(f"its results are in {project.folder}", flush=True)
    if sys.argv[1] == "sampling":
        sampling(project)
    else:
        (slow if sys.argv[1] == "slow" else wrong)(project, sys.argv[2:])
