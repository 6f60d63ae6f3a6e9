"""A preset from a running server: a process, a container or a URL, here or over ssh."""

import base64
import json
import re
import shlex
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..client.control import Control
from ..client.scrape import parse_scrape
from ..errors import InputError, ServerError
from ..importers.setups.container import from_inspection, take_container
from ..importers.setups.draft import Draft
from ..importers.setups.program import set_launcher, take_program
from ..importers.setups.serve import split_program
from ..presets.flags import from_argv
from ..presets.schema import Preset
from .connection import api_url, endpoint_of
from .live import TUNING, is_loopback, reported_flags

# Plain POSIX tools, so that nothing needs installing there. A line for each process, and one for this shell.
_LIST_PROCESSES = """
for p in /proc/[0-9]*; do
  if grep -qaE 'vllm|llama-server' $p/cmdline 2>/dev/null; then
    echo "${p#/proc/},$(base64 < $p/cmdline | tr -d '\\n'),$(base64 2>/dev/null < $p/environ | tr -d '\\n')"
  fi
done 2>/dev/null
echo "0,,$(base64 < /proc/$$/environ | tr -d '\\n')"
"""
_ORDINARY = re.compile(
    r"(_|PATH|PWD|OLDPWD|HOME|USER|LOGNAME|SHELL|SHLVL|TERM\w*|LANG\w*|LC_\w+|SSH_\w+|XDG_\w+|DBUS_\w+|DISPLAY|TMUX\w*"
    r"|MAIL|LS_COLORS|HOSTNAME|VIRTUAL_ENV\w*|CONDA_\w+|PS\d|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_\w+|VLLMBENCH_\w+"
    r"|SPT_NOENV|BASH_FUNC.*|PYTEST_\w+)"
)
Process = tuple[int, list[str], dict[str, str]]


def _run(script: str, ssh: str | None) -> str:
    command = ["ssh", "-o", "BatchMode=yes", *shlex.split(ssh), "sh"] if ssh else ["sh"]
    try:
        done = subprocess.run(
            command, input=script, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ServerError(f"{command[0]} could not be run: {error}") from None
    if done.returncode:
        raise ServerError(
            f"{ssh or 'this host'}: {done.stderr.strip()[-300:] or f'a command ended with status {done.returncode}'}"
        )
    return done.stdout


def _processes(ssh: str | None) -> list[Process]:
    """Each model server, with the variables that set it apart from a plain shell on its host."""

    def words(encoded: str) -> list[str]:
        return base64.b64decode(encoded).decode(errors="replace").rstrip("\0").split("\0")

    rows = [
        line.split(",")
        for line in _run(_LIST_PROCESSES, ssh).splitlines()
        if re.fullmatch(r"\d+,[^,]*,[^,]*", line)
    ]
    usual, found = set(words(rows[-1][2])), []
    for pid, argv, environ in rows[:-1]:
        pairs = [
            entry.partition("=")
            for entry in words(environ)
            if "=" in entry and (entry not in usual or TUNING.match(entry))
        ]
        if split_program(words(argv)):
            found.append((int(pid), words(argv), {n: v for n, _, v in pairs if not _ORDINARY.fullmatch(n)}))
    return found


def _take_process(draft: Draft, process: Process) -> None:
    draft.section("env").update(process[2])
    set_launcher(draft, "command", take_program(draft, process[1]) or [])


def _take_url(draft: Draft, url: str, ssh: str | None) -> None:
    endpoint, parts = endpoint_of(Preset(), url), urlsplit(url)
    nearby = _processes(ssh) if ssh or is_loopback(url) else []
    on_port = [
        p
        for p in nearby
        if from_argv((split_program(p[1]) or ([], []))[1])[0].get("port", 8000) == parts.port
    ]
    if on_port:
        _take_process(draft, on_port[0])
    else:
        with closing(Control(endpoint)) as control:
            if ssh:
                listing = json.loads(
                    _run(f"curl -sSf --noproxy '*' {shlex.quote(control.api + '/models')}", ssh)
                )["data"]
                scrape = parse_scrape(
                    _run(f"curl -s --noproxy '*' {shlex.quote(control.root + '/metrics')}", ssh)
                )
            else:
                listing, scrape = control.models(), control.scrape()
        if not listing:
            raise ServerError(f"{url} serves no model")
        draft.data |= {
            "model": listing[0].get("root") or listing[0]["id"],
            "server": reported_flags(listing[0], scrape.cache_config),
        }
        draft.note(
            "its command line cannot be seen from here, so only a few flags are listed"
            + ("" if ssh else "; try --ssh HOST")
        )
    draft.data["launch"] = {"url": api_url(url)}
    if ssh and is_loopback(url):
        draft.note(
            f"the URL is {ssh}'s own loopback; add `host:`, or give an address that reaches it from here"
        )


def _inspect(name: str, ssh: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """A container and its image."""
    if ssh:
        engine = '"$(command -v docker || command -v podman)"'
        container = json.loads(_run(f"{engine} container inspect {shlex.quote(name)}", ssh))[0]
        return container, json.loads(_run(f"{engine} image inspect {shlex.quote(container['Image'])}", ssh))[
            0
        ]
    from .container_engine import connect, engine_errors

    with closing(connect(anywhere=True)) as client, engine_errors(f"inspect {name}"):
        container = client.api.inspect_container(name)
        return container, client.api.inspect_image(container["Image"])


def snapshot(target: str | None, ssh: str | None) -> Draft:
    """`target` is a URL, a pid, a container, or None for the only server on the host. It is only read."""
    draft = Draft(Path("/nonexistent") if ssh else Path(), {})
    if target and "://" in target:
        _take_url(draft, target, ssh)
    elif target and not target.isdigit():
        container, image = _inspect(target, ssh)
        take_container(draft, from_inspection(draft, container, image.get("Config") or {}))
    else:
        found = [process for process in _processes(ssh) if target in (None, str(process[0]))]
        if len(found) != 1:
            pids = ", ".join(str(process[0]) for process in found)
            raise InputError(
                f"several servers run here (pids {pids}); name one"
                if found
                else "no such vLLM or llama.cpp process was found"
            )
        _take_process(draft, found[0])
    return draft
