"""What a run failed on, and whether another boot fails in the same way."""

import re
from dataclasses import dataclass

from ..gate.conclusion import decision_on
from ..gate.decision import Policy
from ..gate.reference import Reference
from ..presets.schema import Preset
from ..records.catalog import is_timing
from ..records.findings import Code
from ..records.inquiry import Fault
from ..records.results import Case, PresetResult, Ruling
from ..records.verdicts import Cause, Check, Status
from .search import Answer


def _case_of(result: PresetResult, test: str) -> Case | None:
    """Gives the test, or for a failure of the whole run the first one that met the server."""
    ran = [case for case in result.cases if case.outcome != "skipped"]
    return next((case for case in ran if case.key == test or not test), None)


@dataclass(frozen=True)
class Failure:
    """The worst failure of one preset's run."""

    run: PresetResult
    ruling: Ruling
    case: Case

    @classmethod
    def of(cls, run: PresetResult) -> "Failure | None":
        if not run.servers:
            return None
        decision = run.decision
        broken = [ruling for ruling in decision.failures if ruling.status is Status.BROKEN]
        losses = [ruling for ruling in decision.doubts if ruling.is_uncleared]
        if broken and broken[0].cause is Cause.UNSTABLE:  # the tests after the first only found it dead
            broken = [ruling for ruling in run.rulings if ruling in broken and ruling.cause is Cause.UNSTABLE]
            broken.sort(key=lambda ruling: not ruling.key)
        for ruling in [*broken, *losses]:
            if ruling.is_fault and (case := _case_of(run, ruling.test)):
                return cls(run, ruling, case)
        return None

    @property
    def is_slowdown(self) -> bool:
        return self.ruling.is_suspect and is_timing(self.ruling.metric)

    @property
    def did_not_boot(self) -> bool:
        return not self.run.identity

    @property
    def fault(self) -> Fault | None:
        """Gives what a script could show of it."""
        ruling, measurements = self.ruling, self.case.measurements
        if any(found.has(Code.FAILED_REQUEST) for found in measurements):
            return "error"
        if ruling.check is Check.AUDIT and ruling.metric:
            return "audit"
        if ruling.changes:
            return "changed"
        if self.is_slowdown:
            return "slow"
        is_graded = any(found.details or found.has(Code.COLLAPSED) for found in measurements)
        return "text" if ruling.check is Check.FEATURE or is_graded else None

    @property
    def is_of_the_drafter(self) -> bool:
        return any(
            found.has(Code.DEAD_DRAFTER) or found.has(Code.DRAFTER_DIED) for found in self.case.measurements
        )

    def is_pinned(self, key: str) -> bool:
        """Tells whether the test's own `vllm_set` decides a setting, whatever a boot is given."""
        own = re.findall(r"([\w.-]+)=", self.case.variant.replace("_", "-"))
        name = key.replace("_", "-").removeprefix("server.")
        return any(f"{name}.".startswith(f"{pinned.removeprefix('server.')}.") for pinned in own)

    def _rulings(self, boot: PresetResult, preset: Preset, reference: Reference | None) -> list[Ruling]:
        decision = decision_on(boot, preset, reference, Policy())
        return [ruling for ruling in decision.rulings if ruling.test in ("", self.case.key)]

    def same_number_in(
        self, boot: PresetResult, preset: Preset, reference: Reference | None
    ) -> Ruling | None:
        """Gives the gate's own ruling on the number that got worse, for another boot."""
        wanted = (self.ruling.key, self.ruling.metric)
        rulings = self._rulings(boot, preset, reference)
        return next(
            (ruling for ruling in rulings if (ruling.key, ruling.metric) == wanted and ruling.comparison),
            None,
        )

    def share_of_loss(self, ruling: Ruling) -> float:
        first = self.ruling.comparison
        assert first
        assert ruling.comparison
        if first.erratic and first.of_limit < 1:  # its mean hides its stalls
            return float(ruling.is_erratic)
        return ruling.comparison.of_limit / first.of_limit

    def shows_in(self, boot: PresetResult, preset: Preset, reference: Reference | None) -> Answer:
        """Tells whether a boot fails as the run did. One that fails in another way, or skips the test, cannot tell."""
        if self.did_not_boot:
            return not boot.identity
        case = _case_of(boot, self.case.key)
        if not (boot.identity and case):
            return None
        first = self.ruling
        rulings = self._rulings(boot, preset, reference)
        broken = [ruling for ruling in rulings if ruling.status is Status.BROKEN]
        same = [ruling for ruling in broken if (ruling.check, ruling.cause) == (first.check, first.cause)]
        if first.check in (Check.FEATURE, Check.THRESHOLD, Check.LOG):
            same = [ruling for ruling in same if ruling.metric == first.metric]
        if same or (first.cause is Cause.UNSTABLE and case.cause is Cause.UNSTABLE):
            return True
        if any(found.void for found in case.measurements) or any(r.cause is Cause.UNSTABLE for r in broken):
            return None
        if first.check is Check.FEATURE:  # a switch may take the feature away, and so only hide its fault
            return (
                False if any(r.metric == first.metric and r.status is Status.HELD for r in rulings) else None
            )
        # A switch may well change the text, and that is not the fault which is sought.
        return (
            None
            if any(ruling.cause is Cause.QUALITY and ruling.check is not Check.FEATURE for ruling in broken)
            else False
        )
