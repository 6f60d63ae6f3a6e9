import json
import re
from types import SimpleNamespace

import pytest
from support import QUIET, SPECULATION, SUITE, said, write_files

from pytest_vllmbench.cli import main
from pytest_vllmbench.experiments import trials
from pytest_vllmbench.experiments.ab import EXIT_CODES

SPEED = ("--", "-k", "speed")


def at(rate, control=66.8):
    return {"tpot": 0.002 * control / rate}


# The b70 lab's log of failed ideas: what each switch does to the scripted server.
B70 = [
    [{"SKIP_COPY": "1"}, at(74.9) | {"collapse_over": 1000}],
    [{"DROP_STATE": "1"}, at(72) | {"text": "other"}],
    [{"DROP_STATE": "1", "READ_ELSEWHERE": "1"}, {"text": "usual"}],
    [{"BIG_BLOCK": "1"}, at(66.908, 66.807)],
    [{"COUNTS_ON_GPU": "1"}, at(52.542, 53.420)],
    [{"GRAPHS_16": "1"}, {"fault": "die", "fault_after": 5}],
    [{"OTHER_DRAFTER": "1"}, at(54.8, 68.2)],
    [{"BAD_HEAD": "1"}, {"accept": 0}],
    [{"THINKING": "1"}, {"thinking": "reasoning", "thinking_tokens": 64}],
]


@pytest.mark.parametrize(
    ("switches", "verdict", "reason", "boots"),
    [
        ("SKIP_COPY", "fast-but-invalid", "'B!!!!", 2),
        ("DROP_STATE", "diagnostic-only", "4 of 4 outputs changed", 4),
        ("DROP_STATE READ_ELSEWHERE", "win", "decode_tps 499.6 -> 540.4, +8.2% (95% interval +", 4),
        ("BIG_BLOCK", "no-win", "0.0% (95% interval -2.", 2),
        ("COUNTS_ON_GPU", "no-win", "-1.8%", 2),
        ("GRAPHS_16", "unstable", "device lost: RuntimeError: UR_RESULT_ERROR_DEVICE_LOST", 2),
        ("OTHER_DRAFTER", "regression", "-19.4%", 4),
        ("BAD_HEAD", "fast-but-invalid", "dead_drafter: 0 of", 2),
        ("THINKING", "diagnostic-only", "4 of 4 outputs changed", 4),
    ],
)
def test_the_b70_table(project, cli, switches, verdict, reason, boots):
    project.preset(server=SPECULATION, script={"rules": B70})
    project.record(boots=5)
    result = project.cli(
        "ab", "p", *(f"--set={switch}=1" for switch in switches.split()), "--note", "tried on Friday"
    )
    assert (result.ret, len(project.boots)) == (EXIT_CODES[verdict], 5 + boots), said(result)
    logged = cli("log", switches.split()[0].lower(), "--verdict", verdict)[1]
    assert reason in logged
    assert "tried on Friday" in logged
    assert f"| {verdict} |" in cli("log", "--markdown")[1]


def test_a_dead_end_is_pointed_out_before_any_boot_until_the_stack_changes(project, cli):
    project.preset(script={"rules": B70})
    project.cli("ab", "p", "--set", "GRAPHS_16=1")
    (entry,) = map(json.loads, (project.path / "baselines" / "experiments.jsonl").read_text().splitlines())
    assert entry["change"] == {"env.GRAPHS_16": [None, "1"]}
    assert list((project.path / entry["evidence"]).glob("*.json"))
    status, output = cli("ab", "p", "--set", "env.GRAPHS_16=1", "--dry-run")
    assert "already failed on this stack" in output
    assert entry["id"] in output
    assert (status, "would take 8 to 16 boots" in output, len(project.boots)) == (0, True, 2)
    project.preset(script={"rules": B70}, model="newer")
    assert "open again" in cli("ab", "p", "--set", "GRAPHS_16=1", "--dry-run")[1]


def test_a_gain_that_costs_a_guard_is_no_win(project):
    project.preset("q", script={"tpot": 0.0015, "ttft": 0.015})
    result = project.cli("ab", "p", "q", "--max-boots=4", *SPEED)
    result.stdout.fnmatch_lines(["regression: decode_tps*+3[23].?%*a guard got worse*ttft_ms*"])


def test_a_gain_on_synthetic_prompts_alone_is_no_win(project):
    project.suite("def test_speed(vllm_bench):\n    vllm_bench.throughput(64)")
    result = project.cli("ab", "p", "--set=SCRIPT_TPOT=0.001", "--max-boots=4")
    assert (result.ret, "on synthetic prompts alone" in said(result)) == (EXIT_CODES["inconclusive"], True)


def test_noise_buys_more_boots_until_the_budget_is_spent(project):
    project.preset(script={"drift": 0.1})
    result = project.cli("ab", "p", "p", "--max-boots=12", *SPEED)
    assert (result.ret, len(project.boots)) == (EXIT_CODES["inconclusive"], 12)


def test_with_a_baseline_four_boots_can_tell_and_quality_runs_once_for_each_arm(project):
    project.record(boots=5)
    result = project.cli("ab", "p", "--set=SCRIPT_TPOT=0.0019")
    assert (result.ret, len(project.boots)) == (EXIT_CODES["win"], 5 + 4), said(result)
    before = len(project.requests)
    result = project.cli("ab", "p", "--set=SCRIPT_TPOT=0.0022")
    assert (result.ret, len(project.boots)) == (EXIT_CODES["regression"], 9 + 4), said(result)
    assert len({r["pid"] for r in project.requests[before:] if "secret code" in str(r["body"])}) == 2
    assert (project.cli("ab", "p", "--set=INERT=1", *SPEED).ret, len(project.boots)) == (
        EXIT_CODES["no-win"],
        13 + 2,
    )


def test_a_slow_first_boot_of_a_is_no_win_for_b(project):
    project.suite('def test_speed(vllm_bench):\n    vllm_bench.throughput(prompts=["Tell a story."])')
    project.preset(script={"bad_boots": "5"})
    project.cli("record", "p")
    assert project.cli("ab", "p", "p", "--max-boots=4").ret == EXIT_CODES["inconclusive"]


def test_a_lucky_text_is_no_win(project):
    project.suite('def test_speed(vllm_bench):\n    vllm_bench.throughput(prompts=["Tell a story."])')
    project.preset(server=SPECULATION, script={"step": 0.005, "lucky": True, "text": "third", **QUIET})
    result = project.cli("ab", "p", "--set=SCRIPT_TEXT=usual", "--max-boots=4")
    before, after = map(float, re.search(r"decode_tps (\S+) -> (\S+),", result.outlines[-1]).groups())
    assert (after > 1.05 * before, result.ret) == (True, EXIT_CODES["inconclusive"])
    assert "steps unchanged, acceptance up 22.2% (within the luck of the text)" in result.outlines[-1]


def test_a_budget_ends_an_ab_with_what_it_saw(project, capsys, monkeypatch):
    an_hour_a_boot = SimpleNamespace(monotonic=lambda: 3600 * len(project.boots))
    monkeypatch.setattr(trials, "time", an_hour_a_boot)
    main(["ab", "p", "--set=SCRIPT_TPOT=0.001", "--budget=150m", *SPEED])
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "inconclusive: the budget of 2.5 h had no room for more than 2 boot(s); so far: decode_tps*95% interval*"
        ]
    )


def test_the_preset_says_which_way_is_better_and_a_timed_test_may_have_its_own_server(project):
    project.suite(
        SUITE.replace("def test_speed", "@pytest.mark.vllm_set({'server.max-num-seqs': 4})\ndef test_speed")
    )
    project.preset(gate={"directions": {"ttft_ms": "higher"}})
    result = project.cli("ab", "p", "--set=SCRIPT_TTFT=0.007", "--metric=ttft_ms", "--max-boots=4")
    assert result.outlines[-1].startswith("regression: ttft_ms"), said(result)


def test_a_path_that_is_an_option_s_value_names_no_tests(project):
    write_files(project.path, {"suites/test_more.py": "", "tests/test_unit.py": "import absent"})
    assert project.cli("plan", "p", "--", "--ignore", "suites/test_more.py").ret == 0


def test_a_reader_that_leaves_early_changes_no_verdict(project):
    with project.start("pytest_vllmbench.cli", "ab", "p", "--set=SCRIPT_BOOT=crash", *SPEED) as process:
        process.stdout.close()
    assert process.returncode == EXIT_CODES["unstable"]
