"""The A/B rule: one number per boot, boots in ABBA order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import atan, cos, hypot, log, pi, sin, sqrt
from statistics import NormalDist, fmean, median

from ..records.verdicts import Verdict

ALPHA = 0.005  # per side and per look
BLOCK = 4
FIRST_LOOK = 8  # where the drift must be estimated from these boots
LOOKS = 3
LIKELY_GAIN = 0.03
FAR_SLOWER = 5  # known deviations
MARGIN = 0.02


def is_b(boot: int) -> bool:
    return boot % BLOCK in (1, 2)


def _t_within(t: float, freedom: int) -> float:
    """P(|T| < t), by the finite series that whole degrees of freedom allow."""
    angle, odd = atan(t / sqrt(freedom)), freedom % 2
    term, total = cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / pi * (angle + sin(angle) * total) if odd else sin(angle) * total


@cache
def t_quantile(tail: float, freedom: int) -> float:
    low, high = 0.0, 1e6
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_within(middle, freedom) < 1 - 2 * tail else (low, middle)
    return high


@dataclass(frozen=True)
class Effect:
    """B against A in log units. A positive gain is better."""

    gain: float
    error: float  # from the boots
    freedom: int | None  # None where the error was known beforehand
    sampling: float = 0.0  # the error from a sample of items or prompts, which more boots do not lower
    sampling_freedom: int = 200

    def reach(self, tail: float) -> float:
        quantile = t_quantile(tail, self.freedom) if self.freedom else NormalDist().inv_cdf(1 - tail)
        return hypot(quantile * self.error, t_quantile(tail, self.sampling_freedom) * self.sampling)

    def bound(self, alpha: float) -> float:
        """The gain that is no chance. With a known error that is the normal mixture's, which holds at every look."""
        ratio = (self.error / LIKELY_GAIN) ** 2
        if self.freedom:
            quantile = t_quantile(alpha, self.freedom)
        else:
            quantile = sqrt((1 + ratio) * (log(1 + 1 / ratio) - 2 * log(alpha))) if ratio else 0.0
        # A lucky sample gets a new chance at each look, so it has only a share of alpha.
        return hypot(quantile * self.error, t_quantile(alpha / LOOKS, self.sampling_freedom) * self.sampling)

    def verdict(self, margin: float = MARGIN, alpha: float = ALPHA) -> Verdict:
        smallest = log(1 + margin)
        if abs(self.gain) > max(smallest, self.bound(alpha)):
            return Verdict.WIN if self.gain > 0 else Verdict.REGRESSION
        return Verdict.NO_WIN if self.gain + self.reach(0.025) < smallest else Verdict.INCONCLUSIVE

    def rests_on_its_sample(self, margin: float) -> bool:
        """Whether it would stay inconclusive however many more boots there were."""
        best = (replace(self, gain=self.gain + side * 2 * self.error, error=0.0) for side in (-1, 1))
        return self.sampling > 2 * self.error and all(
            one.verdict(margin) is Verdict.INCONCLUSIVE for one in best
        )


def bad_boot(costs: Sequence[float], known: float) -> int | None:
    """The one boot, if there is just one, that is far slower than the others of its arm."""
    arms = {
        arm: median(cost for boot, cost in enumerate(costs) if is_b(boot) == arm) for arm in (False, True)
    }
    slow = [boot for boot, cost in enumerate(costs) if cost - arms[is_b(boot)] > FAR_SLOWER * known]
    return slow[0] if len(slow) == 1 and len(costs) >= FIRST_LOOK else None


def without(costs: Sequence[float], bad: int | None) -> list[float]:
    """The mean of its arm's other boots takes the place of a bad one."""
    if bad is None:
        return list(costs)
    others = (cost for boot, cost in enumerate(costs) if is_b(boot) == is_b(bad) and boot != bad)
    return [*costs[:bad], fmean(others), *costs[bad + 1 :]]


def effect(costs: Sequence[float], known: float | None = None) -> Effect:
    """From the log costs of whole ABBA blocks. That order lets a steady trend be taken out.

    With the `known` deviation of one boot, one A and one B are enough.
    """
    count = len(costs)
    means = {
        arm: fmean(cost for boot, cost in enumerate(costs) if is_b(boot) == arm) for arm in (False, True)
    }
    gain, misfits = means[False] - means[True], [cost - means[is_b(boot)] for boot, cost in enumerate(costs)]
    if known is not None:
        # One bad boot shows in how far it lies from the other of its arm.
        seen = sqrt(sum(misfit**2 for misfit in misfits) / (count - 2)) if count > 2 else 0.0
        return Effect(gain, max(known, seen) * sqrt(4 / count), None)
    times = [boot - (count - 1) / 2 for boot in range(count)]
    slope = sum(t * cost for t, cost in zip(times, costs, strict=True)) / sum(t * t for t in times)
    squares = sum((misfit - slope * time) ** 2 for misfit, time in zip(misfits, times, strict=True))
    return Effect(gain, sqrt(squares / (count - 3) * 4 / count), count - 3)
