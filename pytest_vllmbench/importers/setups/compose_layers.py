"""The services of a compose project, once its overrides and each `extends` are applied."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import InputError, suggest
from ...presets.flags import merge
from ...presets.yamlfile import read_mapping

_ADDED_UP = ("ports", "devices", "env_file", "group_add", "cap_add", "security_opt")
_DEEPEST = 20
Service = dict[str, Any]


def as_map(environment: Any) -> dict[str, Any]:
    if not isinstance(environment, list):
        return dict(environment or {})
    return {
        name: value if equals else None
        for name, equals, value in (str(e).partition("=") for e in environment)
    }


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _target(volume: Any) -> str:
    """A colon inside ${NAME:-default} parts nothing."""
    if isinstance(volume, dict):
        return str(volume["target"])
    parts = re.sub(r"\$\{[^}]*\}", "_", str(volume)).split(":")
    return parts[min(1, len(parts) - 1)]


def merged(base: Service, over: Service) -> Service:
    both = merge(base, over)
    both["environment"] = as_map(base.get("environment")) | as_map(over.get("environment"))
    both["volumes"] = list(
        {_target(v): v for side in (base, over) for v in _listed(side.get("volumes"))}.values()
    )
    for key in (key for key in _ADDED_UP if key in base and key in over):
        both[key] = [
            *_listed(base[key]),
            *(item for item in _listed(over[key]) if item not in _listed(base[key])),
        ]
    return both


def _moved(service: Service, folder: str) -> Service:
    """With its relative paths as the file that extends it sees them."""

    def path(given: str) -> str:
        return (
            given
            if given.startswith(("/", "~", "$"))
            else f"./{os.path.normpath(os.path.join(folder, given))}"
        )

    def volume(given: Any) -> Any:
        if isinstance(given, dict):
            return given | {"source": path(given["source"])} if given.get("type") == "bind" else given
        source, colon, rest = given.partition(":")
        return path(source) + colon + rest if source.startswith(".") else given

    files = [
        f | {"path": path(f["path"])} if isinstance(f, dict) else path(f)
        for f in _listed(service.get("env_file"))
    ]
    return service | {
        "volumes": [volume(given) for given in _listed(service.get("volumes"))],
        "env_file": files,
    }


def _extended(name: str, services: dict[str, Service], folder: Path, depth: int = 0) -> Service:
    if name not in services or depth > _DEEPEST:
        fix = "it goes in a cycle" if name in services else suggest(name, services)
        raise InputError(f"extends: the service '{name}' cannot be used; {fix}")
    service = dict(services[name] or {})
    if not (parent := service.pop("extends", None)):
        return service
    parent = parent if isinstance(parent, dict) else {"service": parent}
    if file := parent.get("file"):
        base = _extended(
            parent["service"], read_mapping(folder / file)["services"], (folder / file).parent, depth + 1
        )
        return merged(_moved(base, os.path.dirname(file)), service)
    return merged(_extended(parent["service"], services, folder, depth + 1), service)


def services_of(path: Path, data: dict[str, Any], overrides: Sequence[Path] | None) -> dict[str, Service]:
    """Applies the overrides, or with None the one that compose itself would read."""
    usual = [path.with_name(f"{path.stem}.override{suffix}") for suffix in (".yaml", ".yml")]
    is_default = path.stem in ("compose", "docker-compose")
    if overrides is None:
        overrides = [found for found in usual if is_default and found.is_file()][:1]
    services: dict[str, Service] = {}
    for layer in [data["services"], *(read_mapping(file).get("services") or {} for file in overrides)]:
        for name in layer:
            own = _extended(name, layer, path.parent)
            services[name] = merged(services[name], own) if name in services else own
    return services
