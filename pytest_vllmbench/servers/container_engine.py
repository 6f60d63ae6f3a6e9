"""Calls to Docker or Podman. The SDK's errors end here."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, NotFound

from ..errors import ServerError
from . import ownership

_GIVE_BACK = "pytest-vllmbench.give-back"
_TOOLKIT = "install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure`, and restart Docker"
# What the engine or NVIDIA's hook says, and what helps.
_FIXES = {
    "could not select device driver|runtime name: nvidia|specified nvidia|known GPU vendor": _TOOLKIT,
    "unresolvable CDI": "run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
    "Hook directly": "set launch.gpu_access: nvidia-runtime",
    "setting rlimit": "lower launch.ulimits, since this engine may not raise them",
}


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        said = str(error.explanation if isinstance(error, APIError) else error)
        fix = next((f"; {fix}" for sign, fix in _FIXES.items() if re.search(sign, said)), "")
        raise ServerError(f"the container engine could not {doing}: {said}{fix}") from None


def _address() -> str:
    """As the docker command finds it; else the first socket of a rootless Docker or of Podman."""
    if given := os.environ.get("DOCKER_HOST"):
        return given
    with engine_errors("read its context"):
        chosen = os.environ.get("DOCKER_CONTEXT")
        if (context := ContextAPI.get_context(chosen)) is None:
            raise ServerError(
                f"the Docker context {chosen or 'in use'} does not exist; see `docker context ls`"
            )
    if context.Name != "default":
        return str(context.Host)
    runtime = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    sockets = [
        "/var/run/docker.sock",
        f"{runtime}/docker.sock",
        f"{runtime}/podman/podman.sock",
        "/run/podman/podman.sock",
    ]
    usable = [path for path in sockets if os.access(path, os.W_OK)] or list(filter(os.path.exists, sockets))
    return f"unix://{(usable or sockets)[0]}"


def connect(anywhere: bool = False) -> docker.DockerClient:
    address = _address()
    if (
        not anywhere
        and "unix" not in urlsplit(address).scheme
        and urlsplit(address).hostname not in ("localhost", "127.0.0.1")
    ):
        raise ServerError(
            f"the container engine at {address} is on another host, whose GPUs, files and ports are not ours; "
            "run there (see `host` in the docs on hardware), or choose a local engine with DOCKER_HOST"
        )
    try:
        client = docker.from_env(environment={**os.environ, "DOCKER_HOST": address})
        client.ping()
    except (DockerException, OSError) as error:
        fix = (
            "add this user to the `docker` group"
            if "Permission" in str(error)
            else "start Docker or `podman system service`"
        )
        raise ServerError(f"no container engine answers at {address}; {fix}, or set DOCKER_HOST") from None
    return client


def labels(client: docker.DockerClient, mark: str, caches: Mapping[str, Path]) -> dict[str, str]:
    """They tell whoever removes the container which caches are a user's. A rootless engine writes as that user."""
    with engine_errors("tell its mode"):
        is_rootless = any("rootless" in option for option in client.info().get("SecurityOptions") or ())
    owned = [str(path) for path in caches.values() if path.stat().st_uid and not is_rootless]
    return {ownership.LABEL: mark, _GIVE_BACK: "\n".join(owned)}


def _give_back(
    client: docker.DockerClient, removed: Mapping[str, Any], binds: list[str], folder: str
) -> None:
    """What root wrote into a user's cache becomes the user's, or their next download would fail."""
    owner, api = os.stat(folder), client.api
    inside = next(bind.split(":")[1] for bind in binds if bind.startswith(f"{folder}:"))
    helper = api.create_container(
        removed["ImageID"],
        entrypoint=["chown", "-hR", "--from=0", f"{owner.st_uid}:{owner.st_gid}", inside],
        user="0",
        labels={ownership.LABEL: removed["Labels"][ownership.LABEL]},
        host_config=api.create_host_config(binds=binds, network_mode="none"),
    )
    try:
        api.start(helper["Id"])
        api.wait(helper["Id"], timeout=60)
    finally:
        api.remove_container(helper["Id"], force=True)


def remove_containers(wanted: Callable[[str], bool], grace: float) -> list[str]:
    """Gives those that it found."""
    with closing(connect()) as client, engine_errors("remove a container"):
        listed = client.api.containers(all=True, filters={"label": ownership.LABEL})
        ours = [found for found in listed if wanted(found["Labels"][ownership.LABEL])]
        for found in ours:
            with suppress(APIError):
                client.api.stop(found["Id"], timeout=int(grace))
            with suppress(NotFound):
                binds = client.api.inspect_container(found["Id"])["HostConfig"].get("Binds") or []
                client.api.remove_container(found["Id"], force=True, v=True)
                for folder in found["Labels"].get(_GIVE_BACK, "").splitlines():
                    with suppress(APIError, OSError, StopIteration):  # an image may have no chown
                        _give_back(client, found, binds, folder)
    return [f"container {found['Id'][:12]} ({found['Image']})" for found in ours]


def remove_volume(name: str) -> None:
    with closing(connect()) as client, engine_errors(f"remove the volume {name}"), suppress(NotFound):
        client.api.remove_volume(name)


def inspect_image(client: docker.DockerClient, image: str) -> dict[str, Any] | None:
    with engine_errors(f"look for {image}"), suppress(NotFound):
        return dict(client.api.inspect_image(image))
    return None


def age(image: Mapping[str, Any]) -> str:
    return f"built {(date.today() - date.fromisoformat(image['Created'][:10])).days} day(s) ago"
