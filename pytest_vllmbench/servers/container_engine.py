"""Calls to Docker or Podman. The SDK's errors end here."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import docker
from docker.errors import APIError, DockerException, NotFound

from ..errors import ServerError
from . import ownership


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        said = error.explanation if isinstance(error, APIError) else error
        raise ServerError(f"the container engine could not {doing}: {said}") from None


def connect() -> docker.DockerClient:
    runtime = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    sockets = [
        "/var/run/docker.sock",
        f"{runtime}/docker.sock",
        f"{runtime}/podman/podman.sock",
        "/run/podman/podman.sock",
    ]
    address = os.environ.get("DOCKER_HOST") or f"unix://{next(filter(os.path.exists, sockets), sockets[0])}"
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


def remove_containers(wanted: Callable[[str], bool], grace: float) -> int:
    with closing(connect()) as client, engine_errors("remove a container"):
        listed = client.api.containers(all=True, filters={"label": ownership.LABEL})
        ours = [found["Id"] for found in listed if wanted(found["Labels"][ownership.LABEL])]
        for container_id in ours:
            with suppress(APIError):
                client.api.stop(container_id, timeout=int(grace))
            with suppress(NotFound):
                client.api.remove_container(container_id, force=True, v=True)
    return len(ours)


def has_image(client: docker.DockerClient, image: str) -> bool:
    with engine_errors(f"look for {image}"), suppress(NotFound):
        return bool(client.api.inspect_image(image))
    return False
