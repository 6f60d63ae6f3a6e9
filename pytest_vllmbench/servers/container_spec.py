"""A preset as the arguments of the Docker Engine's "create container" call."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..host import devices, visibility
from ..host.gpu import Gpu
from ..presets.schema import Preset
from .mounts import Mounts
from .ports import LOOPBACK
from .process import LAUNCH_ENV

_INTEL_LINKS = "/dev/dri/by-path"  # oneCCL finds the cards by these, and a device brings no links
_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")  # the last two are WSL's and a Jetson's
DEVICES_INSIDE: dict[str, tuple[str, ...]] = {"amd": ("/dev/kfd",), "intel": ("/dev/dri",), "none": ()}
DEVICES_INSIDE |= dict.fromkeys(("nvidia", "nvidia-runtime", "cdi"), _NVIDIA_DEVICES)


def gpu_access(preset: Preset, gpus: Sequence[Gpu]) -> str:
    access = preset.launch.gpu_access
    if gpus:
        return (
            {"jetson": "nvidia-runtime"}.get(gpus[0].vendor, gpus[0].vendor) if access == "auto" else access
        )
    if [] in visibility.restrictions(os.environ | preset.env).values() or (
        access == "auto" and not preset.gpus_needed
    ):
        return "none"
    return access if access != "auto" else "nvidia-runtime" if devices.on_tegra() else "nvidia"


def _gpu_options(access: str, gpus: Sequence[Gpu]) -> tuple[dict[str, Any], dict[str, str]]:
    """Create options and variables that give a container these GPUs, or all where none is named."""
    names = [visibility.engine_name(gpu) for gpu in gpus]
    listed = ",".join(names)
    if access == "nvidia":
        which = {"DeviceIDs": names} if gpus else {"Count": -1}
        return {"device_requests": [{"Driver": "nvidia", "Capabilities": [["gpu"]], **which}]}, {}
    if access == "nvidia-runtime":
        return {"runtime": "nvidia"}, {"NVIDIA_VISIBLE_DEVICES": listed or "all"}
    if access == "cdi":  # older specs name a GPU by its number alone
        numbers = [f"nvidia.com/gpu={number}" for number in [gpu.index for gpu in gpus] or ["all"]]
        return {"device_requests": [{"Driver": "cdi", "DeviceIDs": numbers}]}, {}
    if access == "amd":
        options = {
            "devices": ["/dev/kfd", "/dev/dri"],
            "group_add": ["video"],
            "security_opt": ["seccomp=unconfined"],
        }
        return options, {"HIP_VISIBLE_DEVICES": listed} if gpus else {}
    if access == "intel":
        groups = sorted({str(node.stat().st_gid) for node in Path("/dev/dri").glob("render*")})
        links = [f"{_INTEL_LINKS}:{_INTEL_LINKS}:ro"] if os.path.isdir(_INTEL_LINKS) else []
        mask = {"ZE_AFFINITY_MASK": listed} if gpus else {}
        return {"devices": ["/dev/dri"], "group_add": groups, "volumes": links}, mask
    return {}, {}


def create_options(mounts: Mounts, gpus: Sequence[Gpu], port: int, on_podman: bool = False) -> dict[str, Any]:
    preset, launch = mounts.preset, mounts.preset.launch
    access = gpu_access(preset, gpus)
    options, gpu_env = _gpu_options("cdi" if on_podman and access.startswith("nvidia") else access, gpus)
    network = launch.network or ("host" if launch.nodes else None)  # nodes reach each other on any port
    on_host = network == "host"
    inner_port = port if on_host else launch.port
    argv = preset.command_line(LOOPBACK if on_host else "0.0.0.0", inner_port)
    passed_on = {
        n: v for n, v in os.environ.items() if n in ("HF_TOKEN", "HF_ENDPOINT") or n.startswith("HF_HUB_")
    }
    passed_on.pop("HF_HUB_CACHE", None)  # a path on the host
    # The preset's visibility variables chose GPUs of the host; inside, those are counted anew.
    spent = {"NVIDIA_VISIBLE_DEVICES", *visibility.restrictions(preset.env)} if gpus else set()
    own = {n: v.replace("{port}", str(inner_port)) for n, v in preset.env.items() if n not in spent}
    if launch.pass_flags or launch.entrypoint:
        options |= {"entrypoint": argv[:1], "command": argv[1:]}
    else:
        options["command"] = argv  # the image's own entrypoint gets launch.args
    options |= {
        "environment": LAUNCH_ENV | mounts.env | passed_on | own | gpu_env,
        "volumes": [
            *mounts.volumes,
            *(v for v in options.get("volumes", []) if not mounts.is_mounted(_INTEL_LINKS)),
        ],
        "devices": list(dict.fromkeys([*options.get("devices", []), *launch.devices])),
        "group_add": [*options.get("group_add", []), *launch.group_add],
        "ulimits": [{"Name": name, "Soft": limit, "Hard": limit} for name, limit in launch.ulimits.items()],
        # Docker's 64 MiB of /dev/shm hangs tensor parallelism.
        "ipc_mode": launch.ipc or (None if launch.shm_size else "host"),
        "shm_size": None if launch.ipc == "host" else launch.shm_size,
        "network_mode": network,
        "ports": None if on_host else {f"{inner_port}/tcp": (LOOPBACK, port)},
        "privileged": launch.privileged,
        "user": launch.user,
        "cpuset_cpus": launch.cpuset_cpus,
    }
    return {name: value for name, value in options.items() if value}
