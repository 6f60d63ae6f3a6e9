"""Asking the decision about one test, so that pytest fails the test itself."""

from collections.abc import Callable

from msgspec.structs import replace

from ..gate.conclusion import decision_on
from ..gate.reference import Reference
from ..records.findings import Code
from ..records.results import Case, Machine, Measurement, PresetResult, Ruling
from ..records.verdicts import Cause, Check, Status
from .attempt import Attempt, Failed
from .messages import WorkerInput

MOST_CHANGES = 8


def _line(ruling: Ruling) -> str:
    if ruling.status is Status.UNCHECKED:
        return f"not checked: {ruling.reason}"
    if ruling.status is Status.UNSURE and not ruling.is_uncleared:
        return f"inconclusive under --vllmbench-strict: {ruling.reason}"
    return ruling.reason


class Enforcer:
    """The decision that the controller will make on the whole run, made early for one test."""

    def __init__(
        self, orders: WorkerInput, reference: Reference | None, has_time: Callable[[float], bool]
    ) -> None:
        self._has_time = has_time
        self._orders, self._reference = orders, reference if orders.mode == "gate" else None
        self._confirmed = False

    def _rulings(self, attempt: Attempt, case: Case) -> list[Ruling]:
        alone = PresetResult(
            attempt.name,
            Machine(""),
            identity=attempt.deployment.identity if attempt.deployment else {},
            cases=[replace(case, rules={})],
            selection=case.key,
        )
        decision = decision_on(
            alone, attempt.preset, self._reference, self._orders.policy, self._orders.applies, whole=False
        )
        return [
            ruling
            for ruling in decision.rulings
            if ruling.test == case.key and ruling.check is not Check.TEST
        ]

    def rulings_on(self, attempt: Attempt, measurement: Measurement) -> list[Ruling]:
        """On a measurement that may yet get more rounds."""
        return self._rulings(attempt, Case(attempt.key, "passed", measurements=[measurement]))

    def enforce(self, attempt: Attempt, *, ended: bool, judges_speed: bool) -> None:
        """Fails the test for what it measured. Until it has `ended`, a fixture may yet measure more."""
        skipped = attempt.skip_reason
        case = replace(
            attempt.case(), outcome="passed" if skipped is None else "skipped", message=skipped or ""
        )
        # The failure of an earlier attempt stands in the verdict, and is no failure of this one.
        case = case if case.confirming else replace(case, earlier=[])
        failing = [ruling for ruling in self._rulings(attempt, case) if ruling.fails]
        if not judges_speed:
            failing = [r for r in failing if r.status is Status.BROKEN and not r.is_slowdown]
        if not ended and skipped is None:
            failing = [r for r in failing if r.check is not Check.ENTRY or r.status is Status.BROKEN]
        if not failing:
            return
        self._plan_confirming(attempt, case, failing)
        lines = list(dict.fromkeys(map(_line, failing)))
        if self._reference and attempt.deployment and attempt.key in self._reference.by_test:
            changes = self._reference.setup_changes(attempt.key, attempt.deployment.identity)
            shown = [*changes[:MOST_CHANGES], *(["and more"] if changes[MOST_CHANGES:] else [])]
            lines += ["changed since the baseline:"] if changes else ["no change to the setup was seen"]
            lines += [f"  {change}" for change in shown]
        causes = (Cause.INVALID if ruling.is_uncleared else ruling.cause for ruling in failing)
        cause = min(causes, key=lambda cause: cause.rank)
        raise Failed(cause, "\n".join(lines), by_gate=True) from None

    def _plan_confirming(self, attempt: Attempt, case: Case, failing: list[Ruling]) -> None:
        suspects = [ruling for ruling in failing if ruling.is_suspect]
        if not (suspects and self._orders.policy.confirms(attempt.preset.gate) and attempt.notebook):
            return
        if attempt.confirming:
            if_loaded = self._rulings(attempt, replace(case, rested=False))
            attempt.wants_load = case.rested and not any(ruling.is_suspect for ruling in if_loaded)
            self._confirmed |= not attempt.wants_load  # once the run fails anyway, no boot is worth its time
            return
        obstacle = ""
        if attempt.preset.launch.url:
            obstacle = "an attached server is never restarted"
        elif attempt.deployment and not self._has_time(attempt.deployment.boot.seconds + attempt.seconds):
            obstacle = "the budget has no time for another boot"
        if obstacle:
            suspect = next(found for found in attempt.notebook.measurements if found.key == suspects[0].key)
            suspect.note(Code.UNCONFIRMED, f"{obstacle}, so no fresh boot has confirmed this")
        only_doubts = all(ruling.is_suspect or ruling.status is Status.UNSURE for ruling in failing)
        attempt.wants_confirming = only_doubts and not (obstacle or self._confirmed)
