"""Telling the user about long waits."""

import time
from collections.abc import Callable

Say = Callable[[str], None]


class Heartbeat:
    """Passes a message on at most every `interval` seconds, with the time so far."""

    def __init__(self, say: Say, interval: float = 15.0) -> None:
        self._say = say
        self._interval = interval
        self._started = self._said = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def beat(self, message: Callable[[], str]) -> None:
        if time.monotonic() - self._said >= self._interval:
            self._said = time.monotonic()
            self._say(f"[{self.elapsed:.0f} s] {message()}")
