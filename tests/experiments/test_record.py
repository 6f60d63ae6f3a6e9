"""Recording a baseline, by `vllmbench record` and by `--vllmbench-update`."""

import json
import os
import re

import pytest
from support import SUITE, eventually, said, write_files

SPEED = "test_suite.py::test_speed"
ONLY_SPEED = ("--", "-k", "speed")


def speeds(project):
    return [round(boot[0], -1) for boot in project.baseline()["entries"][SPEED]["metrics"]["decode_tps"]]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests_around_a_measurement_record_one_boot(project):
    project.suite(
        "def test_speed(vllm_bench, subtests):\n    run = vllm_bench.throughput()\n"
        "    for limit in range(4):\n        with subtests.test(limit=limit):\n"
        "            assert run.decode_tps > 100 * limit"
    )
    project.record()
    assert (project.baseline()["entries"][SPEED]["boots"], len(project.latest.cases)) == (1, 1)
    assert (project.run("--vllmbench-update", tpot=0.004).ret, speeds(project)) == (1, [500])


def test_void_boots_are_not_used_again(project):
    project.live(fault="foreign")
    assert "nothing valid was measured" in said(project.cli("record", "p", "--boots=1", *ONLY_SPEED))
    project.live()
    assert (project.cli("record", "p", "--boots=1", *ONLY_SPEED).ret, speeds(project)) == (0, [500])


def fail_to_write(project):
    (project.path / "baselines").write_text("a file, where the folder should be")
    assert project.cli("record", "p", "--boots=2", *ONLY_SPEED).ret == 2
    (project.path / "baselines").unlink()
    return len(project.boots)


def test_after_a_failed_write_one_boot_vouches_for_the_kept_ones(project):
    before = fail_to_write(project)
    result = project.cli("record", "p", "--boots=2", *ONLY_SPEED)
    assert (result.ret, said(result).count("kept from"), len(project.boots) - before) == (0, 2, 1)


def test_kept_boots_of_an_older_release_are_not_recorded(project):
    fail_to_write(project)
    project.live(version="0.0.2", tpot=0.001)
    assert project.cli("record", "p", "--boots=2", *ONLY_SPEED).ret == 0
    assert speeds(project) == pytest.approx([1000, 1000], rel=0.02)


def test_kept_boots_of_another_machine_are_not_recorded(project, monkeypatch):
    fail_to_write(project)
    monkeypatch.setenv("VLLMBENCH_MACHINE", "other")
    assert project.cli("record", "p", "--boots=2", *ONLY_SPEED).ret == 0
    assert os.listdir(project.path / "baselines") == ["other"]


def test_kept_boots_from_last_week_are_not_recorded(project):
    with project.start("pytest_vllmbench.cli", "record", "p", "--boots=3", *ONLY_SPEED) as first:
        eventually(lambda: len(project.boots) == 2)
        first.kill()
    eventually(lambda: not project.survivors)
    for path in project.store.folder.glob("experiments/unfinished-*/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"time": "2020-01-01T00:00:00+00:00"}))
    assert "kept from" not in said(project.cli("record", "p", "--boots=1", *ONLY_SPEED))


@pytest.mark.parametrize(
    ("plain", "after"),
    [("assert 0", "true"), ("pass", "exit 3")],
    ids=["an ordinary test", "an after command"],
)
def test_neither_way_records_a_run_in_which_anything_failed(project, plain, after):
    project.suite(f"{SUITE}\ndef test_plain():\n    {plain}")
    project.preset(after=[after])
    assert (project.run("--vllmbench-update").ret, project.cli("record", "p", "--boots=1").ret) == (1, 1)
    assert not project.baseline_path().exists()


@pytest.mark.parametrize(
    "files",
    [
        {"suites/conftest.py": "def pytest_collection_modifyitems(items): items.pop()"},
        {"suites/test_suite.py": SUITE.replace("def test_speed", "@pytest.mark.skip\ndef test_speed")},
        {"suites/test_suite.py": SUITE.replace("def test_speed", "def old_speed")},
    ],
    ids=["deselected", "skipped", "gone"],
)
def test_an_update_keeps_what_it_did_not_measure_until_pruning_is_asked_for(project, files):
    project.record()
    write_files(project.path, files)
    project.record()
    assert SPEED in project.baseline()["entries"]
    project.record("--vllmbench-prune", "-k", "needle")
    assert len(project.baseline()["entries"]) == 3
    assert f"dropped {SPEED}" in said(project.paste(project.run()))
    assert (project.run("--vllmbench-strict").ret, len(project.baseline()["entries"])) == (0, 2)


def test_each_boot_is_shown_a_disturbed_one_is_taken_again_and_it_ends_with_what_the_gate_sees(project):
    noisy_once = f'[ -e calm ] || export SCRIPT_JITTER=0.6; touch calm; exec {project.vllm} serve "$@"'
    project.preset(launch={"command": ["sh", "-c", noisy_once, "--"]})
    result = project.cli("record", "p", "--boots=2", *ONLY_SPEED)
    assert "disturbed, so another is taken: test_suite.py::test_speed: decode_tps varies by" in said(result)
    assert (len(project.boots), speeds(project), said(result).count("\nspeed: decode_tps")) == (
        3,
        [500, 500],
        3,
    )
    result.stdout.fnmatch_lines(["What the gate will catch*", "| speed | decode_tps * 2 |*% |", "recorded *"])
    assert said(result).count("Only the selected tests ran") == 1


def test_a_machine_that_is_always_noisy_costs_two_spare_boots_and_is_said_to_be(project):
    project.preset(script={"jitter": 0.6})
    result = project.cli("record", "p", "--boots=1", *ONLY_SPEED)
    assert (result.ret, len(project.boots), "a disturbed boot is recorded" in said(result)) == (0, 3, True)


def test_the_advised_command_accepts_this_very_run_when_pasted(project):
    args = ["--vllmbench-machine=rig 2", "-o", "vllmbench_baselines=kept", "-k", "speed or outputs", "-v"]
    project.record(*args)
    changed = {"tpot": 0.004, "log": f"it's {os.environ['HOME']}/x"}
    failed = project.run(*args, **changed)
    assert (failed.ret, project.paste(failed).ret) == (1, 0)
    assert (project.run(*args, **changed).ret, project.latest.verdict, project.latest.changes) == (
        0,
        "pass",
        [],
    )


def test_boots_are_counted_for_each_entry(project):
    project.cli("record", "p", "--boots=5")
    project.record("-k", "outputs")
    result = project.run()
    assert (project.baseline()["provisional"], project.latest.baseline_boots) == (False, 5)
    assert "the entry of test_suite.py::test_outputs has only 1 boot(s)" in said(result)


def test_an_evenly_slow_boot_is_noticed_and_taken_again(project):
    project.preset(script={"bad_boots": "2"})
    result = project.cli("record", "p", "--boots=3", "--", "-k", "speed")
    assert (
        "this boot was disturbed, so another is taken: test_suite.py::test_speed: step_ms is 25% worse"
        in said(result)
    )
    (entry,) = project.baseline()["entries"].values()
    assert (len(project.boots), max(map(max, entry["metrics"]["step_ms"])) < 2.1) == (4, True)


@pytest.mark.parametrize(
    ("extend", "refusal"),
    [((), "is from another machine"), (("--extend",), "differs from the recorded ones")],
)
def test_boots_that_could_never_be_recorded_stop_at_the_first(project, extend, refusal):
    project.record()
    baseline = project.move_baseline_to_an_h100()
    result = project.cli("record", "p", *extend, *ONLY_SPEED)
    assert (result.ret, refusal in said(result), len(project.boots)) == (2, True, 1 + 1)
    assert project.baseline() == baseline


def test_a_void_first_boot_does_not_stop_the_replacing_of_another_machines_baseline(project):
    project.suite(
        "def test_speed(vllm_bench): vllm_bench.throughput()\ndef test_own(vllm_bench): vllm_bench.outputs()"
    )
    project.record()
    project.move_baseline_to_an_h100()
    void_once = f'[ -e calm ] || export SCRIPT_FAULT=foreign; touch calm; exec {project.vllm} serve "$@"'
    project.preset(launch={"command": ["sh", "-c", void_once, "--"]})
    result = project.cli("record", "p", "--boots=1")
    assert (result.ret, "this boot was disturbed" in said(result)) == (0, True)
    assert "gpu" not in project.baseline()["machine"]["facts"]


def test_later_boots_tell_the_time_left_by_what_the_first_took(project):
    project.suite(
        "import pytest_vllmbench.plugin.display as d\nd.PLAIN_INTERVAL = 0\n"
        "def test_speed(vllm_bench): vllm_bench.throughput(output_tokens=2000)"
    )
    project.preset(script={"tpot": 0.0001})
    _, first, second = said(project.cli("record", "p", "--boots=2")).split(" of up to 2: ")
    guess, measured = (re.findall(r"speed, round .*; about (\d+) s left", boot) for boot in (first, second))
    assert ("speed, round" in second, int(guess[0]) > 10) == (True, True)
    assert all(int(left) < 5 for left in measured)
