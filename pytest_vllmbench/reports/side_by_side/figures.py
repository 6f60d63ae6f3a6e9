"""One metric's value with its 95% interval, from the estimators that the gate uses."""

from dataclasses import dataclass
from math import floor, log10, sqrt
from statistics import fmean

from ...bench.own import rate_of
from ...gate.baseline import Entry
from ...gate.metrics import Scale, all_items
from ...presets.schema import Gate
from ...records.catalog import about_answers
from ...records.results import OWN
from ...records.verdicts import Grade
from ...stats.estimate import Estimate
from ...stats.sample import TRIM_VARIANCE, Sample
from ...stats.thresholds import INTERVAL_TAIL

WIDEST_SYMMETRIC = 0.2  # of the value; past it, one ± would misstate the lower end
MOST_REACH = 100.0  # in costs; wild boots must not overflow the scale


@dataclass(frozen=True)
class Figure:
    """A value. It has no interval where nothing shows how it varies."""

    value: float
    interval: tuple[float, float] | None = None
    over: str = ""  # what the interval comes from: boots, rounds or cases
    cases: int = 0  # if the value is the share of them that were right

    def __str__(self) -> str:
        if self.interval is None:
            return _number(self.value, _decimals(self.value))
        low, high = self.interval
        if self.cases:
            right = f"{self.value * self.cases:.1f}".removesuffix(".0")
            return f"{right}/{self.cases} ({floor(100 * low)} to {-floor(-100 * high)}%)"
        decimals = _decimals(self.value)
        reach = max(high - self.value, self.value - low)
        if reach > WIDEST_SYMMETRIC * abs(self.value):
            ends = [_number(end, _decimals(end)) for end in self.interval]
            return f"{_number(self.value, decimals)} ({ends[0]} to {ends[1]})"
        if reach <= 1e-9 * abs(self.value):
            return f"{_number(self.value, decimals)} ± 0"
        least = 10.0**-decimals  # a small spread must not read as none
        return f"{_number(self.value, decimals)} ± {_number(max(reach, least), decimals)}"


def _decimals(value: float) -> int:
    """Gives the decimals that show three digits."""
    if not value:
        return 0
    return max(0, 2 - floor(log10(abs(float(f"{value:.3g}")))))


def _number(value: float, decimals: int) -> str:
    if value and not 1e-6 < abs(value) < 1e12:
        return f"{value:.3g}"
    return f"{value:,.{decimals}f}"


def _around_share(share: float, cases: int) -> tuple[float, float]:
    """Gives the interval of a share. Every boot answers the same cases, so more boots do not narrow it."""
    reach = Estimate(0.0, sample_error=rate_of(share, cases).error).reach(INTERVAL_TAIL)
    middle = (share * cases + 1) / (cases + 2)  # the share that this error is of
    return max(0.0, middle - reach), min(1.0, middle + reach)


def _noise(sample: Sample) -> tuple[Estimate, str]:
    """Gives the errors of a sample's centre, and what they come from. No drift is assumed."""
    if sample.boots > 1:
        freedom = sample.boots - 1
        sources = ["boots"]
    elif sample.rounds > 1:
        freedom = sample.rounds - 1
        sources = ["rounds"]
    else:
        freedom = None
        sources = []
    if sample.sampling:
        sources.append("cases")
    estimate = Estimate(
        sample.centre,
        boot_error=sqrt(sample.seen_drift / sample.boots),
        round_error=sqrt(TRIM_VARIANCE * sample.spread**2 / sample.rounds),
        sample_error=sqrt(sample.sampling),
        freedom=freedom,
    )
    return estimate, " and ".join(sources)


def figure_of(entry: Entry, metric: str) -> Figure | None:
    by_boot = entry.values(metric)
    if not (by_boot and all(by_boot)):
        return None
    graded = sum(grade is not Grade.OUT_OF_BUDGET for grade in entry.grades.values())
    if graded and (entry.kind == OWN or about_answers(metric)):
        share = fmean(map(fmean, by_boot))
        return Figure(share, _around_share(share, graded), "cases", graded)
    scale = Scale.of(metric, entry, Gate())
    estimate, over = _noise(scale.sample(metric, entry))
    value = scale.value(estimate.loss)
    if not over:
        return Figure(by_boot[0][0])
    reach = min(MOST_REACH, estimate.reach(INTERVAL_TAIL))
    low, high = sorted(scale.value(estimate.loss + side * reach) for side in (-1, 1))
    if entry.kind != OWN and min(map(min, by_boot)) >= 0:
        low = max(0.0, low)
    whole = all_items(metric, entry)
    if whole and 0 <= value <= whole:
        least, most = _around_share(value / whole, entry.counts[metric])
        low = max(0.0, min(low, least * whole))
        high = min(whole, max(high, most * whole))
    return Figure(value, (low, high), over)
