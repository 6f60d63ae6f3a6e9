"""One number against its entry in a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, expm1
from statistics import fmean

from ..presets.schema import Gate
from ..records import catalog
from ..records.results import OWN, Comparison, Summary
from . import rule
from .baseline import Entry

MOST_SPREAD = 3  # a sample is taken to vary at most so many times as much as the baseline's


def is_named(metric: str, gate: Gate) -> bool:
    return metric in (gate.metrics or ()) or metric in gate.tolerances


IMPLAUSIBLE_GAIN = "implausible gain: check that the work was really done"


def is_gated(metric: str, kind: str, gate: Gate) -> bool:
    if metric in catalog.PARTS and is_named("decode_tps", gate):
        return True
    return is_named(metric, gate) or (gate.metrics is None and (kind == OWN or metric in catalog.HEADLINE))


def tolerance_of(metric: str, gate: Gate) -> float:
    """The parts of decode speed have its tolerance, unless they are given their own."""
    like = {"step_ms": ["decode_tps"], "tokens_per_step": ["decode_tps", "acceptance_length"]}.get(metric, [])
    inherited = max(
        (gate.tolerances[name] for name in like if name in gate.tolerances), default=gate.tolerance
    )
    return gate.tolerances.get(metric, inherited)


def lower_is_better(metric: str, entry: Entry, gate: Gate) -> bool:
    stated = gate.directions.get(metric) or (entry.workload["better"] if entry.kind == OWN else None)
    return catalog.lower_is_better(metric, stated)


@dataclass(frozen=True)
class Scale:
    """Turns values into costs, where higher is worse and a difference is a share of the baseline.

    That is the logarithm, except for values that reach 0 or are means of items: those go by a `unit`.
    """

    sign: int
    unit: float | None

    @classmethod
    def of(cls, metric: str, entry: Entry, gate: Gate, now: Sequence[float] = ()) -> "Scale":
        sign = 1 if lower_is_better(metric, entry, gate) else -1
        recorded = [value for boot in entry.values(metric) for value in boot]
        if min([*recorded, *now]) > 0 and metric not in entry.errors:
            return cls(sign, None)
        return cls(sign, fmean(map(abs, recorded)) or max(map(abs, now), default=0.0) or 1.0)

    def costs(self, values: Sequence[float]) -> list[float]:
        return [self.sign * v / self.unit for v in values] if self.unit else rule.costs(values, self.sign > 0)

    def value(self, cost: float) -> float:
        return self.sign * cost * self.unit + 0.0 if self.unit else exp(self.sign * cost)

    def change(self, worse: float) -> float:
        return self.sign * worse if self.unit else expm1(self.sign * worse)

    def recorded(self, metric: str, entry: Entry) -> rule.Recorded:
        return rule.Recorded([self.costs(boot) for boot in entry.values(metric)])


def _sampling_variance(metric: str, entry: Entry, now: Summary, scale: Scale) -> float:
    own = (now.error / (scale.unit or now.value)) ** 2
    if (
        metric not in entry.errors
    ):  # a percentile keeps none; each boot's is taken to be as large as this one's
        return own * (1 + 1 / len(entry.values(metric)))
    theirs = (entry.errors[metric] / (scale.unit or 1)) ** 2
    if now.count and metric in entry.counts:  # or one wild sample would widen the bar that it should trip
        own = min(own, MOST_SPREAD**2 * theirs * entry.counts[metric] / now.count)
    return own + theirs


def compare(
    metric: str, entry: Entry, now: Summary, gate: Gate, noise: rule.Noise, excused: float = 0.0
) -> Comparison:
    scale = Scale.of(metric, entry, gate, now.rounds)
    recorded, sampling = scale.recorded(metric, entry), _sampling_variance(metric, entry, now, scale)
    found = rule.assess(
        recorded, scale.costs(now.rounds), noise, tolerance_of(metric, gate), sampling, excused
    )
    low, high = sorted(scale.change(found.worse + side * 1.96 * found.error) for side in (-1, 1))
    note = IMPLAUSIBLE_GAIN if found.implausible else ""
    return Comparison(
        found.verdict,
        scale.value(recorded.centre),
        scale.change(found.worse),
        low,
        high,
        abs(scale.change(found.detectable)),
        note,
        found.settled,
        -found.worse > max(found.detectable, tolerance_of(metric, gate)) and not found.implausible,
    )
