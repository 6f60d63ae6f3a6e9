"""The A/B rule: one number per boot, boots in ABBA order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import atan, cos, log, pi, sin, sqrt
from statistics import fmean

from ..records.verdicts import Verdict

ALPHA = 0.005  # per side and per look
BLOCK = 4
FIRST_LOOK = 8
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
    error: float
    freedom: int

    def reach(self, tail: float) -> float:
        return t_quantile(tail, self.freedom) * self.error

    def verdict(self, margin: float = MARGIN, alpha: float = ALPHA) -> Verdict:
        smallest = log(1 + margin)
        if abs(self.gain) > max(smallest, self.reach(alpha)):
            return Verdict.WIN if self.gain > 0 else Verdict.REGRESSION
        return Verdict.NO_WIN if self.gain + self.reach(0.025) < smallest else Verdict.INCONCLUSIVE


def effect(costs: Sequence[float], sampling: float = 0.0) -> Effect:
    """From the log costs of whole ABBA blocks. That order lets a steady trend be taken out.

    `sampling` is a variance that is the same on every boot, so that more boots do not lower it.
    """
    count = len(costs)
    means = {
        arm: fmean(cost for boot, cost in enumerate(costs) if is_b(boot) == arm) for arm in (False, True)
    }
    times = [boot - (count - 1) / 2 for boot in range(count)]
    slope = sum(t * cost for t, cost in zip(times, costs, strict=True)) / sum(t * t for t in times)
    squares = sum((cost - means[is_b(boot)] - slope * times[boot]) ** 2 for boot, cost in enumerate(costs))
    return Effect(means[False] - means[True], sqrt(squares / (count - 3) * 4 / count + sampling), count - 3)
