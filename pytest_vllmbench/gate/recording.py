"""Writing baselines. Nothing calls this unless the user asked to record."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import expm1
from pathlib import Path
from statistics import fmean

from ..errors import InputError
from ..files import locked, write_atomically
from ..presets.schema import Gate
from ..records.raw import digest
from ..records.results import FORMAT, Identity, Measurement, PresetResult, configured, identity_changes
from ..records.store import readable_json
from . import outputs, rule
from .baseline import ENOUGH_BOOTS, Baseline, Entry, baseline_path, read_baseline
from .judge import is_gated, lower_is_better


@dataclass(frozen=True)
class Scope:
    """What a run covered."""

    partial: bool
    folders: Sequence[Path]  # those that a key's file may be relative to

    def has_file(self, name: str) -> bool:
        return any((folder / name).exists() for folder in self.folders)


def unmatched(baseline: Baseline, result: PresetResult, scope: Scope) -> list[str]:
    """Entries that this run should have measured: their test ran, or it or its file is gone."""
    measured = {measurement.key for measurement in result.measurements()}
    cases = {case.key: case for case in result.cases}
    files = {key.partition("::")[0] for key in cases}

    def missing(key: str) -> bool:
        case = cases.get(key.rpartition("#")[0] if key not in cases and "#" in key else key)
        if case:
            return case.outcome != "failed"
        file = key.partition("::")[0]
        return not scope.partial and (file in files or not scope.has_file(file))

    return [key for key in baseline.entries if key not in measured and missing(key)]


def _with_boot(entry: Entry | None, measurement: Measurement, stack: str) -> Entry:
    if entry is None:
        entry = Entry(measurement.kind, 0, stack, measurement.workload, scored=measurement.scored)
    entry.boots += 1
    if not measurement.scored:  # a drift score is relative to the baseline that this one replaces
        for metric, summary in measurement.metrics.items():
            entry.metrics.setdefault(metric, []).append([float(f"{value:.5g}") for value in summary.rounds])
    for cell, status in measurement.cells.items():
        entry.cells[cell] = status if entry.cells.get(cell, status) == status else "unstable"
    entry.outputs = outputs.pooled(entry.outputs, measurement.outputs)
    return entry


def _what_it_gives_up(key: str, old: Entry, new: Entry, gate: Gate) -> list[str]:
    notes = []
    for metric in (name for name in new.metrics if name in old.metrics and is_gated(name, gate)):
        before, after = (fmean(map(rule.typical, entry.metrics[metric])) for entry in (old, new))
        was, now = rule.costs([before, after], lower_is_better(metric, gate))
        if old.workload == new.workload and expm1(now - was) > min(gate.tolerance, 0.03):
            notes.append(f"this lowers the baseline: {key} {metric} goes from {before:.4g} to {after:.4g}")
    if lost := [cell for cell, status in new.cells.items() if status != "ok" and old.cells.get(cell) == "ok"]:
        notes.append(f"this lowers the baseline: {key} no longer passes {', '.join(lost)}")
    if changed := outputs.changes(old.outputs, new.outputs):
        notes.append(f"this accepts {len(changed)} changed output(s) in {key}")
    return notes


def _check_extends(path: Path, baseline: Baseline, result: PresetResult) -> None:
    differences = identity_changes(baseline.machine.facts, result.machine.facts)
    for measurement in result.measurements():
        if entry := baseline.entries.get(measurement.key):
            recorded: Identity = baseline.stacks.get(entry.stack, {})
            differences += identity_changes(configured(recorded), configured(result.identity))
            differences += (
                [f"the workload of {measurement.key}"] if entry.workload != measurement.workload else []
            )
    if differences:
        raise InputError(
            f"{path}: this boot differs from the recorded ones ({'; '.join(dict.fromkeys(differences))}), "
            "so it was not added; record anew with --vllmbench-update"
        )


def record(
    folder: Path, boots: Sequence[PresetResult], gate: Gate, *, extend: bool, scope: Scope
) -> list[str]:
    """Records the boots of one preset, all or none. Returns what the user should know."""
    first = boots[0]
    for result in boots:
        if failed := result.failure("quality") or result.failure():
            raise InputError(f"nothing was recorded for {first.name}, because {failed.key} failed")
    path = baseline_path(folder, first.machine.name, first.name)
    with locked(path.parent):
        old = read_baseline(path)
        new = Baseline(FORMAT, first.name, first.machine, True, {}, {})
        notes: list[str] = []
        if old and extend:
            _check_extends(path, old, first)
            new = old
        for result in boots:
            _check_extends(path, new, result)
            stack = digest(configured(result.identity))
            new.stacks.setdefault(stack, result.identity)
            for measurement in result.measurements():
                if measurement.void:
                    notes.append(f"{measurement.key} is void, so it was left out")
                else:
                    new.entries[measurement.key] = _with_boot(
                        new.entries.get(measurement.key), measurement, stack
                    )
        if not any(not measurement.void for result in boots for measurement in result.measurements()):
            raise InputError(f"nothing was recorded for {first.name}, because nothing valid was measured")
        if old and not extend:
            notes += _carry_over(path, old, new, unmatched(old, first, scope), gate)
        for key, entry in new.entries.items():
            if unstable := [output for output in entry.outputs.values() if output.unstable]:
                notes.append(
                    f"{key}: {len(unstable)} of {len(entry.outputs)} prompts are never stable, and are not gated"
                )
        new.entries = dict(sorted(new.entries.items()))
        new.stacks = {entry.stack: new.stacks.get(entry.stack, {}) for entry in new.entries.values()}
        new.provisional = new.boots < ENOUGH_BOOTS
        write_atomically(path, readable_json(new))
    grade = f"provisional: {new.boots} of {ENOUGH_BOOTS} boots" if new.provisional else f"{new.boots} boots"
    return [*notes, f"recorded {path} ({grade})"]


def _carry_over(path: Path, old: Baseline, new: Baseline, gone: list[str], gate: Gate) -> list[str]:
    """Keeps the entries that this run did not measure, and says what the new ones give up."""
    kept = {key: entry for key, entry in old.entries.items() if key not in new.entries and key not in gone}
    if moved := identity_changes(old.machine.facts, new.machine.facts):
        if kept:
            raise InputError(
                f"{path}: is from another machine ({'; '.join(moved)}), and this run would replace only part "
                "of it; run all the tests, or name this machine with --vllmbench-machine"
            )
        return [f"this replaces a baseline from another machine ({'; '.join(moved)})"]
    notes = [f"dropped {key}, which is no longer measured" for key in gone]
    for key, entry in new.entries.items():
        notes += _what_it_gives_up(key, old.entries[key], entry, gate) if key in old.entries else []
    new.entries |= kept
    new.stacks = old.stacks | new.stacks
    return notes


def as_baseline(result: PresetResult) -> Baseline:
    """One boot as a baseline in memory."""
    entries = {measurement.key: _with_boot(None, measurement, "run") for measurement in result.trusted()}
    return Baseline(FORMAT, result.name, result.machine, True, {"run": result.identity}, entries)
