"""A loss with its errors, and the two ways to estimate one from boots."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import hypot, inf, log, sqrt
from statistics import fmean, median

from .sample import TRIM_VARIANCE, Sample, deviation_of
from .student import quantile
from .thresholds import BAD_BOOT, FAR_SPREAD, LIKELY_GAIN, LOOKS

BLOCK = 4  # boots in ABBA order
FIRST_LOOK = 8  # from so many boots on, the drift can be estimated from those boots themselves


@dataclass(frozen=True)
class Estimate:
    """A loss in costs, where a gain is negative. Each error is lowered by another kind of evidence."""

    loss: float
    boot_error: float = 0.0
    round_error: float = 0.0
    sample_error: float = 0.0  # of prompts or items
    freedom: int | None = None  # of the first two errors; None where they were known beforehand
    sample_freedom: int | None = None
    most_luck: float = inf  # no sample is taken to be further off than this

    @property
    def timing_error(self) -> float:
        return hypot(self.boot_error, self.round_error)

    @property
    def error(self) -> float:
        return hypot(self.timing_error, self.sample_error)

    def _sample_reach(self, tail: float) -> float:
        return min(self.most_luck, quantile(tail, self.sample_freedom) * self.sample_error)

    def reach(self, tail: float, sample_tail: float | None = None) -> float:
        """Gives the loss that noise alone exceeds with the chance `tail`."""
        timing = quantile(tail, self.freedom) * self.timing_error
        return hypot(timing, self._sample_reach(sample_tail or tail))

    def bound(self, alpha: float) -> float:
        """Gives the reach for an experiment that looks several times.

        With a known error it is the normal mixture's, which holds at every look.
        """
        ratio = (self.timing_error / LIKELY_GAIN) ** 2
        if self.freedom or not ratio:
            return self.reach(alpha, alpha / LOOKS)
        errors = sqrt((1 + ratio) * (log(1 + 1 / ratio) - 2 * log(alpha)))
        return hypot(errors * self.timing_error, self._sample_reach(alpha / LOOKS))

    def plus(self, other: "Estimate", share: float = 1.0) -> "Estimate":
        """Adds a share of another loss, which was measured apart."""
        sampled = other if share * other.sample_error > self.sample_error else self
        return Estimate(
            loss=self.loss + share * other.loss,
            boot_error=hypot(self.boot_error, share * other.boot_error),
            round_error=hypot(self.round_error, share * other.round_error),
            sample_error=hypot(self.sample_error, share * other.sample_error),
            freedom=self.freedom,
            sample_freedom=sampled.sample_freedom,
            most_luck=sampled.most_luck,
        )

    def paid_by(self, gain: "Estimate") -> "Estimate":
        """Gives what is left of this loss once a gain elsewhere has made up for it."""
        if self.loss <= 0 or gain.loss >= 0:
            return self
        return replace(self.plus(gain), loss=max(0.0, self.loss + gain.loss))


def between(control: Sample, candidate: Sample, drift: float, drift_is_known: bool = True) -> Estimate:
    """Estimates the candidate's loss, where a boot has the variance `drift`."""
    jitter = deviation_of(control.gaps + candidate.gaps)
    # The control has most of the rounds, so the pooled jitter would hide a wild candidate.
    own_jitter = candidate.jitter if candidate.jitter > FAR_SPREAD * jitter else jitter
    boots = 1 / control.boots + 1 / candidate.boots
    estimate = Estimate(
        candidate.centre - control.centre,
        boot_error=sqrt(drift * boots + TRIM_VARIANCE * jitter**2 / control.rounds),
        round_error=sqrt(TRIM_VARIANCE * own_jitter**2 / candidate.rounds),
        sample_error=sqrt(control.sampling + candidate.sampling),
    )
    if drift_is_known or not control.seen_drift:
        return estimate
    # Satterthwaite's degrees of freedom, since this drift rests on a few boots alone.
    freedom = (control.boots - 1) * (estimate.timing_error**2 / (control.seen_drift * boots)) ** 2
    return replace(estimate, freedom=round(freedom) + 1)


def is_b(boot: int) -> bool:
    return boot % BLOCK in (1, 2)


def over_abba(costs: Sequence[float]) -> Estimate:
    """Estimates B's loss from one cost for each boot of whole ABBA blocks, less any steady trend."""
    count = len(costs)
    means = {b: fmean(cost for boot, cost in enumerate(costs) if is_b(boot) == b) for b in (False, True)}
    times = [boot - (count - 1) / 2 for boot in range(count)]
    slope = sum(time * cost for time, cost in zip(times, costs, strict=True)) / sum(t * t for t in times)
    squares = sum((cost - means[is_b(boot)] - slope * times[boot]) ** 2 for boot, cost in enumerate(costs))
    freedom = count - 3
    return Estimate(means[True] - means[False], sqrt(squares / freedom * 4 / count), freedom=freedom)


def bad_boot(costs: Sequence[float], deviation: float) -> int | None:
    """Finds the one boot of ABBA blocks, if there is just one, that is far slower than the others of its arm."""
    middles = {b: median(cost for boot, cost in enumerate(costs) if is_b(boot) == b) for b in (False, True)}
    slow = [boot for boot, cost in enumerate(costs) if cost - middles[is_b(boot)] > BAD_BOOT * deviation]
    return slow[0] if len(slow) == 1 and len(costs) >= FIRST_LOOK else None


def without(costs: Sequence[float], bad: int | None) -> list[float]:
    """Puts the mean of its arm's other boots in the place of a bad one."""
    if bad is None:
        return list(costs)
    others = (cost for boot, cost in enumerate(costs) if is_b(boot) == is_b(bad) and boot != bad)
    return [*costs[:bad], fmean(others), *costs[bad + 1 :]]
