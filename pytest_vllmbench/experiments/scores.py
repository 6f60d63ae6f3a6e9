"""One number for each boot of an experiment."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import exp, sqrt
from statistics import fmean

from ..gate import rule
from ..presets.schema import Gate
from ..records.catalog import kind_of
from ..records.results import Measurement, PresetResult, Summary

DEFAULT_GATE = Gate()


@dataclass(frozen=True)
class Scores:
    """One metric for each boot: its mean log cost over the tests that all the boots share."""

    metric: str
    lower_is_better: bool
    costs: list[float]
    noise: float  # the deviation to expect between two boots of one setup
    sampling: float  # the variance of a difference that comes from a sample of items
    synthetic: bool
    keys: list[str]

    def value(self, boots: Sequence[int]) -> float:
        cost = fmean(self.costs[boot] for boot in boots)
        return exp(cost if self.lower_is_better else -cost)


def _usable(boot: PresetResult, metric: str, tests: str) -> dict[str, tuple[Measurement, Summary]]:
    found = ((m, m.summary(metric)) for m in boot.measurements() if tests in m.key and not m.void)
    return {m.key: (m, summary) for m, summary in found if summary and summary.value > 0}


def scores(
    boots: Sequence[PresetResult],
    metric: str,
    tests: str = "",
    gate: Gate = DEFAULT_GATE,
    synthetic: bool | None = None,
    keys: Collection[str] | None = None,
) -> Scores | None:
    """Real prompts are used where there are any, unless `synthetic` says which kind to use."""
    usable = [_usable(boot, metric, tests) for boot in boots]
    shared = [
        m
        for key, (m, _) in usable[0].items()
        if (keys is None or key in keys)
        and all(key in u and u[key][0].workload == m.workload for u in usable)
    ]
    if synthetic is None:
        synthetic = all(measurement.synthetic for measurement in shared)
    if not (chosen := [measurement for measurement in shared if measurement.synthetic == synthetic]):
        return None
    stated = gate.directions.get(metric)
    lower = stated == "lower" if stated else chosen[0].lower_is_better(metric)
    summaries = [[found[measurement.key][1] for measurement in chosen] for found in usable]
    costs = [fmean(rule.costs([summary.value for summary in boot], lower)) for boot in summaries]
    every = [summary for boot in summaries for summary in boot]
    jitter = fmean(rule.jitter(rule.costs(summary.rounds, lower)) for summary in every)
    # A percentile's error is new on each boot, and so is in the spread between boots already.
    own = [(s.error / s.value) ** 2 for s in every if metric in chosen[0].metrics]
    sampling, within = 2 * fmean(own or [0.0]) / len(chosen), jitter**2 / len(every[0].rounds)
    noise = sqrt(
        2
        * (max(rule.assumed_drift(kind_of(metric), gate.drift), rule.DRIFT_PER_SPREAD * jitter) ** 2 + within)
        + sampling
    )
    return Scores(
        metric, lower, costs, noise, sampling, synthetic, [measurement.key for measurement in chosen]
    )
