"""The manual's walk-through, and the commands that the product gives as advice, run as they are printed."""

import json
import re
import shlex
import subprocess

import pytest
from forked import run_module
from support import ROOT, SUITE, said, write_files

from pytest_vllmbench.cli import parser

PAGE = (ROOT / "docs" / "walk-through.md").read_text()


def run(command):
    program, *words = shlex.split(command)
    if program not in ("pytest", "vllmbench"):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        return pytest.RunResult(done.returncode, done.stdout.splitlines(), [], 0)
    return run_module("pytest" if program == "pytest" else "pytest_vllmbench.cli", *words, timeout=240)


def test_the_walk_through_goes_as_it_is_printed(project, monkeypatch):
    """On the scripted server, with a suite of three tests."""
    monkeypatch.setenv("HF_HUB_CACHE", str(hub := project.path / "hub"))
    write_files(hub, {"models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/a/config.json": "{}"})
    write_files(project.path, {"start.sh": re.search(r"(?ms)^```bash\n(.*?)^```", PAGE)[1]})
    rules = json.dumps([[{"max-num-batched-tokens": "8"}, {"ttft": 0.04}]])
    project.preset("smollm2-cpu", script={"rules": rules}, hardware={"gpus": 0})
    sessions = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", PAGE))
    verdicts = []
    for command, printed in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions):
        result = run(command)
        if " init " in command:
            for path in (project.path / "suites").glob("test_*.py"):
                path.unlink()
            project.suite(SUITE)
        if command.startswith("cat "):
            assert result.outlines == printed.splitlines()
        if command.startswith("pytest "):
            verdicts.append(verdict := printed.splitlines()[-1].partition(".")[0])
            assert result.outlines[-1].startswith(verdict), said(result)
        else:
            assert result.ret == 0, (command, said(result))
    assert verdicts == ["mine: pass", "mine: regression"]
    assert run("pytest suites/ --preset mine").outlines[-1] == "mine: pass. Nothing to do."


def advised(result):
    return re.findall(r"`((?:vllmbench|pytest) [^`]+)`", result.outlines[-1])


def test_the_commands_after_each_verdict_work(project):
    project.record()
    accept, ab = advised(project.run("-k", "speed", tpot=0.003))
    assert run(ab.replace(" -- ", " --max-boots 4 -- ")).outlines[-1].startswith("regression: decode_tps")
    assert (run(accept).ret, project.run("-k", "speed", tpot=0.003).ret) == (0, 0)
    (gain,) = advised(project.run("-k", "speed"))
    assert (run(gain).ret, project.run("-k", "speed").outlines[-1]) == (0, "p: pass. Nothing to do.")
    for fault in ({"boot": "crash"}, {"collapse_over": 100}):
        (report,) = advised(project.run(**fault))
        assert run(report).ret == 0
        assert f"<title>p: {project.latest.verdict}" in (project.store.folder / "report.html").read_text()
    project.baseline_path().unlink()
    (record,) = advised(project.run("-k", "speed"))
    assert (run(record).ret, project.baseline()["entries"]["test_suite.py::test_speed"]["boots"]) == (0, 5)


def test_every_command_that_a_message_names_exists(capsys):
    sources = "".join(path.read_text() for path in (ROOT / "pytest_vllmbench").rglob("*.py"))
    commands = set(re.findall(r"`vllmbench ([a-z][^`]*)`", sources)) - {"preset ..."}
    assert len(commands) > 10
    for command in commands:
        words = re.sub(r"\{[^}]*\}", "p", command).split()
        with pytest.raises(SystemExit) as ending:
            parser().parse_args([*(word for word in words if not word.startswith("--")), "--help"])
        usage = capsys.readouterr().out
        assert (ending.value.code, all(word in usage for word in words if word.startswith("--"))) == (
            0,
            True,
        ), command
