"""A Docker and a Podman of our own. Their one image is only links: the host's /usr is mounted into it."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import docker
import pytest
from support import TESTS, USERS_ENV, eventually, program, write_files

IMAGE = "localhost/empty:1"
# With this on its PATH, dockerd grants requests for NVIDIA's GPUs. It notes what the container would get.
_HOOK = """#!{python} -S
import json, pathlib, sys
state = json.load(sys.stdin)
config = json.loads(pathlib.Path(state["bundle"], "config.json").read_text())
granted = [line for line in config["process"]["env"] if line.startswith("NVIDIA_VISIBLE_DEVICES=")]
pathlib.Path("{folder}/granted").write_text("".join(line + "\\n" for line in granted))
pathlib.Path("/proc/%d/root%s/dev/nvidiactl" % (state["pid"], config["root"]["path"])).touch()
"""
# NVIDIA's runtime adds that hook to the container, and leaves the rest to runc.
_RUNTIME = """#!{python} -S
import json, os, pathlib, sys
if "--bundle" in sys.argv:
    path = pathlib.Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    config = json.loads(path.read_text())
    hook = dict(path="{folder}/nvidia-container-runtime-hook")
    config.setdefault("hooks", dict()).setdefault("prestart", []).append(hook)
    path.write_text(json.dumps(config))
os.execvp("runc", ["runc", *sys.argv[1:]])
"""


def _cdi_spec():
    """Three GPUs as NVIDIA's toolkit lists them. The last brings no device."""
    control = [{"path": "/dev/nvidiactl", "type": "c", "major": 1, "minor": 3}]
    devices = [
        {
            "name": str(index),
            "containerEdits": {"env": [f"GRANTED={index}"], "deviceNodes": control * (index < 2)},
        }
        for index in range(3)
    ]
    return json.dumps({"cdiVersion": "0.4.0", "kind": "nvidia.com/gpu", "devices": devices})


def _root_tar():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name in ("bin", "lib", "lib64"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(link)
    return data.getvalue()


def _podman(folder):
    return [
        program("podman"),
        "--root",
        folder / "store",
        "--runroot",
        folder / "run",
        "--storage-driver=vfs",
    ]


def _command(kind, folder, address):
    service = ["system", "service", "--time=0", address]
    if kind == "podman":
        return [*_podman(folder), *service]
    if os.geteuid():
        pytest.skip(f"only root can start a {kind}")
    if kind == "podman with toolkit":  # it reads only fixed folders, so it gets its own view of one
        write_files(folder, {"cdi/nvidia.json": _cdi_spec()})
        script = f'mkdir -p /run/cdi && mount --bind {folder}/cdi /run/cdi && exec "$@"'
        return [program("unshare"), "--mount", "sh", "-c", script, "sh", *_podman(folder), *service]
    write_files(folder, {"daemon.json": "{}"})
    places = [f"--data-root={folder}/store", f"--exec-root={folder}/run", f"--pidfile={folder}/pid"]
    apart = [f"--config-file={folder}/daemon.json", "--bridge=none", "--iptables=false", "--ip-forward=false"]
    toolkit = (
        [f"--add-runtime=nvidia={folder}/nvidia-container-runtime"] if kind == "docker with toolkit" else []
    )
    return [program("dockerd"), f"--host={address}", "--storage-driver=vfs", *places, *apart, *toolkit]


@contextmanager
def running(kind):
    """Gives a client, whose `address` and `folder` are the engine's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path:
        folder, address = Path(short_path), f"unix://{short_path}/engine.sock"
        limits = 'default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]'
        write_files(folder, {"containers.conf": f'[containers]\n{limits}\n[engine]\nruntime = "runc"\n'})
        if kind == "docker with toolkit":
            for name, text in {
                "nvidia-container-runtime-hook": _HOOK,
                "nvidia-container-runtime": _RUNTIME,
            }.items():
                write_files(folder, {name: text.format(folder=folder, python=sys.executable)})
                (folder / name).chmod(0o755)
        path = f"{folder}:{USERS_ENV['PATH']}:/usr/sbin"
        env = USERS_ENV | {"CONTAINERS_CONF": str(folder / "containers.conf"), "PATH": path}
        with subprocess.Popen(_command(kind, folder, address), env=env, stderr=subprocess.DEVNULL) as engine:
            try:
                eventually((folder / "engine.sock").exists)
                with closing(docker.DockerClient(address)) as client:
                    client.address, client.folder = address, folder
                    if kind.startswith("podman"):  # its API would give the image another name
                        command = [*_podman(folder), "import", "-q", "-", IMAGE]
                        subprocess.run(command, input=_root_tar(), env=env, check=True)
                    else:
                        client.api.import_image_from_data(_root_tar(), *IMAGE.split(":"))
                    yield client
            finally:
                engine.terminate()


def boxed_launch(project, *folders):
    """The scripted server in a container. Our dockerd has no bridge, so it is on the host's network."""
    shown = {"/usr", sys.prefix, sys.base_prefix, str(TESTS), *map(str, folders)}
    return {
        "image": IMAGE,
        "entrypoint": [str(project.vllm), "serve"],
        "volumes": [*(f"{folder}:{folder}:ro" for folder in shown), f"{project.path}:{project.path}"],
        "network": "host",
        "mount_caches": False,
    }
