"""A preset as the arguments of the Docker Engine's "create container" call."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..presets.schema import VISIBILITY_NAMES, Preset
from .process import LAUNCH_ENV, LOOPBACK


def hub_cache() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HF_HOME") or cache / "huggingface")


def _gpu_options(access: str, gpus: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Create options and variables that give a container these GPUs, or all where none is named."""
    listed = ",".join(gpus)
    if access == "nvidia":
        which = {"DeviceIDs": list(gpus)} if gpus else {"Count": -1}
        return {"device_requests": [{"Driver": "nvidia", "Capabilities": [["gpu"]], **which}]}, {}
    if access == "nvidia-runtime":
        return {"runtime": "nvidia"}, {"NVIDIA_VISIBLE_DEVICES": listed or "all"}
    if access == "cdi":
        names = [f"nvidia.com/gpu={gpu}" for gpu in gpus or ["all"]]
        return {"device_requests": [{"Driver": "cdi", "DeviceIDs": names}]}, {}
    if access == "amd":
        options = {
            "devices": ["/dev/kfd", "/dev/dri"],
            "group_add": ["video"],
            "security_opt": ["seccomp=unconfined"],
        }
        return options, {"HIP_VISIBLE_DEVICES": listed} if gpus else {}
    if access == "intel":
        groups = sorted({str(node.stat().st_gid) for node in Path("/dev/dri").glob("render*")})
        return {"devices": ["/dev/dri"], "group_add": groups}, {"ZE_AFFINITY_MASK": listed} if gpus else {}
    return {}, {}


def mounts(preset: Preset, folder: Path) -> list[str]:
    binds = {}
    if preset.launch.mount_caches:
        binds["/root/.cache/huggingface"] = f"{hub_cache()}:/root/.cache/huggingface"
        binds["/root/.cache/vllm"] = "vllmbench-compile-cache:/root/.cache/vllm"
    for volume in preset.launch.volumes:
        source, _, target = volume.partition(":")
        if not target.startswith("/"):
            raise InputError(f"preset {preset.name}: launch.volumes: write '{volume}' as SOURCE:/target[:ro]")
        if "/" in source or source.startswith((".", "~")):
            source = os.path.abspath(folder / os.path.expanduser(source))
        binds[target.partition(":")[0]] = f"{source}:{target}"
    model = preset.model or ""
    if (
        os.path.isabs(model)
        and os.path.exists(model)
        and not any(Path(model).is_relative_to(t) for t in binds)
    ):
        binds[model] = f"{model}:{model}:ro"
    return list(binds.values())


def create_options(
    preset: Preset, vendor: str | None, gpus: Sequence[str], port: int, folder: Path
) -> dict[str, Any]:
    launch = preset.launch
    access: str = launch.gpu_access
    if access == "auto":
        access = (
            "none"
            if preset.gpus_needed == 0
            else {"jetson": "nvidia-runtime"}.get(vendor or "", vendor or "nvidia")
        )
    options, gpu_env = _gpu_options(access, gpus)
    on_host = launch.network == "host"
    inner_port = port if on_host else launch.port
    argv = preset.command_line(LOOPBACK if on_host else "0.0.0.0", inner_port)
    passed_on = {
        n: v for n, v in os.environ.items() if n in ("HF_TOKEN", "HF_ENDPOINT") or n.startswith("HF_HUB_")
    }
    passed_on.pop("HF_HUB_CACHE", None)  # a path on the host
    # The preset's visibility variables chose GPUs of the host; inside, those are counted anew.
    own = {
        n: v.replace("{port}", str(inner_port))
        for n, v in preset.env.items()
        if not (gpus and n in VISIBILITY_NAMES)
    }
    if launch.pass_flags or launch.entrypoint:
        options |= {"entrypoint": argv[:1], "command": argv[1:]}
    else:
        options["command"] = argv  # the image's own entrypoint gets launch.args
    options |= {
        "environment": LAUNCH_ENV | passed_on | own | gpu_env,
        "volumes": mounts(preset, folder),
        "devices": list(dict.fromkeys([*options.get("devices", []), *launch.devices])),
        "group_add": [*options.get("group_add", []), *launch.group_add],
        "ulimits": [{"Name": name, "Soft": limit, "Hard": limit} for name, limit in launch.ulimits.items()],
        # Docker's 64 MiB of /dev/shm hangs tensor parallelism.
        "ipc_mode": launch.ipc or (None if launch.shm_size else "host"),
        "shm_size": None if launch.ipc == "host" else launch.shm_size,
        "network_mode": launch.network,
        "ports": None if on_host else {f"{inner_port}/tcp": (LOOPBACK, port)},
        "privileged": launch.privileged,
        "user": launch.user,
    }
    return {name: value for name, value in options.items() if value}
