"""Many presets over many GPUs and hosts."""

import sys
from itertools import combinations

import pytest
from support import QUIET, eventually, journal_entries, said, write_files

NAMES = ["a", "b", "c", "d"]


def overlaps(project):
    """The GPUs of each two servers that were up at the same time."""
    ends = {entry["pid"]: entry["time"] for entry in journal_entries(project.journal, "end")}
    return [
        (set(str(one["gpus"]).split(",")), set(str(other["gpus"]).split(",")))
        for one, other in combinations(project.boots, 2)
        if one["time"] < ends[other["pid"]] and other["time"] < ends[one["pid"]]
    ]


def comparable(baseline):
    """Without the host's memory and the tests' times, which no two runs share."""
    for entry in baseline["entries"].values():
        entry["metrics"] = {
            name: boots for name, boots in entry.get("metrics", {}).items() if "_mib" not in name
        }
    return baseline | {"costs": None, "boot_seconds": None}


@pytest.fixture
def four(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    for name in NAMES:
        project.preset(
            name,
            {"boot_delay": 0.3, **QUIET},
            model=name,
            server={"tensor-parallel-size": 2 if name == "c" else 1},
        )
    return project


def test_four_presets_on_two_workers_match_a_serial_run(four):
    four.record(presets=NAMES)
    serial = {name: comparable(four.baseline(name)) for name in NAMES}
    for path in (four.journal, *map(four.baseline_path, NAMES)):
        path.unlink()
    four.record("-n2", presets=NAMES)
    assert sorted(boot["boot"] for boot in four.boots) == NAMES
    assert {boot["gpus"] for boot in four.boots} == {"4", "6", "4,6"}
    assert overlaps(four)
    assert not any(one & other for one, other in overlaps(four))
    assert {name: comparable(four.baseline(name)) for name in NAMES} == serial

    four.preset("b", {"tpot": 0.004}, model="b")
    for workers in ("-n0", "-n2"):
        four.run(workers, "--benchmark-json=bench.json", presets=NAMES).assert_outcomes(passed=11, failed=1)
        assert [result.verdict for result in four.store.load("latest").presets] == [
            "pass",
            "regression",
            "pass",
            "pass",
        ]
        assert "decode_tps" in (four.path / "bench.json").read_text()


def test_a_crashed_worker_leaves_no_server_and_loses_no_other_result(four):
    four.suite(
        "import os\ndef test_first(vllm_bench):\n    vllm_bench.throughput()\n"
        "def test_crash(vllm_server):\n    if vllm_server.model == 'a':\n        os.kill(os.getpid(), 9)\n"
        "def test_last(vllm_bench):\n    vllm_bench.throughput()\n"
    )
    four.run("-n2", presets=["a", "b"]).assert_outcomes(passed=5, failed=1)
    eventually(lambda: not four.survivors, limit=10)
    crashed, other = four.store.load("latest").presets
    assert [case.outcome for case in crashed.cases] == ["passed", "failed", "passed"]
    assert (crashed.verdict, len(list(other.measurements()))) == ("failed", 2)


def test_two_runs_on_one_device_take_turns_and_lose_no_entry(project):
    project.preset(script={"boot_delay": 2})
    runs = [
        project.start("pytest", "suites", "--preset=p", "--vllmbench-update", "-k", k)
        for k in ("speed", "not speed")
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert (len(project.boots), overlaps(project), len(project.baseline()["entries"])) == (2, [], 3)
    assert any(
        f"waiting for cpu, held by preset p (pid {run.pid})" in output for run in runs for output in outputs
    )


def test_a_preset_that_needs_more_gpus_than_there_are_says_so(four):
    result = four.run("--vllmbench-set=server.tensor-parallel-size=4", presets=["a"])
    assert "it needs 4 GPUs, and 2 can be used here" in said(result)


def test_a_preset_runs_on_its_host_over_ssh_and_its_results_come_back(project, sshd, tmp_path):
    write_files(project.path, {"suites/presets/hosts.yaml": "lab: {ssh: far}"})
    project.preset("there", model="there", host="lab")
    assert "runs on lab" in said(project.run(presets=["there"]))
    remote = f"ssh={sshd}//python={sys.executable}//chdir={tmp_path / 'remote'}"
    result = project.run(
        "-d", "--tx=popen", f"--tx={remote}", "--rsyncdir=.", "--vllmbench-update", presets=["p", "there"]
    )
    result.assert_outcomes(passed=6)
    assert {boot["boot"]: bool(boot["ssh"]) for boot in project.boots} == {"tiny": False, "there": True}
    run = project.store.load("latest")
    assert "KV cache size" in (project.store.run_folder(run.id) / "there" / "server.log").read_text()
    assert list(project.store.requests(run.id, "there"))
    assert (project.path / "baselines" / run.presets[1].machine.name / "there.json").exists()
    assert project.survivors == []
