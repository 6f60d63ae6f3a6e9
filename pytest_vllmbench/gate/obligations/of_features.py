"""What `features()` asks for: that the server does what it accepts, and keeps what it had."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...records.results import FeatureTry, Measurement, Ruling, owner_of
from ...records.verdicts import Cause, Check
from ..evidence import Evidence, Scope
from ..reference import Reference
from .base import Obligation

_GONE = FeatureTry("not offered", "the server no longer lists it")


@dataclass(frozen=True)
class FeaturesWork(Obligation):
    """No feature is accepted and then ignored, and each that worked in the reference still does."""

    check = Check.FEATURE
    scope: Scope
    reference: Reference | None

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for measurement in evidence.measurements.values():
            if measurement.features and not measurement.void:
                yield from self._each(measurement)

    def _each(self, measurement: Measurement) -> Iterator[Ruling]:
        key = measurement.key
        waived = self.scope.presets[owner_of(key)].gate.waive
        entry = self.reference.entry_for(measurement) if self.reference else None
        had = entry.features if entry else []
        for name, found in (dict.fromkeys(had, _GONE) | measurement.features).items():
            if found.state == "works":
                yield self.held(key, name)
            elif found.state != "broken" and name not in had:
                continue
            elif name in waived:
                yield self.held(key, name, f"the feature '{name}' is waived: {found.story}")
            elif found.state == "broken":
                yield self.broken(Cause.QUALITY, f"the feature '{name}' is broken: {found.story}", key, name)
            elif found.state == "not offered":
                lost = f"regression: the server lost the feature '{name}': {found.story}"
                yield self.broken(Cause.REGRESSION, lost, key, name)
            else:
                why = f"the feature '{name}' worked in the baseline, and was not seen now: {found.story}"
                yield self.unchecked(why, key, name, Cause.OTHER)
