"""What the tests share: a user's project around the scripted server, and outside data and programs."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from forked import run_module

from pytest_vllmbench.presets.flags import as_text, merge
from pytest_vllmbench.records.raw import digest
from pytest_vllmbench.records.store import Store
from pytest_vllmbench.servers.ownership import alive

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SHARED = ROOT.parent / "shared" / "data"
DATA = TESTS / "data"
USERS_ENV = dict(os.environ)  # before a test replaces HOME

SPECULATION = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 3}}
NOISE = {"jitter": 0.005, "drift": 0.002}  # seeded, and about that of a quiet GPU
WORST_GPU = {"noise": 0.215, "ties": 0.1}  # differs from itself by a KL of 0.036, and on 7% of top tokens
QUIET = dict.fromkeys(NOISE, 0)
SMALL = {
    "model": "tiny",
    "timeouts": {"idle_poll": 0.001, "stop": 0.3},
    "workload": {
        "prompt_tokens": 64,
        "output_tokens": 24,
        "concurrency": [1],
        "realistic_tokens": 24,
        "prompts_per_class": 1,
        "full_streams": 2,
        "deep_tokens": 128,
    },
    "quality": {"output_tokens": 16, "repeats": 2, "needle_lengths": [1024], "needle_depths": [0.5]},
}
SUITE = """
import pytest

@pytest.mark.vllm_quality
def test_needle(vllm_bench):
    run = vllm_bench.needle(1024)
    assert run.recall == 1, run.misses

@pytest.mark.vllm_quality
def test_outputs(vllm_bench):
    vllm_bench.outputs()

def test_speed(vllm_bench):
    vllm_bench.throughput(prompts=["Tell a story."])
"""


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"other people's files are not part of the project: ../shared/data/{name} is absent")
    return SHARED / name


def program(name):
    """Where CI sets VLLMBENCH_TEST_ALL, a missing program is a failure and no skip."""
    found = shutil.which(name, path=f"{USERS_ENV['PATH']}:/usr/sbin")
    if not found:
        (pytest.fail if USERS_ENV.get("VLLMBENCH_TEST_ALL") else pytest.skip)(f"{name} is not installed")
    return found


def deviation_for(kl):
    """The deviation of the scripted model's logits that gives such a KL."""
    return (kl / 0.39) ** 0.5


def script_env(**script):
    return {f"SCRIPT_{name.upper()}": as_text(value) for name, value in script.items()}


def write_vllm(folder):
    """A `vllm` command that is the scripted server."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"#!{sys.executable} -S", "import sys", f"sys.path.insert(0, {str(TESTS)!r})"]
    (folder / "vllm").write_text("\n".join([*lines, "from scripted.server import main", "main()\n"]))
    (folder / "vllm").chmod(0o755)
    return folder / "vllm"


def journal_entries(path, key):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if key in entry]


def eventually(condition, limit=30):
    deadline = time.monotonic() + limit
    while not (found := condition()):
        assert time.monotonic() < deadline, f"it did not happen within {limit} s"
        time.sleep(0.02)
    return found


def signal_each(run, number, part=""):
    """Each process of a run that has `part` in its command line."""
    with suppress(psutil.Error):
        for process in [leader := psutil.Process(run.pid), *leader.children(recursive=True)]:
            with suppress(psutil.Error):
                if part in " ".join(process.cmdline()):
                    process.send_signal(number)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))


class Project:
    """A user's repository with a suite, and the preset `p` on the scripted server."""

    def __init__(self, pytester, recordings):
        self._recordings = recordings
        self.pytester, self.path = pytester, pytester.path
        self.store, self.journal = Store(self.path / ".vllmbench"), self.path / "journal.jsonl"
        self.vllm = write_vllm(self.path / "bin")
        shutil.copy(ROOT / "conftest.py", self.path)
        self.use_exact_clock(True)
        self.suite(SUITE)
        self.preset()

    def use_exact_clock(self, exact):
        self.exact = exact
        clock = "-p scripted.clock" if exact else ""
        pytest_ini = f"[pytest]\npythonpath = {TESTS}\naddopts = -p no:cacheprovider -W ignore::pytest.PytestAssertRewriteWarning -p no:anyio -p no:hypothesispytest -p no:huggingface_hub -p no:timeout {clock}\n"
        (self.path / "pytest.ini").write_text(pytest_ini)

    def suite(self, source, name="test_suite.py"):
        write_files(self.path / "suites", {name: source})

    def use_shipped_suites(self):
        (self.path / "suites" / "test_suite.py").unlink()
        for path in (ROOT / "suites").glob("test_*.py"):
            shutil.copy(path, self.path / "suites")

    def preset(self, name="p", script=None, **keys):
        # Relative paths let projects share a recording, and mean nothing in a container or on another host.
        journal = self.journal if {"launch", "host"} & keys.keys() else self.journal.name
        env = script_env(
            **{
                **NOISE,
                "exact": self.exact,
                "journal": str(journal),
                "live": "live.json",
                **(script or {}),
            }
        )
        launched = {"url", "image", "requirements"} & keys.get("launch", {}).keys()
        launch = {} if launched else {"command": ["bin/vllm", "serve"]}
        preset = merge(SMALL | {"launch": launch, "env": env}, keys)
        write_files(self.path / "suites" / "presets", {f"{name}.yaml": yaml.safe_dump(preset)})

    def run(self, *args, presets=("p",), **script):
        """Runs pytest; keyword arguments change the script for this run."""
        changes = [f"--vllmbench-set=env.{name}={value}" for name, value in script_env(**script).items()]
        named = [f"--preset={name}" for name in presets]
        return run_module("pytest", "suites", *named, *changes, *args, timeout=240)

    def record(self, *args, boots=None, **more):
        """Records a baseline, of one boot by pytest or of so many `boots` by the command.

        Where another test has recorded this very project, what that left behind is copied.
        """
        files = {str(path.relative_to(self.path)): path for path in self.path.rglob("*") if path.is_file()}
        ours = {
            name: value for name, value in os.environ.items() if name.startswith(("VLLM", "CI", "STAND_IN"))
        }
        ours = {
            name: value for name, value in ours.items() if name not in ("VLLMBENCH_LOCKS", "VLLMBENCH_SYSFS")
        }
        shared = self._recordings / digest(
            [args, boots, more, ours, {n: p.read_bytes() for n, p in sorted(files.items())}]
        )
        if shared.exists():
            shutil.copytree(shared, self.path, dirs_exist_ok=True)
            return
        if boots:
            result = self.cli("record", "p", f"--boots={boots}", "--", *args)
        else:
            result = self.run("--vllmbench-update", *args, **more)
        assert result.ret == 0, said(result)
        if self.exact and self.journal.name not in files:
            scratch = shared.with_suffix(f".{os.getpid()}")
            shutil.copytree(self.path, scratch, ignore=shutil.ignore_patterns("__pycache__"))
            with suppress(OSError):  # another worker was first
                scratch.rename(shared)

    def live(self, **script):
        """Changes the server behind the back of its preset, as an upgrade or a busy neighbour does."""
        (self.path / "live.json").write_text(json.dumps(script))

    def paste(self, result):
        """Runs the command that a run advises, through a shell."""
        command = advised(result)[0].replace("--boots 5", "--boots 1")
        return self.pytester.run("sh", "-c", f"PATH={Path(sys.executable).parent}:$PATH; {command}")

    def cli(self, *args):
        return run_module("pytest_vllmbench.cli", *args, timeout=400)

    def start(self, module, *args):
        """In the background, with its output in a pipe."""
        command = [sys.executable, "-m", module, *args]
        return subprocess.Popen(
            command,
            cwd=self.path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # If a shell started these tests with &, children would inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def latest(self):
        return self.store.load("latest").presets[0]

    def move_baseline_to_an_h100(self):
        baseline = self.baseline()
        baseline["machine"]["facts"]["gpu"] = "H100"
        self.baseline_path().write_text(json.dumps(baseline))
        return baseline

    def baseline_path(self, name="p"):
        return self.path / "baselines" / "box" / f"{name}.json"

    def baseline(self, name="p"):
        return json.loads(self.baseline_path(name).read_text())

    @property
    def boots(self):
        return journal_entries(self.journal, "boot")

    @property
    def requests(self):
        return journal_entries(self.journal, "body")

    @property
    def survivors(self):
        return [pid for boot in self.boots for pid in (boot["pid"], boot["engine"]) if pid and alive(pid)]


def said(result):
    return f"{result.stdout}\n{result.stderr}"


def ending(result):
    """Our summary, from its heading on."""
    start = next(at for at, line in enumerate(result.outlines) if re.match("=+ vllmbench: ", line))
    return result.outlines[start:]


def summed_up(result):
    """Our summary as one line, wherever it was wrapped."""
    return " ".join(" ".join(ending(result)[1:]).split())


def advised(result):
    """The commands that a summary offers, but for `why` and `report`, which have tests of their own."""
    *lines, last = ending(result)
    commands = [*re.findall(r"`((?:vllmbench|pytest) [^`]+)`", "\n".join(lines)), last]
    return [command for command in commands if not command.startswith(("vllmbench why", "vllmbench report"))]


def run_line(command):
    """A command line as a user would paste it."""
    name, *words = shlex.split(command)
    if name not in ("pytest", "vllmbench"):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        return pytest.RunResult(done.returncode, done.stdout.splitlines(), [], 0)
    return run_module("pytest" if name == "pytest" else "pytest_vllmbench.cli", *words, timeout=240)
