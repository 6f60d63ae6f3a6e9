"""A container's settings, from compose, `docker run` or `docker inspect`, as a preset's."""

import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from ...presets.flags import normalise
from ...presets.schema import HUB_MOUNT, Preset
from .. import marks
from ..shell.commands import SHELLS
from .draft import Draft
from .entrypoint import take_entrypoint, take_wrapper
from .program import take_arguments

_NOT_CARRIED = ("CapAdd", "SecurityOpt", "Memory", "NanoCpus", "CpusetMems", "Tmpfs", "ExtraHosts")
_IMPLIED_DEVICES = {"amd": ("/dev/kfd", "/dev/dri"), "intel": ("/dev/dri",)}


@dataclass
class Container:
    """A container as a compose file, a `docker run` or the engine describes it."""

    image: str = ""
    entrypoint: list[str] | None = None
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    volumes: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    ports: list[str] = field(default_factory=list)
    gpu_count: int | None = None
    gpu_ids: list[str] = field(default_factory=list)
    runtime: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # keys that `launch` has under the same name

    def set_env(self, name: str, value: str | None) -> None:
        self.env[name] = f"${{{name}:-}}" if value is None else value  # no value: pass the host's on


def _take_gpus(draft: Draft, container: Container, launch: dict[str, Any]) -> None:
    devices = [re.sub(r"^([^:]+):\1(:rwm)?$", r"\1", device) for device in container.devices]
    cdi = [
        device.partition("=")[2]
        for device in devices + container.gpu_ids
        if device.startswith("nvidia.com/gpu=")
    ]
    access = "cdi" if cdi else "nvidia-runtime" if container.runtime == "nvidia" else None
    access = access or next((name for name, paths in _IMPLIED_DEVICES.items() if paths[0] in devices), None)
    implied = _IMPLIED_DEVICES.get(access or "", ())
    launch |= {
        "gpu_access": access,
        "devices": [d for d in devices if d not in implied and "nvidia.com/" not in d],
    }
    ids = [gpu for gpu in cdi or container.gpu_ids if gpu != "all"]
    if ids:
        draft.note(
            f"it names GPU {','.join(ids)}; free ones will be taken, unless env.CUDA_VISIBLE_DEVICES says which"
        )
    count = len(ids) or container.gpu_count
    if count and count != Preset(server=normalise(draft.section("server"))).gpus_needed:
        draft.section("hardware")["gpus"] = count


def _anchored(draft: Draft, volume: str) -> str:
    """A relative source is relative to the file that is imported, and not to where the preset runs."""
    source, colon, target = volume.partition(":")
    return (draft.anchored(source) if "/" in source or source.startswith(".") else source) + colon + target


def _take_hidden_command(
    draft: Draft, container: Container, entrypoint: list[str], command: list[str]
) -> None:
    """The image, or a program in it, starts the server."""
    launch = draft.section("launch")
    has_flags = any(
        word.startswith(("--model", "--served-model-name", "--max-model-len")) for word in command
    )
    is_vllms_own = "vllm" in container.image.lower() or any(word.startswith("--") for word in command)
    is_script = os.path.basename(next(iter([*entrypoint, *command]), "")) in SHELLS
    if not is_script and (has_flags or (is_vllms_own and not entrypoint)):
        take_arguments(draft, command)
        if entrypoint:
            launch["entrypoint"] = entrypoint
            draft.note(
                f"{shlex.join(entrypoint)} is an opaque launcher; it must take the model as its first argument"
            )
        return
    inner = re.search(r"(\d+)(/tcp)?$", container.ports[0]) if container.ports else None
    launch |= {"pass_flags": False, "entrypoint": entrypoint, "args": command}
    launch["port"] = int(inner[1]) if inner and inner[1] != "8000" else None
    what = shlex.join([*entrypoint, *command])[:200] or "the image's own command"
    draft.note(f"`{what}` is an opaque launcher: no vLLM flag or model is visible, and it is run as it is")


def take_container(draft: Draft, container: Container) -> None:
    draft.section("env").update(container.env)
    draft.section("launch")["image"] = container.image
    entrypoint, command = container.entrypoint or [], container.command
    if not entrypoint and command[:1] == ["serve"]:  # under ENTRYPOINT ["vllm"]
        command = ["vllm", *command]
    home = marks.reference("HOME")
    volumes = [
        f"~{volume.removeprefix(home)}" if volume.startswith(home) else volume for volume in container.volumes
    ]
    draft.mounts = {parts[1]: parts[0] for volume in volumes if len(parts := volume.split(":")) > 1}
    words = [*entrypoint, *command]
    if not (take_entrypoint(draft, words) or take_wrapper(draft, words)):
        _take_hidden_command(draft, container, entrypoint, command)
    launch = draft.section("launch")
    launch |= container.options | {
        "volumes": [
            _anchored(draft, v) for v in volumes if v != HUB_MOUNT and (":" in v or marks.ANY.search(v))
        ]
    }
    if policy := launch.pop("pull", None):  # the others, such as daily and newer, follow the tag too
        launch["pull"] = {"never": "never", "build": "never", "missing": "", "if_not_present": ""}.get(
            policy, "always"
        )
    if launch.get("ipc") == "host" and not launch.get("shm_size"):
        del launch["ipc"]  # our default
    _take_gpus(draft, container, launch)
    draft.data["launch"] = {key: value for key, value in launch.items() if value or key == "pass_flags"}


def from_inspection(draft: Draft, inspected: dict[str, Any], image: dict[str, Any]) -> Container:
    """`image` is the Config of its image, whose own settings need not be repeated."""
    config, host = inspected["Config"], inspected.get("HostConfig") or {}
    entrypoint = config.get("Entrypoint") or None
    container = Container(
        image=config["Image"],
        entrypoint=shlex.split(entrypoint) if isinstance(entrypoint, str) else entrypoint,
        command=config.get("Cmd") or [],
        volumes=[
            *(
                re.sub(r":(rw|(ro))\b.*$", lambda m: ":ro" if m[2] else "", bind)
                for bind in host.get("Binds") or []
            ),
            *(
                f"{mount['Source']}:{mount['Target']}{':ro' * bool(mount.get('ReadOnly'))}"
                for mount in host.get("Mounts") or []
                if mount.get("Source")
            ),
        ],
        devices=[device["PathOnHost"] for device in host.get("Devices") or []],
        ports=list(host.get("PortBindings") or {}),
        runtime=host.get("Runtime"),
    )
    for entry in config.get("Env") or []:
        name, _, value = entry.partition("=")
        if entry not in (image.get("Env") or []) and name not in (
            "PATH",
            "HOME",
            "HOSTNAME",
            "TERM",
            "container",
        ):
            container.set_env(name, value)
    for request in host.get("DeviceRequests") or []:
        container.gpu_count, container.gpu_ids = (
            max(request.get("Count") or 0, 0),
            request.get("DeviceIDs") or [],
        )
    container.options = {
        "ipc": "host" if host.get("IpcMode") == "host" else None,
        "network": "host" if host.get("NetworkMode") == "host" else None,
        "privileged": host.get("Privileged"),
        "shm_size": host.get("ShmSize") if (host.get("ShmSize") or 0) > 1 << 26 else None,
        "group_add": host.get("GroupAdd"),
        "user": config.get("User") != image.get("User") and config.get("User"),
        "cpuset_cpus": host.get("CpusetCpus"),
        "ulimits": {u["Name"].removeprefix("RLIMIT_").lower(): u["Hard"] for u in host.get("Ulimits") or []},
    }
    for key in (key for key in _NOT_CARRIED if host.get(key)):
        draft.note(f"the container's {key} was not carried over")
    return container
