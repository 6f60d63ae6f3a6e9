"""What each test is expected to take: what it took before, or else an estimate that says so."""

from collections.abc import Sequence
from contextlib import suppress

import pytest

from ..errors import VllmbenchError
from ..gate.baseline import Baseline, of_machine
from ..host.allocation import likely_machine
from ..host.machine import slug
from ..records.results import Cost, owner_of
from ..records.schedule import GUESS, GUESSED_BOOT, GUESSED_TEST, PlannedTest, Schedule, Timing
from . import collection
from .collector import Collector
from .messages import WorkerInput

LIVE = "the server's first requests"


class Planner:
    """Estimates the selected tests of each preset."""

    def __init__(self, orders: WorkerInput, collector: Collector) -> None:
        self._orders, self._collector = orders, collector
        self._baselines: dict[str, Baseline | None] = {}
        self.live_costs: dict[str, Cost | None] = {}  # of a usual test, by preset, once its server was asked

    def _baseline(self, name: str) -> Baseline | None:
        """This machine's, as far as that can be told before a boot."""
        if name not in self._baselines:
            recorded, label = self._orders.baselines_of(name), self._orders.machine_label
            found = recorded.get(slug(label)) if label else next(iter(recorded.values()), None)
            if len(recorded) > 1 and not label:
                with suppress(VllmbenchError):
                    found = of_machine(recorded, likely_machine(self._collector.presets[name], None))
            self._baselines[name] = found
        return self._baselines[name]

    def _timings(self, name: str) -> list[Timing]:
        """Gives all that has timed this preset or one like it, best first."""
        timings = []
        if named := self._orders.named_timings.get(name):
            timings.append(named)
        if baseline := self._baseline(name):
            timings.append(Timing("the baseline", baseline.costs, baseline.boot_seconds))
        return timings + self._orders.other_timings.get(name, [])

    def planned(self, item: pytest.Item) -> PlannedTest:
        name = collection.preset_of(item) or ""
        key = self._collector.key(item)
        quality = item.get_closest_marker("vllm_quality") is not None
        for timing in self._timings(name):
            if key in timing.costs:
                return PlannedTest(key, timing.costs[key], timing.source, quality)
        if seconds := collection.soak_seconds(item):
            return PlannedTest(key, Cost(seconds), "its stated length", quality)
        if live := self.live_costs.get(name):
            return PlannedTest(key, live, LIVE, quality)
        return PlannedTest(key, GUESSED_TEST, GUESS, quality)

    def is_timed(self, item: pytest.Item) -> bool:
        return self.planned(item).source not in (LIVE, GUESS)

    def kinds(self, item: pytest.Item) -> list[str]:
        """Gives the kinds of measurement that the baseline has of a test."""
        baseline = self._baseline(collection.preset_of(item) or "")
        entries = baseline.entries if baseline else {}
        return [entry.kind for key, entry in entries.items() if owner_of(key) == self._collector.key(item)]

    def tests_of(self, name: str, items: Sequence[pytest.Item]) -> list[pytest.Item]:
        return [
            item
            for item in items
            if collection.preset_of(item) == name and not item.get_closest_marker("skip")
        ]

    def schedule(self, name: str, items: Sequence[pytest.Item]) -> Schedule:
        own = self.tests_of(name, items)
        tests = [self.planned(item) for item in own]
        baseline = self._baseline(name)
        boots = baseline.boots if baseline else 0
        if self._collector.presets[name].launch.url:
            return Schedule(tests, 0.0, "", boots)
        servers = len({self._collector.variant(item).label for item in own})
        for timing in self._timings(name):
            if timing.boot_seconds:
                return Schedule(tests, servers * timing.boot_seconds, timing.source, boots)
        return Schedule(tests, servers * GUESSED_BOOT, GUESS, boots)
