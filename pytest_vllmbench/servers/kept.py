"""The files by which a server that `vllmbench up` keeps is found, taken in turn and stopped."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from ..errors import ServerError
from ..progress import Say
from ..records.description import Description
from ..records.identity import Identity
from ..records.store import preset_folder

STOP_LIMIT = 900.0  # its `after` commands may be slow


class State(Struct, frozen=True):
    """What a run needs to know of a server that it did not start."""

    setup: dict[str, str]  # see staleness.setup_of
    watched: list[str]
    started: float
    port: int
    pid: int | None
    devices: list[str]
    gpus: list[str]
    identity: Identity
    description: Description
    asked: str  # a digest of the settings that it was described with
    kv_tokens: float | None
    targets: list[str] = []  # where the watched paths led
    patched_files: dict[str, list[str]] = {}
    foreign_graph: str = ""


class Kept:
    """One preset's place in the folder. Its keeper holds a lock for as long as it lives, so no pid is trusted."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder / preset_folder(name), name
        self.state_path, self.log = self.folder / "state.json", self.folder / "server.log"
        self.stop_request, self.errors_path = self.folder / "stop", self.folder / "errors"
        self.life = FileLock(self.folder / "life.lock", thread_local=False)
        self.turn = FileLock(self.folder / "turn.lock", thread_local=False)  # held by the run that uses it

    @classmethod
    def all_in(cls, folder: Path) -> list["Kept"]:
        every = (cls(folder, path.parent.name) for path in sorted(folder.glob("*/life.lock")))
        return [kept for kept in every if kept.is_up]

    @property
    def is_up(self) -> bool:
        try:
            if self.folder.exists():
                with self.life.acquire(blocking=False):
                    pass
        except Timeout:
            return True
        return False

    @property
    def state(self) -> State | None:
        """None while it boots, and once it is gone."""
        with suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(self.state_path.read_bytes(), type=State) if self.is_up else None
        return None

    def take_turn(self, limit: float, say: Say) -> None:
        for wait in (1.0, limit):
            with suppress(Timeout):
                self.turn.acquire(wait)
                return
            say(f"waiting for the kept server of {self.name}, which is booting or in use")
        raise ServerError(
            f"gave up after {limit:g} s (timeouts.lock) waiting for the kept server of {self.name}"
        )

    def touch(self) -> None:
        """Its idle time starts anew."""
        with suppress(OSError):
            os.utime(self.state_path)

    def stop(self) -> str:
        """Gives what went wrong in cleaning up."""
        self.stop_request.touch()
        try:
            with self.life.acquire(STOP_LIMIT):
                pass
        except Timeout:
            raise ServerError(f"the kept server of {self.name} did not stop; see {self.log}") from None
        return self.errors_path.read_text("utf-8") if self.errors_path.exists() else ""


def make_room(folder: Path, devices: Sequence[str], count: int, limit: float, say: Say) -> None:
    """Stops this project's kept servers, as far as a fresh boot would otherwise wait for them to go idle."""
    holders = {kept: set(state.devices) for kept in Kept.all_in(folder) if (state := kept.state)}
    for kept in [kept for kept, held in holders.items() if held.intersection(devices)]:
        if len(set(devices).difference(*holders.values())) >= count:
            return
        kept.take_turn(limit, say)
        try:
            say(f"stopping the kept server of {kept.name}, since this boot needs its device")
            if errors := kept.stop():
                say(errors)
        finally:
            kept.turn.release()
        del holders[kept]
