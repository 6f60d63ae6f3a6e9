"""What was measured of one metric: the rounds of each boot."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, combinations
from math import exp, log, sqrt
from statistics import fmean, median

TRIM_VARIANCE = 1.15  # of a trimmed mean, against a plain one
GAP_TO_SD = 1.048
MOST_PAIRED = 40  # pairs grow with the square of the rounds


def costs(values: Sequence[float], lower_is_better: bool) -> list[float]:
    sign = 1 if lower_is_better else -1
    return [sign * log(value if value > 0 else 1e-9) for value in values]


def trimmed_mean(values: Sequence[float]) -> float:
    drop = max(len(values) // 5, len(values) > 2)
    kept = sorted(values)[drop : len(values) - drop]
    return sum(kept) / len(kept)


def typical(values: Sequence[float]) -> float:
    """Gives a metric's one value: the centre that the rule compares."""
    if min(values) == max(values):
        return values[0]
    return exp(trimmed_mean(costs(values, True))) if min(values) > 0 else trimmed_mean(values)


def variance(values: Sequence[float]) -> float:
    """Gives the sample variance. That of `statistics` is exact, and thirty times slower."""
    mean = fmean(values)
    return sum([(value - mean) ** 2 for value in values]) / max(1, len(values) - 1)


def _gaps(rounds: Sequence[float]) -> list[float]:
    return [abs(a - b) for a, b in combinations(rounds[:MOST_PAIRED], 2)]


def deviation_of(gaps: Sequence[float]) -> float:
    """Estimates a deviation from the median gap between values, which one stray value barely moves."""
    return GAP_TO_SD * median(gaps) if gaps else 0.0


def jitter(rounds: Sequence[float]) -> float:
    return deviation_of(_gaps(rounds))


class Sample:
    """The costs of each boot's rounds."""

    def __init__(self, boots: Sequence[Sequence[float]], sampling: float = 0.0) -> None:
        """`sampling` is the variance that comes from having only a sample of items or requests."""
        self.by_boot = boots
        self.sampling = sampling
        self.boots = len(boots)
        self.rounds = sum(map(len, boots))
        self.centres = [trimmed_mean(boot) for boot in boots]
        self.centre = fmean(self.centres)
        self.gaps = sorted(chain.from_iterable(map(_gaps, boots)))
        self.jitter = deviation_of(self.gaps)

    @cached_property
    def seen_drift(self) -> float:
        """The variance between boots that their rounds and items do not explain."""
        from_rounds = TRIM_VARIANCE * self.jitter**2 * self.boots / self.rounds
        return max(0.0, variance(self.centres) - from_rounds - self.sampling)

    @cached_property
    def spread(self) -> float:
        """The deviation between the rounds of a boot, with every stall counted."""
        squares = sum((len(boot) - 1) * variance(boot) for boot in self.by_boot)
        return sqrt(squares / max(1, self.rounds - self.boots))

    def without_worst_rounds(self) -> "Sample":
        return Sample([sorted(boot)[:-1] or boot for boot in self.by_boot])
