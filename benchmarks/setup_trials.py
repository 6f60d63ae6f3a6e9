"""Patches, an upgrade and the cost of an identity, on the real vLLM.

`patches` runs A/Bs of a patch that sleeps in each step and of one that adds a comment, and checks that the
unpatched server is as before. `upgrade` runs the commands of docs/how-to.md word for word.

usage: setup_trials.py patches|identity [docker] | upgrade
"""

import difflib
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from audit_trials import HERE, Trial
from releases import keys_of
from standins import engines

from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.servers import container, observed, process, reservation
from pytest_vllmbench.servers.connection import Connection
from pytest_vllmbench.servers.deployment import Deployment
from pytest_vllmbench.servers.environment import ensure_environment
from pytest_vllmbench.servers.resources import Site

WORKER = "vllm/v1/worker/gpu_worker.py"
STEP = "        intermediate_tensors = None\n        forward_pass ="
ONE_TEST = ("-k", "test_throughput")
CPU = {"extends": ["smollm2-cpu"], "expect": None, "workload": {"concurrency": [1]}}


def environment_of(trial: Trial) -> Path:
    return ensure_environment(Library(trial.folder / "suites" / "presets").load("smollm2-cpu").launch, print)


def write_patch(trial: Trial, name: str, path: str, before: str, added: str) -> str:
    """Writes a patch that puts some lines before a place in the installed vLLM."""
    old = next(environment_of(trial).glob(f"lib/*/site-packages/{path}")).read_text()
    new = old.replace(before, added + before, 1)
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{path}", f"b/{path}")
    (trial.folder / name).write_text("".join(lines))
    return name


@contextmanager
def in_docker(trial: Trial) -> Iterator[dict[str, Any]]:
    """Gives the keys that put the environment into an empty image, on a Docker of its own."""
    environment = environment_of(trial)
    shown = {"/usr", "/etc", str((environment / "bin" / "python").resolve().parent.parent), str(environment)}
    launch = {
        "image": engines.IMAGE,
        "entrypoint": [f"{environment}/bin/vllm", "serve"],
        "volumes": [f"{folder}:{folder}:ro" for folder in shown],
        "network": "host",
    }
    with engines.running("docker") as client:
        os.environ["DOCKER_HOST"] = client.address
        yield {"launch": launch, "env": {"HF_HUB_OFFLINE": "1"}}


def last_lines(trial: Trial, count: int) -> str:
    return "\n".join((trial.folder / "output.txt").read_text().strip().splitlines()[-count:])


def patches(trial: Trial, keys: dict[str, Any]) -> None:
    trial.write(CPU | keys)
    for name, line in (("comment.patch", "# A comment."), ("sleep.patch", "__import__('time').sleep(0.15)")):
        patch = write_patch(trial, name, WORKER, STEP, f"        {line}\n")
        trial.call("pytest_vllmbench.cli", "ab", "trial", "--patch", patch, "--max-boots=4", "--", *ONE_TEST)
        trial.call("pytest_vllmbench.cli", "log", name)
        print(last_lines(trial, 3), flush=True)
    after = trial.run(CPU | keys, *ONE_TEST)
    speed = next(after.measurements()).metrics["decode_tps"].value
    print(f"afterwards: decode_tps {speed:.1f}, build.vllm {after.identity['build.vllm']}")


def identity(trial: Trial, keys: dict[str, Any]) -> None:
    """Times each step that looks for the identity, within real boots."""
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.monotonic()
            result = function(*args, **kwargs)
            spent[-1] += time.monotonic() - began
            return result

        return call

    steps: list[tuple[object, str]] = [
        (reservation, "ensure_environment"),
        (process, "survey_launcher"),
        (process, "source_identity"),
        (process, "Installation"),
        (container, "Installation"),
        (Connection, "boot_log"),
        (observed, "of_launched"),
    ]
    for owner, name in steps:
        setattr(owner, name, timed(getattr(owner, name)))
    trial.write(CPU | keys)
    preset = Library(trial.folder / "suites" / "presets").load("trial")
    boots = []
    for _ in range(3):
        spent.append(0.0)
        deployment = Deployment(preset, Site(trial.folder, lambda _: None), trial.folder / "server.log")
        deployment.start()
        deployment.stop()
        boots.append(deployment.boot.seconds)
        (trial.folder / "server.log").unlink()
    seconds = ", ".join(f"{value:.2f}" for value in spent)
    print(f"{len(deployment.identity)} keys in {seconds} s: {median(spent) / median(boots):.1%} of a boot")


def upgrade(trial: Trial) -> None:
    """Records 0.26.0, and then follows the how-to to 0.32.0."""
    trial.write(CPU | keys_of("0.26.0"))
    trial.call("pytest_vllmbench.cli", "record", "trial", "--boots=2")
    trial.write(CPU | keys_of("0.32.0"))
    page = (HERE.parent / "docs" / "how-to.md").read_text()
    for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", page)[:2]).splitlines():
        name, *words = shlex.split(line)
        trial.call("pytest" if name == "pytest" else "pytest_vllmbench.cli", *words)
        print(f"$ {line}\n{last_lines(trial, 30 if name == 'pytest' else 4)}", flush=True)
    baseline = next(trial.folder.glob("baselines/*/trial.json")).read_text()
    print("releases in the baseline:", set(re.findall(r'"version": "(.*?)"', baseline)))
    print((trial.folder / "baselines" / "experiments.jsonl").read_text())


if __name__ == "__main__":
    os.environ.pop("CI", None)
    project = Trial(tempfile.mkdtemp(prefix="vllmbench-setups-"))
    print(f"its results are in {project.folder}", flush=True)
    if sys.argv[1:] == ["upgrade"]:
        upgrade(project)
    elif sys.argv[1:2] in (["patches"], ["identity"]):
        with ExitStack() as stack:
            more = stack.enter_context(in_docker(project)) if sys.argv[2:] == ["docker"] else {}
            (patches if sys.argv[1] == "patches" else identity)(project, more)
    else:
        sys.exit(__doc__)
