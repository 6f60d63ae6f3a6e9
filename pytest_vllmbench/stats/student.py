"""Quantiles of Student's t. SciPy has them too, and is far too heavy for a pytest plugin."""

from functools import cache
from math import atan, cos, pi, sin, sqrt
from statistics import NormalDist

AS_GOOD_AS_NORMAL = 200  # degrees of freedom


def _within(t: float, freedom: int) -> float:
    """Gives P(|T| < t), by the finite series that whole degrees of freedom allow."""
    angle = atan(t / sqrt(freedom))
    odd = freedom % 2
    term = cos(angle) if odd else 1.0
    total = 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    if odd:
        return 2 / pi * (angle + sin(angle) * total)
    return sin(angle) * total


@cache
def quantile(tail: float, freedom: int | None = None) -> float:
    """Gives the value that is exceeded with the chance `tail`. With no `freedom`, it is the normal one."""
    if freedom is None or freedom >= AS_GOOD_AS_NORMAL:
        return NormalDist().inv_cdf(1 - tail)
    low, high = 0.0, 1e6
    for _ in range(60):
        middle = (low + high) / 2
        if _within(middle, freedom) < 1 - 2 * tail:
            low = middle
        else:
            high = middle
    return high
