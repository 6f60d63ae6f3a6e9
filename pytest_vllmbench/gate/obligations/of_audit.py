"""What the audit asks for. It needs no baseline; one only tightens it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...records.results import Measurement, PathTry, Ruling, owner_of
from ...records.verdicts import Cause, Check
from .. import audit
from ..evidence import Evidence, Scope
from ..reference import Reference
from .base import Obligation

WARNING = 0.01


def metric_of(path: str) -> str:
    return f"audit_{'surprise' if path == 'sampler' else 'kl'}.{path}"


def limit_for(
    measurement: Measurement, path: str, reference: Reference | None, chosen: float | None
) -> float:
    entry = reference.entry_for(measurement) if reference else None
    recorded = [value for boot in entry.values(metric_of(path)) for value in boot] if entry else []
    return audit.limit_of(path, measurement.paths, recorded, chosen)


def _shown(found: PathTry) -> str:
    if (bad := found.bad_token) is None:
        return ""
    wanted = "its logprobs are off there" if bad.wanted == bad.token else f"the best is {bad.wanted!r}"
    return (
        f"\n  first bad token, number {bad.place}: {f'{bad.before}>>>{bad.token}<<<{bad.after}'!r}; {wanted}"
    )


@dataclass(frozen=True)
class DecodesAsItPrefills(Obligation):
    """On each path, the decoded tokens are those that the server's own prefill and logprobs call for."""

    check = Check.AUDIT
    scope: Scope
    reference: Reference | None

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for measurement in evidence.measurements.values():
            if measurement.paths and not measurement.void:
                yield from self._paths(measurement)
                yield from self._lost(measurement)

    def _paths(self, measurement: Measurement) -> Iterator[Ruling]:
        key, paths = measurement.key, measurement.paths
        chosen = self.scope.presets[owner_of(key)].quality.audit.max_kl
        limits = {path: limit_for(measurement, path, self.reference, chosen) for path in paths}
        faults = {path: audit.fault_of(tries, limits[path]) for path, tries in paths.items()}
        right = "right alone; " if "alone" in paths and not faults["alone"] else ""
        for path, tries in paths.items():
            label, metric, worst = tries[0].label, metric_of(path), max(found.kl or 0 for found in tries)
            if fault := faults[path]:
                reason = f"audit: {right}wrong {label}: {fault[0]}{_shown(fault[1])}"
                yield self.broken(Cause.QUALITY, reason, key, metric)
            elif audit.is_doubtful(tries, limits[path]):
                yield self.unsure(
                    f"audit: a KL of {worst:.2g} {label}, which a second try did not show", key, metric
                )
            elif min(found.kl or 0 for found in tries) > max(WARNING, audit.FLOORS * tries[0].floor):
                yield self.held(
                    key, metric, f"audit: a KL of {worst:.2g} {label} is high, though within its limit"
                )
            else:
                yield self.held(key, metric)

    def _lost(self, measurement: Measurement) -> Iterator[Ruling]:
        entry = self.reference.entry_for(measurement) if self.reference else None
        for path, why in measurement.not_covered.items():
            if entry and metric_of(path) in entry.metrics:
                reason = f"audit: the baseline has the path '{path}', and it could not be tried now: {why}"
                yield self.unchecked(reason, measurement.key, metric_of(path))
