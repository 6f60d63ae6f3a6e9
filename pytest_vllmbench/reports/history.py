"""Metrics over many runs: the run at which one shifted, and slides too slow for any one run to show."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import expm1, log, sqrt
from statistics import linear_regression, median

from ..records.catalog import lower_is_better
from ..records.identity import Identity, configured, identity_changes
from ..records.results import HistoryEntry
from ..records.verdicts import Verdict
from ..stats import sample
from .tables import number, percent, short

LEAST_RUNS = 8
WINDOW = 60
SMALLEST_SLIDE = log(1.05)
CERTAINTY = 3.5  # deviations of Mann-Kendall's statistic; many series are searched at once
SMALLEST_SHIFT = log(1.03)
SHIFT_CERTAINTY = 6.0  # in standard errors, since every place in every series is tried
MEDIAN_ERROR = 1.9  # of one run, per mean deviation of all but the worst ninth
DAYS_IN_USE = 3  # a --set that comes on so many days is part of a routine
RUNS_AT_A_LEVEL = 3  # fewer may be bad boots


def _step(costs: Sequence[float]) -> tuple[int, float] | None:
    """Where two levels explain the costs far better than one or a slope does, and the step between them."""

    def misfits(at: int) -> list[float]:
        """From medians, so that one bad boot does not pull the place to itself."""
        sides = ((side, median(side)) for side in (costs[:at], costs[at:]))
        return sorted(abs(cost - level) for side, level in sides for cost in side)

    at = min(range(RUNS_AT_A_LEVEL, len(costs) - RUNS_AT_A_LEVEL + 1), key=lambda at: sum(misfits(at)))
    step, usual = median(costs[at:]) - median(costs[:at]), misfits(at)[: len(costs) - len(costs) // 9]
    error = MEDIAN_ERROR * sum(usual) / (len(usual) - 2) * sqrt(1 / at + 1 / (len(costs) - at))
    slope, start = linear_regression(range(len(costs)), costs)
    from_a_slope = sum(abs(cost - start - slope * run) for run, cost in enumerate(costs))
    is_clear = abs(step) > max(SMALLEST_SHIFT, SHIFT_CERTAINTY * error) and sum(misfits(at)) < from_a_slope
    return (at, step) if is_clear else None


@dataclass
class Series:
    """One metric of one test, over the runs."""

    preset: str
    machine: str
    key: str
    metric: str
    lower_is_better: bool
    runs: list[str] = field(default_factory=list)
    times: list[str] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    changes: dict[int, list[str]] = field(default_factory=dict)  # by position: how the setup changed there
    _identity: dict[str, str] = field(
        default_factory=dict
    )  # of its last point, which may not be the last run

    def add(self, entry: HistoryEntry, value: float, identity: dict[str, str]) -> None:
        if self._identity and identity and identity is not self._identity and identity != self._identity:
            self.changes[len(self.values)] = identity_changes(self._identity, identity)
        self._identity = identity or self._identity
        stated = entry.directions.get(self.metric) or entry.own.get(self.metric)
        self.lower_is_better = lower_is_better(self.metric, stated)
        self.runs.append(entry.run)
        self.times.append(entry.time)
        self.values.append(value)

    def shift(self) -> str | None:
        values = self.values[-WINDOW:]
        if len(values) < LEAST_RUNS or min(values) <= 0 or not (found := _step(sample.costs(values, True))):
            return None
        at = len(self.values) - len(values) + found[0]
        cause = (
            "; ".join(self.changes.get(at, ()))
            or "nothing in the setup changed there, so the machine may have moved"
        )
        return f"{self.preset} {self.key} {self.metric} moved by {expm1(found[1]):+.1%} at run {self.runs[at]}; {cause}"

    def slide(self) -> str | None:
        costs = sample.costs(self.values[-WINDOW:], self.lower_is_better)
        if (count := len(costs)) < LEAST_RUNS or min(self.values[-WINDOW:]) <= 0:
            return None
        pairs = [(j - i, costs[j] - costs[i]) for i in range(count) for j in range(i + 1, count)]
        trend = sum((step > 0) - (step < 0) for _, step in pairs) / sqrt(
            count * (count - 1) * (2 * count + 5) / 18
        )
        loss = median(step / apart for apart, step in pairs) * (count - 1)
        if trend < min(CERTAINTY, 0.4 * count) or loss < SMALLEST_SLIDE:
            return None
        worst = max(later - earlier for earlier, later in pairwise(costs))
        sign = 1 if self.lower_is_better else -1
        return (
            f"{self.preset} {self.key} {self.metric} slid by {expm1(sign * loss):+.1%} over {count} runs; "
            f"the largest single step was {expm1(sign * worst):+.1%}"
        )


def without_trials(entries: Sequence[HistoryEntry], keep: str = "") -> list[HistoryEntry]:
    """Settings that only an experiment or a passing --set tried are no step in a preset's history."""
    usual = [entry for entry in entries if not entry.is_trial and not entry.overridden]
    days = Counter(settings for settings, _ in {(e.settings, e.time[:10]) for e in entries if e.overridden})
    in_use = {entry.settings for entry in usual} | {
        found for found, count in days.items() if count >= DAYS_IN_USE
    }
    gated, plain = (
        {entry.preset for entry in usual},
        {entry.preset for entry in entries if not entry.overridden},
    )
    return [
        entry
        for entry in entries
        if entry.settings in in_use
        or entry.run == keep
        or entry.preset not in (plain if entry.overridden else gated)
    ]


def series_of(
    entries: Sequence[HistoryEntry], metrics: Iterable[str] | None, own: bool = False
) -> list[Series]:
    """Only the newest workload of each test: figures of an older one do not compare with it."""
    wanted = None if metrics is None else set(metrics)
    found: dict[tuple[str, str, str, str], tuple[str, Series]] = {}
    last: dict[str, str] = {}
    for entry in entries:
        identity = configured(entry.identity)
        last = last if identity == last else identity  # one object for equal ones is quick to compare
        for key, values in entry.metrics.items():
            workload = entry.workloads.get(key, "")
            for metric in (
                name
                for name in values
                if wanted is None
                or name in wanted
                or (own and name in entry.own)
                or entry.verdict is Verdict.IMPORTED
            ):
                place = (entry.preset, entry.machine, key, metric)
                if place not in found or found[place][0] != workload:
                    found[place] = workload, Series(*place, lower_is_better(metric))
                found[place][1].add(entry, values[metric], last)
    return [series for _, series in found.values()]


def sparkline(values: list[float]) -> str:
    low, span = min(values), max(values) - min(values)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * (value - low) / span) if span else 3] for value in values)


def run_rows(entries: Sequence[HistoryEntry], series: Sequence[Series], last: int) -> list[list[str]]:
    """Each run with its preset's main number, against the last run of the trend that has that number."""
    ranked = sorted(series, key=lambda one: (one.metric == "decode_tps", len(one.values)))
    main = {(one.preset, one.machine): (one, set(one.runs)) for one in ranked}
    previous: dict[tuple[str, str], tuple[float, Identity]] = {}
    rows = [["run", "preset", "machine", "verdict", "number", "change", "setup"]]
    for at, entry in enumerate(entries):
        where, cells = (entry.preset, entry.machine), ["", "", ""]
        one, in_trend = main.get(where, (None, set()))
        if one and (value := entry.metrics.get(one.key, {}).get(one.metric)) is not None:
            before, setup = previous.get(where, (0.0, entry.identity))
            if entry.run in in_trend:
                previous[where] = value, entry.identity
            if at >= len(entries) - last:
                changes = "; ".join(identity_changes(configured(setup), configured(entry.identity)))
                cells = [
                    f"{short(one.key)} {one.metric} {number(value)}",
                    percent(value / before - 1) if before > 0 else "",
                    changes[:120] + ("" if entry.run in in_trend else " (not in the trend)"),
                ]
        rows.append([entry.run, entry.preset, entry.machine, entry.verdict, *map(str.strip, cells)])
    return [rows[0], *rows[1:][-last:]]


def trend_rows(series: Sequence[Series], last: int) -> list[list[str]]:
    rows = [["preset", "test", "metric", "runs", "first", "last", "change", "better is", "trend"]]
    for one in series:
        first, newest = one.values[0], one.values[-1]
        figures = [
            str(len(one.values)),
            number(first),
            number(newest),
            percent(newest / first - 1) if first > 0 else "",
        ]
        better = "lower" if one.lower_is_better else "higher"
        rows.append([one.preset, short(one.key), one.metric, *figures, better, sparkline(one.values[-last:])])
    return rows
