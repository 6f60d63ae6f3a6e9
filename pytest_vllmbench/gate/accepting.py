"""What of a run could be taken into its baseline, and how many boots that needs."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..presets.schema import Preset
from ..records.identity import Identity, is_another_setup
from ..records.results import Comparison, Decision, PresetResult, Ruling, owner_of
from ..records.verdicts import Cause, Check, Status, Verdict
from . import bars
from .baseline import ENOUGH_BOOTS, Baseline
from .evidence import Scope
from .reference import Reference

TEXT_BOOTS = 2  # the second shows which answers survive a restart
LEVEL_BOOTS = 3  # enough for a new level, where other entries still show the drift
HALF = 0.5
_OF_AN_ENTRY = (Check.METRIC, Check.CACHE, Check.ITEMS, Check.OUTPUTS)


def is_acceptable(ruling: Ruling) -> bool:
    """A difference from the baseline that may be meant. A wrong answer or a missed threshold is not."""
    if ruling.check is Check.BASELINE:  # a new test, or a new workload
        return ruling.status is not Status.HELD
    is_loss = ruling.status is Status.BROKEN or ruling.is_uncleared
    return is_loss and ruling.check in _OF_AN_ENTRY and ruling.cause in (Cause.REGRESSION, Cause.CHANGED)


def _is_change(ruling: Ruling) -> bool:
    """Also counts new text that only warned."""
    return is_acceptable(ruling) or ruling.is_gain or bool(ruling.changes or ruling.came_right)


def changed_keys(decision: Decision) -> list[str]:
    return list(dict.fromkeys(ruling.key for ruling in decision.rulings if _is_change(ruling)))


def held_keys(boot: PresetResult, decision: Decision) -> set[str]:
    """Gives the measurements of a boot that are valid, and against which nothing speaks."""
    doubted = {ruling.key for ruling in decision.rulings if ruling.status is not Status.HELD}
    return {found.key for found in boot.trusted() if doubted.isdisjoint((found.key, owner_of(found.key)))}


def new_setups(baseline: Baseline, run: PresetResult) -> dict[str, Identity]:
    """Gives the setup on which a run has measured each entry, where that is not the entry's own."""
    return {
        found.key: run.identity_of(case)
        for case in run.cases
        for found in case.measurements
        if (entry := baseline.entries.get(found.key))
        if is_another_setup(baseline.stacks.get(entry.stack, {}), run.identity_of(case))
    }


def _repeats(first: Ruling, again: Ruling) -> bool:
    if (again.key, again.check, again.metric) != (first.key, first.check, first.metric):
        return False
    if not (first.comparison and again.comparison and first.comparison.of_limit):
        return _is_change(again)
    share = again.comparison.of_limit / first.comparison.of_limit
    return share >= HALF or (share > 0 and _is_change(again))


def seen_again(run: Decision, fresh: Sequence[Decision]) -> list[Ruling]:
    """Picks the changes that half of the fresh boots show too. One odd boot must not move the baseline."""
    return [
        first
        for first in filter(_is_change, run.rulings)
        if sum(any(_repeats(first, again) for again in boot.rulings) for boot in fresh) >= HALF * len(fresh)
    ]


def moves_between(
    old: Baseline, new: Baseline, reference: Reference, run: PresetResult, preset: Preset
) -> dict[tuple[str, str], Comparison]:
    """Compares each gated metric of two sets of boots, by its key and its name."""
    presets = Scope.of(run, preset).presets
    return {
        (key, metric): found
        for key in new.entries
        if key in old.entries and old.entries[key] != new.entries[key]
        for metric, found in bars.moves(
            old.entries[key], new.entries[key], reference, presets.get(owner_of(key), preset).gate
        ).items()
    }


def moving_metrics(
    changes: Sequence[Ruling], taken: Baseline, reference: Reference, run: PresetResult, preset: Preset
) -> dict[str, set[str]]:
    """Says whose bars move: those that changed, and beside a loss those that it drags past their tolerance."""
    moving: dict[str, set[str]] = {ruling.key: set() for ruling in changes}
    presets = Scope.of(run, preset).presets
    for ruling in changes:
        key = ruling.key
        moving[key].add(ruling.metric)
        if ruling.is_suspect and key in taken.entries:
            gate = presets.get(ruling.test, preset).gate
            old = reference.baseline.entries[key]
            moving[key].update(bars.past_tolerance(old, taken.entries[key], reference, gate))
    return moving


def lost_answers(baseline: Baseline, result: PresetResult) -> list[str]:
    """Under a new workload the gate compares no answers, and that must not let wrong ones in."""
    now = Baseline.empty(result)
    now.add_boot(result)
    return [
        f"{key}: no longer passes {item}"
        for key, entry in now.entries.items()
        if (old := baseline.entries.get(key)) and old.workload != entry.workload
        for item in bars.lost_items(old, entry)
    ]


def obstacles(decision: Decision) -> list[Ruling]:
    losses = (ruling for ruling in decision.rulings if ruling.status is Status.BROKEN or ruling.is_uncleared)
    return [ruling for ruling in losses if not is_acceptable(ruling)]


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
