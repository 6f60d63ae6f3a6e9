"""A repository as each earlier release left it: its suites, presets, baseline, history and experiment log."""

import json
import shutil

import pytest
from support import DATA, said

from pytest_vllmbench.host.machine import local_machine


@pytest.fixture(params=[1, 2])
def written_in(request):
    return request.param


@pytest.fixture
def released(project, written_in, monkeypatch):
    shutil.rmtree(project.path / "suites")
    shutil.copytree(DATA / f"format-{written_in}" / "project", project.path, dirs_exist_ok=True)
    project.store.folder.mkdir()
    shutil.move(project.path / "history.jsonl", project.store.folder)
    baseline = project.baseline()
    baseline["machine"]["facts"] = local_machine([], "box").facts  # as if it had been recorded here
    project.baseline_path().write_text(json.dumps(baseline))
    monkeypatch.setenv("PATH", str(project.vllm.parent), prepend=":")
    monkeypatch.setenv("CI", "true")
    return project


def test_its_baseline_passes_an_unchanged_server_and_fails_a_slower_or_changed_one(released):
    result = released.run("--vllmbench-strict")
    assert (result.ret, released.latest.verdict) == (0, "pass"), said(result)
    compared = {ruling.key for ruling in released.latest.rulings if ruling.compared}
    entries = released.baseline()["entries"]
    need_none = {key for key in entries if "test_audit" in key} | {"test_warnings.py::test_server_log"}
    assert entries.keys() - compared == need_none
    assert (released.run(tpot=0.0023).ret, released.latest.verdict) == (1, "regression")
    assert (released.run("-k", "outputs", text="other").ret, released.latest.verdict) == (1, "changed-output")


def test_its_baseline_can_be_extended_and_its_logs_go_on(released, written_in, cli):
    runs = len(released.store.history([]))
    before = released.baseline()["entries"]
    released.run("--vllmbench-extend")
    after = released.baseline()["entries"]
    for key, entry in before.items():
        assert after[key]["boots"] == 3
        assert {
            name: boots[:2] for name, boots in after[key].get("metrics", {}).items()
        }.items() >= entry.get("metrics", {}).items()
    assert cli("preset", "validate")[0] == cli("report")[0] == 0
    assert [entry.format for entry in released.store.history([])] == [written_in] * runs + [2]
    assert "warning" not in cli("history")[1]
    assert "env.SCRIPT_TPOT: unset -> 0.003" in cli("ab", "p", "--set", "SCRIPT_TPOT=0.003", "--dry-run")[1]
