"""Judging a set of graded items by how many flipped each way. Luck flips both ways; damage flips one."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import comb, sqrt

from ..records.results import Comparison
from ..records.verdicts import Verdict

LARGE_SET = 30  # in a smaller set, every item counts by itself
ALPHA = 0.01


@dataclass(frozen=True)
class Flips:
    """Items against a baseline. One that passed in only some of its boots counts by that share."""

    before: float  # how many were right
    lost: float
    gained: float
    total: int

    @classmethod
    def between(cls, shares: Mapping[str, float], now: Mapping[str, bool]) -> "Flips":
        changes = [now[name] - share for name, share in shares.items()]
        lost, gained = -sum(c for c in changes if c < 0), sum(c for c in changes if c > 0)
        return cls(sum(shares.values()), lost, gained, len(shares))

    @property
    def chance(self) -> float:
        """Of so many losses among the flips, if each was as likely to go either way: McNemar's exact test."""
        lost, flips = round(self.lost), round(self.lost) + round(self.gained)
        return float(sum(comb(flips, count) for count in range(lost, flips + 1)) / 2**flips)

    def comparison(self, tolerance: float) -> Comparison:
        right = max(self.before, 1.0)
        change, reach = (self.gained - self.lost) / right, 1.96 * sqrt(self.lost + self.gained) / right
        if -change <= tolerance:
            verdict = Verdict.PASS
        else:
            verdict = Verdict.REGRESSION if self.chance < ALPHA else Verdict.INCONCLUSIVE
        fewest = next(n for n in range(1, 64) if 0.5**n < ALPHA)  # with no flip the other way
        detectable = max(tolerance, fewest / right)
        return Comparison(
            verdict, self.before / self.total, change, change - reach, change + reach, detectable
        )
