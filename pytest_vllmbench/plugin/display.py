"""What the terminal shows while the tests run."""

import sys
import time
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

from ..records.schedule import spoken
from ..records.verdicts import Cause
from ..redact import printable, scrub
from ..reports.tables import short
from . import collection
from .planning import Planner

if TYPE_CHECKING:
    from rich.live import Live

PLAIN_INTERVAL = 15.0
LIVE_INTERVAL = 0.2
WEIGHT_OF_THE_PLAN = 10.0  # seconds; the pace of the first short test says little


class Display:
    """Progress in place of pytest's dots: one live line on a terminal, and elsewhere a plain line now and then.

    It draws only between rounds, and has no thread, which would disturb the timed loop.
    """

    def __init__(self, config: pytest.Config, planner: Planner, recording: bool) -> None:
        self._config, self._planner, self._recording = config, planner, recording
        self._live: Live | None = None
        self._hides_dots = False
        self._is_lost = False  # the last failure was for the lack of a server
        self._plan: dict[pytest.Item, tuple[int, float]] = {}  # each test's number and seconds
        self._test = ""
        self._began: float | None = None  # when the running test's body did
        self._shown = time.monotonic()
        self._own = self._to_come = self._planned = self._taken = 0.0

    @property
    def _reporter(self) -> Any:
        is_worker = hasattr(self._config, "workerinput")
        return None if is_worker else self._config.pluginmanager.get_plugin("terminalreporter")

    def _uncaptured(self) -> AbstractContextManager[Any]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else nullcontext()

    def _write(self, line: str, style: str | None = None) -> None:
        line = printable(scrub(line))
        with self._uncaptured():
            if self._live:
                self._live.console.print(line, style=style, soft_wrap=True)
            elif reporter := self._reporter:
                reporter.write_line(line)
                reporter.flush()
            else:
                print(line, file=sys.stderr, flush=True)
        self._shown = time.monotonic()

    def say(self, message: str) -> None:
        self._write(f"vllmbench: {message}")

    def _left(self) -> str:
        """The plan's time for the rest, at the pace that the finished tests have shown."""
        pace = (self._taken + WEIGHT_OF_THE_PLAN) / (self._planned + WEIGHT_OF_THE_PLAN)
        spent = time.monotonic() - self._began if self._began else 0.0
        left = max(0.0, pace * self._own - spent) + pace * self._to_come
        return f"; about {spoken(left)} left" if left >= 1 else ""

    def step(self, phase: str) -> None:
        if not self._test or time.monotonic() - self._shown < (
            LIVE_INTERVAL if self._live else PLAIN_INTERVAL
        ):
            return
        self._show(f", {phase}" if phase and phase not in self._test else "")

    def _show(self, phase: str) -> None:
        status = f"{self._test}{phase}{self._left()}"
        if not self._live:
            self.say(status)
            return
        from rich.text import Text

        with self._uncaptured():
            self._live.update(
                Text(printable(scrub(status)), "cyan", no_wrap=True, overflow="ellipsis"), refresh=True
            )
        self._shown = time.monotonic()

    def _take_over(self) -> None:
        config, reporter = self._config, self._reporter
        others_print = config.getoption("verbose") > 0 or config.getoption("capture") == "no"
        if not reporter or others_print or config.getoption("usepdb", False):
            return
        self._hides_dots, reporter.showfspath = True, False
        if not sys.stdout.isatty():
            return
        from rich.console import Console
        from rich.live import Live

        console = Console(markup=False, highlight=False, emoji=False, no_color=not reporter.hasmarkup)
        if console.is_interactive:
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
            console.show_cursor()  # or a kill would leave it hidden

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._config.getoption("collectonly"):
            return (yield)
        ours = [
            item
            for item in session.items
            if collection.preset_of(item) and not item.get_closest_marker("skip")
        ]
        for number, item in enumerate(ours, 1):
            cost = self._planner.planned(item).cost
            self._plan[item] = number, cost.seconds + cost.more_seconds * self._recording
        self._to_come = sum(seconds for _, seconds in self._plan.values())
        if ours:  # xdist's controller has none
            self._take_over()
        try:
            return (yield)
        finally:
            if self._live:
                self._live.stop()
                self._live = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item not in self._plan:
            self._test = ""
            return
        number, self._own = self._plan[item]
        name = short(self._planner.planned(item).test)
        test = f"{collection.preset_of(item)}: test {number} of {len(self._plan)}: {name}"
        self._to_come -= self._own * (test != self._test)  # a test may run twice
        self._test, self._began = test, None
        if self._live:
            self._show("")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        began = self._began = time.monotonic()
        try:
            yield
        except pytest.skip.Exception:
            self._own = 0.0
            raise
        finally:
            if self._own and item in self._plan:
                self._planned, self._taken = self._planned + self._own, self._taken + time.monotonic() - began

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.failed:
            return
        was_lost = self._is_lost
        self._is_lost = getattr(report, "vllmbench_cause", "") == Cause.UNSTABLE
        if self._hides_dots and not (was_lost and self._is_lost):
            self._write(f"failed: {report.nodeid}", "red")

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """A test that the preset does not use is no skip, so that a real one stands out."""
        category, letter, word = yield
        if getattr(report, "vllmbench_unused", False):
            return "", "", "UNUSED"
        return category, "" if self._hides_dots else letter, word
