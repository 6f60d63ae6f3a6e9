"""Writing baselines. Nothing calls this unless the user asked to record."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path

from ..errors import InputError
from ..files import locked, write_atomically
from ..presets.schema import Gate, Preset
from ..records.results import FORMAT, Machine, PresetResult, configured, identity_changes, owner_of
from ..records.store import readable_json
from ..records.verdicts import Grade
from . import outputs
from .baseline import ENOUGH_BOOTS, Baseline, Entry, baseline_path, find_baseline
from .comparison import Scale, is_gated, lower_is_better
from .evidence import Scope


class Unrecordable(InputError):
    """These boots will never make a baseline, however often it is tried."""


def _level(metric: str, entry: Entry, gate: Gate) -> float:
    """The figure that the gate shows for it."""
    scale = Scale.of(metric, entry, gate)
    return scale.value(scale.recorded(metric, entry).centre)


def _what_it_gives_up(key: str, old: Entry, new: Entry, gate: Gate) -> Iterator[str]:
    for metric in (name for name in new.metrics if name in old.metrics and is_gated(name, new.kind, gate)):
        before, after = (_level(metric, entry, gate) for entry in (old, new))
        worse = after - before if lower_is_better(metric, new, gate) else before - after
        if old.workload == new.workload and worse > min(gate.tolerance, 0.03) * abs(before):
            yield f"this lowers the baseline: {key} {metric} goes from {before:.4g} to {after:.4g}"
    lost = [
        item for item, now in new.grades.items() if now is not Grade.OK and old.grades.get(item) is Grade.OK
    ]
    if lost:
        yield f"this lowers the baseline: {key} no longer passes {', '.join(lost[:10])}"
    if changed := outputs.changed(old.outputs, new.outputs):
        yield f"this accepts {len(changed)} changed output(s) in {key}"


def _add_boot(path: Path, baseline: Baseline, result: PresetResult) -> None:
    differences = result.machine.changes_since(baseline.machine)
    for case in result.cases:
        for measurement in case.measurements:
            if entry := baseline.entries.get(measurement.key):
                recorded = baseline.stacks.get(entry.stack, {})
                differences += identity_changes(configured(recorded), configured(result.identity_of(case)))
                if entry.workload != measurement.workload:
                    differences.append(f"the workload of {measurement.key}")
    if differences:
        raise Unrecordable(
            f"{path}: this boot differs from the recorded ones ({'; '.join(dict.fromkeys(differences))}), "
            "so it was not added; record the whole baseline anew, on one setup"
        )
    baseline.add_boot(result)


def _carry_over(path: Path, old: Baseline, new: Baseline, gate: Gate, machine: Machine) -> Iterator[str]:
    """Keeps the entries that this run did not measure, and says what the new ones give up."""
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
    for key in (key for key in new.entries if key in old.entries):
        yield from _what_it_gives_up(key, old.entries[key], new.entries[key], gate)
    new.entries |= kept
    new.stacks, new.costs = old.stacks | new.stacks, old.costs | new.costs
    new.passed = sorted({*old.passed, *new.passed})


def _unmeasured(old: Baseline, boots: Sequence[PresetResult], preset: Preset) -> list[str]:
    scope, measured = Scope.of(boots[0], preset), {m.key for result in boots for m in result.measurements()}
    return [key for key in old.entries if key not in measured and scope.covers(owner_of(key))]


def _updated(
    path: Path,
    old: Baseline | None,
    boots: Sequence[PresetResult],
    preset: Preset,
    *,
    extend: bool,
    prune: bool,
) -> tuple[Baseline, list[str]]:
    """The baseline as it would be with these boots, and notes on that. It uses up `old`, and writes nothing."""
    first = boots[0]
    notes = [
        f"{m.key} is void, so it was left out" for result in boots for m in result.measurements() if m.void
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
        old.costs = {test: cost for test, cost in old.costs.items() if not scope.covers(test)}
    new = old if old and extend else Baseline.empty(first)
    for result in boots:
        _add_boot(path, new, result)
    if old and not extend:
        notes += _carry_over(path, old, new, preset.gate, first.machine)
    for key, entry in new.entries.items():
        if unstable := sum(bool(output.unstable) for output in entry.outputs.values()):
            notes.append(
                f"{key}: {unstable} of {len(entry.outputs)} prompts are never stable, and are not gated"
            )
        if entry.boots < new.boots:
            notes.append(f"the entry of {key} has only {entry.boots} boot(s)")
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
        _updated(path, deepcopy(old), [boot], preset, extend=extend, prune=prune)


def record(
    folder: Path, boots: Sequence[PresetResult], preset: Preset, *, extend: bool, prune: bool
) -> tuple[Baseline, list[str]]:
    """Records the boots of one preset, all or none. Returns the baseline, and what the user should know."""
    first = boots[0]
    for result in (result for result in boots if result.verdict.fails):
        raise Unrecordable(f"nothing was recorded for {first.name}, because the run is {result.verdict}")
    if not any(result.trusted() for result in boots):
        raise Unrecordable(f"nothing was recorded for {first.name}, because nothing valid was measured")
    path = baseline_path(folder, first.machine.name, first.name)
    with locked(path.parent):
        old = find_baseline(folder, first.machine, first.name)
        new, notes = _updated(path, old, boots, preset, extend=extend, prune=prune)
        write_atomically(path, readable_json(new))
    grade = f"provisional: {new.boots} of {ENOUGH_BOOTS} boots" if new.provisional else f"{new.boots} boots"
    return new, [*dict.fromkeys(notes), f"recorded {path} ({grade})"]
