"""Asking a server's own Python what it has installed."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from . import probe

LIMIT = 60  # seconds


class Survey(Struct, frozen=True):
    """What probe.py has found."""

    package: str  # the folder of vLLM; empty if this Python has none
    versions: dict[str, str]
    builds: dict[str, str]  # a digest of vLLM, and of each package that came from a file or a repository
    python_path: str
    comes_first: bool  # vLLM lies where Python looks before PYTHONPATH
    tree: dict[str, str | None]  # see probe._tree


def probe_arguments(argv: Sequence[str], wanted: Sequence[str], may_switch: bool) -> list[str]:
    """Gives the arguments for a Python. If it `may_switch`, it hands over to the one that runs `argv`."""
    script = argv[0]
    if os.path.basename(script).startswith("python"):
        words = [word for word in argv[1:] if word == "-m" or not word.startswith("-")]
        script = "" if words[:1] in ([], ["-m"]) else words[0]
    request = {"program": argv[0], "script": script, "wanted": list(wanted), "may_switch": may_switch}
    return ["-c", probe.RUN, Path(probe.__file__).read_text("utf-8"), json.dumps(request)]


def read_survey(output: bytes) -> Survey | None:
    answer = output.rpartition(probe.ANSWER.encode())[2].partition(b"\n")[0]
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(answer, type=Survey)
    return None


def survey_here(
    argv: Sequence[str], env: Mapping[str, str], folder: Path, wanted: Sequence[str] = ()
) -> Survey | None:
    """Surveys the Python that runs a command on this host. Gives None if it is no Python's."""
    name = argv[0]
    program = str(folder / name) if "/" in name else shutil.which(name, path=env.get("PATH"))
    if program and (python := probe.interpreter(program)):
        command = [python, *probe_arguments(argv, wanted, may_switch=False)]
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=LIMIT, env=env, cwd=folder
            )
            return read_survey(done.stdout)
    return None
