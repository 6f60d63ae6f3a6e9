"""The one decision. pytest, record, ab, sweep, bisect, compare and promote all ask it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..presets.schema import Gate
from ..records.results import NEED_NO_BASELINE, Decision, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from .attempts import with_earlier_attempts
from .evidence import Evidence
from .obligations import Obligation

VERDICT_OF = {
    Cause.UNSTABLE: Verdict.UNSTABLE,
    Cause.QUALITY: Verdict.FAST_BUT_INVALID,
    Cause.REGRESSION: Verdict.REGRESSION,
    Cause.CHANGED: Verdict.CHANGED_OUTPUT,
}
Counts = Callable[[Ruling], bool]


@dataclass(frozen=True)
class Policy:
    """What fails a run besides a broken obligation, and what a run that does not fail is called."""

    unchecked_fails: bool = False  # and so does a large loss that nothing has cleared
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

    def fails(self, ruling: Ruling) -> bool:
        if ruling.status is Status.UNCHECKED or ruling.is_uncleared:
            return self.unchecked_fails
        if ruling.status is Status.UNSURE:
            return self.unsure_fails
        return ruling.status is Status.BROKEN


def decide(
    obligations: Sequence[Obligation], evidence: Evidence, policy: Policy, counts: Counts | None = None
) -> Decision:
    """Rules on each obligation: it is held, broken, unsure or unchecked. The verdict follows from those.

    In an experiment, only a ruling that `counts` is held against an arm.
    """
    rulings = [ruling for obligation in obligations for ruling in obligation.rule(evidence)]
    for case in (case for case in evidence.cases if case.earlier):
        rulings = with_earlier_attempts(rulings, case, obligations, evidence)
    # Both arms of a threshold such as "> 1, < 2", and each of two boots, may say the same.
    distinct = {(r.check, r.status, r.key, r.metric, r.reason): r for r in rulings}.values()
    rulings = [replace(ruling, fails=policy.fails(ruling)) for ruling in filter(counts, distinct)]
    return Decision(_verdict(rulings, evidence, policy), rulings)


def _verdict(rulings: Sequence[Ruling], evidence: Evidence, policy: Policy) -> Verdict:
    if broken := [ruling.cause for ruling in rulings if ruling.status is Status.BROKEN]:
        return VERDICT_OF.get(min(broken, key=lambda cause: cause.rank), Verdict.FAILED)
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
