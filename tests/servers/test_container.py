"""The container launcher, on a real Docker and a real Podman."""

import json
import os
import signal
from hashlib import sha256

import pytest
import yaml
from docker.models.containers import _create_container_args
from standins.engines import IMAGE, boxed_launch
from standins.hosts import RTX_3090, uuid
from support import eventually, said, write_files

from pytest_vllmbench import Preset, ServerError
from pytest_vllmbench.host.gpu import Gpu
from pytest_vllmbench.progress import Heartbeat
from pytest_vllmbench.servers import connection, container, container_engine, container_spec, ownership
from pytest_vllmbench.servers.container_engine import connect
from pytest_vllmbench.servers.container_spec import create_options
from pytest_vllmbench.servers.deployment import Deployment
from pytest_vllmbench.servers.mounts import Mounts
from pytest_vllmbench.servers.resources import Site


@pytest.fixture(params=["podman", "docker"])
def engine(request, use_engine, project):
    launch = boxed_launch(project) | ({"network": None} if request.param == "podman" else {})
    project.preset(launch=launch, hardware={"gpus": 0})
    return use_engine(request.param)


def test_the_suites_run_in_a_container_that_is_then_removed(project, engine):
    checked = project.cli("preflight", "p").stdout
    checked.fnmatch_lines(
        [
            f"ok *launcher *has {IMAGE}, built 0 day(s) ago, and starts it",
            "FAIL *model *HF_HUB_OFFLINE is set*",
        ]
    )
    project.record()
    assert project.latest.identity["image.digest"].startswith("sha256:")
    assert any("rss_peak_mib" in found.metrics for found in project.latest.measurements())
    assert engine.api.containers(all=True) == []


def test_the_log_of_a_crash_is_kept(project, engine):
    result = project.run(boot="crash", log="CUDA out of memory")
    assert "exited with status 1 while booting; out of memory" in said(result)
    assert engine.api.containers(all=True) == []


def test_a_killed_run_takes_its_container_and_no_other(project, engine, cli):
    stranger = engine.api.create_container(IMAGE, "true")["Id"]
    realm, pid, _, tail = ownership.new_mark().split(":")
    leftover = engine.api.create_container(
        IMAGE, "true", labels={ownership.LABEL: f"{realm}:{pid}:0:{tail}"}
    )["Id"]
    with project.start("pytest", "suites", "--preset=p", "--vllmbench-set=env.SCRIPT_BOOT=hang") as run:
        eventually(lambda: project.boots)
        (ours,) = engine.api.containers()
        assert all(port["IP"] == "127.0.0.1" for port in ours["Ports"] or ())
        assert "model: tiny" in cli("preset", "snapshot", ours["Id"])[1]
        run.send_signal(signal.SIGKILL)
        assert f"removed container {leftover[:12]} ({IMAGE})" in run.stdout.read()
    eventually(lambda: [found["Id"] for found in engine.api.containers(all=True)] == [stranger], limit=10)


def test_what_the_flags_name_is_there_inside_and_the_cache_stays_the_users(
    project, use_engine, monkeypatch, tmp_path
):
    use_engine("docker")
    home, hub = tmp_path / "home", tmp_path / "hub"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_HUB_CACHE", str(hub))
    write_files(
        tmp_path,
        {
            "home/store/blobs/1": "weights",
            "home/chat.jinja": "template",
            "hub/models--a--b/x": "cached",
            "far/d": "draft",
        },
    )
    for link, target in [
        ("home/store/snapshots/abc/model", "../../blobs/1"),
        ("drafter/model", tmp_path / "far/d"),
    ]:
        (tmp_path / link).parent.mkdir(parents=True)
        (tmp_path / link).symlink_to(target)
    os.chown(hub, 1234, 1234)
    inside = "/root/.cache/huggingface/hub"
    script = f'cat "$1/model" "$3" {tmp_path}/drafter/model {inside}/models--a--b/x; mkdir {inside}/new; echo; exit 1'
    project.preset(
        model="~/store/snapshots/abc",
        server={"chat-template": "~/chat.jinja", "speculative-config": {"model": str(tmp_path / "drafter")}},
        launch=boxed_launch(project) | {"entrypoint": ["sh", "-c", script, "sh"], "mount_caches": True},
        hardware={"gpus": 0},
    )
    assert "weightstemplatedraftcached" in said(project.run("-k", "speed"))
    assert (hub / "new").stat().st_uid == 1234


def test_docker_is_asked_for_the_chosen_gpu_by_its_uuid(project, use_engine, host):
    engine = use_engine("docker with toolkit")
    host.install(RTX_3090 | {"memory": "24576 316 20000"}, RTX_3090)
    project.preset(launch=boxed_launch(project))
    assert project.run("-k", "speed").ret == 0
    assert (engine.folder / "granted").read_text() == f"NVIDIA_VISIBLE_DEVICES={uuid(1)}\n"


def test_podman_gives_the_chosen_gpu_and_preflight_looks_for_it(project, use_engine, host, cli):
    use_engine("podman with toolkit")
    host.install(RTX_3090 | {"memory": "24576 316 20000"}, RTX_3090, RTX_3090)
    entrypoint = ["sh", "-c", f'echo $GRANTED /dev/nvidia* > {project.path}/granted; exec "$@"', "sh"]
    launch = boxed_launch(project) | {
        "network": None,
        "ulimits": {"nofile": 4096, "nproc": 4096},
        "shm_size": "1g",
    }
    project.preset(launch=launch | {"entrypoint": entrypoint + launch["entrypoint"]})
    assert (result := project.run("-k", "speed")).ret == 0, said(result)
    assert (project.path / "granted").read_text() == "1 /dev/nvidiactl\n"
    assert "and starts it" in cli("preflight", "p")[1]
    assert "has no GPU inside" in cli("preflight", "p", "--set=env.CUDA_VISIBLE_DEVICES=2")[1]


def test_podman_without_the_toolkit_fails_preflight(project, use_engine, host):
    use_engine("podman")
    host.install(RTX_3090)
    project.preset(launch=boxed_launch(project))
    project.cli("preflight", "p").stdout.fnmatch_lines(["FAIL *launcher *nvidia-ctk cdi generate*"])


@pytest.mark.parametrize("user", [None, "1234"])
def test_compiled_kernels_outlive_the_container(project, use_engine, user):
    engine = use_engine("docker")
    folders = [  # as vLLM, Triton and FlashInfer find them
        "${VLLM_CACHE_ROOT:-/root/.cache/vllm}",
        "${TRITON_CACHE_DIR:-/root/.triton/cache}",
        "${FLASHINFER_WORKSPACE_BASE:-/root}/.cache/flashinfer",
    ]
    script = f"for at in {' '.join(folders)}; do mkdir -p $at; printf x >> $at/built; cat $at/built; done; echo; exit 1"
    launch = {"entrypoint": ["sh", "-c", script], "mount_caches": True, "user": user}
    project.preset(launch=boxed_launch(project) | launch, hardware={"gpus": 0})
    for volume in engine.volumes.list():
        volume.remove()
    assert "xxxx" not in said(project.run("-k", "speed"))
    assert "xxxxxx" in said(project.run("-k", "speed"))


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({}, "install the NVIDIA Container Toolkit"),
        ({"gpu_access": "nvidia-runtime"}, "install the NVIDIA Container Toolkit"),
        ({"image": "localhost/absent:1", "pull": "never"}, "launch.pull is never"),
        ({"volumes": ["absent/folder:/data"]}, "absent/folder does not exist"),
    ],
    ids=["gpus", "runtime", "never", "volume"],
)
def test_a_container_that_cannot_start_fails_preflight_too(project, use_engine, host, cli, launch, message):
    use_engine("docker")
    host.install(RTX_3090)
    project.preset(launch=boxed_launch(project) | launch)
    assert any(line.startswith("FAIL") and message in line for line in cli("preflight", "p")[1].splitlines())
    assert message in said(project.run("-k", "speed"))


def test_a_moving_tag_is_pulled_again_and_a_failed_pull_never_tests_the_old_image(
    project, use_engine, free_port
):
    engine, image = use_engine("docker"), f"127.0.0.1:{free_port()}/vllm:nightly"
    engine.images.get(IMAGE).tag(image)
    project.preset(launch=boxed_launch(project) | {"image": image}, hardware={"gpus": 0})
    assert f"{image} was built 0 day(s) ago" in said(project.run("-k", "speed"))
    assert f"could not pull {image}" in said(project.run("-k", "speed", "--vllmbench-set=launch.pull=always"))
    assert len(project.boots) == 1
    engine.images.remove(image)


def test_a_snapshot_keeps_mounts_the_user_limits_and_cores(use_engine, cli):
    options = {
        "mounts": [{"Type": "bind", "Source": "/usr", "Target": "/models", "ReadOnly": True}],
        "ulimits": [{"Name": "stack", "Soft": 1 << 20, "Hard": 1 << 20}],
    }
    engine = use_engine("docker")
    made = engine.containers.create(
        IMAGE, "vllm serve m", user="1000", cpuset_cpus="0", cap_add=["SYS_NICE"], **options
    )
    output = cli("preset", "snapshot", made.id)[1]
    wanted = {
        "volumes": ["/usr:/models:ro"],
        "user": "1000",
        "cpuset_cpus": "0",
        "ulimits": {"stack": 1 << 20},
    }
    assert wanted.items() <= yaml.safe_load(output.partition("\nnot known")[0])["launch"].items()
    assert "CapAdd was not carried over" in output


def test_the_current_docker_context_is_used(use_engine, monkeypatch, tmp_path):
    engine = use_engine("docker")
    meta = {"Name": "rootless", "Metadata": {}, "Endpoints": {"docker": {"Host": engine.address}}}
    files = {
        "config.json": '{"currentContext": "rootless"}',
        f"contexts/meta/{sha256(b'rootless').hexdigest()}/meta.json": json.dumps(meta),
    }
    write_files(tmp_path / "docker", files)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.delenv("DOCKER_HOST")
    assert container_engine._address() == engine.address


def test_no_engine_or_one_on_another_host_gives_a_clear_message(monkeypatch):
    with pytest.raises(ServerError, match=r"no container engine answers at .*none; start Docker"):
        connect()
    monkeypatch.setenv("DOCKER_HOST", "ssh://far.invalid")
    with pytest.raises(ServerError, match="is on another host"):
        connect()


def test_a_server_that_serves_out_of_reach_does_not_cost_the_hour(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "UNREACHABLE_LIMIT", 0.2)
    command = ["sh", "-c", "echo INFO: Application startup complete.; sleep 60"]
    preset = Preset(
        launch={"command": command, "pass_flags": False}, hardware={"gpus": 0}, timeouts={"boot": 20}
    )
    with pytest.raises(ServerError, match="if these tests run in a container, give that the host's network"):
        Deployment(preset, Site(tmp_path, print), tmp_path / "log").start()


@pytest.mark.parametrize(
    ("access", "key", "value"),
    [
        (
            "nvidia",
            "DeviceRequests",
            [{"Driver": "nvidia", "Capabilities": [["gpu"]], "DeviceIDs": ["GPU-b"]}],
        ),
        ("cdi", "DeviceRequests", [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=1"]}]),
        ("nvidia-runtime", "Runtime", "nvidia"),
        ("amd", "Devices", ["/dev/kfd", "/dev/dri"]),
        ("intel", "Devices", ["/dev/dri"]),
        ("intel", "Binds", ["/usr:/usr:ro"]),
    ],
)
def test_gpu_requests_as_the_engine_api_gets_them(access, key, value, tmp_path, monkeypatch):
    monkeypatch.setattr(container_spec, "_INTEL_LINKS", "/usr")
    preset = Preset(model="m", launch={"image": "i", "gpu_access": access, "mount_caches": False})
    options = create_options(Mounts(preset, tmp_path), [Gpu("nvidia", "1", "GPU-b", "B")], 5000)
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
