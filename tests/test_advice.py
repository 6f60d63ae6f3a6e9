"""Each command that the product gives as advice runs as it is printed."""

import json
import os
import re
import shlex
import shutil

import pytest
import yaml
from builders import gated, rounds, run, timed
from support import SUITE, advised, ending, run_line, said, write_files

from pytest_vllmbench.gate.advice import Recording
from pytest_vllmbench.records.results import FORMAT, RunResult
from pytest_vllmbench.reports import markdown

SPEED = ("-k", "speed")


def quoted(text):
    """The commands in a message."""
    return re.findall(r"`((?:vllmbench|pytest) [^`]+)`", text)


def follow(advice):
    """Runs the one command of a message or a run, with one boot in place of five."""
    (command,) = set(quoted(advice) if isinstance(advice, str) else advised(advice))
    if command.startswith("vllmbench record "):
        command = re.sub(r"(record \S+)( --boots 5)?", r"\1 --boots 1", command)
    result = run_line(command)
    assert result.ret == 0, (command, said(result))
    return said(result)


def has_nothing_to_do(result):
    return result.outlines[-2] == "Nothing to do. For the details, run:"


def edit_latest(project, edit):
    path = project.store.run_folder(project.store.load("latest").id) / "result.json"
    stored = json.loads(path.read_text())
    edit(stored["presets"][0])
    path.write_text(json.dumps(stored))


def test_the_commands_after_each_verdict_work(project):
    project.record()
    (accept,) = advised(project.run(*SPEED, tpot=0.003))
    assert (run_line(accept).ret, project.run(*SPEED, tpot=0.003).ret) == (0, 0)
    (gain,) = advised(project.run(*SPEED))
    assert run_line(gain).ret == 0
    passed = project.run(*SPEED)
    assert (has_nothing_to_do(passed), run_line(passed.outlines[-1]).ret) == (True, 0)
    assert "<title>p: pass" in (project.store.folder / "report.html").read_text()
    project.baseline_path().unlink()
    (record,) = advised(project.run(*SPEED))
    assert (run_line(record).ret, project.baseline()["entries"]["test_suite.py::test_speed"]["boots"]) == (
        0,
        5,
    )


def test_a_doubt_offers_an_ab_of_that_metric_against_the_setup_of_the_baseline(project):
    project.preset(server={"max-num-seqs": 8})
    project.record(*SPEED)
    baseline = project.baseline()
    metrics = baseline["entries"]["test_suite.py::test_speed"]["metrics"]
    metrics["ttft_ms"] = [[restless] * 3 for restless in (7.0, 8.5, 10.0, 12.0, 14.0)]
    project.baseline_path().write_text(json.dumps(baseline))
    project.preset(server={"max-num-seqs": 4}, script={"ttft": 0.012})
    doubt = project.run(*SPEED)
    ab = doubt.outlines[-1]
    assert project.latest.verdict == "inconclusive", said(doubt)
    assert ab.startswith("vllmbench ab p --set-a env.SCRIPT_TTFT=null --set-a server.max-num-seqs=8 ")
    assert run_line(ab.replace(" -- ", " --max-boots 4 -- ")).outlines[-1].startswith("regression: ttft_ms")


def test_a_run_that_stopped_early_cannot_be_accepted_and_is_not_told_to(project):
    project.suite(SUITE + "def test_last(vllm_bench): vllm_bench.throughput()")
    project.record()
    assert "recorded " in follow(project.run("-x", tpot=0.003))
    assert project.run(tpot=0.003).ret == 0


def test_a_real_gain_of_more_than_twice_can_be_recorded(project):
    project.record(*SPEED)
    faster = project.run(*SPEED, tpot=0.0005)
    assert "is over twice as good" in " ".join(ending(faster))
    follow(faster)
    assert has_nothing_to_do(project.run(*SPEED, tpot=0.0005))


def test_the_report_of_a_run_in_another_folder_has_its_requests(project):
    project.record(*SPEED)
    run_line(project.run(*SPEED, "-o", "vllmbench_results=elsewhere").outlines[-1])
    assert "Tell a story." in (project.store.folder / "report.html").read_text()


def test_accept_without_a_baseline_advises_a_recording_of_that_very_run(project, cli):
    project.run(*SPEED, tpot=0.003)
    follow(cli("accept")[1])
    assert has_nothing_to_do(project.run(*SPEED, tpot=0.003))

    # Release 0.1.0 took some local servers for remote ones.
    baseline, former = project.baseline(), {"name": "box", "facts": {"client": "remote"}}
    baseline["machine"] = former
    edit_latest(project, lambda result: result["machine"].update(former=former))
    project.baseline_path().write_text(json.dumps(baseline))
    refusal = cli("accept")[1]
    assert "--prune" in refusal
    follow(refusal)
    assert "nothing that differs" in cli("accept")[1]


def test_a_run_of_the_first_release_is_recorded_instead(project, cli):
    project.run(*SPEED)
    edit_latest(project, lambda result: result.pop("invocation"))
    assert "recorded " in follow(cli("accept")[1])


def test_what_promote_and_recommend_ask_for_can_be_done(project, cli):
    project.preset(server={"revision": "a" * 40}, hardware={"gpus": 0})
    follow(cli("promote", "p")[1])
    ranking = cli("preset", "recommend")[1]
    assert quoted(cli("promote", "p")[1]) == quoted(ranking)
    follow(ranking)
    path = project.path / "suites/presets/p.yaml"
    path.write_text(json.dumps(yaml.safe_load(path.read_text())))
    project.run()
    follow(cli("promote", "p")[1])
    assert cli("preset", "validate", "p-candidate")[0] == 0


def test_a_reference_without_a_baseline_and_a_budget_on_a_recording(project):
    project.preset("q")
    project.preset(quality={"reference": "q"})
    project.suite("def test_same(vllm_bench): vllm_bench.consistency('q')", "test_same.py")
    failed = project.run("-k", "same")
    (project.path / "suites/test_same.py").unlink()
    follow(project.latest.cases[0].message)
    assert (failed.ret, project.baseline_path("q").exists()) == (1, True)
    follow(said(project.run(*SPEED, "--vllmbench-budget=1m", "--vllmbench-update")))
    assert list(project.baseline()["entries"]) == ["test_suite.py::test_speed"]


def test_the_commands_that_lead_to_a_preset(project, cli, serve):
    assert "p " in follow(said(project.run("-k", "needle", "-rs", presets=())))
    write_files(
        project.path, {"my lab/compose.yml": "services: {v: {image: vllm/vllm-openai, command: --model m}}"}
    )
    assert "model: m" in follow(cli("preset", "show", "my lab/compose.yml")[1])
    project.preset(launch={"url": serve({"max-model-len": 4096})}, server={"max-model-len": 2048})
    project.run(*SPEED)
    assert "max-model-len: 4096" in follow(project.latest.cases[0].message)
    for words in (["list"], ["show", "p"]):
        shutil.rmtree(project.path / "suites/presets")
        follow(cli("preset", *words)[1])
    line = cli("init", "my lab")[1].partition("Next: ")[2].strip()
    assert line.startswith("cd 'my lab' && pytest suites/")


def test_a_kept_server_says_how_to_end_it(project):
    up = project.cli("up", "p")
    assert follow(said(up)).strip() == "p is down"


def test_a_masked_secret_in_a_pasted_command_is_refused(project, cli):
    last = project.run(*SPEED, "--vllmbench-set=env.HF_TOKEN=long-enough-secret").outlines[-1]
    result = run_line(last)
    assert (result.ret, "write the secret itself in place of [redacted]" in said(result)) == (2, True)


@pytest.mark.parametrize("setting", ["launch.image=x@sha256:ab", "launch.url=http://box:8000/v1"])
def test_a_command_in_a_job_summary_can_be_copied(setting):
    command = f"vllmbench record p --set {setting}"
    result = gated(run(timed(decode_tps=rounds(100))), commands=Recording(command, command))
    page = markdown.summary(RunResult(FORMAT, "id", "", "gate", "pytest", [result]), 10_000)
    assert f"Record a baseline with `{command}`.\n" in page


def test_why_is_told_where_the_baselines_are(project):
    project.record(*SPEED)
    (project.path / "baselines").rename(project.path / "elsewhere")
    command = project.run(*SPEED, "-o", "vllmbench_baselines=elsewhere", tpot=0.004).outlines[-1]
    assert run_line(command).outlines[-1].startswith("cause: env.SCRIPT_TPOT")


def test_why_works_from_outside_the_project(project, monkeypatch, tmp_path):
    project.record(*SPEED)
    monkeypatch.chdir(tmp_path)
    arguments = [str(project.path / "suites"), "--preset=p", "--vllmbench-set=env.SCRIPT_TPOT=0.004", *SPEED]
    command = run_line(shlex.join(["pytest", *arguments])).outlines[-1]
    assert run_line(os.path.expandvars(command)).outlines[-1].startswith("cause: env.SCRIPT_TPOT")
