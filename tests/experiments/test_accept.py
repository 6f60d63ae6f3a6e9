"""`vllmbench accept`."""

import json

import pytest
from support import SUITE, said, summed_up

from pytest_vllmbench.experiments.ab import EXIT_CODES
from pytest_vllmbench.reports.history import without_trials

OUTPUTS, SPEED, OTHER = (f"test_suite.py::test_{name}" for name in ("outputs", "speed", "other"))


def log_of(project):
    return [
        json.loads(line) for line in (project.path / "baselines/experiments.jsonl").read_text().splitlines()
    ]


@pytest.fixture
def recorded(project):
    """A baseline that counts as one of five boots."""
    project.suite(f"{SUITE}\ndef test_other(vllm_bench):\n    vllm_bench.throughput(prompt_tokens=200)\n")
    project.record()
    baseline = project.baseline()
    for entry in baseline["entries"].values():
        entry.update(boots=5, metrics={name: boots * 5 for name, boots in entry.get("metrics", {}).items()})
    project.baseline_path().write_text(json.dumps(baseline))
    return baseline["entries"]


def replaced(project, recorded):
    return {
        key: entry["boots"]
        for key, entry in project.baseline()["entries"].items()
        if entry | {"stack": ""} != recorded[key] | {"stack": ""}
    }


def test_new_text_takes_one_more_boot_of_that_test_alone(project, recorded):
    failed = project.run(text="other")
    assert project.latest.verdict == "changed-output"
    assert (project.paste(failed).ret, len(project.boots)) == (0, 3)
    assert [case.key for case in project.latest.cases] == [OUTPUTS]
    assert replaced(project, recorded) == {OUTPUTS: 2}
    assert (project.run(text="other").ret, project.run().ret) == (0, 1)
    (entry,) = log_of(project)
    assert (entry["verdict"], entry["change"]) == ("accepted", {"env.SCRIPT_TEXT": [None, "other"]})


def test_a_loss_in_one_test_takes_two_more_boots_and_is_not_taken_twice(project, recorded):
    assert project.run(deep=150).ret == 1
    result = project.cli("accept", "--note", "worth it")
    assert "this lowers the baseline" in said(result)
    assert (replaced(project, recorded), len(project.boots), log_of(project)[0]["note"]) == (
        {OTHER: 3},
        4,
        "worth it",
    )
    assert "nothing that differs clearly" in said(project.cli("accept"))
    assert project.run(deep=150).ret == 0


def test_a_clear_gain_asks_to_be_kept(project, recorded, cli):
    assert "Nothing to do." in summed_up(project.run(tpot=0.00198))
    assert project.run(tpot=0.0016).outlines[-1].startswith("vllmbench accept ")
    assert "with 4 new boot(s)" in cli("accept", "--dry-run")[1]
    assert cli("accept", "--boots", "0")[0] == 0
    assert (replaced(project, recorded), project.run().ret) == ({SPEED: 1, OTHER: 1}, 1)


def test_a_loss_that_a_fresh_boot_does_not_show_stays_out(project, recorded):
    before = project.baseline_path().read_text()
    project.live(tpot=0.004)
    assert project.run().ret == 1
    project.live()
    assert "nothing was accepted" in said(project.cli("accept", "--boots", "1"))
    assert project.baseline_path().read_text() == before


def test_what_is_not_that_run_or_not_a_mere_change_is_refused(project, recorded, cli, monkeypatch):
    before = project.baseline_path().read_text()
    assert "vllmbench accept" not in summed_up(project.run(tpot=0.001, wrong="needle"))
    assert "only new text, a loss or a gain can be accepted" in cli("accept")[1]
    project.run(text="other")
    monkeypatch.setenv("VLLMBENCH_MACHINE", "laptop")
    assert "the run was on box, and this is laptop" in cli("accept")[1]
    monkeypatch.setenv("VLLMBENCH_MACHINE", "box")
    project.live(version="9")
    assert "the server has changed since that run (version: " in cli("accept")[1]
    project.preset(server={"max-num-seqs": 2})
    assert "is no longer as it was in that run" in cli("accept")[1]
    assert project.baseline_path().read_text() == before


def test_a_run_that_was_far_slower_than_its_fresh_boots_is_left_out(project, recorded):
    project.live(tpot=0.006)
    project.run()
    project.live(tpot=0.0026)
    assert project.cli("accept", "--boots", "1").ret == 0
    assert project.baseline()["entries"][SPEED]["boots"] == 1


def test_a_lucky_gain_is_not_confirmed_by_a_loss(project, recorded):
    before = project.baseline_path().read_text()
    project.live(tpot=0.0015)
    project.run()
    project.live(tpot=0.003)
    assert "nothing was accepted" in said(project.cli("accept", "--boots", "1"))
    assert project.baseline_path().read_text() == before


def test_a_new_workload_does_not_excuse_a_lost_answer(project, cli):
    project.suite("def test_questions(vllm_bench):\n    vllm_bench.needle(512)\n")
    project.record()
    baseline = project.baseline()
    (entry,) = baseline["entries"].values()
    entry["workload"]["sampling"] = {"temperature": 0.5}
    project.baseline_path().write_text(json.dumps(baseline))
    project.run(wrong="needle")
    assert "no longer passes" in cli("accept")[1]


def test_a_loss_that_only_the_history_makes_clear_can_be_accepted(project, recorded, cli):
    project.run("-k", "speed")
    lines = project.store.folder / "history.jsonl"
    lines.write_text(lines.read_text() * 21)
    assert project.run("-k", "speed", ttft=0.0106).ret == 1
    assert f"new boot(s): {SPEED}" in cli("accept", "--dry-run")[1]


def test_a_loss_at_full_load_is_confirmed_with_the_streams_of_the_baseline(project):
    project.suite("def test_full(vllm_bench): vllm_bench.cover('full')")
    project.preset(server={"max-num-seqs": 2}, workload={"full_streams": None})
    project.record()
    assert project.run("--vllmbench-set=server.max-num-seqs=4", tpot=0.003).ret == 1
    assert "this lowers the baseline" in said(project.cli("accept", "--boots", "1"))
    (entry,) = project.baseline()["entries"].values()
    assert entry["workload"]["concurrency"] == 2


def test_a_test_with_a_server_of_its_own_can_be_accepted(project):
    project.suite(
        SUITE.replace("def test_speed", "@pytest.mark.vllm_set({'server.max-num-seqs': 4})\ndef test_speed")
    )
    project.record()
    assert project.run(tpot=0.003).ret == 1
    assert "this lowers the baseline" in said(project.cli("accept", "--boots", "1"))


def test_an_experiment_s_failed_boot_is_no_run_of_the_gate(project, recorded, cli):
    project.run(text="other")
    gate_run = project.store.load("latest").id
    assert (
        project.cli("ab", "p", "--set=SCRIPT_BOOT=crash", "--", "-k", "speed").ret == EXIT_CODES["unstable"]
    )
    assert f"from run {gate_run}" in cli("accept", "--dry-run")[1]
    assert "unstable" not in {entry.verdict for entry in without_trials(project.store.history([]))}
