"""What every run must show, with or without a baseline."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...records.findings import Level
from ...records.results import Ruling
from ...records.verdicts import Cause, Check
from ..evidence import Evidence
from .base import Obligation


@dataclass(frozen=True)
class RunWorks(Obligation):
    """Some test ran, the server outlived its tests, and nothing around them failed."""

    check = Check.RUN
    may_be_empty: bool  # as one shard of many may

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        if all(case.cause is not Cause.UNSTABLE for case in evidence.cases):
            yield from (self.broken(Cause.UNSTABLE, boot.lost) for boot in evidence.boots if boot.lost)
        yield from (self.broken(Cause.OTHER, error) for error in evidence.errors)
        if all(case.outcome == "skipped" and not case.measurements for case in evidence.cases):
            reasons = "; ".join(list(dict.fromkeys(case.message for case in evidence.cases))[:3])
            if not self.may_be_empty:
                yield self.unchecked(f"no test ran: {reasons or 'none was selected'}", cause=Cause.OTHER)


class TestsPass(Obligation):
    """Each test's own code and asserts pass."""

    check = Check.TEST

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for case in evidence.cases:
            if case.outcome == "failed" and not case.by_gate:
                yield self.broken(case.cause or Cause.OTHER, case.message, case.key)
            elif case.outcome != "skipped":
                yield self.held(case.key)


class FitsTheBudget(Obligation):
    """No test was left out for lack of time."""

    check = Check.BUDGET

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for case in (case for case in evidence.cases if case.over_budget):
            yield self.unchecked(case.message, case.key, cause=Cause.OTHER)


class NumbersAreValid(Obligation):
    """No finding fails or voids a measurement, whether or not its test let the error through."""

    check = Check.VALIDITY

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        for key, measurement in evidence.measurements.items():
            for finding in measurement.findings:
                if finding.level is Level.FAIL:
                    cause = Cause.QUALITY if finding.code.means_wrong_answers else Cause.INVALID
                    yield self.broken(cause, str(finding), key)
                elif finding.level is Level.VOID:
                    yield self.unchecked(f"its numbers were discarded: {finding}", key, cause=Cause.INVALID)
