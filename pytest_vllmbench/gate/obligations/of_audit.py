"""What the audit asks for. It needs no baseline; one only tightens it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...presets.schema import Preset
from ...records.results import Measurement, PathTry, Ruling, owner_of
from ...records.verdicts import Cause, Check
from .. import audit
from ..evidence import Evidence, Scope
from ..price import NOISES
from ..reference import Reference
from .base import Obligation

WARNING = 0.01


def metric_of(path: str) -> str:
    return f"audit_{'surprise' if path == 'sampler' else 'kl'}.{path}"


def limit_for(measurement: Measurement, path: str, reference: Reference | None, preset: Preset) -> float:
    if not (reference and (entry := reference.entry_for(measurement))):
        return audit.limit_of(path, measurement.paths, preset)
    recorded = [value for boot in entry.values(metric_of(path)) for value in boot]
    cache = reference.setup_of(entry).get(audit.CACHE_FLAG, "")
    return audit.limit_of(path, measurement.paths, preset, recorded, cache)


def _cause(found: PathTry) -> str:
    return f"; {found.known_cause}" if found.known_cause else ""


def _shown(found: PathTry) -> str:
    if (bad := found.bad_token) is None:
        return ""
    flaw = "with wrong logprobs" if bad.wanted == bad.token else f"in place of {bad.wanted!r}"
    text = f"{bad.before}>>>{bad.token}<<<{bad.after}"
    return f"\n  the answer's token {bad.place} is {bad.token!r}, {flaw}:\n  {text!r}"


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
                yield from self._cache_price(measurement)
                yield from self._lost(measurement)

    def _paths(self, measurement: Measurement) -> Iterator[Ruling]:
        key, paths = measurement.key, measurement.paths
        preset = self.scope.presets[owner_of(key)]
        limits = {path: limit_for(measurement, path, self.reference, preset) for path in paths}
        faults = {path: audit.fault_of(tries, limits[path]) for path, tries in paths.items()}
        right = "right for a lone request; " if "alone" in paths and not faults["alone"] else ""
        for path, tries in paths.items():
            label, metric, worst = tries[0].label, metric_of(path), max(found.kl or 0 for found in tries)
            usual = max(tries[0].floor, audit.gap_by_design(tries[0], paths, preset))
            if fault := faults[path]:
                reason = f"audit: {right}wrong {label}: {fault[0]}{_cause(fault[1])}{_shown(fault[1])}"
                yield self.broken(Cause.QUALITY, reason, key, metric)
            elif once := audit.doubtful_try(tries, limits[path]):
                seen = audit.excess_in_words(once, limits[path])
                yield self.unsure(f"audit: {label}, {seen}; a second try did not show that", key, metric)
            elif min(found.kl or 0 for found in tries) > max(WARNING, audit.FLOORS * usual):
                yield self.held(
                    key, metric, f"audit: a KL of {worst:.2g} {label} is high, though within its limit"
                )
            else:
                yield self.held(key, metric)

    def _cache_price(self, measurement: Measurement) -> Iterator[Ruling]:
        key, preset = measurement.key, self.scope.presets[owner_of(measurement.key)]
        if (price := audit.cache_price(measurement.paths)) is None:
            return
        firsts = [tries[0] for tries in measurement.paths.values()]
        limit = max(audit.most_cache_gap(preset), preset.quality.audit.max_kl or 0.0)
        if price.kl > limit + NOISES * audit.noise_of(firsts):
            over = "gate.max_kl" if preset.gate.max_kl else "what passes unless gate.max_kl accepts more"
            yield self.broken(Cause.QUALITY, f"audit: {price} is over {over} ({limit:g})", key, price=price)
        elif firsts[0].cache_gap is None and price.kl > WARNING:
            unsure = "no prompt hit the prefix cache, so its lossy KV cache cannot be told from a fault"
            yield self.held(key, "audit_kl", f"audit: {unsure}", price=price)
        elif len(firsts) > 2:
            yield self.held(key, "audit_kl", price=price)

    def _lost(self, measurement: Measurement) -> Iterator[Ruling]:
        entry = self.reference.entry_for(measurement) if self.reference else None
        for path, why in measurement.not_covered.items():
            if entry and metric_of(path) in entry.metrics:
                reason = f"audit: the baseline has the path '{path}', and it could not be tried now: {why}"
                yield self.unchecked(reason, measurement.key, metric_of(path))
