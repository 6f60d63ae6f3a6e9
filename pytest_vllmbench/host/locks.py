"""A lock for each device, shared by all runs on the host. The kernel frees it when its holder dies."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import BaseFileLock, FileLock, Timeout

from ..errors import ServerError
from ..progress import Heartbeat, Say


def _folder() -> Path:
    # Not $TMPDIR, which differs between users and CI jobs.
    folder = Path(os.environ.get("VLLMBENCH_LOCKS", "/tmp/vllmbench-locks"))
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        folder.chmod(0o777)
    return folder


def _file(device: str, ending: str) -> Path:
    return _folder() / f"{quote(device, safe='')[:200]}.{ending}"


def _holder(device: str) -> str:
    with suppress(OSError):
        return _file(device, "holder").read_text(errors="replace")[:200]
    return "another run"


class Lease:
    """The locks that a run holds on its devices."""

    def __init__(self, locks: dict[str, BaseFileLock]) -> None:
        self._locks = locks
        self.devices = list(locks)

    def release(self) -> None:
        for lock in self._locks.values():
            lock.release(force=True)


def _take_free(devices: Sequence[str], count: int) -> tuple[Lease, list[str]]:
    held: dict[str, BaseFileLock] = {}
    busy = []
    for device in devices:
        if len(held) < count:
            lock = FileLock(_file(device, "lock"), mode=0o666, thread_local=False)
            try:
                lock.acquire(blocking=False)
                held[device] = lock
            except Timeout:
                busy.append(device)
    return Lease(held), busy


def lease(devices: Sequence[str], count: int, holder: str, limit: float, say: Say) -> Lease:
    """Any `count` of the devices, all at once: two runs that each held half would wait for ever."""
    heartbeat, announced = Heartbeat(say, 60), ""
    while True:
        try:
            taken, busy = _take_free(devices, count)
        except OSError as error:
            raise ServerError(
                f"cannot take a device lock: {error}; set VLLMBENCH_LOCKS to a shared folder"
            ) from None
        if len(taken.devices) == count:
            for device in taken.devices:
                with suppress(OSError):
                    _file(device, "holder").unlink(missing_ok=True)
                    with _file(device, "holder").open("x") as file:  # never through someone's link
                        file.write(f"{holder} (pid {os.getpid()})")
            return taken
        taken.release()
        waiting = "waiting for " + ", ".join(f"{device}, held by {_holder(device)}" for device in busy)
        if heartbeat.elapsed > limit:
            raise ServerError(f"gave up after {limit:g} s (timeouts.lock) {waiting}")
        if waiting != announced:
            say(announced := waiting)
        heartbeat.beat(waiting.__str__)
        time.sleep(0.2 + os.getpid() % 7 / 100)  # out of step with other waiters
