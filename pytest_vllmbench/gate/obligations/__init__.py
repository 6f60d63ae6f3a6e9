"""All that a run must show before it may be called good."""

from collections import defaultdict
from collections.abc import Iterator

from ...presets.expectations import Expectation, parse_expectations
from ...presets.schema import Preset
from ...records.identity import Identity
from ...records.results import NEED_NO_BASELINE, Measurement
from ..baseline import Entry
from ..comparison import Pairing
from ..evidence import Scope
from ..metrics import is_gated
from ..reference import Reference
from .base import Obligation
from .of_audit import DecodesAsItPrefills
from .of_capacity import KeepsCapacity
from .of_features import FeaturesWork
from .of_items import ItemsStillRight
from .of_preset import LogObeys, NamesMatch, SomeTextIsStable, ThresholdHolds
from .of_reference import (
    CacheStillHits,
    Compared,
    HasEntry,
    KeepsFeatures,
    MeasuredAgain,
    NoWorse,
    RunsAgain,
    SomethingIsGated,
)
from .of_run import FitsTheBudget, NumbersAreValid, RunWorks, TestsPass
from .of_texts import RatedAlike, SameText, SameVectors, WithinPrice

__all__ = ["Obligation", "obligations"]


def obligations(preset: Preset, reference: Reference | None, scope: Scope) -> list[Obligation]:
    """Each entry of the reference, gated metric, `expect` and `log` rule that is within the scope."""
    found: list[Obligation] = [RunWorks(scope.sharded), TestsPass(), NumbersAreValid(), HasEntry(reference)]
    found += [FitsTheBudget(), DecodesAsItPrefills(scope, reference), FeaturesWork(scope, reference)]
    found += _of_presets(preset, reference, scope)
    if reference:
        found += [KeepsFeatures(reference), KeepsCapacity(reference)]
        found += (RunsAgain(t, scope.missing[t]) for t in reference.baseline.passed if t in scope.missing)
        tests = {**scope.presets, **scope.missing} if scope.narrowed else reference.by_test
        for test in tests:
            for key, entry in reference.by_test.get(test, {}).items():
                found.append(MeasuredAgain(key, scope.missing.get(test)))
                found += _of_entry(
                    key, entry, reference, scope.presets.get(test, preset), scope.identities.get(test, {})
                )
        entries = [reference.baseline.entries[due.key] for due in found if isinstance(due, MeasuredAgain)]
        if any(entry.kind in NEED_NO_BASELINE for entry in entries):  # these gate by themselves
            return found
        if entries and not scope.sharded and not any(isinstance(due, Compared) for due in found):
            found.append(SomethingIsGated())
    return found


def _of_presets(preset: Preset, reference: Reference | None, scope: Scope) -> Iterator[Obligation]:
    """Tests may have rules of their own, so each rule goes with the tests that have it."""
    presets = {id(own): own for own in scope.presets.values()} or {id(preset): preset}
    thresholds: dict[Expectation, set[str]] = defaultdict(set)
    log_rules: dict[LogObeys, None] = {}
    for own in presets.values():
        tests = {test for test, found in scope.presets.items() if found is own}
        for wanted in parse_expectations(own.expect):
            thresholds[wanted] |= tests
        for variant in sorted({scope.variants[test] for test in tests}):
            log_rules |= {LogObeys(pattern, False, variant): None for pattern in own.log.forbid}
            log_rules |= {LogObeys(pattern, True, variant): None for pattern in own.log.require}
        if own.gate.outputs == "fail":
            yield SomeTextIsStable(tests)
        if tests:
            listing = {
                test for test, found in scope.presets.items() if found.gate.metrics == own.gate.metrics
            }
            yield NamesMatch(own.gate, listing, scope.narrowed, reference)
    yield from (ThresholdHolds(wanted, tests, scope, reference) for wanted, tests in thresholds.items())
    yield from log_rules


def _of_entry(
    key: str, entry: Entry, reference: Reference, preset: Preset, identity: Identity
) -> Iterator[Obligation]:
    gate, subject = preset.gate, (key, entry, reference, preset)
    if entry.grades:  # the pass rate is judged through the items
        yield ItemsStillRight(*subject)
        return
    pairings: dict[int, tuple[Measurement, Pairing]] = {}  # the measurement is kept, or its id could recur

    def pairing(found: Measurement) -> Pairing:
        if id(found) not in pairings:
            pairings[id(found)] = found, Pairing(entry, Entry.of(found), reference, gate, identity)
        return pairings[id(found)][1]

    for metric in dict.fromkeys([*entry.metrics, *(gate.metrics or ()), *gate.tolerances]):
        if is_gated(metric, entry.kind, gate):
            yield NoWorse(*subject, metric, pairing)
    if min(map(min, entry.metrics.get("cache_hit_rate", [[0]]))) > 0:
        yield CacheStillHits(*subject)
    if entry.outputs and gate.outputs != "off":
        yield SameText(*subject, identity)
    if entry.scored:
        yield RatedAlike(*subject)
    if entry.vectors:
        yield SameVectors(*subject)
    if entry.kind == "drift":
        yield WithinPrice(*subject)
