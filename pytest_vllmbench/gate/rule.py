"""The regression rule, with no I/O. docs/gate.md explains it, and benchmarks/gate_sim.py tests it.

All sums are on log costs, so that higher is worse and a difference is a ratio.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import exp, log, sqrt
from statistics import NormalDist, fmean, median

from ..records.catalog import Kind
from ..records.verdicts import Verdict
from .abba import t_quantile

ALPHA = 0.002  # false alarms per run, shared among the gated metrics
RULED_OUT = log(1.10 / 1.03)  # a pass rules out a loss this far past the tolerance
RULED_OUT_OF_FIRST_TOKEN = log(1.20 / 1.03)
FIRST_TOKEN_DRIFT = 3  # times that of a rate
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
    drop = max(len(values) // 5, len(values) > 2)
    return fmean(sorted(values)[drop : len(values) - drop])


def typical(values: Sequence[float]) -> float:
    """A metric's one value: the centre that the rule compares."""
    if min(values) == max(values):
        return values[0]
    return exp(trimmed_mean(costs(values, True))) if min(values) > 0 else trimmed_mean(values)


def variance(values: Sequence[float]) -> float:
    """That of `statistics` is exact, and thirty times slower."""
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1) if len(values) > 1 else 0.0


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
        self.seen_drift = max(0.0, variance(centres) - from_rounds)


@dataclass(frozen=True)
class Seen:
    """The drift of one kind of metric from run to run, as a history shows it."""

    variance: float = 0.0
    runs: int = 0


def assumed_drift(kind: Kind, drift: float) -> float:
    """`drift` is that of a rate. On real GPUs the first token drifts several times as much, and acceptance far less."""
    if kind == "first token":
        return min(FIRST_TOKEN_DRIFT * drift, max(drift, FIRST_TOKEN_DRIFT / 100))
    return drift / 5 if kind == "acceptance" else drift


@dataclass(frozen=True)
class Noise:
    """What the gated metrics of one kind say together about the machine."""

    gated: int  # of all kinds
    assumed_drift: float
    common_drift: float
    pooled: bool = True  # else a metric's drift rests on its own few boots, and is itself unsure
    runs: int = 0  # of the history, behind `common_drift`
    ruled_out: float = RULED_OUT

    @classmethod
    def of(cls, kind: Kind, alike: Sequence[Recorded], gated: int, drift: float, history: Seen) -> "Noise":
        spread = median([metric.jitter for metric in alike] or [0.0])
        assumed = max(assumed_drift(kind, drift), DRIFT_PER_SPREAD * spread)
        common = max(history.variance, median([metric.seen_drift for metric in alike] or [0.0]))
        ruled_out = RULED_OUT_OF_FIRST_TOKEN if kind == "first token" else RULED_OUT
        return cls(max(1, gated), assumed**2, common, True, history.runs, ruled_out)

    def drift(self, metric: Recorded) -> float:
        """Variance between boots. The assumption can raise what was seen, and never lowers it."""
        seen, evidence = max(metric.seen_drift, self.common_drift), metric.boots - 1 + self.runs
        return max(seen, (PRIOR_BOOTS * self.assumed_drift + evidence * seen) / (PRIOR_BOOTS + evidence))


@dataclass(frozen=True)
class Assessment:
    """One metric of one boot against its baseline."""

    verdict: Verdict
    worse: float
    error: float
    detectable: float  # the loss that would fail 95% of runs like this one
    implausible: bool
    settled: bool


def _quantile(metric: Recorded, noise: Noise, error: float) -> float:
    """Student's t, with Satterthwaite's degrees of freedom, where the error comes from a few boots alone."""
    seen = metric.seen_drift * (1 + 1 / metric.boots)
    if noise.pooled or not seen or (freedom := (metric.boots - 1) * (error**2 / seen) ** 2) > 200:
        return _Z(1 - ALPHA / noise.gated)
    return t_quantile(ALPHA / noise.gated, round(freedom) + 1)


def assess(
    metric: Recorded,
    rounds: Sequence[float],
    noise: Noise,
    tolerance: float = 0.03,
    sampling: float = 0.0,
    excused: float = 0.0,
) -> Assessment:
    """`sampling` is the variance that comes from having only a sample of items or requests.

    So much of a loss is `excused`, since luck explains it or a gain elsewhere makes up for it.
    """
    within = TRIM_VARIANCE * _sd(metric.gaps + _gaps(rounds)) ** 2
    lasting, passing = (
        noise.drift(metric) * (1 + 1 / metric.boots) + within / metric.rounds,
        within / len(rounds),
    )
    worse, allowed = trimmed_mean(rounds) - metric.centre, log(1 + tolerance)
    error = sqrt(lasting + passing + sampling)
    quantile = _quantile(metric, noise, error)
    bar = max(allowed, quantile * error)
    implausible = -worse > max(IMPLAUSIBLE, bar + excused)

    def verdict(loss: float, timing: float) -> Verdict:
        whole = sqrt(timing + sampling)
        # A small sample rules out little, and no run can mend that. It raises doubt only beside a loss.
        doubt = _Z(0.95) * (whole if loss > allowed else sqrt(timing))
        if loss > max(allowed, quantile * whole):
            return Verdict.REGRESSION
        if implausible or loss > max(allowed, 2 * whole) or loss + doubt > allowed + noise.ruled_out:
            return Verdict.INCONCLUSIVE
        return Verdict.PASS

    loss = min(worse, max(0.0, worse - excused))
    found, reach = verdict(loss, lasting + passing), _Z(0.95) * sqrt(passing)
    settled = all(verdict(loss + side * reach, lasting) is found for side in (-1, 1))
    return Assessment(found, worse, error, bar + _Z(0.95) * error + excused, implausible, settled)
