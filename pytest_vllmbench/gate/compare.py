"""One stored run against another, which stands in as a baseline of one boot."""

from msgspec.structs import replace

from ..presets.schema import Preset
from ..records.results import Case, Measurement, PresetResult, Summary
from ..records.verdicts import Cause
from .advice import Recording
from .baseline import Baseline
from .conclusion import concluded, decision_on
from .decision import Policy
from .price import drift_figures
from .reference import Reference


def _without_old_decision(case: Case, baseline: Baseline) -> Case:
    """Its failure by the gate, and its drift score, were against the baseline of its day."""

    def rescored(measurement: Measurement) -> Measurement:
        entry = baseline.entries.get(measurement.key)
        figures = drift_figures(entry, measurement) if entry else {}
        return replace(measurement, metrics={name: Summary.of(value) for name, value in figures.items()})

    case = replace(case, measurements=[rescored(m) if m.kind == "drift" else m for m in case.measurements])
    return (
        replace(case, outcome="passed", cause=Cause.NONE, message="", by_gate=False)
        if case.by_gate and case.outcome == "failed"
        else case
    )


def compare_runs(old: PresetResult, new: PresetResult, preset: Preset, policy: Policy) -> PresetResult:
    baseline = Baseline.of([old])
    errors = ["the first run's answers were wrong, so its speed does not count"] * old.decision.wrong_answers
    cases = [_without_old_decision(case, baseline) for case in new.cases]
    new, reference = (
        replace(new, cases=cases, notes=[], errors=[*new.errors, *errors]),
        Reference(baseline, new.machine),
    )
    return concluded(new, decision_on(new, preset, reference, policy), preset, reference, Recording("", ""))
