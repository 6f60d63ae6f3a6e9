"""Writing baselines. Nothing calls this unless the user asked to record."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path

from ..errors import InputError
from ..files import locked, write_atomically
from ..presets.schema import Preset
from ..records.identity import Identity, identity_changes, setup_changes
from ..records.results import FORMAT, Machine, PresetResult, owner_of
from ..records.store import readable_json
from ..records.verdicts import Status
from . import bars
from .baseline import ENOUGH_BOOTS, Baseline, baseline_path, find_baseline
from .conclusion import against_entries
from .evidence import Scope
from .reference import Reference

Moving = Mapping[str, Collection[str]]  # for some entries, the only metrics whose bars may move
Logged = Callable[[Baseline | None, Baseline], AbstractContextManager[object]]


class Unrecordable(InputError):
    """These boots will never make a baseline, however often it is tried."""


def _require_fit(path: Path, old: Baseline, result: PresetResult, preset: Preset) -> None:
    """Refuses to extend a baseline by a boot that it would fail, or by one of quite another speed."""
    reference = Reference(old)
    rulings = against_entries(result, preset, reference).rulings
    misfits = [str(ruling) for ruling in rulings if ruling.status is Status.BROKEN or ruling.is_uncleared]
    for ruling in rulings:
        if ruling.comparison and ruling.comparison.of_limit < -1 and (ruling.is_gain or ruling.reason):
            misfits.append(f"{ruling.key}: {ruling.metric} is far better ({ruling.comparison.change:+.0%})")
    for key, entry in Baseline.of([result]).entries.items():
        before = old.entries.get(key)
        if before and not before.is_judged_by_flips:
            misfits += [f"{key}: no longer passes {item}" for item in bars.lost_items(before, entry)]
    if misfits:
        raise Unrecordable(
            f"{path}: this boot does not hold against the recorded ones ({misfits[0]}), so it was not added; "
            "mend the server, or record the whole baseline anew"
        )


def _add_boot(path: Path, baseline: Baseline, result: PresetResult) -> None:
    differences = result.machine.changes_since(baseline.machine)
    for case in result.cases:
        for measurement in case.measurements:
            if entry := baseline.entries.get(measurement.key):
                recorded = baseline.stacks.get(entry.stack, {})
                differences += setup_changes(recorded, result.identity_of(case))
                if entry.workload != measurement.workload:
                    differences.append(f"the workload of {measurement.key}")
    if differences:
        raise Unrecordable(
            f"{path}: this boot differs from the recorded ones ({'; '.join(dict.fromkeys(differences))}), "
            "so it was not added; record the whole baseline anew, on one setup"
        )
    baseline.add_boot(result)


def _carry_over(path: Path, old: Baseline, new: Baseline, machine: Machine) -> Iterator[str]:
    """Keeps the entries that this run did not measure, unless they are of another machine."""
    kept = {key: entry for key, entry in old.entries.items() if key not in new.entries}
    moved = machine.changes_since(old.machine)
    if kept and machine.facts.get("client") != old.machine.facts.get("client"):
        moved = identity_changes(old.machine.facts, machine.facts)  # release 0.1.0 gave many hosts one name
    if moved:
        if kept:
            raise Unrecordable(
                f"{path}: is from another machine ({'; '.join(moved)}), and this run would replace only part "
                "of it; run all the tests with --vllmbench-prune, or record's --prune, "
                "or give this machine a name of its own in VLLMBENCH_MACHINE"
            )
        yield f"this replaces a baseline from another machine ({'; '.join(moved)})"
        return
    new.entries |= kept
    new.stacks, new.costs = old.stacks | new.stacks, old.costs | new.costs
    new.passed = sorted({*old.passed, *new.passed})
    new.skipped = old.skipped | new.skipped


def _unmeasured(old: Baseline, boots: Sequence[PresetResult], preset: Preset) -> list[str]:
    scope, measured = Scope.of(boots[0], preset), {m.key for result in boots for m in result.measurements()}
    return [key for key in old.entries if key not in measured and scope.covers(owner_of(key))]


def _hold_bars(
    old: Baseline, new: Baseline, boots: Sequence[PresetResult], preset: Preset, moving: Moving
) -> None:
    reference = Reference(old)
    presets = Scope.of(boots[0], preset).presets
    for key in moving.keys() & old.entries.keys() & new.entries.keys():
        gate = presets.get(owner_of(key), preset).gate
        bars.hold(old.entries[key], new.entries[key], reference, gate, moving[key])


def _ungated(baseline: Baseline) -> Iterator[str]:
    for key, entry in baseline.entries.items():
        if unstable := sum(bool(output.unstable) for output in entry.outputs.values()):
            yield f"{key}: {unstable} of {len(entry.outputs)} prompts are never stable, and are not gated"
        if entry.grades and not any(map(entry.share_right, entry.grades)):
            yield f"{key} guards nothing, as no item was right; that fails under CI unless gate.waive names it"
        if entry.boots < baseline.boots:
            yield f"the entry of {key} has only {entry.boots} boot(s)"


def _updated(
    path: Path,
    stored: Baseline | None,
    boots: Sequence[PresetResult],
    preset: Preset,
    *,
    extend: bool,
    prune: bool,
    moving: Moving | None = None,
) -> tuple[Baseline, list[str]]:
    """Gives the baseline as it would be with these boots, and notes on that. It writes nothing."""
    old = deepcopy(stored)
    first = boots[0]
    notes = [
        f"{m.key} was left out, since its numbers were discarded"
        for result in boots
        for m in result.measurements()
        if m.void
    ]
    for key in _unmeasured(old, boots, preset) if old else ():
        if old and prune:
            del old.entries[key]
            notes.append(f"dropped {key}, which is no longer measured")
        else:
            notes.append(
                f"kept {key}, which was not measured; --vllmbench-prune, or record's --prune, drops it"
            )
    if old and prune:
        scope = Scope.of(first, preset)
        old.passed = [test for test in old.passed if not scope.covers(test)]
        old.skipped = {test: reason for test, reason in old.skipped.items() if not scope.covers(test)}
        old.costs = {test: cost for test, cost in old.costs.items() if not scope.covers(test)}
    new = old if old and extend else Baseline.empty(first)
    for result in boots:
        _add_boot(path, new, result)
    if old and not extend:
        notes += _carry_over(path, old, new, first.machine)
    if stored and extend:
        for result in boots:
            _require_fit(path, stored, result, preset)
        # Further boots show more of the drift. Each a little slower, they must not walk the bar down.
        whole = {key: entry for key, entry in stored.entries.items() if entry.boots >= ENOUGH_BOOTS}
        moving = dict.fromkeys(whole, ())
        for key in whole.keys() & new.entries.keys():
            if whole[key].is_judged_by_flips:  # its bar is each item's share of right answers
                new.entries[key] = whole[key]
    if stored and not first.machine.changes_since(stored.machine):
        _hold_bars(stored, new, boots, preset, moving or {})
        notes += bars.given_up(stored, new, preset.gate)
    notes += _ungated(new)
    new.machine = Baseline.empty(first).machine
    new.format, new.entries = FORMAT, dict(sorted(new.entries.items()))
    new.stacks = {entry.stack: new.stacks.get(entry.stack, {}) for entry in new.entries.values()}
    new.provisional = new.boots < ENOUGH_BOOTS
    return new, notes


def rehearse(
    folder: Path, old: Baseline | None, boot: PresetResult, preset: Preset, *, extend: bool, prune: bool
) -> None:
    """Raises after one boot what `record` would raise after all. A flawed boot tells nothing of the next."""
    if not boot.verdict.fails and boot.trusted() and not any(m.void for m in boot.measurements()):
        path = baseline_path(folder, boot.machine.name, boot.name)
        _updated(path, old, [boot], preset, extend=extend, prune=prune)


def adopt(folder: Path, run: PresetResult, setups: Mapping[str, Identity], logged: Logged) -> Path:
    """Gives entries another setup, and leaves their bars where they are. The file is written inside `logged`."""
    path = baseline_path(folder, run.machine.name, run.name)
    with locked(path.parent):
        old = find_baseline(folder, run.machine, run.name)
        new = deepcopy(old or Baseline.empty(run))
        new.format = FORMAT
        new.move_to_setups(setups)
        with logged(old, new):
            write_atomically(path, readable_json(new))
    return path


def record(
    folder: Path,
    boots: Sequence[PresetResult],
    preset: Preset,
    *,
    extend: bool = False,
    prune: bool = False,
    moving: Moving | None = None,
    setups: Mapping[str, Identity] | None = None,
    logged: Logged = lambda old, new: nullcontext(),
) -> tuple[Baseline, list[str]]:
    """Records the boots of one preset, all or none. Returns the baseline, and what the user should know.

    Other entries get the `setups` that are given for them. The file is written inside `logged`, which gets the old baseline and the new one.
    """
    first = boots[0]
    for result in (result for result in boots if result.verdict.fails):
        raise Unrecordable(f"nothing was recorded for {first.name}, because the run is {result.verdict}")
    if not any(result.trusted() for result in boots):
        raise Unrecordable(f"nothing was recorded for {first.name}, because nothing valid was measured")
    path = baseline_path(folder, first.machine.name, first.name)
    with locked(path.parent):
        old = find_baseline(folder, first.machine, first.name)
        new, notes = _updated(path, old, boots, preset, extend=extend, prune=prune, moving=moving)
        new.move_to_setups(setups or {})
        with logged(old, new):
            write_atomically(path, readable_json(new))
    grade = f"provisional: {new.boots} of {ENOUGH_BOOTS} boots" if new.provisional else f"{new.boots} boots"
    return new, [*dict.fromkeys(notes), f"recorded {path} ({grade})"]
