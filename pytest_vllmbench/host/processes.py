"""Other people's processes, as far as /proc shows them to any user."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

_LISTENING = "0A"


@dataclass(frozen=True)
class Process:
    """One that may be a model server."""

    pid: int
    argv: list[str]
    env: dict[str, str] | None  # None if we may not read it
    is_ours: bool  # it runs as the same user
    is_contained: bool  # it has mounts of its own, as in a container
    holds_port: bool
    may_hold_port: bool  # its sockets are hidden from us, and its user listens there


def _read(pid: int | str, name: str) -> str | None:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")
    return None


def _pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit())


def _listening(pid: int | str, port: int) -> dict[str, int]:
    """The sockets on a port in the network of a process, each with its user."""
    tables = (_read(pid, f"net/{table}") or "" for table in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return {
        f"socket:[{row[9]}]": int(row[7])
        for row in rows
        if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")
    }


def _open_files(pid: int) -> set[str] | None:
    found = set()
    try:
        for entry in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                found.add(os.readlink(f"/proc/{pid}/fd/{entry}"))
    except OSError:
        return None
    return found


def possible_servers(port: int) -> list[Process]:
    sockets, found = _listening("self", port), []
    for pid in _pids():
        command = _read(pid, "cmdline") or ""
        user = re.search("vllm|llama-server", command) and re.search(
            r"Uid:\s+(\d+)", _read(pid, "status") or ""
        )
        if not user:
            continue
        files, environ, uid = _open_files(pid), _read(pid, "environ"), int(user[1])
        entries = (entry.partition("=") for entry in (environ or "").split("\0") if "=" in entry)
        found.append(
            Process(
                pid,
                command.rstrip("\0").split("\0"),
                None if environ is None else {name: value for name, _, value in entries},
                is_ours=uid == os.getuid(),
                is_contained=_read(pid, "mountinfo") != _read("self", "mountinfo"),
                holds_port=bool(sockets.keys() & (files or ())),
                may_hold_port=files is None and any(sockets.get(s) == uid for s in _listening(pid, port)),
            )
        )
    return found


def family(pid: int) -> list[int]:
    """The process and all its descendants."""
    children = defaultdict(list)
    for other in _pids():
        if fields := (_read(other, "stat") or "").rpartition(")")[2].split():
            children[int(fields[1])].append(other)
    found = [pid]
    for member in found:
        found += children[member]
    return found


def names(pids: Iterable[int]) -> list[str]:
    """By program and pid alone, since a command line may hold a secret."""

    def named(pid: int) -> str:
        program = os.path.basename((_read(pid, "cmdline") or "").split("\0")[0].split(" ")[0])
        return f"{program} (pid {pid})" if program else f"pid {pid}"

    return [named(pid) for pid in sorted(pids)]


def is_in_container(pid: int, container_id: str) -> bool:
    """An engine's pid means another process where we run in a container ourselves."""
    return any(container_id in (_read(pid, name) or "") for name in ("cgroup", "mountinfo"))
