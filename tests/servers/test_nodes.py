"""One server on two nodes. The second is reached over a real sshd, and has stand-in GPUs and locks of its own."""

import json
import signal
import subprocess
import sys

import pytest
import yaml
from standins.hosts import SPARK, Host, uuid
from support import eventually, said, write_files

from pytest_vllmbench import Preset
from pytest_vllmbench.host.allocation import Choice
from pytest_vllmbench.host.locks import lease
from pytest_vllmbench.presets.lint import broken_rules

TWO_RANKS = {"tensor-parallel-size": 2, "gpu-memory-utilization": 0.001}
LAUNCH = {"nodes": ["second"]}
ON_THE_SECOND = {"node-rank": "1"}


@pytest.fixture
def second(project, host, tmp_path, monkeypatch, request):
    """The other node's GPUs."""
    other = Host(tmp_path / "second")
    host.install(SPARK)
    other.install(SPARK | {"power_mw": 60_000})
    with monkeypatch.context() as there:
        there.setenv("STAND_IN_NVML", str(other.nvml))
        ssh = request.getfixturevalue("sshd")
    node = {
        "ssh": ssh,
        "python": sys.executable,
        "env": {"CUDA_MODULE_LOADING": "${UNSET:-LAZY}", "HF_TOKEN": "that-nodes-own"},
    }
    write_files(project.path, {"suites/presets/hosts.yaml": yaml.safe_dump({"second": node})})
    project.preset(launch=LAUNCH, server=TWO_RANKS, script={"engine": True})
    return other


def is_locked(tmp_path, folder):
    return bool(
        subprocess.run(["flock", "--nonblock", tmp_path / folder / f"{uuid(0)}.lock", "true"]).returncode
    )


def only_there(**script):
    return {"rules": json.dumps([[ON_THE_SECOND, script]])}


def test_both_nodes_are_started_sensed_identified_and_stopped(project, second, cli, tmp_path):
    assert "second: GPUs" in cli("preflight", "p")[1]
    project.record("-k", "speed")
    worker, head = sorted(project.boots, key=lambda boot: boot["ssh"] is None)
    assert {"nnodes": "2", "node-rank": "1", "headless": "true"}.items() <= worker["flags"].items()
    assert (worker["flags"]["master-port"], "headless" in head["flags"]) == (
        head["flags"]["master-port"],
        False,
    )
    assert ["CUDA_MODULE_LOADING" in boot["env"] for boot in (head, worker)] == [False, True]
    (speed,) = project.latest.measurements()
    assert speed.metrics["power_w"].value == pytest.approx(40 + 60)
    assert project.latest.identity["node.second.driver"] == "580.95.05 (CUDA 13.0)"
    assert project.latest.identity["node.second.env.CUDA_MODULE_LOADING"] == "LAZY"
    assert "that-nodes-own" not in str(project.baseline())
    assert project.baseline()["machine"]["facts"]["node1.gpu"] == "NVIDIA GB10"
    assert (project.survivors, is_locked(tmp_path, "ssh/locks")) == ([], False)

    assert (project.run("-k", "speed").ret, project.latest.changes) == (0, [])
    assert (project.run("-k", "speed", tpot=0.004).ret, project.latest.verdict) == (1, "regression")
    second.set(0, reasons=0x40)
    assert "discarded: throttled" in said(project.run("-k", "speed"))


def test_a_worker_that_does_not_boot_is_unstable_with_its_own_cause(project, second):
    result = project.run("-k", "speed", **only_there(boot="crash", log="CUDA out of memory"))
    assert (result.ret, project.latest.verdict, project.survivors) == (1, "unstable", [])
    result.stdout.fnmatch_lines(
        ["*lost node second, which exited with status 1: out of memory*server-second.log*"]
    )


def test_a_worker_that_dies_ends_a_hanging_run_at_once(project, second):
    project.suite("""
import json, threading
from pathlib import Path

def test_speed(vllm_bench):
    Path("live.json").write_text(json.dumps({"fault": "hang"}))
    last_words = json.dumps({"fault": "die", "log": "an illegal memory access"})
    threading.Timer(0.3, Path("second.json").write_text, [last_words]).start()
    vllm_bench.throughput()
""")
    result = project.run(**only_there(live="second.json"))
    assert (project.latest.verdict, project.survivors) == ("unstable", [])
    assert "lost node second, which exited with status 1: illegal memory access" in said(result)


def test_the_error_of_a_worker_that_lives_on_is_named_when_the_server_fails(project, second):
    result = project.run("-k", "speed", fault="die", **only_there(fault="", log="AssertionError"))
    assert (project.latest.verdict, "server-second.log has: AssertionError" in said(result)) == (
        "unstable",
        True,
    )


def test_a_killed_run_leaves_nothing_on_either_node(project, second, tmp_path):
    with project.start("pytest", "suites", "--preset=p", "--vllmbench-set=env.SCRIPT_BOOT=hang") as run:
        eventually(lambda: len(project.boots) == 2)
        assert (len(project.survivors), is_locked(tmp_path, "locks"), is_locked(tmp_path, "ssh/locks")) == (
            4,
            True,
            True,
        )
        run.send_signal(signal.SIGKILL)
    eventually(
        lambda: not (project.survivors or is_locked(tmp_path, "locks") or is_locked(tmp_path, "ssh/locks"))
    )


def test_it_waits_for_the_other_nodes_lock_and_holds_its_log_to_the_rules(
    project, second, tmp_path, monkeypatch
):
    with monkeypatch.context() as there:
        there.setenv("VLLMBENCH_LOCKS", str(tmp_path / "ssh" / "locks"))
        other = lease([uuid(0)], 1, "another preset", 1, print)
    assert "node second: gave up after 0.1 s" in said(project.run("--vllmbench-set=timeouts.lock=0.1"))
    assert project.boots == []
    other.release()
    result = project.run(
        "-k", "speed", "--vllmbench-set=log.forbid=[slow path]", **only_there(log="a slow path")
    )
    assert (result.ret, "a slow path" in said(result)) == (1, True)


def test_a_node_without_the_plugin_says_what_it_needs(project, second, cli):
    hosts = project.path / "suites" / "presets" / "hosts.yaml"
    hosts.write_text(hosts.read_text().replace(sys.executable, f"{sys.executable} -I -S"))
    for output in (said(project.run("-k", "speed")), cli("preflight", "p")[1]):
        assert "No module named 'pytest_vllmbench'" in output
        assert "`python` in hosts.yaml names another one" in output


def test_rays_nodes_are_locked_and_sensed_and_unnamed_ones_give_no_energy(project, second, tmp_path):
    project.suite(f"""
import subprocess

def test_speed(vllm_bench):
    vllm_bench.throughput()
    assert subprocess.run(["flock", "-n", "{tmp_path}/ssh/locks/{uuid(0)}.lock", "true"]).returncode
""")
    ray = "--vllmbench-set=server.distributed-executor-backend=ray"
    assert (project.run(ray).ret, len(project.boots)) == (0, 1)
    assert next(project.latest.measurements()).metrics["power_w"].value == pytest.approx(100)
    result = project.run(ray, "--vllmbench-set=launch.nodes=null")
    assert "other nodes are not locked or sensed" in said(result)
    assert not {"power_w", "tokens_per_joule"} & next(project.latest.measurements()).metrics.keys()


@pytest.mark.parametrize(
    "flags",
    [
        {"tensor-parallel-size": 2, "nnodes": 2},
        {"pipeline-parallel-size": 2, "distributed-executor-backend": "ray"},
        {"data-parallel-size": 2, "data-parallel-size-local": 1},
    ],
)
def test_only_this_nodes_gpus_are_counted(host, flags):
    host.install(SPARK)
    assert len(Choice.of(Preset(server=flags)).best()) == 1


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"server": {}}, "set a parallel size"),
        ({"server": TWO_RANKS | {"nnodes": 3}}, "remove nnodes"),
        ({"launch": LAUNCH | {"pass_flags": False}}, "needs launch.pass_flags"),
        ({"launch": {"nodes": ["second", "second"]}}, "names a host twice"),
    ],
)
def test_nodes_that_cannot_be_joined_are_refused_before_the_boot(keys, fix):
    (rule,) = broken_rules(Preset(**{"launch": LAUNCH, "server": TWO_RANKS} | keys))
    assert fix in rule
