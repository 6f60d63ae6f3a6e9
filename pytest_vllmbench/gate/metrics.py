"""What a preset's `gate` says of one metric, and how its values become costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, expm1, sqrt
from statistics import fmean

from ..presets.schema import Gate
from ..records import catalog
from ..records.results import OWN
from ..stats.sample import Sample, costs
from .baseline import Entry


def is_named(metric: str, gate: Gate) -> bool:
    return metric in (gate.metrics or ()) or metric in gate.tolerances


def is_gated(metric: str, kind: str, gate: Gate) -> bool:
    if metric in catalog.PARTS and is_named("decode_tps", gate):
        return True
    return is_named(metric, gate) or (gate.metrics is None and (kind == OWN or metric in catalog.HEADLINE))


def gated_in(entry: Entry, gate: Gate) -> list[str]:
    return [name for name in (*entry.metrics, *entry.percentiles) if is_gated(name, entry.kind, gate)]


def tolerance_of(metric: str, gate: Gate) -> float:
    """Gives a metric's tolerance. The parts of decode speed have that of the whole, unless they have their own."""
    like = {"step_ms": ["decode_tps"], "tokens_per_step": ["decode_tps", "acceptance_length"]}.get(metric, [])
    inherited = max(
        (gate.tolerances[name] for name in like if name in gate.tolerances), default=gate.tolerance
    )
    return gate.tolerances.get(metric, inherited)


def lower_is_better(metric: str, entry: Entry, gate: Gate) -> bool:
    stated = gate.directions.get(metric) or (entry.workload["better"] if entry.kind == OWN else None)
    return catalog.lower_is_better(metric, stated)


def all_items(metric: str, entry: Entry) -> float | None:
    """Gives the value that stands for all items, if the metric is a share of items."""
    if metric not in entry.counts or f"{metric}.p50" in entry.percentiles:
        return None
    # No share of 1 has so large a value or error.
    spread = entry.errors.get(metric, 0.0) * sqrt(entry.counts[metric])
    runs_to_100 = spread > 0.51 or max(map(max, entry.values(metric))) > 1
    return 100.0 if runs_to_100 and entry.workload.get("unit") == "%" else 1.0


@dataclass(frozen=True)
class Scale:
    """Turns values into costs, where higher is worse and a difference is a share of the baseline.

    That is the logarithm, except for values that reach 0 and for scores over items: those go by a `unit`.
    """

    sign: int
    unit: float | None

    @classmethod
    def of(cls, metric: str, entry: Entry, gate: Gate, now: Sequence[float] = ()) -> "Scale":
        sign = 1 if lower_is_better(metric, entry, gate) else -1
        recorded = [value for boot in entry.values(metric) for value in boot]
        is_score = metric in entry.errors and (sign < 0 or all_items(metric, entry))
        if min([*recorded, *now]) > 0 and not is_score:
            return cls(sign, None)
        return cls(sign, fmean(map(abs, recorded)) or max(map(abs, now), default=0.0) or 1.0)

    def costs(self, values: Sequence[float]) -> list[float]:
        return [self.sign * v / self.unit for v in values] if self.unit else costs(values, self.sign > 0)

    def value(self, cost: float) -> float:
        return self.sign * cost * self.unit + 0.0 if self.unit else exp(self.sign * cost)

    def change(self, loss: float) -> float:
        return self.sign * loss if self.unit else expm1(self.sign * loss)

    def sample(self, metric: str, entry: Entry) -> Sample:
        """Gives the entry's costs, at the level that it holds runs to."""
        offset = entry.offsets.get(metric, 0.0)
        values = entry.values(metric)
        if error := entry.errors.get(metric, 0.0):
            error /= self.unit or fmean(map(fmean, values))
        return Sample([[cost - offset for cost in self.costs(boot)] for boot in values], error**2)
