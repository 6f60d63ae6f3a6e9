"""Servers that fail, and runs that are killed."""

import json
import os
import random
import signal
import socket
import sys

import psutil
import pytest
from support import SUITE, USERS_ENV, eventually, said, signal_each, summed_up

from pytest_vllmbench import Preset, ServerError
from pytest_vllmbench.gate.baseline import read_baseline
from pytest_vllmbench.host.locks import lease
from pytest_vllmbench.servers import ownership, ports
from pytest_vllmbench.servers.process import ServerProcess
from pytest_vllmbench.servers.resources import Resources, Site
from pytest_vllmbench.servers.watchdog import Watchdog

FAULTS = ["error", "cut", "stall", "short", "die", "hang", "restart", "429"]
KILLS = ["signal", "signal job", "signal watchdog", "kill server"]


def family(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            {"boot": "crash", "log": "torch.OutOfMemoryError: CUDA out of memory"},
            "status 1 while booting; out of memory: torch",
        ),
        ({"boot": "hang"}, "not ready after 2 s (timeouts.boot)"),
        ({"boot": "mute"}, "the server came up, and then failed"),
    ],
    ids=["crash", "hang", "mute"],
)
def test_a_failed_boot_is_tried_once_quotes_its_cause_and_leaves_nothing(project, script, cause):
    project.preset(script=script | {"engine": True}, timeouts={"boot": 2, "stall": 0.5})
    result = project.run()
    result.assert_outcomes(errors=3)
    assert cause in said(result)
    assert "Traceback" not in said(result)
    assert (len(project.boots), project.survivors, project.latest.verdict) == (1, [], "unstable")


def test_a_long_cause_is_quoted_once(project):
    project.preset(launch={"requirements": [str(project.path / "absent-1-py3-none-any.whl")]})
    result = project.run()
    result.assert_outcomes(errors=3)
    assert ["absent-1" in case.message for case in project.latest.cases] == [True, False, False]


def test_a_failed_install_points_to_its_own_log(project):
    wheel = project.path / "torn-1-py3-none-any.whl"
    wheel.write_text("not a wheel")
    project.preset(launch={"requirements": [str(wheel)]})
    project.run("-k", "speed")
    *quoted, pointer = project.latest.cases[0].message.splitlines()
    log = project.store.run_folder(project.store.load("latest").id) / "p" / "install.log"
    assert pointer == f"full log: ~/{log.relative_to(project.path)}"
    assert "torn" in log.read_text()
    assert (len(quoted), "torn" in quoted[1]) == (2, True)


@pytest.mark.parametrize(
    ("fault", "cause"), [("die", "exited with status 1; device lost"), ("hang", "the server hangs")]
)
def test_a_lost_server_is_unstable_later_tests_fail_fast_and_other_presets_go_on(project, fault, cause):
    project.preset(script={"fault": fault, "fault_after": 4, "engine": True}, timeouts={"stall": 0.5})
    project.preset("q")
    result = project.run(presets=["p", "q"])
    result.assert_outcomes(passed=4, failed=1, errors=1)
    result.stdout.fnmatch_lines(["p: unstable. *", f"Failed: outputs: *{cause}*"])
    assert summed_up(result).count("Failed:") == 1
    lost, other = project.store.load("latest").presets
    assert (lost.verdict, lost.cases[0].outcome, other.verdict, project.survivors) == (
        "unstable",
        "passed",
        "uncompared",
        [],
    )


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
@pytest.mark.parametrize(
    "script", [{"boot": "hang"}, {"fault": "hang", "fault_after": 4}], ids=["boot", "test"]
)
def test_nothing_outlives_a_killed_run(project, number, script):
    project.preset(script=script | {"engine": True}, after=["touch restored"])
    with project.start("pytest", "suites", "--preset=p") as run:
        try:
            eventually(lambda: project.boots and ("boot" in script or len(project.requests) > 4))
            pids = family(run)
            run.send_signal(number)
            eventually(lambda: not any(map(ownership.alive, pids)), limit=10)
        finally:
            run.kill()  # or a failure here would wait out the hung server
        run.communicate()
    assert run.returncode != 0
    assert (project.path / "restored").exists()
    lease(["cpu"], 1, "the next run", 0, print).release()
    if "fault" in script:
        assert (project.latest.verdict, project.latest.cases[0].outcome) == ("interrupted", "passed")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_that_gets_stuck_on_its_way_out_is_repeated(project, name):
    project.suite(f"""
import signal, threading

def test_first(vllm_bench):
    vllm_bench.throughput()

def test_stuck(vllm_bench):
    try:
        signal.raise_signal(signal.{name})
    finally:
        threading.Event().wait(60)
        open("waited", "w").close()
""")
    with project.start("pytest", "suites", "--preset=p") as run:
        run.communicate()
    assert (run.returncode, (project.path / "waited").exists(), project.survivors) == (2, False, [])
    assert project.latest.cases[0].outcome == "passed"


def test_the_next_run_removes_leftovers_that_are_provably_ours(project, background):
    def sleeper(mark):
        return background(
            sys.executable, "-c", "import time; time.sleep(300)", env=os.environ | ownership.marked_env(mark)
        )

    # In this host's own realm, the run of another test could end the leftover first.
    _, pid, birth, tail = ownership.new_mark().split(":")
    realm = f"realm-{tail}"
    project.suite(
        f"from pytest_vllmbench.servers import ownership\nownership._realm = lambda: {realm!r}\n",
        "conftest.py",
    )
    leftover, living, foreign = (
        sleeper(f"{realm}:{pid}:0:{tail}"),
        sleeper(f"{realm}:{pid}:{birth}:{tail}"),
        sleeper(f"elsewhere:{pid}:0:{tail}"),
    )
    project.run("-k", "speed").stdout.fnmatch_lines(
        [f"*ended pid {leftover.pid} (*time.sleep(300)), left by a run*"]
    )
    assert (leftover.wait(5), living.poll(), foreign.poll()) == (-signal.SIGTERM, None, None)


def test_a_port_that_a_stranger_shares_is_refused(project, cleanup):
    watchdog = Watchdog(project.path / "log", None)
    cleanup.callback(watchdog.finish, 0.1)
    listen = "import socket, time; s = socket.create_server(('127.0.0.1', {port}), reuse_port=True); print(1); time.sleep(60)"
    preset = Preset(launch={"command": [sys.executable, "-c", listen], "pass_flags": False})
    resources = Resources("p", Site(project.path, print), project.path / "log")
    cleanup.callback(resources.release)
    server = ServerProcess(preset, os.environ, resources, watchdog)
    eventually(lambda: (project.path / "log").exists() and (project.path / "log").read_text())
    server.check_port()
    cleanup.enter_context(socket.create_server(("127.0.0.1", server.port), reuse_port=True))
    with pytest.raises(ServerError, match=f"is shared with pid {os.getpid()}"):
        server.check_port()
    assert server.port not in {ports.free_port() for _ in range(500)}


def test_a_port_is_not_given_out_again_while_its_server_is_still_starting(project, monkeypatch):
    preset = Preset(launch={"command": ["sleep", "60"], "pass_flags": False})
    first, second, later = (Resources(name, Site(project.path, print), project.path / name) for name in "abc")
    one, other = ports.free_port(), ports.free_port()
    offered = iter([one, one, other, one])  # the kernel may offer a port again until something binds it
    monkeypatch.setattr(ports, "free_port", offered.__next__)

    def start(resources):
        server = ServerProcess(preset, os.environ, resources, resources.guard(preset))
        return server.port

    with first.cleanup, second.cleanup:
        assert (start(first), start(second)) == (one, other)
    with later.cleanup:
        assert start(later) == one


def test_hooks_run_around_the_server_and_after_runs_on_failure_too(project):
    project.preset(before=["echo pause >> hooks"], after=["echo resume >> hooks"])
    assert [project.run("-k", "speed", boot=boot).ret for boot in ("", "crash")] == [0, 1]
    assert (project.path / "hooks").read_text().split() == ["pause", "resume"] * 2
    project.preset(before=["echo busy; exit 3"], after=["exit 4"])
    result = project.run("-k", "speed")
    result.stdout.fnmatch_lines(
        ["*before: `echo busy; exit 3` ended with status 3: busy", "*after: `exit 4` ended*"]
    )
    assert len(project.boots) == 2


def test_a_missing_command_is_named(project):
    project.preset(launch={"command": ["no-such-vllm", "serve"]})
    assert "launch.command: 'no-such-vllm' was not found" in said(project.run())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: f"<<<<<<< HEAD\n{text}=======\n>>>>>>> theirs\n", "holds merge markers"),
        (lambda text: text.replace('"format": 2', '"format": 99'), "has format 99"),
        (lambda text: text[:500], "is torn or damaged"),
    ],
    ids=["merge", "newer", "torn"],
)
def test_a_damaged_baseline_is_named_and_never_overwritten(project, damage, message):
    project.record("-k", "speed")
    project.baseline_path().write_text(damaged := damage(project.baseline_path().read_text()))
    result = project.run("--vllmbench-update")
    assert f"p.json: {message}" in said(result)
    assert (result.ret, project.baseline_path().read_text(), len(project.boots)) == (4, damaged, 1)


def test_random_faults_and_kills(project):
    """VLLMBENCH_TEST_FAULTS sets how many."""
    rng, count = random.Random(10), int(USERS_ENV.get("VLLMBENCH_TEST_FAULTS", 5))
    # A stalled request stays in the server's gauges, and the next test waits for it.
    project.preset(
        script={"engine": True},
        timeouts={"stall": 0.4, "stop": 0.1, "idle": 1},
        before=["echo before >> hooks"],
        after=["echo after >> hooks"],
    )
    # Only a forced length can come up short: an answer to a real prompt may stop where it likes.
    project.suite(SUITE.replace('prompts=["Tell a story."]', ""))
    project.record()
    requests = len(project.requests) - 1  # a gate run plays two rounds, and a recording three
    for trial in range(count):
        fault = rng.choice([*FAULTS, "crash", "collapse", *KILLS, *KILLS])
        script = {
            "crash": ["BOOT=crash"],
            "collapse": ["COLLAPSE_OVER=3"],
            **{kill: [] for kill in KILLS},
        }.get(fault)
        if script is None:  # only a timed request can come up short, or show a restart
            first = requests - 2 if fault in ("short", "restart", "429") else 0
            script = [f"FAULT={fault}", f"FAULT_AFTER={rng.randrange(first, requests - 1)}"]
        arguments = [f"--vllmbench-set=env.SCRIPT_{setting}" for setting in script]
        arguments += ["--vllmbench-update"] * (rng.random() < 0.5)
        before = project.baseline_path().read_bytes()
        project.journal.unlink(missing_ok=True)
        (project.path / "hooks").unlink()
        with project.start("pytest", "suites", "--preset=p", *arguments) as run:
            if not script:
                reached = rng.randrange(requests + 1)
                eventually(lambda n=reached: project.boots and len(project.requests) >= n)
                number = rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
                if fault == "signal":
                    run.send_signal(number)
                elif fault == "signal job":  # nothing survives a SIGKILL to all
                    signal_each(run, rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP]), "")
                elif fault == "signal watchdog":
                    signal_each(run, number, "servers.watchdog")
                elif ownership.alive(server := project.boots[0]["pid"]):
                    os.kill(server, signal.SIGKILL)
            output = run.communicate(timeout=60)[0]
        story = f"trial {trial}: {fault} {arguments}\n{output}"
        eventually(lambda: not project.survivors, limit=10)
        lease(["cpu"], 1, "the next run", 10, print).release()
        assert (project.path / "hooks").read_text().split() == ["before", "after"], story
        assert "INTERNALERROR" not in output, story
        if script:
            assert run.returncode == 1, story
        elif run.returncode == 0:  # the kill came too late to matter
            assert [case.outcome for case in project.latest.cases] == ["passed"] * 3, story
            assert len(project.requests) >= requests, story
        if run.returncode == 1:
            assert project.baseline_path().read_bytes() == before, story
        assert len(read_baseline(project.baseline_path()).entries) == 3, story
    problems = []
    project.store.history(problems)
    assert problems == []
    assert all(
        json.loads(path.read_text())["format"] for path in project.store.folder.glob("runs/*/result.json")
    )
