"""Results of format 1 hold no rulings, so they are given the ones that their verdict was made from."""

from collections.abc import Iterator

from msgspec.structs import replace

from .results import Case, Measurement, PresetResult, Ruling, RunResult
from .verdicts import Cause, Check, Status, Verdict

_STATUS = {Verdict.PASS: Status.HELD, Verdict.INCONCLUSIVE: Status.UNSURE, Verdict.REGRESSION: Status.BROKEN}


def _of_measurement(measurement: Measurement) -> Iterator[Ruling]:
    key, count, changes = measurement.key, measurement.compared_cases, measurement.output_changes
    for metric, found in measurement.comparisons.items():
        if found.verdict in _STATUS:
            yield Ruling(Check.METRIC, _STATUS[found.verdict], key, metric, compared=1, comparison=found)
    if count:
        check = Check.OUTPUTS if measurement.outputs else Check.ITEMS
        yield Ruling(check, Status.BROKEN if changes else Status.HELD, key, compared=count, changes=changes)
    if measurement.uncompared:
        yield Ruling(Check.BASELINE, Status.UNCHECKED, key, reason=measurement.uncompared)


def _of_case(case: Case) -> Iterator[Ruling]:
    if case.outcome == "failed":
        yield Ruling(Check.TEST, Status.BROKEN, case.key, reason=case.message, cause=case.cause, fails=True)
    for measurement in case.measurements:
        yield from _of_measurement(measurement)


def _with_rulings(run: RunResult, result: PresetResult) -> PresetResult:
    errors = [
        Ruling(Check.RUN, Status.BROKEN, reason=e, cause=Cause.OTHER, fails=True) for e in result.errors
    ]
    by_gate = (Cause.REGRESSION, Cause.CHANGED, Cause.BASELINE)
    return replace(
        result,
        cases=[replace(case, by_gate=case.cause in by_gate) for case in result.cases],
        rulings=[*errors, *(ruling for case in result.cases for ruling in _of_case(case))],
        selection="" if run.whole or run.mode == "import" else "some of the tests",
        interrupted=run.interrupted,
    )


def migrated(run: RunResult) -> RunResult:
    if run.format > 1:
        return run
    return replace(run, presets=[_with_rulings(run, result) for result in run.presets])
