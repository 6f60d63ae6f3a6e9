"""Trying many values of some keys: screen each, drop clear losers, and confirm the best on fresh boots.

Points are compared by the A/B's estimate, so the luck of a text condemns none. They are not held to the
gate's tolerance: a point is slower if an A/B's rule would call it so.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import log

from ..errors import InputError
from ..presets.flags import as_text, words_of
from ..presets.schema import Preset
from ..presets.yamlfile import parse_yaml
from ..records.results import PresetResult, Price
from ..records.verdicts import Verdict
from ..stats.thresholds import ODD_BOOT
from .ab import Duel, Goal, boot_control, run_ab
from .contrast import Contrast
from .control import Control
from .outcome import Outcome
from .project import Arm
from .scores import scores
from .trials import OutOfTime, Trials

MOST_POINTS = 256
TRIFLE = 1.1


def setting(key: str, value: str) -> str:
    """KEY=VALUE, where the key may be short: `vllm`, `image`, an ENV_NAME or a bare flag."""
    if key in ("vllm", "version"):
        return f"vllm={value}"
    if not key.isupper() and "_".join(words_of(key.partition(".")[0])) in (*Preset.model_fields, "confirm"):
        return f"{key}={value}"
    return f"{'launch' if key == 'image' else 'env' if key.isupper() else 'server'}.{key}={value}"


def settings(given: Sequence[str]) -> tuple[str, ...]:
    return tuple(setting(*text.split("=", 1)) if "=" in text else text for text in given)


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


def beats(one: tuple[float, float], other: tuple[float, float], margin: float) -> bool:
    """Each is a log cost, and what is traded for it. A trifle of the second excuses no clear loss in the first."""
    slack = TRIFLE if other[0] - one[0] > log(1 + margin) else 1.0
    return one != other and one[0] <= other[0] and one[1] <= slack * other[1]


@dataclass
class Point:
    """One combination of values, and how it has fared."""

    arm: Arm
    label: str
    boots: list[PresetResult] = field(default_factory=list)
    outcome: Outcome | None = None  # set once it is out of the running
    cost: float | None = None  # its loss against the base, without luck in the text
    value: float | None = None
    latency_ms: float | None = None
    price: Price | None = None
    on_front: bool = False


class Sweep:
    """Screens its points against the base, and gives the best one an A/B."""

    def __init__(self, trials: Trials, base: Arm, points: Sequence[tuple[str, ...]], goal: Goal) -> None:
        self._trials, self._goal = trials, goal
        preset = base.preset(trials.project)
        self._preset = preset
        self.lower_is_better = False
        self.base = Point(base, "as it is")
        self.points = [self.base]
        for point in points:
            if base.plus(*point).preset(trials.project).settings == preset.settings:
                self.base.label = f"{' '.join(point)} (as it is)"
            else:
                self.points.append(Point(base.plus(*point), " ".join(point)))
        trials.planned = 2 * len(self.points) + goal.max_boots

    def _running(self) -> list[Point]:
        return [point for point in self.points[1:] if point.outcome is None]

    def _settled(self, point: Point) -> set[str]:
        if not point.boots:
            return set()
        preset = point.arm.preset(self._trials.project)
        return Control(self.base.boots, self._preset).settled(point.boots[0], preset, self._goal.metric)

    def _contrast(self, control: Point, point: Point) -> Contrast | None:
        goal = self._goal
        return Contrast.of_arms(control.boots, point.boots, goal.metric, goal.tests, self._preset.gate)

    def _boot_base(self) -> None:
        base, goal = self.base, self._goal
        duel = Duel(goal, self._preset, self._preset)
        base.boots.append(boot_control(self._trials, base.arm, duel))
        if why := duel.fault_of_control(base.boots[-1]):
            raise InputError(f"{base.arm} fails as it is, so there is nothing to compare with: {why}")
        found = scores(base.boots, goal.metric, goal.tests, self._preset.gate)
        if found is None:
            raise InputError(f"no test gives a valid {goal.metric}; check --metric and the suites")
        self.lower_is_better = found.lower_is_better
        base.cost = 0.0
        base.value = found.value(range(len(base.boots)))
        self._note_latency(base)

    def _boot(self, point: Point) -> None:
        control = Control(self.base.boots, self._preset)
        point.boots.append(
            self._trials.boot(point.arm, control=self.base.boots[0], settled=self._settled(point))
        )
        point.outcome = control.fault(point.boots[-1], point.arm.preset(self._trials.project))
        point.price = control.price(point.boots, self._preset)
        self._score(point)
        self._note_latency(point)

    def _score(self, point: Point) -> None:
        if contrast := self._contrast(self.base, point):
            point.cost = contrast.effect.firm.loss
            point.value = contrast.numbers["b"]
        elif point.outcome is None:
            reason = f"it has no valid {self._goal.metric} on the base's workload"
            point.outcome = Outcome(Verdict.INCONCLUSIVE, reason)

    def _note_latency(self, point: Point) -> None:
        both = [self.base.boots[0], *point.boots]  # so that each point's rests on the same tests
        if latency := scores(both, "ttft_ms", self._goal.tests):
            point.latency_ms = latency.value(range(1, len(both)))

    def _is_slower(self, point: Point, than: Point) -> bool:
        contrast = self._contrast(than, point)
        return bool(contrast and contrast.verdict(self._goal.margin) is Verdict.REGRESSION)

    def _may_be_a_bad_boot(self, point: Point) -> bool:
        return len(point.boots) == 1 and (point.cost or 0) <= ODD_BOOT

    def _retry_slow_points(self) -> None:
        """Boots again what one boot would log as a dead end, and forgets that boot if it was a bad one."""
        for point in self._running():
            if not (self._may_be_a_bad_boot(point) and self._is_slower(point, self.base)):
                continue
            self._boot(point)
            first, second = (replace(point, boots=[boot]) for boot in point.boots)
            if point.outcome is None and self._is_slower(first, second):
                point.boots = second.boots
                self._score(point)

    def _settle(self, point: Point, reason: str) -> None:
        """Ends a point that gets no A/B. Its few boots can show a loss, and never a win."""
        is_slower = self._is_slower(point, self.base) and not self._may_be_a_bad_boot(point)
        verdict = Verdict.REGRESSION if is_slower else Verdict.INCONCLUSIVE
        point.outcome = Outcome(verdict, reason, {"boots": len(point.boots)})
        if contrast := self._contrast(self.base, point):
            point.outcome.reason += f"; {contrast}"
            point.outcome.numbers |= contrast.numbers

    def _drop_changed(self) -> None:
        control = Control(self.base.boots, self._preset)
        for point in self._running():
            changed = control.changed_outputs(point.boots, point.arm.preset(self._trials.project))
            point.outcome = changed if changed and changed.verdict is Verdict.DIAGNOSTIC_ONLY else None

    def _drop_losers(self) -> None:
        best = min([self.base, *self._running()], key=lambda point: point.cost or 0)
        for point in self._running():
            if point is not best and self._is_slower(point, best):
                self._settle(point, "dropped early as a clear loser")

    def run(self) -> Point | None:
        """The point that was put to the test against the base, if any was ahead of it."""
        try:
            challenger = self._search()
        except OutOfTime as why:
            if not self.base.boots:
                raise
            for point in self._running():
                if point.boots:
                    self._settle(point, f"not confirmed: {why}")
                else:
                    point.outcome = Outcome(Verdict.INCONCLUSIVE, f"not tried: {why}")
            doubtful = [p for p in self.points if p.outcome and p.outcome.verdict is Verdict.INCONCLUSIVE]
            challenger = min(doubtful, key=lambda point: point.cost or 0, default=None)
        self._mark_front()
        return challenger

    def _search(self) -> Point | None:
        # The base boots before and after the rest: two boots show which of its outputs are stable.
        self._boot_base()
        for point in self.points[1:]:
            self._boot(point)
        self._boot_base()
        for point in self._running():
            self._score(point)
        self._drop_changed()
        self._retry_slow_points()
        self._drop_losers()
        for point in reversed(self._running()) if len(self._running()) > 1 else ():
            self._boot(point)
        self._drop_changed()
        challenger = None
        for point in sorted(self._running(), key=lambda point: point.cost or 0):
            if challenger or (point.cost or 0) >= (self.base.cost or 0):
                self._settle(point, "not the best, so not confirmed")
                continue
            self._trials.planned = self._trials.boots + self._goal.max_boots
            point.outcome = run_ab(self._trials, self.base.arm, point.arm, self._goal, self._settled(point))
            challenger = (
                point
                if point.outcome.verdict in (Verdict.WIN, Verdict.NO_WIN, Verdict.INCONCLUSIVE)
                else None
            )
        return challenger

    @property
    def traded_for(self) -> str:
        """What the front holds speed against."""
        return "KL" if any(point.price for point in self.points) else "ttft_ms"

    def _mark_front(self) -> None:
        """A point whose text changed cannot win, and still shows what its speed would cost."""
        priced = self.traded_for == "KL"
        out = (Verdict.UNSTABLE, Verdict.FAST_BUT_INVALID, *(() if priced else [Verdict.DIAGNOSTIC_ONLY]))
        itself = Control(self.base.boots[:1], self._preset).price(self.base.boots[1:], self._preset)
        self.base.price, places = itself, []
        for point in (p for p in self.points if not (p.outcome and p.outcome.verdict in out)):
            # A price within the base's own noise is none.
            kl = max(point.price.kl, 2 * itself.kl if itself else 0) if point.price else None
            other = kl if priced else point.latency_ms
            if point.cost is not None and other is not None:
                places.append((point, (point.cost, other)))
        for point, place in places:
            point.on_front = not any(beats(other, place, self._goal.margin) for _, other in places)
