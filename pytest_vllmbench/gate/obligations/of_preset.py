"""What the preset asks for: thresholds, log rules, and the names that it gates."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ...errors import suggest
from ...presets.expectations import Expectation
from ...presets.schema import Gate
from ...records import catalog
from ...records.findings import Level
from ...records.results import OWN, Measurement, Ruling, owner_of
from ...records.verdicts import Cause, Check
from ...redact import scrub
from ..evidence import Evidence, Scope
from ..outputs import never_stable
from ..reference import Reference
from .base import MISSED_BEFORE, Obligation


@dataclass(frozen=True)
class ThresholdHolds(Obligation):
    """One condition of `expect` holds wherever it is measured, and something measures it."""

    check = Check.THRESHOLD
    wanted: Expectation
    tests: Collection[str]  # those whose preset has it
    scope: Scope
    reference: Reference | None

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        covered = [
            measurement
            for key, measurement in evidence.measurements.items()
            if owner_of(key) in self.tests and self.wanted.covers(key)
        ]
        rulings = [ruling for measurement in covered if (ruling := self._on(measurement))]
        yield from rulings or self._unmeasured(evidence, covered)

    def _on(self, measurement: Measurement) -> Ruling | None:
        wanted, key, found = self.wanted, measurement.key, measurement.summary(self.wanted.metric)
        unit = measurement.unit(wanted.metric)
        expects = f"the preset expects {wanted.operator} {wanted.limit(unit):g}"
        entry = self.reference.entry_for(measurement) if self.reference else None
        recorded = [value for boot in entry.values(wanted.metric) for value in boot] if entry else []
        if found is None:
            lost = recorded and not measurement.void
            reason = f"{wanted.metric} is no longer measured, and {expects}"
            return self.unchecked(reason, key, wanted.metric) if lost else None
        reason = f"{wanted.metric} is {found.value:.4g}, and {expects}"
        if measurement.void:
            why = ", ".join(f.code for f in measurement.findings if f.level is not Level.MARK)
            return self.unchecked(
                f"{reason}, but that number was discarded ({why})", key, wanted.metric, Cause.INVALID
            )
        if wanted.holds(found.value, unit):
            return self.held(key, wanted.metric)
        if recorded and not any(wanted.holds(value, unit) for value in recorded):
            reason += MISSED_BEFORE
        return self.broken(
            Cause.QUALITY if measurement.quality else Cause.THRESHOLD, reason, key, wanted.metric
        )

    def _unmeasured(self, evidence: Evidence, covered: list[Measurement]) -> Iterator[Ruling]:
        wanted, reason = self.wanted, f"expect: nothing measured {self.wanted.name}, so it was not checked"
        awaits_baseline = wanted.metric in catalog.RESCORED and any(
            found.scored or found.vectors for found in covered
        )
        left_out = any(test not in evidence.tests for test in self.scope.missing)
        if self.scope.narrowed:
            if wanted.tests and any(map(wanted.covers, self.scope.missing)):
                yield self.unchecked(reason, metric=wanted.metric, cause=Cause.OTHER)
        elif evidence.cut_short or awaits_baseline or left_out or not self.tests:
            yield self.unchecked(reason, metric=wanted.metric, cause=Cause.OTHER)
        else:
            fix = "add a test that measures it, or remove it"
            yield self.broken(Cause.OTHER, f"{reason}; {fix}", metric=wanted.metric)


@dataclass(frozen=True)
class LogObeys(Obligation):
    """The log of each boot has a required pattern, or lacks a forbidden one."""

    check = Check.LOG
    pattern: str
    required: bool
    variant: str

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        name, pattern = "log.require" if self.required else "log.forbid", scrub(self.pattern)
        for boot in (boot for boot in evidence.boots if boot.identity and boot.variant == self.variant):
            if pattern not in boot.log:
                why = "the server's whole log could not be read, as an attached one's cannot"
                yield self.unchecked(f"{name}: {pattern!r}: {why}", cause=Cause.OTHER)
            elif problem := log_problem(pattern, self.required, boot.log[pattern]):
                yield self.broken(Cause.INVALID, problem)
            else:
                yield self.held()


@dataclass(frozen=True)
class SomeTextIsStable(Obligation):
    """Where a changed hash is to fail, there is a hash that could."""

    check = Check.OUTPUTS
    tests: Collection[str]

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for key, measurement in evidence.measurements.items():
            texts = measurement.outputs.values()
            if texts and owner_of(key) in self.tests and all(text.unstable for text in texts):
                yield self.broken(Cause.BASELINE, never_stable(len(texts)), key, "stable_share")


def log_problem(pattern: str, required: bool, line: str | None) -> str | None:
    if required:
        return f"log.require: no line has {pattern!r}" if line is None else None
    return None if line is None else f"log.forbid: the log says: {line}"


@dataclass(frozen=True)
class NamesMatch(Obligation):
    """Each name in `gate` matches a metric. One of ours may be absent on a server that lacks its feature."""

    check = Check.GATED_NAME
    gate: Gate
    tests: Collection[str]  # all that have this list of metrics
    narrowed: bool
    reference: Reference | None

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        listed, measured = self.gate.metrics or [], evidence.measurements.values()
        names = dict.fromkeys([*listed, *self.gate.tolerances, *self.gate.directions])
        entries = self.reference.baseline.entries.values() if self.reference else ()
        absent = [
            name
            for name in names
            if not any(found.summary(name) for found in measured) and not any(e.values(name) for e in entries)
        ]
        for name in absent if not evidence.cut_short else ():
            # A run of some tests cannot know what the others measure, unless the baseline says so.
            unknowable = self.narrowed and not (self.reference and catalog.definition(name))
            if not (name in catalog.METRICS or unknowable):
                yield self._unmatched(name, measured)
        own = [found for found in measured if owner_of(found.key) in self.tests]
        timed = any("output_tps" in found.metrics or found.kind == OWN for found in own)
        gates_nothing = listed and timed and not any(found.summary(name) for found in own for name in listed)
        if gates_nothing and not evidence.cut_short and (not self.narrowed or set(listed) <= set(absent)):
            yield self._unmatched(listed[0], measured)

    def _unmatched(self, name: str, measured: Iterable[Measurement]) -> Ruling:
        known = {metric for found in measured for metric in found.metrics} - {name}
        reason = f"gate: no test that is gated by {name} measures it; {suggest(name, known)}"
        return self.broken(Cause.OTHER, reason, metric=name)
