"""What a reference asks for: that each entry is measured again, and is no worse."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from ...presets.schema import Preset
from ...records import catalog
from ...records.description import losses
from ...records.results import NEED_NO_BASELINE, OWN, Identity, Measurement, Ruling, owner_of
from ...records.verdicts import Cause, Check, Grade, Verdict
from .. import rule
from ..baseline import Entry
from ..comparison import is_named
from ..decoding import Contest
from ..evidence import Evidence
from ..flips import LARGE_SET, Flips
from ..reference import Reference
from .base import Obligation

SHOWN_ITEMS = 5


@dataclass(frozen=True)
class HasEntry(Obligation):
    """Each measurement has an entry from this machine and this workload."""

    check = Check.BASELINE
    reference: Reference | None

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for key, measurement in evidence.measurements.items():
            if not measurement.workload:  # it failed before it began
                continue
            if self.reference and (obstacle := self.reference.obstacle(measurement)):
                yield self.broken(Cause.BASELINE, f"not compared: {obstacle}", key)
            elif measurement.kind not in NEED_NO_BASELINE and not (
                self.reference and self.reference.entry_for(measurement)
            ):
                yield self.unchecked("no baseline", key)


class SomethingIsGated(Obligation):
    """Stands in where the gate's settings leave nothing of the reference to compare with."""

    check = Check.GATED_NAME

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        yield self.unchecked("nothing that these tests measure is gated; see gate.metrics", cause=Cause.OTHER)


@dataclass(frozen=True)
class KeepsFeatures(Obligation):
    """The server can still do all that it could when its tests were recorded."""

    check = Check.FEATURE
    reference: Reference

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        if not evidence.whole:
            return
        baseline, now = self.reference.baseline, {b.variant: b.identity for b in evidence.boots if b.identity}
        pairs = {
            (entry.stack, case.variant)
            for case in evidence.cases
            for entry in self.reference.by_test.get(case.key, {}).values()
        }
        for stack, variant in sorted(pairs):
            for lost in losses(baseline.stacks.get(stack, {}), now.get(variant, {})):
                yield self.broken(Cause.REGRESSION, f"regression: the server lost {lost}")


@dataclass(frozen=True)
class MeasuredAgain(Obligation):
    """An entry's test runs, and makes that measurement."""

    check = Check.ENTRY
    key: str
    why_missing: str | None

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        if self.key in evidence.measurements:
            return
        case = evidence.tests.get(owner_of(self.key))
        if case and case.over_budget:
            return
        skip = next((skip for skip in case.skips if skip.key == self.key), None) if case else None
        if skip and skip.nothing_cached:
            yield self.broken(Cause.REGRESSION, "regression: the prefix cache no longer hits", self.key)
            return
        if skip or (case and case.outcome == "skipped"):
            why = f"it is now skipped: {skip.reason if skip else self.why_missing}"
        elif case:
            why = "its test failed first" if case.outcome == "failed" else "its test no longer measures this"
        else:
            why = self.why_missing or "its test is gone"
        yield self.unchecked(f"in the baseline, and not measured: {why}", self.key)


@dataclass(frozen=True)
class RunsAgain(Obligation):
    """A test that measures nothing, and passed in the reference, is not skipped now."""

    check = Check.ENTRY
    test: str
    why_missing: str

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        yield self.unchecked(f"it passed in the baseline, and did not run now: {self.why_missing}", self.test)


@dataclass(frozen=True)
class Compared(Obligation):
    """Applies once its entry has a valid measurement. Other obligations speak where it has none."""

    key: str
    entry: Entry
    reference: Reference
    preset: Preset

    def valid(self, evidence: Evidence) -> list[Measurement]:
        found = evidence.measurements.get(self.key)
        return [found] if found and not found.void and self.reference.entry_for(found) else []

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for measurement in self.valid(evidence):
            yield from self.against(measurement)

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        raise NotImplementedError


@dataclass(frozen=True)
class NoWorse(Compared):
    """A gated metric is still measured, and has not regressed."""

    check = Check.METRIC
    metric: str
    identity: Identity

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        key, metric, gate = self.key, self.metric, self.preset.gate
        now, recorded = measurement.summary(metric), self.entry.values(metric)
        if not (now and recorded):
            # Where its parts cannot be told apart, decode_tps is gated whole.
            stood_in_for = metric in catalog.PARTS and not is_named(metric, gate)
            if (now or recorded) and not stood_in_for:
                has, lacks = ("this run", "the baseline") if now else ("the baseline", "this run")
                yield self.unchecked(f"{has} has {metric}, and {lacks} does not", key, metric)
            return
        if 2 * now.count < self.entry.counts.get(metric, 0):
            reason = f"{metric} rests on {now.count or 'no'} items, and the baseline's on {self.entry.counts[metric]}"
            yield self.unchecked(reason, key, metric)
        contest = Contest(measurement, self.entry, self.reference, gate, self.identity)
        if metric == "tokens_per_step" and contest.shift is None:
            return
        found = contest.compare(metric, now)
        parts = contest.parts if metric in ("decode_tps", *catalog.PARTS) else ""
        if parts and not found.note:
            found = replace(found, note=parts)
        moved = (
            f"{metric} went from {found.baseline:.4g} to {now.value:.4g} "
            f"({found.change:+.1%}; 95% interval {found.low:+.1%} to {found.high:+.1%})"
        ) + (f"; {found.note}" if found.note else "")
        if found.verdict is Verdict.REGRESSION:
            cause = Cause.QUALITY if measurement.quality else Cause.REGRESSION
            yield self.broken(cause, f"regression: {moved}", key, metric, compared=1, comparison=found)
        elif found.verdict is Verdict.PASS:
            yield self.held(key, metric, compared=1, comparison=found)
        else:
            yield self.unsure(moved, key, metric, compared=1, comparison=found)


class CacheStillHits(Compared):
    """A test whose prompts came from the prefix cache still gets hits."""

    check = Check.CACHE

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        metric = "cache_hit_rate"
        if (now := measurement.summary(metric)) is None:
            yield self.unchecked("the server no longer reports cached tokens", self.key, metric)
        elif now.value:
            yield self.held(self.key, metric, compared=1)
        else:
            before = rule.typical(self.entry.metrics[metric][0])
            reason = f"regression: the prefix cache no longer hits: {metric} went from {before:.3g} to 0"
            yield self.broken(Cause.REGRESSION, reason, self.key, metric, compared=1)


class ItemsStillRight(Compared):
    """In a small set, each item that was always right still is. A large one is judged by its flips."""

    check = Check.ITEMS

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        entry, key, metric = self.entry, self.key, next(iter(measurement.metrics), "")
        if unpaired := sorted(entry.grades.keys() ^ measurement.grades.keys()):
            names = ", ".join(unpaired[:SHOWN_ITEMS])
            yield self.unchecked(f"{len(unpaired)} item(s) are not in both runs: {names}", key, metric)
        shares = {item: entry.share_right(item) for item in measurement.grades if item in entry.grades}
        cut = [item for item in shares if measurement.grades[item] is Grade.OUT_OF_BUDGET]
        due = [item for item in cut if shares.pop(item) == 1]
        if len(due) > (len(measurement.grades) // LARGE_SET):  # in a large set, a few may by luck
            reason = (
                f"{len(due)} item(s) that were right now run out of tokens: {', '.join(due[:SHOWN_ITEMS])}"
            )
            yield self.unchecked(f"{reason}; raise sampling.max_tokens", key, metric, Cause.OTHER)
        lost = [
            f"{item} passed in the baseline, and is now {grade}: {measurement.details.get(item, '')}".rstrip(
                ": "
            )
            for item, grade in measurement.grades.items()
            if shares.get(item) == 1 and grade is not Grade.OK
        ]
        cause = Cause.QUALITY if measurement.quality else Cause.REGRESSION
        if len(shares) >= LARGE_SET and entry.kind in ("checks", OWN):
            yield self._by_flips(measurement, metric, shares, lost, cause)
        elif lost:
            reason = "\n".join(f"regression: {line}" for line in lost)
            yield self.broken(cause, reason, key, metric, compared=len(shares))
        elif always_right := list(shares.values()).count(1):
            yield self.held(key, metric, compared=always_right)

    def _by_flips(
        self, measurement: Measurement, metric: str, shares: dict[str, float], lost: list[str], cause: Cause
    ) -> Ruling:
        gate = self.preset.gate
        flips = Flips.between(shares, {item: grade is Grade.OK for item, grade in measurement.grades.items()})
        found = flips.comparison(gate.tolerances.get(metric, gate.tolerance))
        moved = (
            f"{metric}: of {flips.total} items, {flips.lost:.3g} went wrong and {flips.gained:.3g} came right"
        )
        if found.verdict is Verdict.PASS:
            return self.held(self.key, metric, compared=flips.total, comparison=found)
        moved += f" ({found.change:+.1%}; luck does that with a chance of {flips.chance:.2g})"
        if found.verdict is Verdict.INCONCLUSIVE:
            return self.unsure(moved, self.key, metric, compared=flips.total, comparison=found)
        reason = "\n  ".join([f"regression: {moved}", *lost[:SHOWN_ITEMS]])
        return self.broken(cause, reason, self.key, metric, compared=flips.total, comparison=found)
