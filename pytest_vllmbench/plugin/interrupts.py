"""Making sure that SIGINT and SIGTERM end the run, with its finished results."""

import _thread
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import pytest

REPEAT_AFTER = 2.0


class Interrupts:
    """A KeyboardInterrupt can strike between any two steps, and leave a lock held or an asyncio task lost.

    The clean-up on its way out then waits for ever. So the signal is repeated until pytest has heard it.
    """

    def __init__(self, stopping_a_server: Callable[[], bool]) -> None:
        self._stopping_a_server = stopping_a_server
        self._repeating = self._heard = False

    def _interrupt(self, number: int, frame: FrameType | None) -> NoReturn:
        if not self._repeating:
            self._repeating = True
            _thread.start_new_thread(self._repeat, (number, threading.get_ident()))  # takes no lock
        raise KeyboardInterrupt

    def _repeat(self, number: int, thread: int) -> None:
        while not self._heard:
            time.sleep(REPEAT_AFTER)
            if not (self._heard or self._stopping_a_server()):
                signal.pthread_kill(thread, number)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        # By default SIGTERM skips all clean-up, and the finished results would go with it.
        self._take(signal.SIGTERM, session.config)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._take(signal.SIGINT, session.config)

    def _take(self, number: int, config: pytest.Config) -> None:
        previous = signal.signal(number, self._interrupt)

        def restore() -> None:
            signal.signal(number, previous or signal.SIG_DFL)

        config.add_cleanup(restore)

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self._heard = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._heard = True

    def pytest_enter_pdb(self) -> None:
        self._heard = True  # at its prompt, Ctrl-C only clears the line
