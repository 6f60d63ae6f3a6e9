"""Metrics over many runs, and slides too slow for any one run to show."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import expm1, log, sqrt
from statistics import median

from ..gate import rule
from ..records.catalog import lower_is_better
from ..records.results import HistoryEntry, configured, identity_changes
from ..records.verdicts import Verdict

LEAST_RUNS = 8
WINDOW = 60
SMALLEST_SLIDE = log(1.05)
CERTAINTY = 3.5  # deviations of Mann-Kendall's statistic; many series are searched at once


@dataclass
class Series:
    """One metric of one test, over the runs."""

    preset: str
    machine: str
    key: str
    metric: str
    lower_is_better: bool
    times: list[str] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    changes: dict[int, list[str]] = field(default_factory=dict)  # by position: how the setup changed there

    def slide(self) -> str | None:
        costs = rule.costs(self.values[-WINDOW:], self.lower_is_better)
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


def _without_trial_arms(entries: Sequence[HistoryEntry]) -> list[HistoryEntry]:
    """Settings that only an experiment tried are no step in a preset's history."""
    in_use = {entry.settings for entry in entries if entry.verdict is not Verdict.MEASURED}
    presets = {entry.preset for entry in entries if entry.verdict is not Verdict.MEASURED}
    return [entry for entry in entries if entry.settings in in_use or entry.preset not in presets]


def series_of(
    entries: Sequence[HistoryEntry], metrics: Iterable[str] | None, own: bool = False
) -> list[Series]:
    """Only the newest workload of each test: figures of an older one do not compare with it."""
    wanted = None if metrics is None else set(metrics)
    found: dict[tuple[str, str, str, str], tuple[str, Series]] = {}
    identities: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for entry in _without_trial_arms(entries):
        where, identity = (entry.preset, entry.machine), configured(entry.identity)
        changes = (
            identity_changes(identities[where], identity)
            if identities[where] and identity != identities[where]
            else []
        )
        identities[where] = identity or identities[where]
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
                place = (*where, key, metric)
                lower = entry.own[metric] == "lower" if metric in entry.own else lower_is_better(metric)
                if place not in found or found[place][0] != workload:
                    found[place] = workload, Series(*place, lower)
                series = found[place][1]
                if changes and series.values:
                    series.changes[len(series.values)] = changes
                series.times.append(entry.time)
                series.values.append(values[metric])
    return [series for _, series in found.values()]


def sparkline(values: list[float]) -> str:
    low, span = min(values), max(values) - min(values)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * (value - low) / span) if span else 3] for value in values)
