"""A pasted command: `vllm serve`, `python -m` or `docker run`."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

from ...errors import InputError
from ...presets.yamlfile import read_env
from .container import Container, take_container
from .draft import Draft
from .program import exported, set_launcher, take_program
from .shell import assignment, parse_script

_SWITCHES = {
    "--rm", "--detach", "--interactive", "--tty", "--init", "--privileged", "--read-only", "--publish-all",
    "--no-healthcheck", "--oom-kill-disable", "--quiet", "--replace", "--sig-proxy",
}  # fmt: skip
_SHORT = {
    "-e": "--env",
    "-v": "--volume",
    "-p": "--publish",
    "-u": "--user",
    "-l": "--label",
    "--net": "--network",
}
_HARMLESS = {
    "--rm",
    "--detach",
    "--interactive",
    "--tty",
    "--init",
    "--name",
    "--restart",
    "--label",
    "--replace",
}
_SAME_NAME = {
    "--ipc": "ipc",
    "--shm-size": "shm_size",
    "--user": "user",
    "--cpuset-cpus": "cpuset_cpus",
    "--pull": "pull",
}


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Takes `docker run`'s own options off the front of `words`."""
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if re.fullmatch(r"-[ditPq]+", word):
            continue
        name, equals, value = word.partition("=")
        if re.match(r"-[evpul][^=]", word):
            name, equals, value = word[:2], "=", word[2:]
        if not equals and name not in _SWITCHES:
            value = words.pop(0) if words else ""
        yield _SHORT.get(name, name), value


def _take_option(draft: Draft, container: Container, name: str, value: str) -> None:
    key, equals, rest = value.partition("=")
    if name == "--env":
        container.set_env(key, rest if equals else None)
    elif name == "--env-file" and (draft.folder / value).is_file():
        container.env = read_env(draft.folder / value) | container.env
    elif name == "--mount":
        mount = {field: text for field, _, text in (part.partition("=") for part in value.split(","))}
        source, target = (
            mount.get("source") or mount.get("src"),
            mount.get("target") or mount.get("dst") or mount.get("destination"),
        )
        container.volumes += (
            [f"{source}:{target}" + (":ro" if {"readonly", "ro"} & mount.keys() else "")] if source else []
        )
    elif name in ("--volume", "--device", "--publish"):
        if "$(" not in value:
            {"--volume": container.volumes, "--device": container.devices, "--publish": container.ports}[
                name
            ].append(value)
    elif name == "--gpus":
        container.gpu_ids = re.findall(r"[\w-]+", value.partition("device=")[2])
        container.gpu_count = int(count[1]) if (count := re.fullmatch(r"(?:count=)?(\d+)", value)) else None
    elif name == "--ulimit" and re.fullmatch(r"-?\d+(:-?\d+)?", rest):
        container.options.setdefault("ulimits", {})[key] = int(rest.rpartition(":")[2])
    elif name == "--group-add":
        container.options.setdefault("group_add", []).extend([] if "$(" in value else [value])
    elif name == "--entrypoint":
        container.entrypoint = [value] if value else None
    elif name == "--runtime":
        container.runtime = value
    elif name == "--privileged":
        container.options["privileged"] = value != "false"
    elif name == "--network" and value == "host":
        container.options["network"] = value
    elif name in _SAME_NAME:
        container.options[_SAME_NAME[name]] = value
    elif name not in _HARMLESS:
        draft.cannot_know(f"`docker run {name} {value}` was not carried over")


def _docker_run(words: Sequence[str]) -> list[str] | None:
    for index, word in enumerate(words):
        if (
            os.path.basename(word) in ("docker", "podman", "nerdctl")
            and "run" in words[index + 1 : index + 3]
        ):
            return list(words[words.index("run", index) + 1 :])
    return None


def take_command(draft: Draft, text: str) -> None:
    text = re.sub(r"(?m)^\s*```\w*\s*$", "", text).replace("\xa0", " ")
    if curly := re.search(r"[“”‘’]|\s[–—]\w", re.sub(r"(?m)#.*$", "", text)):
        raise InputError(
            f"has {curly[0].strip()!r}, which a word processor put there; use plain quotes and hyphens"
        )
    commands = exported(draft, parse_script(text, draft.expand, draft.cannot_know))
    found = False
    for command in commands:
        if not found and (words := _docker_run(command.words)) is not None:
            outside = draft.data.pop("env", {}) | dict(
                filter(None, map(assignment, command.words[: -len(words)]))
            )
            container = Container()
            for name, value in _options(words):
                _take_option(draft, container, name, value)
            if not words:
                raise InputError("`docker run` names no image; paste the whole command")
            container.image, *container.command = words
            container.env |= {
                n: outside[n] for n, v in container.env.items() if n in outside and v == f"${{{n}:-}}"
            }
            take_container(draft, container)
            found = True
            continue
        trial = Draft(draft.folder, draft.variables)
        if not found and take_program(trial, command.words) is not None:
            set_launcher(draft, "command", take_program(draft, command.words) or [])
            found = True
        else:
            draft.cannot_know(f"`{shlex.join(command.words)[:80]}` was not carried over; `before` can run it")
    if not found:
        raise InputError(
            "holds no `vllm serve`, `python -m vllm...`, `llama-server` or `docker run` command, and is no config"
        )
