import ctypes
import functools
import os
import subprocess
from contextlib import ExitStack

import httpcore  # noqa: F401  pytester unloads what a test imported first, and httpx keeps its old classes
import pynvml
import pytest
from standins import engines
from standins.hosts import Host
from support import SMALL, TESTS, Project, eventually, program, script_env, write_vllm

from pytest_vllmbench import Bench, Preset, redact
from pytest_vllmbench.bench.call import References
from pytest_vllmbench.bench.notebook import Notebook
from pytest_vllmbench.cli import main
from pytest_vllmbench.presets.flags import merge, to_argv
from pytest_vllmbench.servers.deployment import Deployment
from pytest_vllmbench.servers.ports import claim_port
from pytest_vllmbench.servers.resources import Site


@pytest.fixture(autouse=True)
def own_machine(request, monkeypatch, tmp_path):
    """No test sees this host's CI, GPUs, locks or container engine, and only a real one sees the hub."""
    for name in list(os.environ):
        if (
            name.startswith(("GITHUB_", "VLLM_", "PYTEST_XDIST", "DOCKER_", "ZE_", "ONEAPI_", "CUDA_DEVICE"))
            or name.endswith("_VISIBLE_DEVICES")
            or name == "CI"
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("VLLMBENCH_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("VLLMBENCH_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setenv("VLLMBENCH_MACHINE", "box")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(redact, "_secrets", set())
    monkeypatch.setattr(redact, "_public", set())


@pytest.fixture(scope="session")
def recordings(tmp_path_factory, worker_id):
    """A folder that all workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "recordings"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def project(pytester, recordings):
    return Project(pytester, recordings)


@pytest.fixture
def cli(capsys):
    """The `vllmbench` command in this process: gives its status and all that it printed."""

    def run(*args):
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def free_port(cleanup):
    """Gives a port that no other test gets while this one runs."""
    return lambda: claim_port(cleanup)


@pytest.fixture
def background(cleanup):
    """Starts a process that ends with the test."""

    def start(*command, **options):
        process = cleanup.enter_context(subprocess.Popen([str(word) for word in command], **options))
        cleanup.callback(process.kill)
        return process

    return start


@pytest.fixture
def serve(tmp_path, background, free_port):
    """Starts a scripted server as someone else would, and gives its URL."""

    def start(flags=None, env=None, command="vllm", **script):
        path, port = write_vllm(tmp_path / "served").rename(tmp_path / "served" / command), free_port()
        process = background(
            *(path, "serve", "tiny", *to_argv(flags or {}), "--host", "127.0.0.1", "--port", port),
            env=os.environ | (env or {}) | script_env(**script),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert process.stdout.readline().startswith(b"listening")
        return f"http{'s' if 'tls' in script else ''}://127.0.0.1:{port}/v1"

    return start


@pytest.fixture
def attach(tmp_path, cleanup):
    """A `vllm_bench` on a URL, with no pytest run around it."""

    def start(url, others=None, **keys):
        # A busy test machine is no fault of the client's.
        lenient = {"name": "p", "launch": {"url": url}, "gate": {"validity": {"client_behind": "mark"}}}
        preset = Preset.model_validate(merge(SMALL | lenient, keys))
        deployment = Deployment(preset, Site(tmp_path, print), tmp_path / "run" / "server.log")
        deployment.start()
        cleanup.callback(deployment.stop)
        return Bench(
            deployment, preset, Notebook("test", preset.gate.validity), References(presets=others or {})
        )

    return start


@pytest.fixture
def bench(serve, attach):
    """A `vllm_bench` on a new scripted server, whose process is hidden as a remote one's is."""
    return lambda flags=None, preset=None, **script: attach(
        serve(flags, command="far", **script), **preset or {}
    )


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("lib") / "libnvidia-ml.so.1"
    source = TESTS / "standins" / "nvml.c"
    subprocess.run(
        [program("gcc"), "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, source], check=True
    )
    return path


@pytest.fixture
def host(nvml_library, tmp_path, monkeypatch):
    """A host whose GPUs the test describes, for this process and all that it starts."""
    monkeypatch.setenv("STAND_IN_NVML", str(tmp_path / "nvml"))
    monkeypatch.setenv("STAND_IN_LIBRARY", str(nvml_library))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent), prepend=os.pathsep)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(nvml_library))
    pynvml._nvmlGetFunctionPointer_cache.clear()
    yield Host(tmp_path)
    pynvml._nvmlGetFunctionPointer_cache.clear()


@pytest.fixture(scope="session")
def started_engines():
    with ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(engines.running(kind)))


@pytest.fixture
def use_engine(started_engines, monkeypatch, cleanup):
    """Makes "podman" or "docker", perhaps "with toolkit", the engine of this test, and gives a client."""

    def use(kind):
        client = started_engines(kind)
        monkeypatch.setenv("DOCKER_HOST", client.address)
        cleanup.callback(lambda: [found.remove(force=True) for found in client.containers.list(all=True)])
        return client

    return use


@pytest.fixture
def sshd(tmp_path, background, free_port):
    """A real sshd on loopback. Gives the arguments with which ssh reaches it."""
    folder, port = tmp_path / "ssh", free_port()
    folder.mkdir()
    for key in ("host", "user"):
        subprocess.run([program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    names = ("STAND_IN_NVML", "LD_LIBRARY_PATH", "PYTHONPATH")
    stand_ins = " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"StrictModes no\nPidFile none\nPasswordAuthentication no\nUsePAM yes\n"
        f"SetEnv VLLMBENCH_LOCKS={folder}/locks VLLMBENCH_SYSFS={folder}/sys {stand_ins}\n"
    )
    (folder / "config").write_text(
        f"Host far\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"UserKnownHostsFile {folder}/known\nStrictHostKeyChecking accept-new\nLogLevel error\nBatchMode yes\n"
    )
    background(program("sshd"), "-D", "-f", folder / "sshd_config")
    target = ["-F", str(folder / "config"), "far"]
    eventually(lambda: subprocess.run([program("ssh"), *target, "true"], capture_output=True).returncode == 0)
    return " ".join(target)
