"""The one decision. pytest, record, ab, sweep, bisect, compare and promote all ask it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..presets.schema import Gate
from ..records.results import NEED_NO_BASELINE, Case, Decision, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from .evidence import Evidence
from .obligations import Obligation

_VERDICT_OF = {
    Cause.UNSTABLE: Verdict.UNSTABLE,
    Cause.QUALITY: Verdict.FAST_BUT_INVALID,
    Cause.REGRESSION: Verdict.REGRESSION,
    Cause.CHANGED: Verdict.CHANGED_OUTPUT,
}
ONE_BOOT_ONLY = "a regression on one boot, and not on the other"


@dataclass(frozen=True)
class Policy:
    """What fails a run besides a broken obligation, and what a run that does not fail is called."""

    unchecked_fails: bool = False
    unsure_fails: bool = False
    success: Verdict = Verdict.PASS
    confirms_by_default: bool = False

    @classmethod
    def of_gate(cls, env: Mapping[str, str], strict: bool = False) -> "Policy":
        in_ci = env.get("CI", "").lower() not in ("", "0", "false")
        return cls(strict or in_ci, strict, confirms_by_default=in_ci)

    def confirms(self, gate: Gate) -> bool:
        """Whether a regression must show again on a fresh boot."""
        return self.confirms_by_default if gate.confirm is None else gate.confirm

    def fails(self, status: Status) -> bool:
        if status is Status.UNCHECKED:
            return self.unchecked_fails
        return self.unsure_fails if status is Status.UNSURE else status is not Status.HELD


def decide(obligations: Sequence[Obligation], evidence: Evidence, policy: Policy) -> Decision:
    """Rules on each obligation: it is held, broken, unsure or unchecked. The verdict follows from those."""
    rulings = [ruling for obligation in obligations for ruling in obligation.rule(evidence)]
    for case in (case for case in evidence.cases if case.earlier):
        rulings = list(_with_earlier_attempts(rulings, case, obligations))
    # Both arms of a threshold such as "> 1, < 2", and each of two boots, may say the same.
    distinct = {(r.check, r.status, r.key, r.metric, r.reason): r for r in rulings}.values()
    rulings = [replace(ruling, fails=policy.fails(ruling.status)) for ruling in distinct]
    return Decision(_verdict(rulings, evidence, policy), rulings)


def is_slowdown(ruling: Ruling) -> bool:
    """A regression by one boot's numbers, which another boot might not show."""
    return ruling.check is Check.METRIC and ruling.status is Status.BROKEN


def _with_earlier_attempts(
    rulings: list[Ruling], case: Case, obligations: Sequence[Obligation]
) -> Iterator[Ruling]:
    """Running a test again undoes nothing that the server did, except where a fresh boot was to confirm it."""
    earlier = [
        ruling
        for attempt in case.earlier
        for obligation in obligations
        for ruling in obligation.rule(Evidence((attempt,), whole=False))
        if ruling.status is Status.BROKEN and ruling.test == case.key and ruling.cause is not Cause.OTHER
    ]
    suspects = {(r.key, r.metric): r for r in earlier if case.confirming and is_slowdown(r)}
    for ruling in rulings:
        if case.confirming and ruling.test == case.key and ruling.check is Check.METRIC and ruling.comparison:
            suspect = suspects.pop((ruling.key, ruling.metric), None)
            if bool(suspect) != is_slowdown(ruling):
                found = replace(ruling.comparison, verdict=Verdict.INCONCLUSIVE, note=ONE_BOOT_ONLY)
                reason = f"{ruling.metric}: {ONE_BOOT_ONLY}"
                yield replace(
                    ruling, status=Status.UNSURE, cause=Cause.INVALID, reason=reason, comparison=found
                )
                continue
        yield ruling
    yield from suspects.values()  # the second boot had no number to clear them with
    yield from (ruling for ruling in earlier if not (case.confirming and is_slowdown(ruling)))


def _verdict(rulings: Sequence[Ruling], evidence: Evidence, policy: Policy) -> Verdict:
    if broken := [ruling.cause for ruling in rulings if ruling.status is Status.BROKEN]:
        return _VERDICT_OF.get(min(broken, key=lambda cause: cause.rank), Verdict.FAILED)
    if evidence.interrupted:
        return Verdict.INTERRUPTED
    if any(ruling.fails for ruling in rulings):
        return Verdict.FAILED
    if not evidence.measurements and all(case.outcome == "skipped" for case in evidence.cases):
        return Verdict.SKIPPED
    if policy.success is not Verdict.PASS:
        return policy.success
    unchecked = {ruling.check for ruling in rulings if ruling.status is Status.UNCHECKED}
    audited = any(found.kind in NEED_NO_BASELINE for found in evidence.measurements.values())
    if not any(ruling.compared for ruling in rulings) and (
        Check.BASELINE in unchecked or not (unchecked or audited)
    ):
        return Verdict.UNCOMPARED
    if unchecked:
        return Verdict.UNCHECKED
    unsure = any(ruling.status is Status.UNSURE for ruling in rulings)
    return Verdict.INCONCLUSIVE if unsure else Verdict.PASS
