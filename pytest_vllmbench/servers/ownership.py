"""Marking what we start, so that we end all of it and nothing else."""

import os
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ..redact import scrub

VARIABLE = "VLLMBENCH_OWNER"
LABEL = "pytest-vllmbench.owner"


def _realm() -> str:
    """A pid means something only within one boot of one kernel, in one pid namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.uname().nodename


def _birth(pid: int) -> str | None:
    """Tells a process from a later one with the same pid. None if it is gone."""
    try:
        if os.path.exists("/proc/self/stat"):  # in ticks since boot, which no clock change moves
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            return None if fields[0] in "ZX" else fields[19]
        return str(int(psutil.Process(pid).create_time()))
    except (OSError, psutil.Error, IndexError):
        return None


def alive(pid: int) -> bool:
    return _birth(pid) is not None


def new_mark() -> str:
    return f"{_realm()}:{os.getpid()}:{_birth(os.getpid())}:{secrets.token_hex(4)}"


def abandoned(mark: str) -> bool:
    """True only if the mark's owner is provably dead."""
    parts = mark.split(":")
    return (
        len(parts) == 4 and parts[0] == _realm() and parts[1].isdigit() and _birth(int(parts[1])) != parts[2]
    )


def marked_env(mark: str) -> dict[str, str]:
    # vLLM renames its processes, which would overwrite the environment that /proc shows.
    return {VARIABLE: mark, "SPT_NOENV": "1"}


def marked_processes(wanted: Callable[[str], bool], session: int | None = None) -> list[psutil.Process]:
    """Live processes with a wanted mark, or in the session that the server leads."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if (os.getsid(pid) == session or wanted(process.environ().get(VARIABLE, ""))) and alive(pid):
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


def _described(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return f"pid {process.pid} ({' '.join(scrub(' '.join(process.cmdline())).split())[:100]})"
    return f"pid {process.pid}"


def end_processes(wanted: Callable[[str], bool], leader: int | None, grace: float) -> list[str]:
    """Asks, waits, then kills: vLLM's engine does not notice that its parent is gone. Gives those that it found."""

    def send(number: signal.Signals, processes: list[psutil.Process]) -> None:
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)

    first = marked_processes(wanted, leader)
    found = [_described(process) for process in first]
    send(signal.SIGTERM, first)
    deadline = time.monotonic() + grace
    while any(alive(process.pid) for process in first) and time.monotonic() < deadline:
        time.sleep(0.02)
    deadline = time.monotonic() + 3  # a process stuck in a driver call cannot be killed
    while (left := marked_processes(wanted, leader)) and time.monotonic() < deadline:
        send(signal.SIGKILL, left)
        time.sleep(0.02)
    return found
