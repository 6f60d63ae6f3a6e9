"""An experiment and `compare` ask what the gate asks."""

import pytest
from support import QUIET, SPECULATION, SUITE, said

FASTER = {"tpot": 0.0016}
DRIFT = "\n@pytest.mark.vllm_quality\ndef test_drift(vllm_bench):\n    vllm_bench.drift()\n"


def test_no_win_unless_b_did_all_that_a_did(project):
    project.preset(script={"rules": [[{"max-model-len": "512"}, FASTER]]})
    result = project.cli("ab", "p", "--set", "max-model-len=512", "--max-boots=4")
    assert (result.ret, len(project.boots)) == (11, 2)
    result.stdout.fnmatch_lines(
        ["inconclusive: it did not do all that the control did: *test_needle*is 512*"]
    )


def test_a_drafter_is_a_means_and_b_may_win_without_one(project):
    project.suite(SUITE + "def test_drafts(vllm_bench):\n    vllm_bench.acceptance()")
    project.preset(server=SPECULATION, script=QUIET, expect={"acceptance_rate": "> 0.1"})
    project.preset("q", script=FASTER | QUIET)
    assert project.cli("ab", "p", "q", "--max-boots=4").ret == 0


def test_a_gain_that_breaks_a_threshold_or_an_own_number_is_a_regression(project):
    project.suite(
        SUITE + "def test_eval(vllm_bench, vllm_preset):\n"
        "    vllm_bench.record('gsm8k', 0.6 if 'LOSSY' in vllm_preset.env else 0.83, n=1319)"
    )
    project.preset(script={"rules": [[{"LOSSY": "1"}, FASTER]]}, expect={"decode_tps": "> 9999"})
    result = project.cli("ab", "p", "--set", "LOSSY=1", "--max-boots=4", "--", "-k", "speed or eval")
    result.stdout.fnmatch_lines(["regression: decode_tps*a guard got worse in *gsm8k went from 0.83 to 0.6*"])
    result = project.cli("ab", "p", "--set", "LOSSY=1", "--max-boots=4", "--metric=gsm8k", "--", "-k", "eval")
    result.stdout.fnmatch_lines(["regression: gsm8k 0.83 -> 0.6, -27.7%*"])
    project.preset(expect={"ttft_ms": "< 10.2"})
    result = project.cli("ab", "p", "--set", "SCRIPT_TTFT=0.0103", "--", "-k", "speed")
    result.stdout.fnmatch_lines(["regression: *the preset expects < 10.2"])


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("ab p --set K=2 --max-boots=4", "fast-but-invalid: *drift: top1_agreement is*"),
        ("sweep p --vary K=2 --max-boots=4", "| env.K=2 * fast-but-invalid *drift: top1_agreement*"),
        ("bisect p --over K=0,1,2,3", "first bad: env.K=2 (last good: env.K=1)"),
    ],
    ids=["ab", "sweep", "bisect"],
)
def test_the_control_is_the_reference_of_the_drift_score(project, command, line):
    project.suite(SUITE + DRIFT)
    damage = {"lossy": 1.5}
    project.preset(script={"rules": [[{"K": k}, FASTER | damage] for k in "23"]}, gate={"outputs": "off"})
    project.cli(*command.split()).stdout.fnmatch_lines([line])


@pytest.mark.parametrize(
    ("launch", "command", "cause"),
    [
        ({"pass_flags": False}, "ab p --set kv-cache-dtype=fp8", "launch.pass_flags is false"),
        ({"pass_flags": False}, "ab p --set kv-cache-dtype=fp8 --set K=1", "launch.pass_flags is false"),
        ({"pass_flags": False}, "sweep p --vary max-num-seqs=4,8", "launch.pass_flags is false"),
        ({"pass_flags": False}, "bisect p --over max-num-seqs=4,8", "launch.pass_flags is false"),
        ({"image": "vllm:1"}, "ab p --set vllm=0.32.0", "set image="),
        ({"image": "vllm:1"}, "bisect p --over vllm=0.31.0,0.32.0", "set image="),
        ({"url": "http://127.0.0.1:9"}, "ab p --set K=1", "an attached server is never reconfigured"),
        ({}, "ab p --set launch.shm_size=4g", "no effect with launch.command"),
    ],
)
def test_a_change_that_cannot_be_delivered_is_refused_before_any_boot(project, cli, launch, command, cause):
    project.preset(launch=launch)
    status, output = cli(*command.split(), "--dry-run")
    assert (status, cause in output) == (2, True), output


def test_pytest_refuses_such_a_change_too(project):
    project.preset(launch={"pass_flags": False, "args": "tiny --host 127.0.0.1 --port {port}"})
    result = project.run("--vllmbench-set=server.kv-cache-dtype=fp8")
    assert (result.ret, "would never reach the server" in said(result), project.boots) == (4, True, [])


def test_compare_gives_the_gates_decision(project, cli, monkeypatch):
    project.suite(SUITE + DRIFT)
    project.record()
    first = project.store.load("latest").id
    for args, script, verdict, status in [
        ([], {}, "pass", 0),
        (["-k", "speed"], {}, "pass", 0),
        (["--vllmbench-set=gate.tolerance=60%"], {"tpot": 0.003}, "pass", 0),
        ([], {"fault": "die", "fault_after": 17}, "unstable", 1),
        ([], {"lossy": 1.5}, "fast-but-invalid", 1),
        (["--vllmbench-set=server.max-model-len=512"], {}, "unchecked", 0),
    ]:
        gated = project.run(*args, **script).ret, project.latest.verdict
        compared = cli("compare", first, "latest")
        assert compared[0] == status, compared[1]
        assert (gated, f"p: {verdict}. " in compared[1]) == ((status, verdict), True), compared[1]
    monkeypatch.setenv("CI", "true")
    assert cli("compare", first, "latest")[0] == 1


def test_an_ab_obeys_the_markers_of_each_test(project):
    marked = SUITE.replace(
        "def test_speed", "@pytest.mark.vllm_gate(tolerances={'ttft_ms': 0.5})\ndef test_speed"
    )
    project.suite(
        marked.replace("def test_outputs", "@pytest.mark.vllm_gate(outputs='fail')\ndef test_outputs")
    )
    project.preset(script=QUIET, gate={"outputs": "warn"})
    change = ["ab", "p", "--max-boots=4", "--set=SCRIPT_TPOT=0.0016", "--set=SCRIPT_TTFT=0.012"]
    assert [project.cli(*change, *more).ret for more in ([], ["--set=SCRIPT_TEXT=other"])] == [0, 13]


def test_bisect_follows_a_loss_in_any_gated_metric(project):
    project.preset(script={"rules": [[{"K": k}, {"ttft": 0.2}] for k in "23"]})
    result = project.cli("bisect", "p", "--over", "K=0,1,2,3", "--", "-k", "speed")
    result.stdout.fnmatch_lines(["regression: *ttft_ms went from*", "first bad: env.K=2 *"])


def test_a_later_failure_stops_a_promotion_even_if_its_run_was_cut_short(project, cli):
    project.record()
    project.live(text="other")
    assert project.run("-x").ret == 1
    status, output = cli("promote", "p")
    assert (status, "the output changed" in output) == (1, True)
