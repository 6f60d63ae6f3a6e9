"""The gate's decision on a boot, with the control's boots as its baseline."""

from collections import Counter
from math import inf

from msgspec.structs import replace

from ..gate.baseline import Baseline
from ..gate.conclusion import decision_on
from ..gate.decision import VERDICT_OF, Policy
from ..gate.reference import Reference
from ..presets.schema import Preset
from ..records.catalog import about_drafts
from ..records.findings import Code, Level
from ..records.results import Decision, PresetResult, Price, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from .outcome import Boots, Outcome


def _verdict_of(ruling: Ruling) -> Verdict:
    """Gives the gate's word for it. An experiment has no `failed`, so there a missed threshold is a regression."""
    cause = Cause.REGRESSION if ruling.cause is Cause.THRESHOLD else ruling.cause
    return VERDICT_OF.get(cause, Verdict.INCONCLUSIVE)


def _place(ruling: Ruling) -> tuple[Check, Status, str, str]:
    return ruling.check, ruling.status, ruling.key, ruling.metric


def _is_void(ruling: Ruling) -> bool:
    return ruling.status is Status.UNCHECKED and ruling.cause is Cause.INVALID


class Control:
    """The boots of the arm that others are held against."""

    def __init__(self, boots: Boots, preset: Preset) -> None:
        self._reference = Reference(Baseline.of(boots)) if boots else None
        self._tests = {case.key: "this arm has no such test" for boot in boots for case in boot.cases}
        own = (ruling for boot in boots for ruling in decision_on(boot, preset, None, Policy()).rulings)
        self._decisions: dict[tuple[int, int], tuple[object, Decision]] = {}
        self._its_own = {_place(r) for r in own if r.status is not Status.HELD and not _is_void(r)}

    def _counts(self, ruling: Ruling) -> bool:
        """Acceptance is a means to speed. What the control lacks or misses too is no fault of the change."""
        entry = self._reference.baseline.entries.get(ruling.key) if self._reference else None
        drafting = about_drafts(ruling.metric) or bool(entry and entry.kind == "acceptance")
        if ruling.status is Status.HELD:
            return True
        if ruling.status is Status.BROKEN and ruling.cause is not Cause.THRESHOLD and not ruling.is_slowdown:
            return bool(ruling.key) or ruling.check is not Check.THRESHOLD
        excused = drafting and ruling.cause is not Cause.THRESHOLD
        return (
            bool(self._reference and ruling.key)
            and not excused
            and ruling.check not in (Check.BASELINE, Check.GUARD)
            and _place(ruling) not in self._its_own
        )

    def _decide(self, result: PresetResult, preset: Preset) -> Decision:
        if (
            key := (id(result), id(preset))
        ) not in self._decisions:  # both are kept, or their ids could recur
            self._decisions[key] = (result, preset), self._decide_anew(result, preset)
        return self._decisions[key][1]

    def _decide_anew(self, result: PresetResult, preset: Preset) -> Decision:
        ran = {case.key for case in result.cases}
        missing = {test: why for test, why in (self._tests | result.missing).items() if test not in ran}
        policy = Policy(unchecked_fails=True)
        return decision_on(
            replace(result, missing=missing), preset, self._reference, policy, counts=self._counts
        )

    def _idle_patches(self, result: PresetResult) -> str:
        """Names the patches that the control lacks, and of which no server of this arm loaded a module."""
        recorded = self._reference.baseline.stacks.values() if self._reference else ()
        servers = [boot for boot in result.servers if boot.identity]
        return ", ".join(
            result.identity[key]
            for key in result.identity
            if recorded and all(key not in setup for setup in recorded)
            if all(key in boot.idle_patches for boot in servers)
        )

    def fault(self, result: PresetResult, preset: Preset) -> Outcome | None:
        """What rules an arm out after one boot. Speed, texts and void numbers take more boots to tell."""
        for finding in (finding for found in result.measurements() for finding in found.findings):
            if finding.code is Code.FOREIGN_GRAPH and finding.level is not Level.MARK:
                return Outcome(Verdict.INCONCLUSIVE, finding.message)
        for ruling in self._decide(result, preset).failures:
            if ruling.status is Status.UNCHECKED and not _is_void(ruling):
                fix = "leave that test out with `-- -k` if the loss is meant"
                return Outcome(
                    Verdict.INCONCLUSIVE, f"it did not do all that the control did: {ruling}; {fix}"
                )
            if (
                ruling.status is Status.BROKEN
                and not ruling.is_slowdown
                and ruling.cause is not Cause.CHANGED
            ):
                return Outcome(_verdict_of(ruling), str(ruling))
        if idle := self._idle_patches(result):
            return Outcome(
                Verdict.INCONCLUSIVE, f"the server never loaded what {idle} changes, so it was not tried"
            )
        if result.interrupted or not any(result.measurements()):
            return Outcome(Verdict.INCONCLUSIVE, "it measured nothing, or ended early")
        return None

    def changed_outputs(self, boots: Boots, preset: Preset) -> Outcome | None:
        """How texts that were stable in the control changed: `diagnostic-only`, or `pass` where that only warns."""
        changed = [
            ruling for boot in boots for ruling in self._decide(boot, preset).rulings if ruling.changes
        ]
        if not changed:
            return None
        worst = max(changed, key=lambda ruling: ruling.fails)
        first = worst.changes[0]
        reason = (
            f"{len(worst.changes)} of {worst.compared} outputs changed; {first.prompt[:40]!r} {first.where}"
        )
        return Outcome(Verdict.DIAGNOSTIC_ONLY if worst.fails else Verdict.PASS, reason)

    def price(self, boots: Boots, preset: Preset) -> Price | None:
        """That of the middle boot."""
        prices = sorted(
            filter(None, (self._decide(boot, preset).price for boot in boots)), key=lambda found: found.kl
        )
        return prices[len(prices) // 2] if prices else None

    def settled(self, result: PresetResult, preset: Preset, metric: str) -> set[str]:
        """The quality tests that left no doubt, so that later boots of either arm need not run them."""
        rulings = self._decide(result, preset).rulings
        doubted = {ruling.test for ruling in rulings if ruling.status is not Status.HELD or ruling.changes}
        # One boot cannot tell a changed text, or its price, from the control's own noise.
        again = ("outputs", "drift") if any(ruling.changes for ruling in rulings) else ()
        return {
            case.key
            for case in result.cases
            if case.outcome == "passed" and case.measurements and case.key not in doubted
            if all(m.quality and m.kind not in again and not m.summary(metric) for m in case.measurements)
        }

    def compared(self, result: PresetResult, preset: Preset) -> list[Ruling]:
        return [ruling for ruling in self._decide(result, preset).rulings if ruling.check is Check.METRIC]

    def doubts_a_test(self, boots: Boots, preset: Preset) -> bool:
        """Whether some number of one test looks worse in all of these boots."""
        doubts = [
            {(r.key, r.metric) for r in self.compared(boot, preset) if r.status is not Status.HELD}
            for boot in boots
        ]
        return bool(set.intersection(*doubts))

    def uncleared(self, boots: Boots, preset: Preset) -> Ruling | None:
        """Finds a loss too large to pass, or stalling rounds, that most boots measured in one test."""
        decisions = [self._decide(boot, preset) for boot in boots]
        suspects = [
            ruling
            for decision in decisions
            for ruling in decision.rulings
            if (ruling.is_suspect and ruling.fails) or ruling.is_erratic
        ]
        seen = Counter((ruling.key, ruling.metric) for ruling in suspects)
        return next((ruling for ruling in suspects if 2 * seen[ruling.key, ruling.metric] > len(boots)), None)

    def lasting(self, boots: Boots, preset: Preset, least: float = -inf) -> Outcome | None:
        """Finds a loss that most boots show in one test, or a number that was void in half of them.

        A loss counts from the `least` share of a large one on.
        """
        found = [{_place(r): r for r in self._decide(boot, preset).failures}.values() for boot in boots]
        rulings = [r for one in found for r in one if not r.comparison or r.comparison.of_limit > least]
        seen = Counter(map(_place, rulings))
        for ruling in (r for r in rulings if r.is_slowdown and 2 * seen[_place(r)] > len(boots)):
            return Outcome(_verdict_of(ruling), f"a guard got worse in {ruling}")
        for ruling in (r for r in rulings if _is_void(r) and 2 * seen[_place(r)] >= len(boots)):
            return Outcome(Verdict.INCONCLUSIVE, f"it did not do all that the control did: {ruling}")
        return None
