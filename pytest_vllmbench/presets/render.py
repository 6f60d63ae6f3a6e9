"""A preset as something to run by hand: a command, `docker run`, or a compose file."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from ..redact import is_secret_name
from .schema import HUB_MOUNT, Preset
from .variables import map_strings
from .yamlfile import dump_yaml

_DEVICES = {"amd": ["/dev/kfd", "/dev/dri"], "intel": ["/dev/dri"], "cdi": ["nvidia.com/gpu=all"]}
_REFERENCE = re.compile(r"(\$\{\w+(?::-[^{}]*)?\})")


def _quoted(word: str) -> str:
    """Quoted for the shell, except that references stay live."""
    parts = _REFERENCE.split(word)
    return (
        "".join(f'"{part}"' if at % 2 else part and shlex.quote(part) for at, part in enumerate(parts))
        or "''"
    )


def _lines(words: Sequence[str]) -> str:
    """Joins quoted words, with a line for each option."""
    return "".join((" \\\n  " if word.startswith("-") else " ") + word for word in words).lstrip() + "\n"


def _env(preset: Preset) -> dict[str, str]:
    return {
        n: f"${{{n}}}" if is_secret_name(n) and len(v) > 1 and "${" not in v else v
        for n, v in preset.env.items()
    }


def _argv(preset: Preset, host: str) -> tuple[list[str], list[str]]:
    """The launcher's words, which are the container's own business, and the rest."""
    if preset.launch.patches:
        raise InputError(
            f"preset {preset.name}: launch.patches: a command cannot carry them; "
            "apply them yourself, and add --set launch.patches=null"
        )
    argv, launch = preset.command_line(host, preset.launch.port), preset.launch
    count = len(preset.program) if launch.pass_flags or not launch.image else len(launch.entrypoint or [])
    return argv[:count], argv[count:]


def as_command(preset: Preset) -> str:
    program, arguments = _argv(preset, "127.0.0.1")
    variables = "".join(f"{name}={_quoted(value)} \\\n" for name, value in _env(preset).items())
    return variables + _lines([shlex.join(program), *map(_quoted, arguments)])


def _container(preset: Preset) -> tuple[str, list[str], list[str]]:
    """The image, the volumes and the devices."""
    launch = preset.launch
    if not launch.image:
        raise InputError(
            f"preset {preset.name}: launch.image: is not set; add --set launch.image=vllm/vllm-openai:TAG"
        )
    own_cache = any(":/root/.cache/huggingface" in volume for volume in launch.volumes)
    volumes = [*([HUB_MOUNT] if launch.mount_caches and not own_cache else []), *launch.volumes]
    return launch.image, volumes, [*_DEVICES.get(launch.gpu_access, []), *launch.devices]


def _asks_for_nvidia(preset: Preset) -> bool:
    return preset.gpus_needed > 0 and preset.launch.gpu_access in ("auto", "nvidia", "nvidia-runtime")


def as_docker_run(preset: Preset) -> str:
    launch, (image, volumes, devices) = preset.launch, _container(preset)
    program, arguments = _argv(preset, "0.0.0.0")
    options: list[tuple[str, object]] = [
        ("--gpus", _asks_for_nvidia(preset) and (preset.hardware.gpus or "all")),
        ("--runtime", launch.gpu_access == "nvidia-runtime" and "nvidia"),
        ("--ipc", launch.ipc or (not launch.shm_size and "host")),
        ("--shm-size", launch.shm_size),
        ("--network", launch.network),
        ("--publish", launch.network != "host" and f"127.0.0.1:{launch.port}:{launch.port}"),
        ("--user", launch.user),
        ("--cpuset-cpus", launch.cpuset_cpus),
        ("--pull", launch.pull != "missing" and launch.pull),
        *(("--device", device) for device in devices),
        *(("--group-add", group) for group in launch.group_add),
        *(("--ulimit", f"{name}={limit}") for name, limit in launch.ulimits.items()),
        *(
            ("--env", name if value == f"${{{name}:-}}" else f"{name}={value}")
            for name, value in _env(preset).items()
        ),
        ("--entrypoint", program and program[0]),
    ]
    words = ["docker run --rm" + " --privileged" * launch.privileged]
    words += [f"--volume {'~/' + _quoted(v[2:]) if v.startswith('~/') else _quoted(v)}" for v in volumes]
    words += [f"{name} {_quoted(str(value))}" for name, value in options if value]
    return _lines([*words, _quoted(image), *map(shlex.quote, program[1:]), *map(_quoted, arguments)])


def as_compose(preset: Preset) -> str:
    launch, (image, volumes, devices) = preset.launch, _container(preset)
    program, arguments = _argv(preset, "0.0.0.0")
    request = {"driver": "nvidia", "count": preset.hardware.gpus or "all", "capabilities": ["gpu"]}
    service: dict[str, Any] = {
        "image": image,
        "command": arguments,
        "environment": {n: None if v == f"${{{n}:-}}" else v for n, v in _env(preset).items()},
        "volumes": [v if "/" not in v.partition(":")[0] or v[0] in "/~.$" else f"./{v}" for v in volumes],
        "devices": devices,
        "ports": launch.network != "host" and [f"127.0.0.1:{launch.port}:{launch.port}"],
        "pull_policy": launch.pull != "missing" and launch.pull,
        "cpuset": launch.cpuset_cpus,
        "network_mode": launch.network,
        "ipc": launch.ipc or (not launch.shm_size and "host"),
        "runtime": launch.gpu_access == "nvidia-runtime" and "nvidia",
        "deploy": _asks_for_nvidia(preset) and {"resources": {"reservations": {"devices": [request]}}},
        **launch.model_dump(include={"shm_size", "privileged", "user", "group_add", "ulimits"}),
    }
    service = map_strings(service, lambda text: re.sub(r"\$(?!\{)", "$$", text))
    service = {"image": image, "entrypoint": [word.replace("$", "$$") for word in program], **service}
    document: dict[str, Any] = {"services": {"vllm": {key: value for key, value in service.items() if value}}}
    if named := [v.partition(":")[0] for v in volumes if re.match(r"[\w.-]+:", v) and not v.startswith(".")]:
        document["volumes"] = {name: {} for name in named}
    return dump_yaml(document)


RENDERERS = {"command": as_command, "docker": as_docker_run, "compose": as_compose}
