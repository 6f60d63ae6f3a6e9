"""The regression rule, with no I/O. docs/gate.md explains it, and benchmarks/gate_sim.py tests it.

All sums are on log costs, so that higher is worse and a difference is a ratio.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import exp, log, sqrt
from statistics import NormalDist, fmean, median, variance

from ..records.verdicts import Verdict
from .abba import t_quantile

ALPHA = 0.002  # false alarms per run, shared among the gated metrics
RULED_OUT = log(1.10 / 1.03)  # a pass rules out a loss this far past the tolerance
IMPLAUSIBLE = log(2)
DRIFT_PER_SPREAD = 0.4  # a jittery machine is taken to drift more
PRIOR_BOOTS = 3  # what the assumed drift weighs against the drift seen
TRIM_VARIANCE = 1.15  # of a trimmed mean, against a plain one
GAP_TO_SD = 1.048
MOST_PAIRED = 40  # pairs grow with the square of the rounds
_Z = NormalDist().inv_cdf


def costs(values: Sequence[float], lower_is_better: bool) -> list[float]:
    sign = 1 if lower_is_better else -1
    return [sign * log(max(value, 1e-9)) for value in values]


def trimmed_mean(values: Sequence[float]) -> float:
    drop = len(values) // 5
    return fmean(sorted(values)[drop : len(values) - drop])


def typical(values: Sequence[float]) -> float:
    """A metric's one value: the centre that the rule compares."""
    if min(values) == max(values):
        return values[0]
    return exp(trimmed_mean(costs(values, True))) if min(values) > 0 else trimmed_mean(values)


def _gaps(rounds: Sequence[float]) -> list[float]:
    return [abs(a - b) for a, b in combinations(rounds[:MOST_PAIRED], 2)]


def _sd(gaps: Sequence[float]) -> float:
    return GAP_TO_SD * median(gaps) if gaps else 0.0


def jitter(rounds: Sequence[float]) -> float:
    """Deviation between rounds, from their median gap: one stalled round barely moves it."""
    return _sd(_gaps(rounds))


class Recorded:
    """One metric of a baseline: the log costs of each boot's rounds."""

    def __init__(self, boots: Sequence[Sequence[float]]) -> None:
        centres = [trimmed_mean(boot) for boot in boots]
        self.boots, self.rounds = len(boots), sum(map(len, boots))
        self.centre = fmean(centres)
        self.gaps = sorted(gap for boot in boots for gap in _gaps(boot))
        self.jitter = _sd(self.gaps)
        from_rounds = TRIM_VARIANCE * self.jitter**2 * self.boots / self.rounds
        self.seen_drift = max(0.0, variance(centres) - from_rounds) if self.boots > 1 else 0.0


@dataclass(frozen=True)
class Noise:
    """What a baseline's gated metrics say together about the machine."""

    gated: int
    assumed_drift: float
    common_drift: float
    pooled: bool = True  # else a metric's drift rests on its own few boots, and is itself unsure

    @classmethod
    def of(cls, gated: Sequence[Recorded], least_drift: float = 0.01) -> "Noise":
        if not gated:
            return cls(1, least_drift**2, 0.0)
        assumed = max(least_drift, DRIFT_PER_SPREAD * median(metric.jitter for metric in gated))
        return cls(len(gated), assumed**2, median(metric.seen_drift for metric in gated))

    def drift(self, metric: Recorded) -> float:
        """Variance between boots. The assumption can raise what was seen, and never lowers it."""
        seen, evidence = max(metric.seen_drift, self.common_drift), metric.boots - 1
        return max(seen, (PRIOR_BOOTS * self.assumed_drift + evidence * seen) / (PRIOR_BOOTS + evidence))


@dataclass(frozen=True)
class Assessment:
    """One metric of one boot against its baseline."""

    verdict: Verdict
    worse: float
    error: float
    detectable: float  # the loss that would fail 95% of runs like this one
    implausible: bool


def _quantile(metric: Recorded, noise: Noise, error: float) -> float:
    """Student's t, with Satterthwaite's degrees of freedom, where the error comes from a few boots alone."""
    seen = metric.seen_drift * (1 + 1 / metric.boots)
    if noise.pooled or not seen or (freedom := (metric.boots - 1) * (error**2 / seen) ** 2) > 200:
        return _Z(1 - ALPHA / noise.gated)
    return t_quantile(ALPHA / noise.gated, round(freedom) + 1)


def assess(
    metric: Recorded, rounds: Sequence[float], noise: Noise, tolerance: float = 0.03, sampling: float = 0.0
) -> Assessment:
    """`sampling` is the variance that comes from having only a sample of items or requests."""
    within = TRIM_VARIANCE * _sd(metric.gaps + _gaps(rounds)) ** 2
    timing = noise.drift(metric) * (1 + 1 / metric.boots) + within * (1 / len(rounds) + 1 / metric.rounds)
    error = sqrt(timing + sampling)
    worse, allowed = trimmed_mean(rounds) - metric.centre, log(1 + tolerance)
    bar, margin = max(allowed, _quantile(metric, noise, error) * error), _Z(0.95) * error
    implausible = -worse > max(IMPLAUSIBLE, bar)
    # A small sample rules out little, and no run can mend that. It raises doubt only beside a loss.
    doubt = margin if worse > allowed else _Z(0.95) * sqrt(timing)
    if worse > bar:
        verdict = Verdict.REGRESSION
    elif implausible or worse > max(allowed, 2 * error) or worse + doubt > allowed + RULED_OUT:
        verdict = Verdict.INCONCLUSIVE
    else:
        verdict = Verdict.PASS
    return Assessment(verdict, worse, error, bar + margin, implausible)
