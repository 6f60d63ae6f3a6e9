"""A process that outlives pytest. It writes the server's log, and cleans up however the run ends.

It reads JSON lines of orders on stdin. The end of that pipe is its signal to clean up, and the
kernel closes the pipe even when pytest is killed.
"""

import json
import os
import select
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from .. import redact
from ..errors import VllmbenchError
from ..files import MIB
from . import hooks, ownership

LOG_LIMIT = 256 * MIB
TAIL_KEPT = MIB
GRACE_AFTER_A_KILL = 4.0  # an Actions runner allows 10 s in all


class Watchdog:
    """Our end of the watchdog process."""

    def __init__(self, log: Path, controller: int | None) -> None:
        self.mark = ownership.new_mark()
        reader, self.log_pipe = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(reader), str(log)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[reader],
            start_new_session=True,
            # An Actions runner kills whatever carries this variable when a job is cancelled.
            env={name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"},
        )
        os.close(reader)
        self._leader: int | None = None
        self.order(mark=self.mark, secrets=redact.known_secrets(), controller=controller)

    def order(self, **orders: object) -> None:
        assert self._process.stdin
        with suppress(OSError):
            os.write(self._process.stdin.fileno(), json.dumps(orders).encode() + b"\n")

    def guard_process(self, leader: int) -> None:
        self._leader = leader
        self.order(leader=leader)

    def finish(self, grace: float) -> list[str]:
        """Has it clean up now, and returns what went wrong."""
        self.order(grace=grace, finish=True)
        os.close(self.log_pipe)
        report, _ = self._process.communicate()
        if self._process.returncode == 0:
            return list(json.loads(report))
        ownership.end_processes(self.mark.__eq__, self._leader, grace)
        return ["the watchdog died early, so the log may be cut and `after` commands may not have run"]


def copy_log(source: IO[bytes], path: Path, limit: int = LOG_LIMIT) -> None:
    """Scrubs each line before it reaches the disk. Past the limit, only the log's end is added."""
    tail, written = bytearray(), 0
    with path.open("ab", buffering=0) as log:
        while raw := source.readline(MIB):
            line = redact.scrub(raw.decode(errors="replace")).encode()
            written += len(line)
            if written > limit:
                tail += line
                del tail[:-TAIL_KEPT]
                continue
            with suppress(OSError):  # on a full disk keep reading, or the server would block
                log.write(line)
        if tail:
            log.write(f"[the log passed its limit of {limit // MIB} MiB; its end follows]\n".encode() + tail)


def _await_orders(orders: dict[str, Any]) -> None:
    pending = b""
    while not orders.get("finish"):
        if select.select([0], [], [], 0.5)[0]:
            if not (data := os.read(0, MIB)):
                return
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                orders |= json.loads(line)
            redact.remember(orders.get("secrets", ()))
        elif orders.get("controller") and not ownership.alive(orders["controller"]):
            return


def _clean_up(orders: dict[str, Any]) -> Sequence[str]:
    problems = []
    grace, mark = orders.get("grace", GRACE_AFTER_A_KILL), orders.get("mark")
    if orders.get("container"):
        from .container_engine import remove_containers

        try:
            remove_containers(lambda found: found == mark, grace)
        except VllmbenchError as error:
            problems.append(str(error))
    ownership.end_processes(lambda found: found == mark, orders.get("leader"), grace)
    for command in orders.get("after", ()):
        try:
            hooks.run("after", command, Path(orders["folder"]), orders["hook_limit"])
        except VllmbenchError as error:
            problems.append(str(error))
    return problems


def _watch(reader: int, log: Path) -> None:
    orders: dict[str, Any] = {}
    copier = threading.Thread(target=copy_log, args=(os.fdopen(reader, "rb"), log), daemon=True)
    first = b""
    while (byte := os.read(0, 1)) not in (b"", b"\n"):  # the secrets come before any of the log
        first += byte
    orders |= json.loads(first or b"{}")
    redact.remember(orders.get("secrets", ()))
    copier.start()
    _await_orders(orders)
    problems = _clean_up(orders)
    copier.join(2)
    with suppress(OSError):
        os.write(1, json.dumps(problems).encode())
    os._exit(0)  # the copier may be blocked on a pipe that a stuck process holds


if __name__ == "__main__":
    _watch(int(sys.argv[1]), Path(sys.argv[2]))
