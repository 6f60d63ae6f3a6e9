"""Creating a container with NVIDIA's GPUs on Podman.

Its Docker API drops a request for them without a word, and takes CDI names only from 5.4 on. Its own API always has.
"""

from collections.abc import Mapping
from typing import Any

from docker import DockerClient
from docker.errors import APIError
from docker.models.containers import Container
from docker.utils import parse_bytes

_MODES = ("host", "private", "none", "bridge", "shareable", "slirp4netns", "pasta")


def is_podman(client: DockerClient) -> bool:
    return any("Podman" in part["Name"] for part in client.version().get("Components") or ())


def _volumes(volumes: list[str]) -> dict[str, Any]:
    mounts, named = [], []
    for volume in volumes:
        source, target, *modes = volume.split(":")
        options = ",".join(modes).split(",") if modes else []
        if source.startswith("/"):
            mounts.append(
                {"type": "bind", "source": source, "destination": target, "options": ["rbind", *options]}
            )
        else:
            named.append({"Name": source, "Dest": target, "Options": options})
    return {"mounts": mounts, "volumes": named}


def _network(mode: str | None) -> dict[str, Any]:
    if mode and mode not in _MODES:  # then it names a network
        return {"netns": {"nsmode": "bridge"}, "Networks": {mode: {}}}
    return {"netns": {"nsmode": mode or "default"}}


def _spec(image: str, labels: Mapping[str, str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Translates what `create_options` gives."""
    gpus = [name for request in options["device_requests"] for name in request["DeviceIDs"]]
    ports = [
        {"container_port": int(inner.partition("/")[0]), "host_ip": address, "host_port": port}
        for inner, (address, port) in options.get("ports", {}).items()
    ]
    limits = [
        {"type": limit["Name"], "soft": limit["Soft"] % 2**64, "hard": limit["Hard"] % 2**64}
        for limit in options.get("ulimits", ())
    ]
    spec = {
        "image": image,
        "labels": labels,
        "entrypoint": options.get("entrypoint"),
        "command": options.get("command"),
        "env": options["environment"],
        "devices": [{"path": path} for path in (*gpus, *options.get("devices", ()))],
        "selinux_opts": ["disable"],  # or SELinux keeps the container from the GPUs
        "groups": options.get("group_add"),
        "r_limits": limits,
        "ipcns": {"nsmode": options.get("ipc_mode", "private")},
        "shm_size": parse_bytes(options["shm_size"]) if "shm_size" in options else None,
        "portmappings": ports,
        "privileged": options.get("privileged"),
        "user": options.get("user"),
        "resource_limits": {"cpu": {"cpus": options["cpuset_cpus"]}} if "cpuset_cpus" in options else None,
        **_volumes(options.get("volumes", [])),
        **_network(options.get("network_mode")),
    }
    return {name: value for name, value in spec.items() if value}


def create(
    client: DockerClient, image: str, labels: Mapping[str, str], options: Mapping[str, Any]
) -> Container:
    url = f"{client.api.base_url}/v4.0.0/libpod/containers/create"
    response = client.api.post(url, json=_spec(image, labels, options))
    if not response.ok:
        raise APIError("create", response, response.json().get("message"))
    return client.containers.get(response.json()["Id"])
