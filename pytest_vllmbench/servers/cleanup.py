"""What is owed when a boot ends. The watchdog does it, or the run itself if the watchdog was killed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import VllmbenchError
from . import hooks, ownership

GRACE_AFTER_A_KILL = 4.0  # an Actions runner allows 10 s in all


@dataclass
class Duties:
    """The run and its watchdog each keep a copy, and tell each other of every change."""

    mark: str = ""
    grace: float = GRACE_AFTER_A_KILL
    leader: int | None = None
    container: bool = False
    after: list[str] = field(default_factory=list)  # those that have not begun
    folder: str = ""
    hook_limit: float = 0.0
    before_pid: int | None = None  # of a command that is running
    after_pid: int | None = None


def _await(pid: int | None, limit: float) -> None:
    deadline = time.monotonic() + limit
    while pid and ownership.alive(pid) and time.monotonic() < deadline:
        time.sleep(0.02)


def _run_after(duties: Duties, tell: Callable[..., None], signals: Callable[[], int]) -> None:
    command, heard = duties.after.pop(0), signals()

    def run() -> None:
        hooks.run(
            "after",
            command,
            Path(duties.folder),
            duties.hook_limit,
            lambda pid: tell(after=duties.after, after_pid=pid),
        )

    try:
        run()
    except VllmbenchError:
        if signals() == heard:
            raise
        run()  # a signal to the whole job cut it short


def clean_up(duties: Duties, tell: Callable[..., None], signals: Callable[[], int]) -> list[str]:
    """Gives what went wrong. `signals` counts those that this process has had."""
    problems = []
    if duties.before_pid:
        ownership.end_processes(lambda _: False, duties.before_pid, duties.grace)
        _await(duties.before_pid, duties.hook_limit)  # it may be root's, and beyond our signals
    if duties.container:
        from .container_engine import remove_containers

        try:
            remove_containers(duties.mark.__eq__, duties.grace)
        except VllmbenchError as error:
            problems.append(str(error))
    ownership.end_processes(duties.mark.__eq__, duties.leader, duties.grace)
    _await(duties.after_pid, duties.hook_limit)
    while duties.after:
        try:
            _run_after(duties, tell, signals)
        except (VllmbenchError, OSError) as error:
            problems.append(str(error))
    return problems
