"""What a reference asks for: that each entry is measured again, and is no worse."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from ...presets.schema import Preset
from ...records import catalog
from ...records.description import losses
from ...records.identity import Identity
from ...records.results import NEED_NO_BASELINE, Comparison, Measurement, Ruling, owner_of
from ...records.verdicts import Cause, Check, Status, Verdict
from ...stats.counts import has_too_few_right
from ...stats.sample import typical
from .. import drafts
from ..baseline import Entry
from ..comparison import Pairing
from ..evidence import Evidence
from ..metrics import all_items, is_named, lower_is_better
from ..reference import Reference
from .base import Obligation

TOO_FEW_RIGHT = "the baseline got so few items right that luck could take them all"


def setups_beside(reference: Reference, evidence: Evidence) -> list[tuple[Identity, Identity]]:
    """Pairs each setup that these tests were recorded on with the one that they ran on now."""
    now = {boot.variant: boot.identity for boot in evidence.boots if boot.identity}
    pairs = {
        (entry.stack, case.variant)
        for case in evidence.cases
        for entry in reference.by_test.get(case.key, {}).values()
    }
    return [
        (reference.baseline.stacks.get(stack, {}), now.get(variant, {})) for stack, variant in sorted(pairs)
    ]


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
        for old, new in setups_beside(self.reference, evidence):
            for lost in losses(old, new):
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

    def on_comparison(
        self, found: Comparison, measurement: Measurement, metric: str, moved: str, **more: Any
    ) -> Ruling:
        """Rules on a compared number. `moved` says how it moved."""
        cause = Cause.QUALITY if measurement.quality else Cause.REGRESSION
        if found.verdict is Verdict.PASS:
            return self.held(self.key, metric, comparison=found, **more)
        if found.verdict is Verdict.REGRESSION:
            return self.broken(cause, f"regression: {moved}", self.key, metric, comparison=found, **more)
        if found.of_limit > 1:
            return self.unsure(f"not cleared: {moved}", self.key, metric, cause, comparison=found, **more)
        return self.unsure(moved, self.key, metric, comparison=found, **more)

    def is_waived(self, metric: str) -> bool:
        return any(name == metric or name in self.key for name in self.preset.gate.waive)

    def guards_nothing(self, metric: str, why: str, came_right: int) -> Ruling:
        """Says that the entry could not get worse. That is unchecked, unless the preset waives it."""
        reason = f"{metric} guards nothing, as {why}"
        if self.is_waived(metric):
            waived = f"{self.key}: {reason}; gate.waive allows that"
            return Ruling(Check.GUARD, Status.HELD, self.key, metric, waived, came_right=came_right)
        return Ruling(
            Check.GUARD, Status.UNCHECKED, self.key, metric, reason, Cause.OTHER, came_right=came_right
        )


@dataclass(frozen=True)
class NoWorse(Compared):
    """A gated metric is still measured, and has not regressed."""

    check = Check.METRIC
    metric: str
    pairing: Callable[[Measurement], Pairing]  # the metrics of one entry share its work

    def _other_prompts(self, evidence: Evidence) -> drafts.Pairs | None:
        run = evidence if evidence.whole else evidence.beside
        if run is None:
            return None
        others = (found for key, found in run.measurements.items() if key != self.key and found.drafted)
        entries = ((self.reference.entry_for(found), found) for found in others if not found.void)
        return drafts.joined(drafts.pairs_of(entry, Entry.of(found)) for entry, found in entries if entry)

    def _if_it_cannot_fall(self, now: float) -> Iterator[Ruling]:
        entry, metric = self.entry, self.metric
        recorded = entry.values(metric)
        is_cost = lower_is_better(metric, entry, self.preset.gate)
        if not is_cost and not any(map(any, recorded)):
            yield self.guards_nothing(metric, "it is 0 in the baseline", int(now > 0))
        elif whole := all_items(metric, entry):
            shares = (value / whole for value in (fmean(map(fmean, recorded)), now))
            items = entry.counts[metric]
            right, right_now = (items * (1 - share if is_cost else share) for share in shares)
            if has_too_few_right(right, items):
                yield self.guards_nothing(metric, TOO_FEW_RIGHT, max(0, round(right_now - right)))

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        key, metric, gate = self.key, self.metric, self.preset.gate
        for measurement in self.valid(evidence):
            now = measurement.summary(metric)
            recorded = self.entry.values(metric)
            if not (now and recorded):
                # Where its parts cannot be told apart, decode_tps is gated whole.
                stood_in_for = metric in catalog.PARTS and not is_named(metric, gate)
                if (now or recorded) and not stood_in_for:
                    has, lacks = ("this run", "the baseline") if now else ("the baseline", "this run")
                    yield self.unchecked(f"{has} has {metric}, and {lacks} does not", key, metric)
                return
            items = self.entry.counts.get(metric, 0)
            if 2 * now.count < items:
                reason = f"{metric} rests on {now.count or 'no'} items, and the baseline's on {items}"
                yield self.unchecked(reason, key, metric)
            yield from self._if_it_cannot_fall(now.value)
            pairing = self.pairing(measurement)
            if metric == "tokens_per_step" and pairing.acceptance is None:
                return
            found = pairing.compare(metric, partial(self._other_prompts, evidence))
            moved = f"{metric} went from {found.baseline:.4g} to {now.value:.4g}"
            if found.baseline:
                moved += f" ({found.change:+.1%}; 95% interval {found.low:+.1%} to {found.high:+.1%})"
            if found.note:
                moved += f"; {found.note}"
            yield self.on_comparison(found, measurement, metric, moved, compared=1)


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
            before = typical(self.entry.metrics[metric][0])
            reason = f"regression: the prefix cache no longer hits: {metric} went from {before:.3g} to 0"
            yield self.broken(Cause.REGRESSION, reason, self.key, metric, compared=1)
