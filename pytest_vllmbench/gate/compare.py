"""One stored run against another, by the gate's own rule."""

from ..presets.schema import Preset
from ..records.results import PresetResult, identity_changes
from .judge import Judge
from .recording import as_baseline


def compare(old: PresetResult, new: PresetResult, preset: Preset) -> list[str]:
    """Fills in the comparisons of `new`, with `old` as a baseline of one boot. Returns what fails."""
    judge, problems = Judge(preset, as_baseline(old), new.machine), []
    new.changes, new.baseline_boots, new.notes, new.unmatched = (
        identity_changes(old.identity, new.identity),
        1,
        [],
        0,
    )
    for case in new.cases:
        for measurement in case.measurements:
            measurement.output_changes, measurement.compared_cases = [], 0
            # A drift score is against the baseline of its day, and not against `old`.
            measurement.metrics = {} if measurement.kind == "drift" else measurement.metrics
            judge.compare(measurement, preset.gate)
            problems += [
                f"{measurement.key}: {message}" for _, message in judge.problems(measurement, preset.gate)
            ]
            if measurement.uncompared:
                new.notes.append(f"{measurement.key} was not compared: {measurement.uncompared}")
    for side, result in (("first", old), ("second", new)):
        if failed := result.failure("quality"):
            problems.append(f"the {side} run failed quality in {failed.key}, so its speed does not count")
    return problems
