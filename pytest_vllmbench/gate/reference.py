"""What a run is compared with: a baseline, arm A or an older run."""

from collections.abc import Sequence
from functools import cached_property

from ..presets.schema import Gate
from ..records.catalog import Kind, kind_of
from ..records.identity import Identity, identity_changes, unseen
from ..records.raw import digest
from ..records.results import OWN, Machine, Measurement, owner_of
from ..redact import scrub_data
from ..stats.noise import Learned, Noise
from ..stats.thresholds import Limits
from .baseline import ENOUGH_BOOTS, Baseline, Entry
from .history import Series
from .metrics import Scale, gated_in, tolerance_of


def _kind(entry: Entry, metric: str) -> Kind:
    """Without figures for each prompt, as in format 1, luck in the text looks like drift."""
    return "rate" if kind_of(metric) == "acceptance" and not entry.drafted else kind_of(metric)


class Reference:
    """A baseline as seen from one machine. With no `machine`, as in an A/B, any machine compares.

    Noise and limits come from the whole baseline, so that -k and the order of tests do not change them.
    """

    def __init__(
        self, baseline: Baseline, machine: Machine | None = None, history: Sequence[Series] = ()
    ) -> None:
        self.baseline = baseline
        self._history = history
        self._other_machine = machine.changes_since(baseline.machine) if machine else []
        self._gated: dict[str, list[tuple[str, Entry]]] = {}  # by the settings of the gate
        self._noise: dict[tuple[str, Kind], Noise] = {}
        self.by_test: dict[str, dict[str, Entry]] = {}
        for key, entry in baseline.entries.items():
            self.by_test.setdefault(owner_of(key), {})[key] = entry

    @cached_property
    def without_history(self) -> "Reference":
        return Reference(self.baseline)

    def with_baseline(self, baseline: Baseline) -> "Reference":
        return Reference(baseline, history=self._history)

    def obstacle(self, measurement: Measurement) -> str:
        """Why its entry says nothing about this measurement; empty if it does, or if there is none."""
        if self._other_machine:
            return f"the baseline is from another machine ({'; '.join(self._other_machine)})"
        entry = self.baseline.entries.get(measurement.key)
        if entry is None or entry.workload == measurement.workload:
            return ""
        # An older baseline may hold a value that is masked today.
        sides = entry.workload, measurement.workload
        old, new = ({k: str(scrub_data(v)) for k, v in side.items()} for side in sides)
        return f"the workload changed ({'; '.join(identity_changes(old, new))})" if old != new else ""

    def entry_for(self, measurement: Measurement) -> Entry | None:
        return None if self.obstacle(measurement) else self.baseline.entries.get(measurement.key)

    def setup_of(self, entry: Entry) -> Identity:
        return self.baseline.stacks.get(entry.stack, {})

    def setup_changes(self, test: str, identity: Identity) -> list[str]:
        """How a setup differs from those that a test's entries were recorded on."""
        stacks = dict.fromkeys(entry.stack for entry in self.by_test.get(test, {}).values())
        changes = (c for s in stacks for c in identity_changes(self.baseline.stacks.get(s, {}), identity))
        return list(dict.fromkeys(changes))

    def unseen(self, test: str, identity: Identity) -> list[str]:
        """Says which parts of a setup could not be compared with those of a test's entries."""
        recorded = map(self.setup_of, self.by_test.get(test, {}).values())
        return list(dict.fromkeys(gap for old in recorded for gap in unseen(old, identity)))

    def limits(self, entry: Entry, metric: str, gate: Gate) -> Limits:
        return Limits.of(
            tolerance_of(metric, gate),
            gate.drift,
            first_token=kind_of(metric) == "first token",
            gated=len(self._gated_metrics(gate)),
            of_items=metric in entry.errors or bool(entry.grades),
        )

    def noise(self, entry: Entry, metric: str, gate: Gate) -> Noise:
        if entry.kind == OWN:  # a user's number need not move with the machine's speed
            return Noise(gate.drift**2)
        kind = _kind(entry, metric)
        key = gate.model_dump_json(), kind
        if key not in self._noise:
            alike = [
                Scale.of(name, other, gate).sample(name, other)
                for name, other in self._gated_metrics(gate)
                if other.kind != OWN and name in other.metrics and _kind(other, name) == kind
            ]
            self._noise[key] = Noise.of(kind, alike, gate.drift, self._learned(kind, gate))
        return self._noise[key]

    def knows_drift(self, entry: Entry, metric: str, gate: Gate) -> bool:
        runs = self.noise(entry, metric, gate).learned.runs
        return entry.kind != OWN and entry.boots + runs >= ENOUGH_BOOTS

    def _gated_metrics(self, gate: Gate) -> list[tuple[str, Entry]]:
        key = gate.model_dump_json()
        if key not in self._gated:
            entries = self.baseline.entries.values()
            self._gated[key] = [(metric, entry) for entry in entries for metric in gated_in(entry, gate)]
        return self._gated[key]

    def _learned(self, kind: Kind, gate: Gate) -> Learned:
        losses = []
        for series in self._history:
            entry = self.baseline.entries.get(series.key)
            if not entry or series.metric not in entry.metrics or _kind(entry, series.metric) != kind:
                continue
            if series.workload in (None, digest(entry.workload, 8)):
                scale = Scale.of(series.metric, entry, gate)
                level = scale.sample(series.metric, entry).centre
                losses.append([cost - level for cost in scale.costs(series.values)])
        return Learned.of(losses, Limits.of(gate.tolerance, gate.drift, first_token=kind == "first token"))
