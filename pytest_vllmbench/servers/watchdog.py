"""A process that outlives pytest. It writes the server's log, holds its locks, and cleans up however the run ends.

The two talk in JSON lines over a socket. The end of that socket is its cue to clean up, and the
kernel closes it even when pytest is killed. A signal is no cue, since pytest may still be using the server.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from .. import redact
from ..files import MIB
from . import ownership
from .cleanup import Duties, clean_up

LOG_LIMIT = 256 * MIB
TAIL_KEPT = MIB
MOST_HANDLES = 250
_SURVIVED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def _tell(line: socket.socket, handles: Sequence[int] = (), **news: object) -> None:
    with suppress(OSError):
        message = json.dumps(news).encode() + b"\n"
        line.sendall(message[socket.send_fds(line, [message], handles) :])


class Watchdog:
    """Our end of the watchdog process."""

    def __init__(self, log: Path, controller: int | None) -> None:
        self.mark, self._duties = ownership.new_mark(), Duties()
        reader, self.log_pipe = os.pipe()
        self._line, far_end = socket.socketpair()
        usual = signal.pthread_sigmask(
            signal.SIG_BLOCK, _SURVIVED
        )  # it inherits that, until it can handle them
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(reader), str(log)],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[reader],
                start_new_session=True,
                # An Actions runner kills whatever carries this variable when a job is cancelled.
                env={name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"},
            )
        finally:
            far_end.close()
            os.close(reader)
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        self.order(mark=self.mark, secrets=redact.known_secrets(), controller=controller)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def order(self, **orders: object) -> None:
        vars(self._duties).update(orders)
        _tell(self._line, (), **orders)

    def hold(self, handles: Sequence[int]) -> None:
        """It keeps these open until it has cleaned up."""
        _tell(self._line, handles)

    def finish(self, grace: float) -> list[str]:
        """Has it clean up now, and returns what went wrong."""
        self.order(grace=grace, finish=True)
        os.close(self.log_pipe)
        news: dict[str, Any] = {}
        with self._line, self._line.makefile("rb") as lines, suppress(OSError, ValueError):
            for line in lines:
                news |= json.loads(line)
        self._process.wait()
        if "problems" in news:
            return list(news["problems"])
        vars(self._duties).update(news)
        return [
            "the watchdog was killed, so the server's log may be cut",
            *clean_up(self._duties, lambda **_: None, lambda: 0),
        ]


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


def _await_orders(line: socket.socket, copier: threading.Thread) -> Duties:
    orders: dict[str, Any] = {}
    pending = b""
    while not orders.get("finish"):
        if select.select([line], [], [], 0.5)[0]:
            if not (data := socket.recv_fds(line, MIB, MOST_HANDLES)[0]):
                break
            *lines, pending = (pending + data).split(b"\n")
            for order in lines:
                orders |= json.loads(order)
            if "secrets" in orders:  # they come before any of the log
                redact.remember(orders.pop("secrets"))
                copier.start()
        elif orders.get("controller") and not ownership.alive(orders["controller"]):
            break
    return Duties(**{name: orders[name] for name in vars(Duties()).keys() & orders.keys()})


def _watch(reader: int, log: Path) -> None:
    heard: list[int] = []
    for number in _SURVIVED:  # not SIG_IGN, which whatever `after` starts would inherit
        signal.signal(number, lambda number, _: heard.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SURVIVED)
    line = socket.socket(fileno=0)
    copier = threading.Thread(target=copy_log, args=(os.fdopen(reader, "rb"), log), daemon=True)
    duties = _await_orders(line, copier)
    problems = clean_up(duties, partial(_tell, line), heard.__len__) if duties.mark else []
    if copier.is_alive():
        copier.join(2)
    _tell(line, problems=problems)
    os._exit(0)  # the copier may be blocked on a pipe that a stuck process holds


if __name__ == "__main__":
    _watch(int(sys.argv[1]), Path(sys.argv[2]))
