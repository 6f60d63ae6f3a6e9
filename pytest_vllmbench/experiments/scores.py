"""One number for each boot of an experiment."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import exp, hypot, sqrt
from statistics import fmean

from ..presets.schema import Gate
from ..records.catalog import kind_of
from ..records.results import Measurement, PresetResult, Summary
from ..stats import sample
from ..stats.noise import assumed_drift

DEFAULT_GATE = Gate()


@dataclass(frozen=True)
class Scores:
    """One metric for each boot: its mean log cost over the tests that all the boots share."""

    metric: str
    lower_is_better: bool
    costs: list[float]
    deviation: float  # to expect of one boot, where no baseline shows it
    sampling: float  # the variance of a difference that comes from a sample of items
    synthetic: bool
    by_boot: list[list[Measurement]]  # those that the costs are of

    @property
    def keys(self) -> list[str]:
        return [measurement.key for measurement in self.by_boot[0]]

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
    costs = [fmean(sample.costs([summary.value for summary in boot], lower)) for boot in summaries]
    every = [summary for boot in summaries for summary in boot]
    jitter = fmean(sample.jitter(sample.costs(summary.rounds, lower)) for summary in every)
    # A percentile's error is new on each boot, and so is in the spread between boots already.
    own = [(s.error / s.value) ** 2 for s in every if metric in chosen[0].metrics]
    return Scores(
        metric,
        lower,
        costs,
        deviation=hypot(
            assumed_drift(kind_of(metric), gate.drift, jitter), jitter / sqrt(len(every[0].rounds))
        ),
        sampling=2 * fmean(own or [0.0]) / len(chosen),
        synthetic=synthetic,
        by_boot=[[found[measurement.key][0] for measurement in chosen] for found in usable],
    )
