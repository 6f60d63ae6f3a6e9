"""Running a slow test again on a fresh boot. That boot clears a loss only once it has had the same load."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import pytest
from _pytest.runner import runtestprotocol

from ..progress import Say
from ..servers.deployment import Deployment
from .attempt import Attempt, Visit
from .collector import Collector
from .messages import WorkerInput
from .pool import ServerPool


class Confirmer:
    """A real regression shows on the rested boot at once. Only if it does not are the earlier tests run again."""

    def __init__(
        self,
        orders: WorkerInput,
        collector: Collector,
        pool: ServerPool,
        say: Say,
        has_time: Callable[[float], bool],
    ) -> None:
        self._orders = orders
        self._collector = collector
        self._pool = pool
        self._say = say
        self._has_time = has_time
        self._visits: WeakKeyDictionary[Deployment, list[Visit]] = WeakKeyDictionary()
        self._last: Attempt | None = None
        self._suspect: Visit | None = None  # the test that is being confirmed, as it ran at first
        self._load: list[Visit] | None = []  # what its boot had served before; None if that is not known
        self._loading: Visit | None = None
        self._is_loaded = False

    @property
    def is_loading(self) -> bool:
        """Whether the running test is only there to load the boot, and so is not reported."""
        return self._loading is not None

    @property
    def is_rested(self) -> bool:
        return self._load != [] and not self._is_loaded

    @property
    def repeats(self) -> Visit | None:
        return self._loading or self._suspect

    def _wants_a_boot(self, item: pytest.Item) -> bool:
        last = self._last
        return last is not None and last.item is item and last.wants_confirming and last.by_gate

    def begin(self, item: pytest.Item, label: str) -> bool:
        """Tells whether the attempt that begins is to confirm another, and gives it a fresh boot if it needs one."""
        if self.is_loading:
            return False
        if self._is_loaded:
            return True
        self._suspect = None
        if not (self._wants_a_boot(item) and self._last and self._last.deployment):
            return False
        *load, self._suspect = self._visits[self._last.deployment]
        self._load = None if self._last.deployment.boot.kept else load
        self._say(f"{label} is slower; booting again to confirm that")
        self._pool.retire()
        return True

    def end(self, attempt: Attempt) -> None:
        self._last = attempt
        visit = attempt.visit()
        if attempt.deployment and (
            visit.rounds or not (visit.skipped and (attempt.unused or attempt.over_budget))
        ):
            self._visits.setdefault(attempt.deployment, []).append(visit)

    def _give_the_load(self, item: pytest.Item, suspect: Attempt) -> bool:
        """Runs the tests that came before the suspect, and tells whether all of them went as they had."""
        load = self._load
        if not load or not self._has_time(suspect.seconds + sum(visit.seconds for visit in load)):
            return False
        self._say(
            f"{suspect.name}: the fresh boot is not slower; giving it the load of the {len(load)} earlier test(s)"
        )
        for visit, following in zip(load, [*(visit.item for visit in load[1:]), item], strict=True):
            properties = list(visit.item.user_properties)
            self._loading = visit
            try:
                # A test that follows itself would keep its fixtures.
                runtestprotocol(
                    visit.item, log=False, nextitem=item if following is visit.item else following
                )
            finally:
                self._loading = None
                visit.item.user_properties[:] = properties
            assert self._last
            if self._last.outcome != ("skipped" if visit.skipped else "passed"):
                self._say(
                    f"{suspect.name}: {self._last.key} {self._last.outcome} this time: {self._last.message[:200]}"
                )
                return False
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """With `gate.confirm`, a slow test runs again from its setup, and is reported once."""
        if self._orders.mode != "gate" or not self._collector.may_confirm(item):
            return None
        if item.config.getoption("reruns", None) or item.get_closest_marker("flaky"):
            return None  # that plugin runs it again, and its second run is the confirming one
        properties = list(item.user_properties)

        def run() -> list[pytest.TestReport]:
            item.user_properties[:] = properties
            return runtestprotocol(item, log=False, nextitem=nextitem)

        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = run()
        if self._wants_a_boot(item):
            reports = run()
            if self._last and self._last.wants_load:
                self._is_loaded = self._give_the_load(item, self._last)
                if self._is_loaded:
                    reports = run()
                else:
                    item.session._setupstate.teardown_exact(nextitem)
                self._is_loaded = False
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True
