"""Holding one measurement against the baseline and the preset's thresholds."""

from collections.abc import Iterator, Sequence
from math import exp, expm1

from ..presets.expectations import Expectation
from ..presets.schema import Gate, Preset
from ..records import catalog
from ..records.results import Cause, Comparison, Machine, Measurement, identity_changes
from . import outputs, rule
from .baseline import Baseline, Entry

Problem = tuple[Cause, str]
NO_BASELINE = "no baseline"


def is_gated(metric: str, gate: Gate) -> bool:
    return metric in (catalog.HEADLINE if gate.metrics is None else gate.metrics) or metric in gate.tolerances


def lower_is_better(metric: str, gate: Gate) -> bool:
    return (
        gate.directions[metric] == "lower" if metric in gate.directions else catalog.lower_is_better(metric)
    )


def value_of(measurement: Measurement, metric: str) -> float | None:
    """A metric's value, or a percentile such as ttft_ms.p95."""
    name, _, statistic = metric.rpartition(".")
    if statistic in catalog.STATISTICS and name in measurement.metrics:
        found: float | None = getattr(measurement.metrics[name], statistic)
        return found
    return measurement.metrics[metric].value if metric in measurement.metrics else None


def missed_thresholds(measurement: Measurement, expectations: Sequence[Expectation]) -> Iterator[Problem]:
    for wanted in expectations:
        value = value_of(measurement, wanted.metric) if wanted.covers(measurement.key) else None
        if value is not None and not measurement.void and not wanted.holds(value):
            message = (
                f"{wanted.metric} is {value:.4g}, and the preset expects {wanted.operator} {wanted.limit:g}"
            )
            yield "quality" if measurement.quality else "threshold", message


class Judge:
    def __init__(self, preset: Preset, baseline: Baseline | None, machine: Machine) -> None:
        self.preset, self.baseline = preset, baseline
        self._other_machine = identity_changes(baseline.machine.facts, machine.facts) if baseline else []
        gated = [
            self._recorded(boots, metric, preset.gate)
            for entry in (baseline.entries.values() if baseline else ())
            for metric, boots in entry.metrics.items()
            if is_gated(metric, preset.gate)
        ]
        self._noise = rule.Noise.of(gated, preset.gate.drift)

    @staticmethod
    def _recorded(boots: list[list[float]], metric: str, gate: Gate) -> rule.Recorded:
        return rule.Recorded([rule.costs(boot, lower_is_better(metric, gate)) for boot in boots])

    def _obstacle(self, measurement: Measurement) -> str:
        entry = self.baseline.entries.get(measurement.key) if self.baseline else None
        if self._other_machine:
            return f"the baseline is from another machine ({'; '.join(self._other_machine)})"
        if entry is None:
            return NO_BASELINE
        old, new = (
            {key: str(value) for key, value in w.items()} for w in (entry.workload, measurement.workload)
        )
        return f"the workload changed ({'; '.join(identity_changes(old, new))})" if old != new else ""

    def entry(self, measurement: Measurement) -> Entry | None:
        """The baseline's entry, if this measurement can be compared with it."""
        return (
            None
            if self.baseline is None or self._obstacle(measurement)
            else self.baseline.entries[measurement.key]
        )

    def compare(self, measurement: Measurement, gate: Gate) -> None:
        measurement.comparisons = {}
        measurement.uncompared = self._obstacle(measurement) or ("void" if measurement.void else "")
        if measurement.void or (entry := self.entry(measurement)) is None:
            return
        for metric, summary in measurement.metrics.items():
            if metric in entry.metrics and summary.rounds and min(map(min, entry.metrics[metric])) > 0:
                measurement.comparisons[metric] = self._comparison(
                    entry.metrics[metric], summary.rounds, metric, gate
                )
        measurement.compared_cases = sum(entry.cells.get(cell) == "ok" for cell in measurement.cells)
        if measurement.outputs and gate.outputs != "off":
            measurement.compared_cases = len(outputs.gated(entry.outputs, measurement.outputs))
            measurement.output_changes = list(outputs.changes(entry.outputs, measurement.outputs).values())
        elif "top1_agreement" in measurement.metrics:
            measurement.compared_cases = len(entry.scored)

    def _comparison(
        self, boots: list[list[float]], rounds: list[float], metric: str, gate: Gate
    ) -> Comparison:
        recorded, sign = self._recorded(boots, metric, gate), 1 if lower_is_better(metric, gate) else -1
        tolerance = gate.tolerances.get(metric, gate.tolerance)
        ruling = rule.judge(recorded, rule.costs(rounds, sign > 0), self._noise, tolerance)
        shift, reach = sign * ruling.worse, 1.96 * ruling.error
        return Comparison(
            verdict=ruling.verdict if is_gated(metric, gate) else "reported",
            baseline=exp(sign * recorded.centre),
            change=expm1(shift),
            low=expm1(shift - reach),
            high=expm1(shift + reach),
            detectable=abs(expm1(sign * ruling.detectable)),
            note="implausible gain: check that the work was really done" if ruling.implausible else "",
        )

    def absent_metrics(self, measurement: Measurement, gate: Gate) -> list[str]:
        entry = self.entry(measurement)
        return [
            m for m in (entry.metrics if entry else ()) if is_gated(m, gate) and m not in measurement.metrics
        ]

    def problems(self, measurement: Measurement, gate: Gate) -> Iterator[Problem]:
        """What fails a compared measurement."""
        for metric, found in measurement.comparisons.items():
            if found.verdict == "regression":
                now = measurement.metrics[metric].value
                yield "regression", (
                    f"regression: {metric} went from {found.baseline:.4g} to {now:.4g} "
                    f"({found.change:+.1%}; 95% interval {found.low:+.1%} to {found.high:+.1%})"
                )  # fmt: skip
        entry = self.entry(measurement)
        for cell, status in measurement.cells.items():
            if entry and status != "ok" and entry.cells.get(cell) == "ok":
                yield (
                    "quality",
                    f"regression: {cell} passed in the baseline, and is now {status}: {measurement.details.get(cell, '')}",
                )
        if gate.outputs == "fail":
            for change in measurement.output_changes:
                yield "changed", f"the output changed for {change.prompt[:60]!r}: {change.where}"
            if entry and measurement.outputs and not measurement.compared_cases:
                yield "baseline", never_stable(measurement)
        yield from self._drift_problems(measurement)

    def _drift_problems(self, measurement: Measurement) -> Iterator[Problem]:
        quality = self.preset.quality
        agreement, change = value_of(measurement, "top1_agreement"), value_of(measurement, "logprob_change")
        if agreement is not None and agreement < quality.min_agreement:
            yield (
                "quality",
                f"drift: top1_agreement is {agreement:.3f}, under quality.min_agreement ({quality.min_agreement})",
            )
        if change is not None and change > quality.max_logprob_change:
            yield (
                "quality",
                f"drift: logprob_change is {change:.3f}, over quality.max_logprob_change ({quality.max_logprob_change})",
            )


def never_stable(measurement: Measurement) -> str:
    return (
        f"none of the {len(measurement.outputs)} prompts has stable output, so no hash is gated; "
        "set `gate.outputs: off` and rely on the drift score"
    )
