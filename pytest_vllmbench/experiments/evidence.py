"""Reading boots as evidence: their faults, their speed and their texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import exp, sqrt
from statistics import fmean

from ..gate import outputs, rule
from ..gate.judge import value_of
from ..records.catalog import lower_is_better
from ..records.results import Measurement, Output, PresetResult

Boots = Sequence[PresetResult]


def _gist(message: str) -> str:
    lines = [line for line in message.splitlines() if line.strip()] or [""]
    return lines[0].removeprefix("fast-but-invalid: ").removeprefix("unstable: ")[:400]


def fault(result: PresetResult, controls: Boots = ()) -> tuple[str, str] | None:
    """The verdict and reason, if this boot rules its arm out. `controls` show what should pass."""
    if case := result.failure("unstable"):
        return "unstable", _gist(case.message)
    if case := result.failure("quality"):
        return "fast-but-invalid", f"{case.key}: {_gist(case.message)}"
    for measurement in result.measurements():
        known = [m.cells for control in controls for m in control.measurements() if m.key == measurement.key]
        for cell, status in measurement.cells.items():
            if status != "ok" and known and all(cells.get(cell) == "ok" for cells in known):
                return "fast-but-invalid", f"{measurement.key}: {cell} is {status}, and passes in the control"
    for case in (case for case in result.cases if case.outcome == "failed"):
        if case.cause != "threshold":
            return "inconclusive", f"{case.key} failed: {_gist(case.message)}"
        passes = [
            other.outcome == "passed"
            for control in controls
            for other in control.cases
            if other.key == case.key
        ]
        if passes and all(passes):
            return "regression", f"{case.key} passes in the control, and fails here: {_gist(case.message)}"
    return None


def _texts(result: PresetResult) -> dict[str, Output]:
    return {f"{m.key} {name}": output for m in result.measurements() for name, output in m.outputs.items()}


def changed_outputs(controls: Boots, others: Boots) -> str:
    """How texts that were stable in the control changed; empty if none did."""
    stable = reduce(outputs.pooled, map(_texts, controls))
    changes = {
        name: change for other in others for name, change in outputs.changes(stable, _texts(other)).items()
    }
    first = next(iter(changes.values()), None)
    return (
        f"{len(changes)} of {len(stable)} outputs changed; {first.prompt[:40]!r} {first.where}"
        if first
        else ""
    )


@dataclass(frozen=True)
class Scores:
    """One metric for each boot: its mean log cost over the tests that all the boots share."""

    metric: str
    costs: list[float]
    noise: float  # the deviation to expect between two boots of one setup
    synthetic: bool

    def value(self, boots: Sequence[int]) -> float:
        cost = fmean(self.costs[boot] for boot in boots)
        return exp(cost if lower_is_better(self.metric) else -cost)


def scores(
    boots: Boots, metric: str, tests: str = "", drift: float = 0.01, synthetic: bool | None = None
) -> Scores | None:
    """Real prompts are used where there are any, unless `synthetic` says which kind to use."""
    usable: list[dict[str, Measurement]] = [
        {m.key: m for m in boot.measurements() if tests in m.key and not m.void and value_of(m, metric)}
        for boot in boots
    ]
    shared = [
        key for key, m in usable[0].items() if all(key in u and u[key].workload == m.workload for u in usable)
    ]
    if synthetic is None:
        synthetic = all(usable[0][key].synthetic for key in shared)
    if not (keys := [key for key in shared if usable[0][key].synthetic == synthetic]):
        return None
    lower = lower_is_better(metric)
    costs = [
        fmean(rule.costs([value_of(found[key], metric) or 0 for key in keys], lower)) for found in usable
    ]
    series = [
        found[key].metrics[metric].rounds for found in usable for key in keys if metric in found[key].metrics
    ]
    jitter = fmean(rule.jitter(rule.costs(rounds, lower)) for rounds in series) if series else 0.0
    within = jitter**2 / len(series[0]) if series else 0.0
    return Scores(
        metric, costs, sqrt(2 * (max(drift, rule.DRIFT_PER_SPREAD * jitter) ** 2 + within)), synthetic
    )
