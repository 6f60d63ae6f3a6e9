"""The Docker launcher, against Podman's Engine API."""

import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from docker.models.containers import _create_container_args
from support import TESTS, eventually, program, said

from pytest_vllmbench import Preset, ServerError
from pytest_vllmbench.progress import Heartbeat
from pytest_vllmbench.servers import container, ownership
from pytest_vllmbench.servers.container_engine import connect
from pytest_vllmbench.servers.container_spec import create_options

IMAGE = "localhost/empty:1"


@pytest.fixture
def engine(background, cleanup, monkeypatch):
    """A Podman of our own, whose one image is only links: the host's /usr is mounted into it."""
    folder = Path(
        cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    )  # a short path
    (folder / "containers.conf").write_text(
        '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n[engine]\nruntime = "runc"\n'
    )
    monkeypatch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/engine.sock")
    with tarfile.open(folder / "root.tar", "w") as archive:
        for name in ("bin", "lib", "lib64"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(link)
    podman = [
        program("podman"),
        "--root",
        folder / "store",
        "--runroot",
        folder / "run",
        "--storage-driver=vfs",
    ]
    subprocess.run([*podman, "import", "-q", folder / "root.tar", IMAGE], check=True)
    background(*podman, "system", "service", "--time=0", os.environ["DOCKER_HOST"])
    eventually((folder / "engine.sock").exists)
    return cleanup.enter_context(closing(connect()))


@pytest.fixture
def boxed(project, engine):
    folders = {"/usr", sys.prefix, sys.base_prefix, str(TESTS)}
    volumes = [*(f"{folder}:{folder}:ro" for folder in folders), f"{project.path}:{project.path}"]
    launch = {
        "image": IMAGE,
        "entrypoint": [str(project.vllm), "serve"],
        "volumes": volumes,
        "mount_caches": False,
    }
    project.preset(launch=launch, hardware={"gpus": 0})
    return project


def test_the_suites_run_in_a_container_that_is_then_removed(boxed, engine):
    boxed.use_shipped_suites()
    checked = boxed.cli("preflight", "p").stdout
    checked.fnmatch_lines([f"ok *launcher *the engine has {IMAGE}", "FAIL *model *HF_HUB_OFFLINE is set*"])
    boxed.record()
    assert boxed.latest.identity["image.digest"].startswith("sha256:")
    assert engine.api.containers(all=True) == []


def test_the_log_of_a_crash_is_kept(boxed, engine):
    result = boxed.run(boot="crash", log="CUDA out of memory")
    assert "exited with status 1 while booting; out of memory" in said(result)
    assert engine.api.containers(all=True) == []


def test_a_killed_run_takes_its_container_and_no_other(boxed, engine, cli):
    stranger = engine.api.create_container(IMAGE, "true")["Id"]
    realm, pid, _, tail = ownership.new_mark().split(":")
    engine.api.create_container(
        IMAGE, "true", labels={ownership.LABEL: f"{realm}:{pid}:0:{tail}"}
    )  # a leftover
    with boxed.start("pytest", "suites", "--preset=p", "--vllmbench-set=env.SCRIPT_BOOT=hang") as run:
        eventually(lambda: boxed.boots)
        (ours,) = engine.api.containers()
        assert ours["Ports"][0]["IP"] == "127.0.0.1"
        assert "model: tiny" in cli("preset", "snapshot", ours["Id"])[1]
        run.send_signal(signal.SIGKILL)
    eventually(lambda: [found["Id"] for found in engine.api.containers(all=True)] == [stranger], limit=10)


def test_no_engine_gives_a_clear_message():
    with pytest.raises(ServerError, match=r"no container engine answers at .*none; start Docker"):
        connect()


@pytest.mark.parametrize(
    ("access", "key", "value"),
    [
        ("nvidia", "DeviceRequests", [{"Driver": "nvidia", "Capabilities": [["gpu"]], "DeviceIDs": ["1"]}]),
        ("cdi", "DeviceRequests", [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=1"]}]),
        ("nvidia-runtime", "Runtime", "nvidia"),
        ("amd", "Devices", ["/dev/kfd", "/dev/dri"]),
        ("intel", "Devices", ["/dev/dri"]),
    ],
)
def test_gpu_requests_as_the_engine_api_gets_them(access, key, value, tmp_path):
    preset = Preset(model="m", launch={"image": "i", "gpu_access": access})
    options = create_options(preset, None, ["1"], 5000, tmp_path)
    host = _create_container_args(options | {"image": "i", "version": "1.41"})["host_config"]
    found = host[key]
    if key == "Devices":
        found = [device["PathOnHost"] for device in found]
    elif key == "DeviceRequests":  # the SDK adds the other fields, empty
        found = [{field: given for field, given in request.items() if given} for request in found]
    assert found == value
    assert (host["IpcMode"], host["PortBindings"]) == (
        "host",
        {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "5000"}]},
    )


def test_a_pull_shows_progress_and_its_error():
    lines = []
    layer = {"status": "Downloading", "id": "a", "progressDetail": {"current": 1e9, "total": 4e9}}
    with pytest.raises(ServerError, match="could not be pulled: denied"):
        container.follow_pull(iter([layer, {"error": "denied"}]), Heartbeat(lines.append, 0), "i")
    assert lines == ["[0 s] pulling i: 1.0 of 4.0 GB"]
