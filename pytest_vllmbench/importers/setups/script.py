"""A launch script, or a pasted command."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...presets.flags import PATH_FLAGS, flatten, merge, nest
from .. import marks
from ..shell.exploring import explore
from ..shell.journey import Start
from ..shell.scope import Scope
from .compose_command import compose_command, take_compose_command
from .docker_run import docker_run, take_docker_run
from .draft import Draft
from .program import set_launcher, take_program
from .serve import split_program
from .ways import note_others, take_ways


def _as_pasted(text: str) -> str:
    """Without what a web page or a chat has added."""
    text = re.sub(r"(?m)^\s*```\w*\s*$", "", text).replace("\xa0", " ")
    if curly := re.search(r"[“”‘’]|\s[–—]\w", re.sub(r"(?m)#.*$", "", text)):
        raise InputError(
            f"has {curly[0].strip()!r}, which a word processor put there; use plain quotes and hyphens"
        )
    return re.sub(r"\\[ \t]+(#[^\n]*)?\n", "\\\n", re.sub(r"(?m)^\s*\$ ", "", text))


def _is_surely_a_server(words: Sequence[str]) -> bool:
    if "--help" in words or "--version" in words:
        return False
    if (options := docker_run(words)) is None:
        return split_program(words) is not None
    line = " ".join(options)
    if re.search(r"vllm serve|api_server|llama-server|--(model|max-model-len|served-model-name)\b", line):
        return True
    return "vllm" in line.lower() and not re.search(
        r"--entrypoint|\b(bash|sh|python3?|hf|nvidia-smi)\b", line
    )


def _moved(draft: Draft, value: Any) -> Any:
    """A path that is relative to where the server would start."""
    if isinstance(value, list):
        return [_moved(draft, item) for item in value]
    name, equals, path = str(value).rpartition("=")
    is_path = path.startswith(("./", "../", f"{draft.root}/")) or (
        path[:1].isalnum() and os.path.exists(draft.folder / path) and path not in ("auto", "vllm")
    )
    return name + equals + draft.anchored(path) if isinstance(value, str) and is_path else value


def _take_process(draft: Draft, start: Start) -> None:
    words, env = (
        [word.replace("${", "$${") for word in start.words],
        {n: v.replace("${", "$${") for n, v in start.env.items()},
    )
    first, _, rest = env.get("PATH", "").partition(":")
    if first.startswith(f"{draft.root}/"):  # an environment inside the repository
        env["PATH"] = f"{draft.anchored(first)}:{rest}"
    draft.section("env").update(env)
    program = take_program(draft, words) or []
    set_launcher(
        draft,
        "command",
        [
            draft.anchored(word) if "/" in word and not word.startswith("-") and at < 2 else word
            for at, word in enumerate(program)
        ],
    )
    for key, value in flatten({name: draft.data.get(name) for name in ("model", "server")}).items():
        if key == "model" or key.removeprefix("server.") in PATH_FLAGS:
            draft.data = merge(draft.data, nest(key.split("."), _moved(draft, value)))


def _take_start(draft: Draft, start: Start) -> None:
    for word in (word for word in start.words if word.startswith("-") and "\xa0" in word.partition("=")[0]):
        raise InputError(f"has a no-break space in {marks.shown(word)[:40]!r}; replace it with a plain one")
    draft.folder, draft.files = Path(start.folder), draft.files | start.files
    if (options := docker_run(start.words)) is not None:
        take_docker_run(draft, options, start.env)
    elif command := compose_command(start.words):
        take_compose_command(draft, command, start.env)
    else:
        _take_process(draft, start)


def follow_script(draft: Draft, text: str, scope: Scope, pasted: bool = False) -> bool:
    """Whether it starts a server."""
    tests: list[Callable[[Sequence[str]], bool]] = [
        _is_surely_a_server,
        lambda words: docker_run(words) is not None or compose_command(words) is not None,
    ]
    if not (journeys := next(filter(None, (explore(text, scope, test, pasted) for test in tests)), None)):
        return False
    take_ways(draft, journeys, _take_start)
    note_others(draft, [command for journey in journeys for command in journey.others])
    return True


def take_script(
    draft: Draft, text: str, path: Path, arguments: Sequence[str], given: Mapping[str, str]
) -> None:
    """It is followed as if it were started in its own folder, with the `given` variables exported."""
    if marks.ANY.search(text):
        raise InputError("has a private-use character; remove it")
    pasted, folder = not text.startswith("#!"), os.path.abspath(draft.folder)
    scope = Scope(
        draft.variables, folder, os.path.abspath(path), list(arguments), dict(given), set(given), home=folder
    )
    if follow_script(draft, _as_pasted(text) if pasted else text, scope, pasted):
        return
    if re.search(r"vllm\W+serve|api_server|llama-server|docker\s+run", text):
        raise InputError(
            "does not reach the command that starts its server, as far as it can be followed; "
            "give its arguments after --, and its variables with --env NAME=VALUE, or paste that command alone"
        )
    raise InputError(
        "holds no `vllm serve`, `python -m vllm...`, `llama-server` or `docker run` command, and is no config"
    )
