"""Reads the sensors in a process of its own, so that the timed loop never waits for it."""

import json
import select
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .probe import Probe
from .remote import Remote
from .window import Window

INTERVAL = 0.5


class Sampler:
    """If the sampling process dies, its figures are absent."""

    def __init__(self, gpu_ids: Sequence[str], measure_idle: bool, ssh: str = "") -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(int(measure_idle)), ssh, *gpu_ids],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
        )
        self._windows = 0
        self.followed: int | None = None
        self.neighbours: dict[str, float | None] = {}  # in the window that closed last

    @property
    def pid(self) -> int:
        return self._process.pid

    def _ask(self, command: str, value: int) -> dict[str, Any]:
        commands, answers = self._process.stdin, self._process.stdout
        assert commands and answers
        with suppress(OSError, ValueError):
            print(command, value, file=commands, flush=True)
            if select.select([answers], [], [], 10)[0]:  # NVML blocks on a hung driver
                return dict(json.loads(answers.readline()))
        self._process.kill()
        return {}

    def follow(self, pid: int) -> None:
        self.followed = pid
        self._ask("follow", pid)

    @contextmanager
    def window(self) -> Iterator[dict[str, float]]:
        """The dict is filled when the block ends."""
        figures: dict[str, float] = {}
        number = self._windows = self._windows + 1
        self._ask("open", number)
        try:
            yield figures
        finally:
            answer = self._ask("close", number)
            self.neighbours = answer.pop("neighbours", {})
            figures |= answer

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)


def _serve(measure_idle: bool, ssh: str, gpu_ids: list[str]) -> None:
    probe = Probe(gpu_ids, Remote(ssh) if ssh else None)
    idle = probe.note_idle() if measure_idle else None
    windows: dict[str, Window] = {}
    while True:
        asked = select.select([sys.stdin], [], [], INTERVAL if windows else None)[0]
        command, _, value = sys.stdin.readline().strip().partition(" ") if asked else ("sample", "", "")
        if not command:
            return
        if command == "follow":
            probe.pid = int(value)
        sample = probe.sample(fresh=command in ("follow", "open"))
        for window in windows.values():
            window.add(sample)
        answer: dict[str, Any] = {}
        if command == "close":
            closed = windows.pop(value)
            answer = {**closed.figures(), "neighbours": closed.neighbours()}
        if command == "open":
            windows[value] = Window(sample, idle)
        if asked:
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1] == "1", sys.argv[2], sys.argv[3:])
