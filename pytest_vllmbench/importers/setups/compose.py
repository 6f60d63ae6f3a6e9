"""A service of a compose file."""

import shlex
from collections.abc import Collection
from typing import Any

from ...errors import InputError, suggest
from ...presets.variables import map_strings
from ...presets.yamlfile import read_env
from .compose_layers import as_map
from .container import Container, take_container
from .draft import Draft

_NOT_CARRIED = (
    "build",
    "cap_add",
    "security_opt",
    "working_dir",
    "mem_limit",
    "secrets",
    "configs",
)


def _gpu_requests(service: dict[str, Any]) -> list[dict[str, Any]]:
    reserved = (((service.get("deploy") or {}).get("resources") or {}).get("reservations") or {}).get(
        "devices"
    ) or []
    return [*reserved, *(service["gpus"] if isinstance(service.get("gpus"), list) else [])]


def choose(names: list[str], likely: list[str], wanted: str | None, what: str) -> str:
    if wanted is not None and wanted not in names:
        raise InputError(f"has no {what} '{wanted}'; {suggest(wanted, names)}")
    candidates = [wanted] if wanted else likely or names
    if len(candidates) != 1:
        raise InputError(
            f"has {len(candidates)} {what}s that could be meant ({', '.join(candidates)}); choose one with --service"
        )
    return candidates[0]


def _words(value: Any) -> list[str]:
    return shlex.split(value) if isinstance(value, str) else [str(word) for word in value or []]


def _volume(volume: Any) -> str:
    if isinstance(volume, dict):
        return f"{volume.get('source', '')}:{volume['target']}" + (":ro" if volume.get("read_only") else "")
    return str(volume)


def _take_env(draft: Draft, service: dict[str, Any], container: Container, dotenv: Collection[str]) -> None:
    files = service.get("env_file") or []
    for entry in files if isinstance(files, list) else [files]:
        path = draft.folder / (entry["path"] if isinstance(entry, dict) else entry)
        if path.is_file():
            container.env |= map_strings(read_env(path), draft.expand)
        elif not isinstance(entry, dict) or entry.get("required", True):
            draft.cannot_know(f"env_file {path.name} is not there, so its variables are not listed")
    for name, value in as_map(service.get("environment")).items():
        container.set_env(name, draft.expand(f"${{{name}}}") if value is None and name in dotenv else value)


def take_compose(draft: Draft, services: dict[str, Any], wanted: str | None) -> None:
    dotenv = read_env(draft.folder / ".env") if (draft.folder / ".env").is_file() else {}
    outer, draft.variables = draft.variables, dict(draft.variables)
    for name, value in dotenv.items():  # a value may use those above it
        draft.variables = {**draft.variables, name: outer.get(name) or draft.expand(value)}

    def looks_like_vllm(service: dict[str, Any]) -> bool:
        started_by = f"{service.get('image')} {service.get('entrypoint')} {service.get('command')}"
        return "vllm" in started_by.lower() or "--model" in started_by

    likely = [name for name, service in services.items() if looks_like_vllm(service)]
    likely = likely or [name for name, service in services.items() if _gpu_requests(service)]
    written = services[choose(list(services), likely, wanted, "service")]
    unused = ("healthcheck", "labels", "container_name", "restart", "networks")
    service = map_strings({key: value for key, value in written.items() if key not in unused}, draft.expand)
    if not service.get("image"):
        raise InputError("the service has no `image`; build it, and name it there")
    container = Container(
        image=service["image"],
        entrypoint=_words(service.get("entrypoint")) or None,
        command=_words(service.get("command")),
        volumes=[
            found for volume in service.get("volumes") or [] if ":" in (found := _volume(volume)).lstrip(":")
        ],
        devices=[str(device) for device in service.get("devices") or []],
        ports=[
            str(port["target"] if isinstance(port, dict) else port) for port in service.get("ports") or []
        ],
        runtime=service.get("runtime"),
    )
    _take_env(draft, service, container, dotenv)
    for request in _gpu_requests(service):
        container.gpu_count = int(request["count"]) if str(request.get("count")).isdigit() else None
        container.gpu_ids = [
            gpu for listed in request.get("device_ids") or [] for gpu in str(listed).split(",")
        ]
    limits = service.get("ulimits") or {}
    container.options = {
        key: service.get(key) for key in ("ipc", "shm_size", "privileged", "user", "group_add")
    }
    container.options |= {"pull": service.get("pull_policy"), "cpuset_cpus": service.get("cpuset")}
    container.options["network"] = "host" if service.get("network_mode") == "host" else None
    container.options["ulimits"] = {
        name: limit["hard"] if isinstance(limit, dict) else limit for name, limit in limits.items()
    }
    for key in (key for key in _NOT_CARRIED if key in service):
        draft.note(f"the service's `{key}` was not carried over")
    take_container(draft, container)
