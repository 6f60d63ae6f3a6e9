"""Trying many values of some keys: screen each, drop clear losers, and confirm the best on fresh boots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from math import expm1, log
from statistics import fmean

from ..errors import InputError
from ..presets.flags import as_text
from ..presets.schema import Preset
from ..presets.yamlfile import parse_yaml
from ..records.catalog import lower_is_better
from ..records.results import PresetResult
from .ab import Outcome, Question, run_ab
from .evidence import changed_outputs, fault, scores
from .trials import Arm, Lab

MOST_POINTS = 256
CLEAR = 3.0  # deviations behind the leader


def setting(key: str, value: str) -> str:
    """KEY=VALUE, where the key may be short: `vllm`, `image`, an ENV_NAME or a bare flag."""
    if key in ("vllm", "version"):
        return f"launch.requirements=[vllm=={value}]"
    if key.partition(".")[0] in Preset.model_fields:
        return f"{key}={value}"
    return f"{'launch' if key == 'image' else 'env' if key.isupper() else 'server'}.{key}={value}"


def axis(text: str) -> list[str]:
    """KEY=a,b,c as a setting for each value. A value may be a YAML map or list."""
    key, equals, values = text.partition("=")
    if not (key and equals and values):
        raise InputError(f"{text}: write it as KEY=a,b,c")
    structured = any(mark in values for mark in '{["')
    listed = (
        [as_text(value) for value in parse_yaml(f"[{values}]", text)] if structured else values.split(",")
    )
    return [setting(key, value.strip()) for value in dict.fromkeys(listed)]


def points_of(axes: Sequence[Sequence[str]], grid: bool) -> list[tuple[str, ...]]:
    points: list[tuple[str, ...]] = []
    for point in product(*axes) if grid else ((value,) for values in axes for value in values):
        points.append(point)
        if len(points) > MOST_POINTS:
            raise InputError(
                f"a sweep has at most {MOST_POINTS} points; use fewer values, or --one-at-a-time"
            )
    return points


@dataclass
class Point:
    arm: Arm
    label: str
    boots: list[PresetResult] = field(default_factory=list)
    outcome: Outcome | None = None  # set once it is out of the running
    cost: float | None = None
    value: float | None = None
    latency_ms: float | None = None
    on_front: bool = False


class Sweep:
    def __init__(self, lab: Lab, base: Arm, points: Sequence[tuple[str, ...]], question: Question) -> None:
        self._lab, self._question = lab, question
        preset = base.preset(lab.project)
        self._gate, self._noise = preset.gate, 0.0
        self.base = Point(base, "as it is")
        self.points = [self.base]
        for point in points:
            if base.plus(*point).preset(lab.project).settings == preset.settings:
                self.base.label = f"{' '.join(point)} (as it is)"
            else:
                self.points.append(Point(base.plus(*point), " ".join(point)))
        lab.planned = 2 * len(self.points) + question.max_boots

    def _running(self) -> list[Point]:
        return [point for point in self.points[1:] if point.outcome is None]

    def _boot(self, point: Point) -> None:
        point.boots.append(self._lab.boot(point.arm))
        broken = fault(point.boots[-1], [] if point is self.base else self.base.boots)
        if broken and point is self.base:
            raise InputError(f"{point.arm} fails as it is, so there is nothing to compare with: {broken[1]}")
        point.outcome = Outcome(*broken) if broken else None
        # Scored beside the base, so that both rest on the same tests.
        both, question = [self.base.boots[0], *point.boots], self._question
        if found := scores(both, question.metric, question.tests, self._gate.drift):
            point.cost, point.value = (
                fmean(found.costs[1:]) - found.costs[0],
                found.value(range(1, len(both))),
            )
            self._noise = max(self._noise, found.noise)
        elif point is self.base:
            raise InputError(f"no test gives a valid {question.metric}; check --metric and the suites")
        elif not broken:
            point.outcome = Outcome(
                "inconclusive", f"it has no valid {question.metric} on the base's workload"
            )
        if latency := scores(both, "ttft_ms", question.tests):
            point.latency_ms = latency.value(range(1, len(both)))

    def _settle(self, point: Point, reason: str) -> None:
        behind = (point.cost or 0) - (self.base.cost or 0)
        verdict = (
            "regression"
            if behind > max(CLEAR * self._noise, log(1 + self._question.margin))
            else "inconclusive"
        )
        change = expm1(behind if lower_is_better(self._question.metric) else -behind)
        numbers = {
            "a": self.base.value or 0,
            "b": point.value or 0,
            "change": change,
            "boots": len(point.boots),
        }
        point.outcome = Outcome(verdict, f"{reason}; {change:+.1%} against the base", numbers)

    def _drop_changed(self) -> None:
        for point in self._running() if self._gate.outputs == "fail" else ():
            if changed := changed_outputs(self.base.boots, point.boots):
                point.outcome = Outcome("diagnostic-only", changed)

    def _drop_losers(self) -> None:
        best = min(point.cost or 0 for point in [self.base, *self._running()])
        for point in self._running():
            if (point.cost or 0) - best > CLEAR * self._noise:
                self._settle(point, "dropped early as a clear loser")

    def run(self) -> Point | None:
        """The point that was put to the test against the base, if any was ahead of it."""
        # The base boots before and after the rest: two boots show which of its outputs are stable.
        for point in [*self.points, self.base]:
            self._boot(point)
        self._drop_changed()
        self._drop_losers()
        for point in reversed(self._running()) if len(self._running()) > 1 else ():
            self._boot(point)
        self._drop_changed()
        challenger = None
        for point in sorted(self._running(), key=lambda point: point.cost or 0):
            if challenger or (point.cost or 0) >= (self.base.cost or 0):
                self._settle(point, "not the best, so not confirmed")
                continue
            self._lab.planned = self._lab.boots + self._question.max_boots
            point.outcome = run_ab(self._lab, self.base.arm, point.arm, self._question)
            challenger = point if point.outcome.verdict in ("win", "no-win", "inconclusive") else None
        self._mark_front()
        return challenger

    def _mark_front(self) -> None:
        invalid = ("unstable", "fast-but-invalid", "diagnostic-only")
        valid = [p for p in self.points if not (p.outcome and p.outcome.verdict in invalid)]
        places = [
            (p, (p.cost, p.latency_ms)) for p in valid if p.cost is not None and p.latency_ms is not None
        ]
        for point, (cost, latency) in places:
            point.on_front = not any(
                c <= cost and t <= latency and (c, t) != (cost, latency) for _, (c, t) in places
            )
