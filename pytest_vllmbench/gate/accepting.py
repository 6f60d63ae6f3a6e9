"""What of a run could be taken into its baseline, and how many boots that needs."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..records.results import Decision, PresetResult, Ruling
from ..records.verdicts import Cause, Check, Grade, Status, Verdict
from .baseline import ENOUGH_BOOTS, Baseline

TEXT_BOOTS = 2  # the second shows which answers survive a restart
LEVEL_BOOTS = 3  # enough for a new level, where other entries still show the drift
HALF = 0.5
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


def _is_change(ruling: Ruling) -> bool:
    """With new text that only warned."""
    return is_acceptable(ruling) or is_gain(ruling) or bool(ruling.changes)


def changed_keys(decision: Decision) -> list[str]:
    return list(dict.fromkeys(ruling.key for ruling in decision.rulings if _is_change(ruling)))


def _pairs(key: str, run: Decision, fresh: Decision) -> list[tuple[Ruling, Ruling]]:
    """Each change of the run, with the same check on a fresh boot."""
    return [
        (first, again)
        for first in run.rulings
        if first.key == key and _is_change(first)
        for again in fresh.rulings
        if (again.key, again.check, again.metric) == (key, first.check, first.metric)
    ]


def _share_seen(first: Ruling, again: Ruling) -> float:
    if first.comparison and again.comparison and first.comparison.change:
        return again.comparison.change / first.comparison.change
    return float(_is_change(again))


def is_seen_again(key: str, run: Decision, fresh: Sequence[Decision]) -> bool:
    """One slow or lucky boot must not move the baseline."""

    def repeats(first: Ruling, again: Ruling) -> bool:
        return (share := _share_seen(first, again)) >= HALF or (share > 0 and _is_change(again))

    return sum(any(repeats(*pair) for pair in _pairs(key, run, boot)) for boot in fresh) >= HALF * len(fresh)


def stands_out(keys: Collection[str], run: Decision, fresh: Sequence[Decision]) -> bool:
    """Whether the run moved a number much further than the fresh boots did."""
    pairs = (pair for key in keys for boot in fresh for pair in _pairs(key, run, boot))
    return any(first.comparison and _share_seen(first, again) < HALF for first, again in pairs)


def lost_answers(baseline: Baseline, result: PresetResult) -> list[str]:
    """Under a new workload the gate compares no answers, and that must not let wrong ones in."""
    now = Baseline.empty(result)
    now.add_boot(result)
    return [
        f"{key}: no longer passes {item}"
        for key, entry in now.entries.items()
        if (old := baseline.entries.get(key)) and old.workload != entry.workload
        for item, grade in entry.grades.items()
        if grade is not Grade.OK and old.grades.get(item) is Grade.OK
    ]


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
