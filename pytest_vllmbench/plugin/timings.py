"""What earlier runs and other presets say of the time that a preset's tests take."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..gate.baseline import read_baseline
from ..host.machine import slug
from ..presets.schema import Preset
from ..records.identity import Identity, is_a_setting
from ..records.results import HistoryEntry, PresetResult
from ..records.schedule import Timing
from ..records.store import Store, preset_folder
from ..servers.identity import asked_for

MOST_RUNS = 3  # the last one may have run only some tests


def of_run(result: PresetResult, source: str = "an earlier run") -> Timing:
    """Gives a run's times. A test that broke off says nothing of what it takes."""
    whole = [case for case in result.cases if case.outcome != "failed" or case.by_gate]
    costs = {case.key: case.cost for case in whole if case.cost}
    boot_seconds = max((boot.seconds for boot in result.servers if not boot.kept), default=0.0)
    return Timing(source, costs, boot_seconds)


def _distance(wanted: Identity, setup: Identity) -> int:
    """Counts the settings in which two setups differ."""
    return sum(wanted.get(key) != setup.get(key) for key in wanted | setup if is_a_setting(key))


def _for_another_setup(timing: Timing, distance: int) -> Timing:
    """Leaves out the tests that did not apply there, since they may apply here."""
    costs = {test: cost for test, cost in timing.costs.items() if cost.shows_work or not distance}
    return Timing(timing.source, costs, timing.boot_seconds)


def _of_runs(store: Store, entries: Sequence[HistoryEntry], name: str, wanted: Identity) -> Iterator[Timing]:
    for entry in entries[:MOST_RUNS]:
        source = "an earlier run" if entry.preset == name else f"a run of {entry.preset}"
        distance = 0 if entry.preset == name else _distance(wanted, entry.identity)
        with suppress(InputError):  # its folder may have been deleted
            for result in store.load(entry.run).presets:
                if result.name == entry.preset:
                    yield _for_another_setup(of_run(result, source), distance)


def _of_baselines(folder: Path, machine: str, wanted: Identity, name: str) -> list[Timing]:
    """Gives the times of the other presets of a model, with the most alike setup first."""
    found = []
    for path in sorted(folder.glob(f"{machine}/*.json")):
        with suppress(InputError):
            baseline = None if path.stem == preset_folder(name) else read_baseline(path)
            setup = next(iter(baseline.stacks.values()), {}) if baseline else {}
            if baseline and setup.get("model") == wanted.get("model"):
                timing = Timing(f"the baseline of {baseline.preset}", baseline.costs, baseline.boot_seconds)
                found.append((_distance(wanted, setup), timing))
    found.sort(key=lambda pair: pair[0])
    return [_for_another_setup(timing, distance) for distance, timing in found]


def from_elsewhere(
    preset: Preset, store: Store, history: Sequence[HistoryEntry], baselines: Path, label: str | None
) -> list[Timing]:
    """Gives the times of the preset's own runs, and then those of other presets of its model on this machine."""
    wanted = asked_for(preset)
    model = wanted.get("model")
    runs = [
        entry for entry in reversed(history) if entry.metrics and model in (None, entry.identity.get("model"))
    ]
    own = list(_of_runs(store, [entry for entry in runs if entry.preset == preset.name], preset.name, wanted))
    if model is None or any(baselines.glob(f"*/{preset_folder(preset.name)}.json")):
        return own
    machine = slug(label) if label else history[-1].machine if history else "*"
    others = sorted(
        (entry for entry in runs if entry.preset != preset.name),
        key=lambda entry: _distance(wanted, entry.identity),
    )
    return [
        *own,
        *_of_baselines(baselines, machine, wanted, preset.name),
        *_of_runs(store, others, preset.name, wanted),
    ]
