"""A lock for each device, shared by all runs on the host. The kernel frees it when its last holder dies."""

import fcntl
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from ..errors import ServerError
from ..progress import Heartbeat, Say


def _file(device: str, ending: str) -> Path:
    # Not $TMPDIR, which differs between users and CI jobs.
    folder = Path(os.environ.get("VLLMBENCH_LOCKS", "/tmp/vllmbench-locks"))
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        folder.chmod(0o777)
    return folder / f"{quote(device, safe='')[:200]}.{ending}"


def _holder(device: str) -> str:
    with suppress(OSError):
        return _file(device, "holder").read_text(errors="replace")[:200]
    return "another run"


def _try_lock(device: str) -> int | None:
    try:
        handle = os.open(_file(device, "lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        raise ServerError(
            f"cannot take a device lock: {error}; set VLLMBENCH_LOCKS to a shared folder"
        ) from None
    with suppress(OSError):
        os.fchmod(handle, 0o666)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(handle)
        return None
    return handle


class Lease:
    """The locks on those of the devices that were free. A process that is given the `handles` holds them too."""

    def __init__(self, devices: Sequence[str]) -> None:
        self._held = {device: handle for device in devices if (handle := _try_lock(device)) is not None}
        self.obstacle = ", ".join(f"{d}, held by {_holder(d)}" for d in devices if d not in self._held)

    @property
    def devices(self) -> list[str]:
        return list(self._held)

    @property
    def handles(self) -> list[int]:
        return list(self._held.values())

    def sign(self, holder: str) -> None:
        """Tells those who wait whom they wait for."""
        for device in self._held:
            with suppress(OSError):
                _file(device, "holder").unlink(missing_ok=True)
                with _file(device, "holder").open("x") as file:  # never through someone's link
                    file.write(f"{holder} (pid {os.getpid()})")

    def keep_only(self, devices: Iterable[str]) -> None:
        for device in self._held.keys() - set(devices):
            fcntl.flock(handle := self._held.pop(device), fcntl.LOCK_UN)
            os.close(handle)

    def release(self) -> None:
        self.keep_only(())

    def leave(self) -> None:
        """The locks last until the other process with their handles has ended."""
        while self._held:
            os.close(self._held.popitem()[1])


class Queue:
    """Waiting for locks, within a limit."""

    def __init__(self, limit: float, say: Say) -> None:
        self._limit, self._say, self._heartbeat, self._announced = limit, say, Heartbeat(say, 60), ""

    def wait(self, obstacle: str) -> None:
        waiting = f"waiting for {obstacle}"
        if self._heartbeat.elapsed > self._limit:
            raise ServerError(f"gave up after {self._limit:g} s (timeouts.lock) {waiting}")
        if waiting != self._announced:
            self._say(waiting)
            self._announced = waiting
        self._heartbeat.beat(lambda: waiting)
        time.sleep(0.2 + os.getpid() % 7 / 100)  # out of step with other waiters


def lease(devices: Sequence[str], count: int, holder: str, limit: float, say: Say) -> Lease:
    """Any `count` of the devices, all at once: two runs that each held half would wait for ever."""
    queue = Queue(limit, say)
    while len((taken := Lease(devices)).devices) < count:
        taken.release()
        queue.wait(taken.obstacle)
    taken.keep_only(taken.devices[:count])
    taken.sign(holder)
    return taken
