"""Ways in which a measured loss could hide behind an allowance, each from end to end."""

import json
import re

import pytest
from support import SPECULATION, said, summed_up, write_files

SPEED = 'def test_speed(vllm_bench):\n    vllm_bench.throughput(prompts=["Tell a story."])\n'
NEEDLE = "def test_needle(vllm_bench):\n    vllm_bench.needle(512)\n"
KEY = "test_suite.py::test_speed"
DRAFTS = {"step": 0.005, "lucky": True}


@pytest.fixture
def in_ci(monkeypatch):
    monkeypatch.setenv("CI", "true")


@pytest.fixture
def recorded(project):
    project.suite(NEEDLE + SPEED)
    project.record(boots=5)
    return project


def logged(project):
    path = project.path / "baselines" / "experiments.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def after_a_load(project, in_ci):
    """The timed test is the last one, in a module of its own, and follows 12 requests of another test."""
    project.suite(
        "def test_load(vllm_bench):\n    vllm_bench.throughput(requests=3, rounds=3)", "test_load.py"
    )
    project.suite(SPEED)
    project.preset(workload={"record_rounds": 5})
    project.record()
    return project


def test_a_loss_that_comes_with_use_is_not_cleared_by_a_rested_boot(after_a_load):
    result = after_a_load.run(worn_after=13)
    result.assert_outcomes(passed=1, failed=1)
    assert (after_a_load.latest.verdict, after_a_load.latest.boots) == ("regression", 2)
    assert "the loss comes with use" in said(result)
    assert "The server gets slower with use" in summed_up(result)


def test_a_bad_boot_is_cleared_by_another_under_the_same_load(after_a_load):
    after_a_load.live(worn_after=13, worn_boots="1")
    result = after_a_load.run()
    result.assert_outcomes(passed=2)
    assert (after_a_load.latest.verdict, after_a_load.latest.boots) == ("inconclusive", 2)
    first, second = (
        sum(request["pid"] == boot["pid"] for request in after_a_load.requests)
        for boot in after_a_load.boots[1:]
    )
    assert second > first


def test_a_boot_that_cannot_get_the_same_load_clears_nothing(after_a_load):
    result = after_a_load.run("--reruns=1", worn_after=13)
    assert (result.ret, "could not be given the same load" in said(result)) == (1, True)


def test_an_extension_is_held_against_the_baseline_that_it_joins(recorded):
    before = recorded.baseline()
    for fault, words in (({"wrong": "needle"}, "512 tokens at 50%"), ({"tpot": 0.0025}, "went from")):
        recorded.live(**fault)
        for result in (
            recorded.cli("record", "p", "--boots=1", "--extend"),
            recorded.run("--vllmbench-extend"),
        ):
            assert (result.ret != 0, words in said(result)) == (True, True)
    assert recorded.baseline() == before


@pytest.mark.parametrize(
    "suite",
    [
        NEEDLE,
        "import os\ndef test_eval(vllm_bench):\n"
        "    vllm_bench.record('recall_at_1', {n: '{}' == open('live.json').read() for n in range(200)})\n",
    ],
    ids=["needle", "own eval"],
)
def test_a_check_that_guards_nothing_says_so_until_it_is_waived_or_mended(project, suite, in_ci):
    project.suite(suite + SPEED)
    project.live(wrong="needle")
    project.record()
    result = project.run()
    assert (result.ret, "guards nothing" in summed_up(result)) == (1, True)
    waived = project.run("--vllmbench-set=gate.waive=[needle,recall_at_1]")
    assert (waived.ret, "guards nothing" in said(waived)) == (0, True)
    project.live()
    assert project.paste(project.run()).ret == 0
    assert "came right" in logged(project)[0]["reason"]
    project.live(wrong="needle")
    assert (project.run().ret, project.latest.verdict) in [(1, "fast-but-invalid"), (1, "regression")]


def test_accept_refuses_boots_that_moved_much_further_and_logs_what_it_wrote(recorded):
    before = recorded.baseline()
    recorded.live(tpot=0.00216)
    assert recorded.run().ret == 1
    recorded.live(tpot=0.003)
    result = recorded.cli("accept", "--boots=2")
    assert (result.ret, "much further" in said(result), recorded.baseline() == before) == (2, True, True)
    recorded.live(tpot=0.0022)
    assert recorded.cli("accept", "--boots=2").ret == 0
    written = recorded.baseline()["entries"][KEY]["metrics"]["step_ms"]
    level = sum(sorted(boot)[len(boot) // 2] for boot in written) / len(written)
    assert logged(recorded)[0]["numbers"][f"{KEY} step_ms"] == pytest.approx(level / 2 - 1, abs=0.004)


def test_one_fast_boot_of_b_is_no_win(project):
    project.suite(SPEED)
    project.preset(script={"fast_boots": "6"})
    project.record(boots=5)
    result = project.cli("ab", "p", "--set=INERT=1", "--max-boots=4")
    assert result.outlines[-1].startswith("inconclusive: "), said(result)
    assert logged(project)[0]["numbers"]["change"] > 0.02


def test_faster_steps_with_rounds_that_stall_are_no_win(recorded):
    faster = ["--set=SCRIPT_TPOT=0.0018", "--set=SCRIPT_SLOW_STEPS_EVERY=4"]
    result = recorded.cli("ab", "p", *faster, "--max-boots=4", "--", "-k", "speed")
    assert (result.ret, "its rounds differ by" in result.outlines[-1]) == (11, True)


def test_gains_in_the_history_teach_no_drift(recorded):
    for faster in (1.0, 1.25, 1.02, 1.22, 1.05, 1.25):
        recorded.live(tpot=0.002 / faster)
        assert recorded.run("-k", "speed").ret == 0
    recorded.live(tpot=0.002 * 1.28)
    assert (recorded.run("-k", "speed").ret, recorded.latest.verdict) == (1, "regression")


def test_a_quarter_of_rounds_twice_as_slow_is_a_regression(recorded, in_ci):
    result = recorded.run("-k", "speed", slow_steps_every=4)
    assert (result.ret, "its rounds differ by" in said(result)) == (1, True)
    assert "what stalls the server" in summed_up(result)


def test_accepting_a_gain_moves_no_other_bar(recorded):
    result = recorded.run(ttft=0.008, tpot=0.002 * 1.027)
    assert (result.ret, "Gain: ttft_ms -20." in summed_up(result)) == (0, True)
    assert recorded.cli("accept", "--boots=2").ret == 0
    assert recorded.run(ttft=0.0064, tpot=0.002 * 1.027**2).ret == 1
    compared = recorded.latest.cases[-1].measurements[0].comparisons
    assert [compared[name].change for name in ("step_ms", "ttft_ms")] == pytest.approx(
        [0.055, -0.2], abs=0.01
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"wrong": "needle"}, "the control, A, is broken"),
        ({"ttft": 0.02}, "falls short of the stored baseline"),
    ],
    ids=["wrong", "slow"],
)
def test_no_win_where_both_arms_fall_short_of_the_baseline(recorded, fault, words):
    recorded.live(**fault)
    result = recorded.cli("ab", "p", "--set=SCRIPT_TPOT=0.0017", "--max-boots=4")
    assert (result.ret, words in result.outlines[-1]) == (11, True)


def test_a_new_text_excuses_no_time_that_a_batch_loses_outside_its_steps(project, in_ci):
    project.suite("def test_speed(vllm_bench):\n    vllm_bench.throughput(64, 128, concurrency=4)")
    project.preset(server=SPECULATION, script=DRAFTS)
    project.record()
    assert project.run(text="other").ret == 0
    assert project.run(text="other", late_end=0.15).ret == 1


@pytest.mark.parametrize(("boots", "verdict"), [(5, "regression"), (None, "inconclusive")])
def test_acceptance_that_falls_only_when_sampling_is_drawn_to_the_end(project, boots, verdict):
    project.suite("def test_speed(vllm_bench):\n    vllm_bench.cover('sampled')")
    script = DRAFTS | {"sampled_accept": 0.6}
    project.preset(server=SPECULATION, script=script, workload={"realistic_tokens": 64})
    project.record(boots=boots)
    assert project.run().ret == 0
    result = project.run(sampled_accept=0.53)
    rounds = project.latest.cases[0].measurements[0].metrics["step_ms"].rounds
    assert project.latest.verdict == verdict
    assert len(rounds) == 15 or verdict == "regression"
    assert re.search("acceptance down|fewer tokens in a step", summed_up(result))  # by which metric fell most
    assert "quiet" not in summed_up(result)


OWN = """
import os
def test_own(vllm_bench):
    worse = os.path.exists("worse")
    vllm_bench.record("accuracy", 0.60 if worse else 0.85, better="higher", n=50)
    vllm_bench.record("errors", [at < 9 and worse for at in range(200)], better="lower")
    vllm_bench.record("latency", [(1 + worse) * 1.16**at for at in range(20)], better="lower")
    vllm_bench.record("hallucination_rate", 0.19 if worse else 0.10)
"""


def test_own_numbers_are_tested_exactly_and_one_with_no_direction_warns(project):
    project.suite(OWN)
    project.record()
    write_files(project.path, {"worse": ""})
    result = project.run()
    assert {ruling.metric for ruling in project.latest.decision.failures} == {"accuracy", "errors", "latency"}
    assert "Warning: record() got no `better` for hallucination_rate, so higher counts as better" in said(
        result
    )


def test_no_command_takes_an_unlucky_text_for_a_regression(project):
    project.suite(SPEED)
    project.preset(server=SPECULATION, script=DRAFTS)
    project.record()
    assert project.run(text="third").ret == 0
    assert project.latest.cases[0].measurements[0].comparisons["decode_tps"].change < -0.05
    for command in ("sweep p --vary SCRIPT_TEXT=third", "bisect p --over SCRIPT_TEXT=usual,third"):
        assert "regression" not in said(project.cli(*command.split()))
    assert "regression" not in {entry["verdict"] for entry in logged(project)}


def test_the_prompts_of_quality_may_be_a_file_with_turns_and_images(project):
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    rows = [{"messages": turns}, {"prompt": "What is this?", "images": ["8x8"]}]
    write_files(project.path, {"rows.jsonl": "\n".join(map(json.dumps, rows))})
    project.preset(quality={"prompts": "rows.jsonl"})
    assert project.run("-k", "outputs").ret == 0
    sent = [request["body"]["messages"] for request in project.requests[-2:]]
    assert (sent[0], "image_url" in str(sent[1])) == (turns, True)
    result = project.run("-k", "outputs", "--vllmbench-set=quality.prompts=[Hello., gone.jsonl]")
    assert (result.ret, "gone.jsonl: cannot be read" in said(result)) == (1, True)


def test_the_summary_announces_just_the_gains_that_accept_takes(recorded, cli):
    for tpot, is_gain in ((0.00195, False), (0.0018, True)):
        announced = "\nGain: " in said(recorded.run("-k", "speed", tpot=tpot))
        assert (announced, KEY in cli("accept", "--dry-run")[1]) == (is_gain, is_gain)


def test_accept_writes_the_baseline_and_the_log_or_neither(recorded, cli):
    before = recorded.baseline()
    recorded.run("-k", "speed", tpot=0.003)
    (recorded.path / "baselines" / "experiments.jsonl").mkdir()
    status, output = cli("accept", "--boots=0")
    assert (status, "experiments.jsonl: was not written" in output) == (2, True)
    assert recorded.baseline() == before


def test_a_reply_hook_that_returns_0_is_an_error(project):
    project.suite("def pytest_vllmbench_check_reply():\n    return 0\n", "conftest.py")
    result = project.run("-k", "speed")
    assert (result.ret, "pytest_vllmbench_check_reply returned 0" in said(result)) == (1, True)
