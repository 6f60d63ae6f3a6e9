"""Exact tests for items that are right or wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from math import comb, exp, lgamma, sqrt

from .estimate import Estimate
from .thresholds import FEWEST_RIGHT

NEGLIGIBLE = 1e-18


@dataclass(frozen=True)
class Flips:
    """The same items on two setups. Luck flips them both ways, and damage flips them one way."""

    before: float  # how many were right
    lost: float
    gained: float
    total: int

    @classmethod
    def between(cls, shares: Mapping[str, float], now: Mapping[str, bool]) -> "Flips":
        """Counts them. An item that was right in only some boots of the baseline counts by that share."""
        changes = [now[name] - share for name, share in shares.items()]
        lost = -sum(change for change in changes if change < 0)
        gained = sum(change for change in changes if change > 0)
        return cls(sum(shares.values()), lost, gained, len(shares))

    @property
    def chance(self) -> float:
        """The chance of so lopsided a count if each flip could go either way: McNemar's exact test."""
        flips = round(self.lost) + round(self.gained)
        most = round(max(self.lost, self.gained))
        return float(sum(comb(flips, count) for count in range(most, flips + 1)) / 2**flips)

    @property
    def estimate(self) -> Estimate:
        right = max(self.before, 1.0)
        return Estimate((self.lost - self.gained) / right, sample_error=sqrt(self.lost + self.gained) / right)


def has_too_few_right(right: float, total: int) -> bool:
    """Tells whether even the loss of all the right items could not be told from luck."""
    return right < min(FEWEST_RIGHT, total / 10)


def _log_comb(total: int, chosen: int) -> float:
    return lgamma(total + 1) - lgamma(chosen + 1) - lgamma(total - chosen + 1)


def chance_of_rates(first: float, first_items: int, second: float, second_items: int) -> float:
    """Gives the chance that two samples of one rate differ so far in this direction: Fisher's exact test."""
    if first > second:
        return chance_of_rates(second, second_items, first, first_items)
    high = round(second * second_items)
    hits = round(first * first_items) + high
    ways = _log_comb(first_items + second_items, hits)
    falling = (
        exp(_log_comb(second_items, count) + _log_comb(first_items, hits - count) - ways)
        for count in range(high, min(hits, second_items) + 1)
    )
    return sum(takewhile(lambda chance: chance > NEGLIGIBLE, falling))
