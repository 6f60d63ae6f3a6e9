"""A `docker compose up` or `docker compose run` in a script."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ...presets.variables import map_strings
from ...presets.yamlfile import read_mapping
from .. import marks
from .compose import choose, take_compose
from .compose_layers import Service, as_map, merged, services_of
from .docker_run import HARMLESS, run_options
from .draft import Draft

_USUAL_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_SAME_SERVER = {"-p", "--project-name", "--profile", "--ansi", "--progress"}
_SAME_RUN = {*HARMLESS, "--publish", "--service-ports", "--no-deps", "--remove-orphans", "--no-TTY"}


@dataclass
class ComposeCommand:
    """Its words before and after the verb."""

    options: list[str]
    verb: str
    words: list[str]


def compose_command(words: Sequence[str]) -> ComposeCommand | None:
    """Splits a command of compose that starts a service. None for any other command."""
    program = re.match(r"(docker|podman|nerdctl)[- ]compose ", " ".join(map(os.path.basename, words[:3])))
    if not program:
        return None
    rest = list(words[program[0].count(" ") :])
    at = 0
    while at < len(rest) and rest[at].startswith("-"):
        at += 1 if "=" in rest[at] or rest[at] == "--compatibility" else 2
    if rest[at : at + 1] not in (["up"], ["run"]):
        return None
    return ComposeCommand(rest[:at], rest[at], rest[at + 1 :])


def _files(draft: Draft, options: Sequence[str]) -> list[Path]:
    words = [part for word in options for part in word.split("=", 1) if part != "--compatibility"]
    names = []
    for option, value in zip(words[::2], words[1::2], strict=False):
        if option in ("-f", "--file"):
            names.append(value)
        elif option not in _SAME_SERVER:
            draft.cannot_know(f"`compose {option} {value}` is not followed")
    if not names and draft.variables.get("COMPOSE_FILE"):
        names = draft.variables["COMPOSE_FILE"].split(":")
    return [
        draft.folder / (marks.resolved(name, draft.variables, None) or marks.shown(name)) for name in names
    ]


def _services(draft: Draft, options: Sequence[str]) -> tuple[Path, dict[str, Service]]:
    """Gives the project's folder and its services."""
    named = _files(draft, options)
    usual = [draft.folder / name for name in _USUAL_FILES if (draft.folder / name).is_file()]
    if not (named or usual):
        raise InputError("runs compose, and no compose file is in its folder; import that file")
    path, *overrides = named or usual[:1]
    # Once a file is named, compose reads no override by itself.
    return path.parent, services_of(path, read_mapping(path), overrides if named else None)


def _run_layer(draft: Draft, words: list[str]) -> Service:
    """Takes the options of `run` off the front of `words`, and gives them as a service's keys."""
    layer: Service = {"environment": [], "volumes": []}
    for option, value in run_options(words):
        if option == "--env":
            layer["environment"].append(value)
        elif option == "--volume":
            layer["volumes"].append(f"{draft.folder}/{value}" if value.startswith(".") else value)
        elif option == "--entrypoint":
            layer |= {"entrypoint": value, "command": []}
        elif option == "--user":
            layer["user"] = value
        elif option not in _SAME_RUN:
            draft.note(f"`compose run {option} {value}` was not carried over")
    if words[1:]:
        layer["command"] = words[1:]
    return dict(map_strings(layer, lambda text: text.replace("$", "$$")))


def take_compose_command(draft: Draft, command: ComposeCommand, exported: Mapping[str, str]) -> None:
    """Takes the service that the command starts. Compose sees the variables that the script has `exported`."""
    draft.variables = {**draft.variables, **exported}
    folder, services = _services(draft, command.options)
    words = list(command.words)
    if command.verb == "run":
        layer = _run_layer(draft, words)
        name = choose(list(services), [], next(iter(words), ""), "service")
        services = {name: merged(services[name], layer)}
    else:
        services = {name: services[name] for name in words if name in services} or services
    for service in services.values():
        environment = as_map(service.get("environment"))
        passed_on = [name for name in exported if environment.get(name, "") is None]
        service["environment"] = environment | {name: f"${{{name}}}" for name in passed_on}
    draft.folder = folder
    take_compose(draft, services, None)
