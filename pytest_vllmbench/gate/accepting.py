"""What of a run could be taken into its baseline, and how many boots that needs."""

from collections.abc import Collection

from msgspec.structs import replace

from ..records.results import Decision, PresetResult, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from .baseline import ENOUGH_BOOTS, Baseline

TEXT_BOOTS = 2  # the second shows which answers survive a restart
LEVEL_BOOTS = 3  # enough for a new level, where other entries still show the drift
_OF_AN_ENTRY = (Check.METRIC, Check.CACHE, Check.ITEMS, Check.OUTPUTS)


def is_gain(ruling: Ruling) -> bool:
    return (
        ruling.check is Check.METRIC
        and ruling.status is Status.HELD
        and bool(ruling.comparison and ruling.comparison.gain)
    )


def is_acceptable(ruling: Ruling) -> bool:
    """A difference from the baseline that may be meant. A wrong answer or a missed threshold is not."""
    if ruling.check is Check.BASELINE:  # a new test, or a new workload
        return ruling.status is not Status.HELD
    return (
        ruling.check in _OF_AN_ENTRY
        and ruling.status is Status.BROKEN
        and ruling.cause in (Cause.REGRESSION, Cause.CHANGED)
    )


def changed_keys(decision: Decision) -> list[str]:
    """With new text that only warned."""
    changed = (r.key for r in decision.rulings if is_acceptable(r) or is_gain(r) or r.changes)
    return list(dict.fromkeys(changed))


def obstacles(decision: Decision) -> list[Ruling]:
    return [ruling for ruling in decision.that_are(Status.BROKEN) if not is_acceptable(ruling)]


def boots_needed(baseline: Baseline, result: PresetResult, keys: Collection[str]) -> int:
    """In all, the run's own included. An entry never gets more than its baseline has."""
    timed = {found.key for found in result.measurements() if not found.quality}
    if timed.isdisjoint(keys):
        return min(baseline.boots, TEXT_BOOTS)
    shows_drift = any(
        key not in keys and "output_tps" in entry.metrics and entry.boots >= ENOUGH_BOOTS
        for key, entry in baseline.entries.items()
    )
    return min(baseline.boots, LEVEL_BOOTS if shows_drift else ENOUGH_BOOTS)


def only(result: PresetResult, keys: Collection[str]) -> PresetResult:
    """As a boot that measured nothing else."""
    cases = [
        replace(case, outcome="passed", measurements=own)
        for case in result.cases
        if (own := [found for found in case.measurements if found.key in keys])
    ]
    return replace(
        result, verdict=Verdict.MEASURED, cases=cases, rulings=[], missing={}, selection="accepted"
    )
