"""A `docker run` command."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from ...errors import InputError
from ...presets.yamlfile import parse_env
from .. import marks
from .container import Container, take_container
from .draft import Draft

_SWITCHES = {
    "--rm", "--detach", "--interactive", "--tty", "--init", "--privileged", "--read-only", "--publish-all",
    "--no-healthcheck", "--oom-kill-disable", "--quiet", "--replace", "--sig-proxy",
    "--service-ports", "--no-deps", "--build", "--use-aliases", "--remove-orphans", "--quiet-pull", "--no-TTY",
}  # fmt: skip
_SHORT = {
    "-e": "--env",
    "-v": "--volume",
    "-p": "--publish",
    "-u": "--user",
    "-l": "--label",
    "--net": "--network",
}
HARMLESS = {
    "--rm",
    "--detach",
    "--interactive",
    "--tty",
    "--init",
    "--name",
    "--restart",
    "--label",
    "--replace",
    "--hostname",
    "--log-driver",
    "--log-opt",
    "--health-cmd",
    "--stop-timeout",
}
_SAME_NAME = {
    "--ipc": "ipc",
    "--shm-size": "shm_size",
    "--user": "user",
    "--cpuset-cpus": "cpuset_cpus",
    "--pull": "pull",
}


def run_options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Takes `docker run`'s own options off the front of `words`."""
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if re.fullmatch(r"-[ditTPq]+", word):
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
    elif name == "--env-file":
        if (text := draft.read(value)) is None or marks.reasons(text):
            draft.cannot_know(f"--env-file {value} cannot be read from here, so its variables are not listed")
        else:
            container.env = parse_env(text, value) | container.env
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
        {"--volume": container.volumes, "--device": container.devices, "--publish": container.ports}[
            name
        ].append(value)
    elif name == "--gpus":
        for reason in marks.reasons(value):
            draft.note(f"which GPUs it takes depends on {reason}; free ones will be taken")
        container.gpu_ids = re.findall(
            r"[\w-]+", "" if marks.ANY.search(value) else value.partition("device=")[2]
        )
        container.gpu_count = int(count[1]) if (count := re.fullmatch(r"(?:count=)?(\d+)", value)) else None
    elif name == "--ulimit" and re.fullmatch(r"-?\d+(:-?\d+)?", rest):
        container.options.setdefault("ulimits", {})[key] = int(rest.rpartition(":")[2])
    elif name == "--group-add":
        container.options.setdefault("group_add", []).extend(
            [] if marks.reasons(value) else [value]
        )  # we add the GPU's own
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
    elif name not in HARMLESS:
        draft.note(f"`docker run {name} {value}` was not carried over")


def docker_run(words: Sequence[str]) -> list[str] | None:
    """The words after `run`."""
    for index, word in enumerate(words[:3]):
        if (
            os.path.basename(word) in ("docker", "podman", "nerdctl")
            and words[index + 1 : index + 2] in (["run"], ["container"])
            and "run" in words[index + 1 : index + 3]
        ):
            return list(words[words.index("run", index) + 1 :])
    return None


def take_docker_run(draft: Draft, words: list[str], outside: Mapping[str, str]) -> None:
    container = Container()
    while True:
        for name, value in run_options(words):
            _take_option(draft, container, name, value)
        # A bare variable in front of more options stands for options, and is no image.
        if not (
            words[1:]
            and words[1].startswith("-")
            and marks.ANY.match(words[0])
            and not re.search("(?i)im(a)?g|tag", marks.shown(words[0]) + "".join(marks.reasons(words[0])))
        ):
            break
        doubt = words.pop(0)
        for reason in marks.reasons(doubt):
            draft.cannot_know(f"more options of `docker run` may come from {reason}")
        for name in marks.references(doubt):
            draft.note(f"{name} is not set, so it adds no option; give it with --env if it should")
    if not words:
        raise InputError("`docker run` names no image; paste the whole command")
    container.image, *container.command = words
    container.env |= {n: outside[n] for n, v in container.env.items() if n in outside and v == f"${{{n}:-}}"}
    take_container(draft, container)
