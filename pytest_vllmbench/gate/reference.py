"""What a run is compared with: a baseline, arm A or an older run."""

from ..presets.schema import Gate
from ..records.catalog import Kind, kind_of
from ..records.results import OWN, Identity, Machine, Measurement, identity_changes, owner_of
from ..redact import scrub_data
from . import rule
from .baseline import ENOUGH_BOOTS, Baseline, Entry
from .comparison import Scale, is_gated
from .drift import History


def _kind(entry: Entry, metric: str) -> Kind:
    """Without figures for each prompt, as in format 1, luck in the text looks like drift."""
    return "rate" if kind_of(metric) == "acceptance" and not entry.drafted else kind_of(metric)


class Reference:
    """A baseline as seen from one machine. With no `machine`, as in an A/B, any machine compares."""

    def __init__(
        self, baseline: Baseline, machine: Machine | None = None, history: History | None = None
    ) -> None:
        self.baseline, self._history = baseline, history or {}
        self._other_machine = machine.changes_since(baseline.machine) if machine else []
        self._noise: dict[tuple[str, Kind], rule.Noise] = {}
        self.by_test: dict[str, dict[str, Entry]] = {}
        for key, entry in baseline.entries.items():
            self.by_test.setdefault(owner_of(key), {})[key] = entry

    def obstacle(self, measurement: Measurement) -> str:
        """Why its entry says nothing about this measurement; empty if it does, or if there is none."""
        if self._other_machine:
            return f"the baseline is from another machine ({'; '.join(self._other_machine)})"
        if (entry := self.baseline.entries.get(measurement.key)) is None:
            return ""
        # An older baseline may hold a value that is masked today.
        sides = entry.workload, measurement.workload
        old, new = ({k: str(scrub_data(v)) for k, v in side.items()} for side in sides)
        return f"the workload changed ({'; '.join(identity_changes(old, new))})" if old != new else ""

    def entry_for(self, measurement: Measurement) -> Entry | None:
        return None if self.obstacle(measurement) else self.baseline.entries.get(measurement.key)

    def setup_changes(self, test: str, identity: Identity) -> list[str]:
        """How a setup differs from those that a test's entries were recorded on."""
        stacks = dict.fromkeys(entry.stack for entry in self.by_test.get(test, {}).values())
        changes = (c for s in stacks for c in identity_changes(self.baseline.stacks.get(s, {}), identity))
        return list(dict.fromkeys(changes))

    def noise(self, entry: Entry, metric: str, gate: Gate) -> rule.Noise:
        """It comes from the whole baseline, so that -k and the order of tests change no verdict."""
        kind = _kind(entry, metric)
        if (key := (gate.model_dump_json(), kind)) not in self._noise:
            self._noise[key] = self._pooled(kind, gate)
        pooled = self._noise[key]
        # A user's number need not move with the machine's speed.
        return rule.Noise(pooled.gated, gate.drift**2, 0.0, False) if entry.kind == OWN else pooled

    def knows_drift(self, metric: str, entry: Entry) -> bool:
        return entry.boots + self._history.get(_kind(entry, metric), rule.Seen()).runs >= ENOUGH_BOOTS

    def _pooled(self, kind: Kind, gate: Gate) -> rule.Noise:
        gated = [
            (metric, entry)
            for entry in self.baseline.entries.values()
            for metric in (*entry.metrics, *entry.percentiles)
            if is_gated(metric, entry.kind, gate)
        ]
        alike = [
            Scale.of(metric, entry, gate).recorded(metric, entry)
            for metric, entry in gated
            if entry.kind != OWN and metric in entry.metrics and _kind(entry, metric) == kind
        ]
        return rule.Noise.of(kind, alike, len(gated), gate.drift, self._history.get(kind, rule.Seen()))
