"""What each test is expected to take: as in an earlier run or the baseline, or by a guess from its code, which is not run."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import pytest
from msgspec import structs

from ..errors import VllmbenchError
from ..gate.baseline import Baseline, of_machine
from ..gate.pacing import Pace
from ..host.allocation import likely_machine
from ..host.machine import slug
from ..presets.schema import Preset
from ..records.results import Cost
from ..records.schedule import Cell, Schedule
from ..workloads.estimates import Speeds, guess
from . import collection
from .collector import Collector
from .messages import WorkerInput

_BRIEF = ("decode", "cover", "acceptance")


@dataclass(frozen=True)
class Call:
    """One call of the bench in a test's code."""

    name: str
    args: list[Any]
    keywords: dict[str, Any]


@cache
def calls_in(item: pytest.Item) -> list[Call]:
    """An argument is known if it is a literal or a parameter of the test. Any other stands as a text."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})

    def value(node: ast.expr) -> Any:
        with suppress(ValueError, TypeError):
            return ast.literal_eval(node)
        return parameters.get(getattr(node, "id", None), "unknown")

    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(item.function)))  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError, AttributeError):
        return []
    calls = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Name("vllm_bench"), name), args, keywords):
                calls.append(
                    Call(name, list(map(value, args)), {k.arg: value(k.value) for k in keywords if k.arg})
                )
    return calls


def _guess(call: Call, preset: Preset, speeds: Speeds) -> Cost | None:
    brief = call.name in _BRIEF

    def rounds(seconds: float) -> tuple[float, float]:
        stated = call.keywords.get("rounds")
        pace = Pace(preset, True, stated if isinstance(stated, int) else None, brief)
        least = pace.least(seconds)
        return least + (0 if brief else preset.workload.warmup), max(0, pace.when_recording(seconds) - least)

    return guess(preset, call.name, call.args, call.keywords, speeds, rounds)


class Planner:
    """Estimates the selected tests of each preset."""

    def __init__(self, orders: WorkerInput, collector: Collector) -> None:
        self._orders, self._collector = orders, collector
        self._baselines: dict[str, Baseline | None] = {}
        self.speeds: dict[str, Speeds] = {}  # by preset, once its server has shown them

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

    def cell(self, item: pytest.Item) -> Cell:
        name, key = collection.preset_of(item) or "", self._collector.key(item)
        baseline, quality = self._baseline(name), item.get_closest_marker("vllm_quality") is not None
        for taken in (self._orders.costs.get(name, {}), baseline.costs if baseline else {}):
            if key in taken:
                return Cell(key, taken[key], False, quality)
        preset, speeds = self._collector.variant(item).preset, self.speeds.get(name, Speeds())
        costs = [_guess(call, preset, speeds) for call in calls_in(item)]
        known = [structs.astuple(cost) for cost in costs if cost]
        return Cell(
            key,
            Cost(*map(sum, zip(*known, strict=True))) if costs and None not in costs else None,
            True,
            quality,
        )

    def tests_of(self, name: str, items: Sequence[pytest.Item]) -> list[pytest.Item]:
        return [
            item
            for item in items
            if collection.preset_of(item) == name and not item.get_closest_marker("skip")
        ]

    def schedule(self, name: str, items: Sequence[pytest.Item]) -> Schedule:
        own, baseline = self.tests_of(name, items), self._baseline(name)
        cells, boots = [self.cell(item) for item in own], baseline.boots if baseline else 0
        if self._collector.presets[name].launch.url:
            return Schedule(cells, 0.0, False, boots)
        recorded, servers = (
            baseline.boot_seconds if baseline else 0.0,
            {self._collector.variant(item).label for item in own},
        )
        return Schedule(cells, len(servers) * (recorded or Speeds().boot), not recorded, boots)
