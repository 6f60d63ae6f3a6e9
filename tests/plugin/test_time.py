"""Spending time where the doubt is: rounds, coverage, plans and budgets."""

import json
import os
import re
import sys

import pytest
from support import QUIET, SPECULATION, said

from pytest_vllmbench.errors import InputError, InvalidMeasurement
from pytest_vllmbench.records.schedule import parse_duration

UNSTATED = {"rounds": None, "record_rounds": None}
BY_LIMITS = {"full_streams": None, "deep_tokens": None}
ONE = 'def test_speed(vllm_bench):\n    vllm_bench.throughput(prompts=["Tell a story."])\n'
COVERAGE = ("-k", "coverage")


def rounds_of(project):
    return [len(found.metrics["output_tps"].rounds) for found in project.latest.measurements()]


def test_rounds_end_when_the_verdict_is_clear_unless_they_are_stated(project):
    project.suite(ONE)
    project.preset(workload=UNSTATED)
    project.record()
    assert rounds_of(project) == [3]
    assert (project.run().ret, rounds_of(project)) == (0, [2])
    assert (project.run(tpot=0.003).ret, rounds_of(project)) == (1, [3])
    project.run(tpot=0.0021, jitter=0.02)
    assert rounds_of(project)[0] > 3
    assert (project.run("--vllmbench-set=workload.rounds=5").ret, rounds_of(project)) == (0, [5])


def test_a_stall_on_every_twentieth_step_fails_although_the_text_changed(project):
    project.suite("def test_speed(vllm_bench):\n    vllm_bench.decode(output_tokens=100)")
    project.preset(server=SPECULATION, script={"step": 0.005, "lucky": True})
    project.record()
    assert (project.run(text="other").ret, project.latest.verdict) == (0, "pass")
    project.run(text="other", stall_every=20).stdout.fnmatch_lines(
        ["In speed: *steps *% slower, acceptance unchanged*"]
    )


def test_the_shipped_suites_time_sampling_a_full_batch_and_a_deep_prompt(project):
    project.use_shipped_suites()
    project.preset(
        server={"max-num-seqs": 12, "max-model-len": 4096},
        workload={"rounds": 1, "record_rounds": 1, **BY_LIMITS},
    )
    project.record(*COVERAGE)
    sampled = [request["body"] for request in project.requests if request["body"].get("temperature")]
    assert ({body["temperature"] for body in sampled}, any("seed" in body for body in sampled)) == (
        {0.7},
        False,
    )
    for fault, case in (
        ({"slow_sampler": True}, "sampled"),
        ({"crowded": 10}, "full"),
        ({"deep": 3000}, "deep"),
    ):
        project.run(*COVERAGE, **fault)
        assert {ruling.key for ruling in project.latest.decision.failures} == {
            f"test_speed.py::test_coverage[case={case}]"
        }
    larger = ("--vllmbench-set=server.max-num-seqs=64", "--vllmbench-set=server.max-model-len=65536")
    assert (project.run(*COVERAGE, *larger).ret, project.latest.verdict) == (0, "pass")


def test_the_summary_says_what_was_not_covered(project):
    project.suite(ONE)
    project.preset(server={"max-num-seqs": 64}, workload=BY_LIMITS)
    project.run().stdout.fnmatch_lines(
        ["Not timed: sampling; more than 1 of its 64 streams; more than 3? of its 4,096 tokens of context"]
    )
    project.suite(
        "def test_all(vllm_bench):\n    for case in 'sampled', 'full', 'deep':\n        vllm_bench.cover(case)"
    )
    assert "Not timed" not in said(project.run())


def test_acceptance_takes_48_prompts_in_batches(bench):
    workload = {"prompts_per_class": None, "realistic_tokens": 40, "rounds": 3}
    run = bench(SPECULATION, {"workload": workload}).acceptance(concurrency=8)
    assert (len(run.measurement.drafted), len(run.replies)) == (48, 3 * 48)
    assert run.tokens_per_step == pytest.approx(run.acceptance_length, rel=0.1)


def test_needles_share_a_prefill_and_are_graded_apart(bench):
    run = bench().needle(2048, [0.1, 0.5, 0.9], together=True, decoys=1)
    assert run.cells == {f"2048 tokens at {depth}%": "ok" for depth in (10, 50, 90)}
    assert len(set(map(id, run.replies))) == 1
    assert bench(wrong="needle").needle(2048, [0.1, 0.9], together=True).recall == 0
    with pytest.raises(InvalidMeasurement, match="leak: the control"):
        bench(wrong="leak").needle(2048, [0.1, 0.9], together=True)


def test_one_generation_serves_several_checks_only_where_the_test_allows_it(bench):
    own = bench()
    first = own.outputs().replies[-4:]
    assert own.consistency("batched", reuse=True).replies[:4] == first
    assert own.consistency("batched").replies[:4] != first
    assert own.consistency("batched", output_tokens=9, reuse=True).replies[0].output_tokens == 9
    broken = bench(wrong="batched")
    broken.outputs()
    assert broken.consistency("batched", reuse=True).consistency_rate == 0


def test_ci_confirms_a_regression_on_a_fresh_boot_unless_the_preset_says_no(project, monkeypatch):
    project.suite(ONE)
    project.record()
    monkeypatch.setenv("CI", "true")
    assert (project.run(tpot=0.003).ret, project.latest.boots) == (1, 2)
    assert (project.run("--vllmbench-set=gate.confirm=false", tpot=0.003).ret, project.latest.boots) == (1, 1)


def test_a_plan_is_a_labelled_guess_until_something_has_timed_the_tests(project, cli):
    project.suite(
        "def test_speed(vllm_bench):\n    vllm_bench.throughput(1500, 300)\n"
        "def test_hidden(vllm_bench):\n    size = 64\n    vllm_bench.throughput(size)\n"
    )
    project.cli("plan", "p").stdout.fnmatch_lines(
        [
            "(boot) *3 min  a guess",
            "speed *15 s  a guess",
            "hidden *15 s  a guess",
            "What nothing has timed yet gets a guess*",
            "record: *5 boots, in 18 min",
        ]
    )
    assert not project.boots
    project.run()
    assert re.search(r"speed +[\d,]+ +[\d,]+ +\d+ s  an earlier run", cli("plan", "p")[1])
    result = project.cli("record", "p", "--boots=1")
    assert said(result).index("this should take 1 boot") < said(result).index("boot 1 of up to")
    status, output = cli("plan", "p")
    assert (status, "guess" in output) == (0, False)
    assert re.search(r"speed +4,500 +900 +\d+ s  the baseline", output)


def test_a_plan_goes_by_the_baseline_of_the_most_alike_preset_of_the_same_model(project, cli):
    project.suite(ONE)
    project.preset("far", server={"max-num-seqs": 2, "enforce-eager": True})
    for name in ("far", "p"):
        project.run("--vllmbench-update", presets=[name])
    project.preset("new", server={"max-model-len": 2048})
    project.preset("other", model="large")
    assert re.search(r"speed .* the baseline of p\n", cli("plan", "new")[1])
    assert re.search(r"speed .* a guess\n", cli("plan", "other")[1])
    search = said(project.cli("bisect", "new", "--over", "max-num-seqs=1,2,4,8", "--dry-run"))
    assert ("the baseline of p" in search, "guess" in search) == (True, False), search


@pytest.mark.parametrize("length", ["25", "seconds"])
def test_a_soak_that_cannot_fit_is_left_out_however_its_length_is_written(project, length):
    project.suite(f"def test_long(vllm_bench):\n    seconds = 25\n    vllm_bench.soak({length})\n" + ONE)
    project.run("--vllmbench-budget=15s")
    assert [case.outcome for case in project.latest.cases] == ["skipped", "passed"]


def test_a_test_that_nothing_has_timed_is_not_free(project):
    project.suite("def test_new(vllm_bench):\n    vllm_bench.throughput()")
    project.preset(workload={"output_tokens": 2000})
    assert (project.run("--vllmbench-budget=20s", tpot=0.02).ret, project.latest.cases[0].outcome) == (
        0,
        "skipped",
    )
    assert max(request["body"]["max_tokens"] for request in project.requests) < 100


def test_a_budget_leaves_out_what_does_not_fit_and_that_is_unchecked(project, monkeypatch):
    project.use_exact_clock(False)
    project.suite("def test_long(vllm_bench):\n    vllm_bench.soak(600)\n" + ONE)
    project.preset(gate={"validity": {"client_behind": "mark"}})
    result = project.run("--vllmbench-budget=1m")
    result.stdout.fnmatch_lines(["Not checked: long: the budget of 60 s had no time for it"])
    assert (result.ret, [case.outcome for case in project.latest.cases]) == (0, ["skipped", "passed"])
    project.suite(
        "def test_long(vllm_bench):\n    vllm_bench.soak(600)\ndef test_audit(vllm_bench):\n    vllm_bench.audit(['alone'])"
    )
    assert (project.run("--vllmbench-budget=1m").ret, project.latest.verdict) == (0, "unchecked")
    monkeypatch.setenv("CI", "true")
    assert (project.run("--vllmbench-budget=1m").ret, "give the run more time" in project.latest.advice) == (
        1,
        True,
    )
    assert "would leave holes" in said(project.run("--vllmbench-budget=1m", "--vllmbench-update"))


def test_a_budget_goes_to_the_telling_tests_first(project):
    project.suite(
        "def test_soak(vllm_bench):\n    vllm_bench.soak(1)\ndef test_decode(vllm_bench):\n    vllm_bench.decode()"
    )
    project.record()
    baseline = project.baseline()
    baseline["costs"]["test_suite.py::test_soak"]["seconds"] = 40
    baseline["costs"]["test_suite.py::test_decode"]["seconds"] = 45
    project.baseline_path().write_text(json.dumps(baseline))
    project.run("--vllmbench-budget=1m")
    assert [case.outcome for case in project.latest.cases] == ["skipped", "passed"]


def test_times_as_people_write_them():
    assert [parse_duration(text, "") for text in ("90s", "10m", "1h30m", "1.5H", "10 min")] == [
        90,
        600,
        5400,
        5400,
        600,
    ]
    for text in ("10", "", "0s", "-5m", "ten minutes", "10ms"):
        with pytest.raises(InputError, match=r"--budget: .* with its unit"):
            parse_duration(text, "--budget")


def test_a_busy_host_is_named_and_takes_the_blame(project, background):
    project.use_exact_clock(False)
    project.suite(ONE)
    lenient = {"validity": {"client_behind": "mark"}}
    project.preset(script={"tpot": 0.03, **QUIET}, expect={"decode_tps": "> 100"}, gate=lenient)
    # The lowest priority fills the idle cores, and slows no other test.
    for _ in os.sched_getaffinity(0):
        background(sys.executable, "-c", "import os\nos.nice(19)\nwhile True: pass")
    result = project.run()
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["p: failed. *", "Note: speed: busy_host: other work took*(pid *", "The host was busy: *"]
    )


@pytest.mark.parametrize(
    "body",
    [
        "try: vllm_bench.soak(600)\n    except Exception: pass",
        "with subtests.test('a'): vllm_bench.soak(600)",
    ],
    ids=["caught", "subtest"],
)
def test_a_call_that_the_budget_left_out_is_unchecked_whoever_catches_that(project, body):
    project.suite(ONE)
    project.record()
    project.suite(f"{ONE}def test_long(vllm_bench, subtests):\n    {body}\n")
    result = project.run("--vllmbench-budget=20s")
    assert (result.ret, project.latest.verdict) == (0, "unchecked"), said(result)
    assert "Not checked: long: the budget" in said(result)


def test_a_budget_that_leaves_out_all_of_the_baseline_does_not_ask_for_a_new_one(project):
    project.suite(ONE)
    project.record()
    baseline = project.baseline()
    baseline["costs"]["test_suite.py::test_speed"]["seconds"] = 600
    project.baseline_path().write_text(json.dumps(baseline))
    project.suite(ONE + "def test_new(vllm_bench): vllm_bench.throughput(32, 8)\n")
    result = project.run("--vllmbench-budget=60s")
    assert (project.latest.verdict, "give the run more time" in said(result)) == ("uncompared", True)


def test_a_plan_has_the_stated_length_of_a_soak_and_what_another_setup_skipped(project, cli):
    project.use_shipped_suites()
    selection = ("-k", "soak or acceptance or throughput")
    project.record(*selection)
    project.preset("q", server=SPECULATION, workload={"soak_seconds": 3600})
    plan = cli("plan", "q", "--", *selection)[1]
    assert re.search(r"(?m)^soak.* 60 min +its stated length$", plan)
    assert re.search(r"(?m)^acceptance .* 15 s +a guess$", plan)
