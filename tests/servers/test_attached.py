"""A server that someone else started is seen as it is: another user's, in a container, or over ssh."""

import asyncio
import os
import re
import socket
import subprocess
import sys

import pytest
import yaml
from standins.engines import IMAGE, boxed_launch
from standins.hosts import RTX_3090, SPARK, uuid
from support import eventually, program, said, write_files

from pytest_vllmbench.host.locks import lease
from pytest_vllmbench.servers.ports import listeners

FLAGS = {"gpu-memory-utilization": 0.25, "enforce-eager": True}
DRIFTED = FLAGS | {"gpu-memory-utilization": 0.55}
MISMATCH = re.compile(r"gpu-memory-utilization +0.55 +0.25")


def pid_of(url):
    return min(listeners(int(url.split(":")[2][:-3])))


@pytest.fixture
def as_a_stranger(project):
    """Runs the speed test with no right to look into the server's process."""
    if os.geteuid():
        pytest.skip("only root can give up the right to look into its own processes")

    def run(*args):
        unprivileged = [program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
        return said(
            project.pytester.run(
                *unprivileged, sys.executable, "-m", "pytest", "suites", "--preset=p", "-k", "speed", *args
            )
        )

    return run


def test_another_users_server_on_an_unknown_gpu_locks_all_and_senses_none(
    project, serve, host, as_a_stranger
):
    host.install(RTX_3090, RTX_3090)
    project.preset(launch={"url": serve(FLAGS, exact=True)}, server=FLAGS, env=None, timeouts={"lock": 0.1})
    assert "cannot be told which GPU the server is on" in as_a_stranger()
    (speed,) = project.latest.measurements()
    assert ("decode_tps" in speed.metrics, "power_w" in speed.metrics) == (True, False)
    lease([uuid(1)], 1, "another preset", 1, print)
    assert "held by another preset" in as_a_stranger()


def test_another_users_server_has_its_flags_its_sensors_and_its_lock(
    project, serve, host, monkeypatch, as_a_stranger
):
    monkeypatch.delenv("VLLMBENCH_MACHINE")
    url = serve(FLAGS, exact=True)
    host.install(RTX_3090, RTX_3090 | {"pids": pid_of(url)})
    project.preset(launch={"url": url}, server=FLAGS, env=None, timeouts={"lock": 0.1})
    assert "is another user's, so its variables cannot be read" in as_a_stranger()
    machine, (speed,) = project.latest.machine, project.latest.measurements()
    assert (machine.names, project.latest.identity["server.enforce-eager"]) == (
        ["1x-nvidia-geforce-rtx-3090", "remote-localhost"],
        "true",
    )
    assert speed.metrics["power_w"].value == pytest.approx(249.6)
    assert MISMATCH.search(as_a_stranger("--vllmbench-set=server.gpu-memory-utilization=0.55"))
    lease([uuid(1)], 1, "another preset", 1, print)
    assert "held by another preset" in said(project.run())


def test_preflight_fails_drifted_flags_also_under_the_hosts_own_name(project, serve, cli, monkeypatch):
    url, resolve = serve(FLAGS).replace("127.0.0.1", "gpu-box"), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("127.0.0.1", *rest, **more))
    monkeypatch.setattr("uvloop.run", asyncio.run)  # which would look the name up by itself
    project.preset(launch={"url": url}, server=DRIFTED, env=None)
    status, output = cli("preflight", "p")
    assert (status, bool(MISMATCH.search(output))) == (1, True)


def test_a_server_behind_a_published_port_is_found_by_the_engine(project, use_engine, free_port):
    engine, port, launch = use_engine("podman"), free_port(), boxed_launch(project)
    command = [
        *launch["entrypoint"],
        "tiny",
        "--host",
        "0.0.0.0",
        "--port",
        "8000",
        "--gpu-memory-utilization",
        "0.25",
    ]
    container = engine.containers.run(
        IMAGE, command, volumes=launch["volumes"], ports={"8000/tcp": ("127.0.0.1", port)}, environment={"VLLM_X": "1"}, detach=True
    )  # fmt: skip
    eventually(lambda: b"listening" in container.logs())
    project.use_exact_clock(False)
    project.preset(launch={"url": f"http://127.0.0.1:{port}"}, env=None)
    project.run("-k", "speed")
    wanted = {"server.gpu-memory-utilization": "0.25", "env.VLLM_X": "1", "image": IMAGE}
    assert wanted.items() <= project.latest.identity.items()


def test_over_ssh_its_flags_are_read_and_its_gpu_is_locked_and_sensed(
    project, serve, host, request, tmp_path, monkeypatch
):
    url = serve(FLAGS, exact=True)
    host.install(SPARK | {"pids": pid_of(url)})
    ssh = request.getfixturevalue("sshd")
    monkeypatch.delenv("STAND_IN_NVML")  # the GPU is there, and not here
    write_files(project.path, {"suites/presets/hosts.yaml": yaml.safe_dump({"spark": {"ssh": ssh}})})
    is_locked = f"! flock --nonblock {tmp_path}/ssh/locks/{uuid(0)}.lock true"
    project.preset(launch={"url": url}, server=FLAGS, env=None, host="spark", after=[is_locked])
    project.record("-k", "speed")
    (speed,) = project.latest.measurements()
    assert (speed.metrics["power_w"].value, "rss_peak_mib" in speed.metrics) == (pytest.approx(40), False)
    assert project.baseline()["machine"]["facts"]["gpu"] == "NVIDIA GB10"
    eventually(lambda: subprocess.run(is_locked, shell=True).returncode)
    assert MISMATCH.search(said(project.run("--vllmbench-set=server.gpu-memory-utilization=0.55")))


def test_where_ssh_does_not_answer_the_run_says_what_it_did_not_see(project, serve, free_port):
    hosts = {"spark": {"ssh": f"-F none -p {free_port()} 127.0.0.1"}}
    write_files(project.path, {"suites/presets/hosts.yaml": yaml.safe_dump(hosts)})
    project.preset(launch={"url": serve(command="far", exact=True)}, host="spark")
    result = project.run("-k", "speed")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Note: its flags and its GPU were not seen: `ssh *Connection refused*"])
