"""Whose baselines judge a pull request: the base branch's, or its own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..errors import InputError
from ..gate.baseline import Baseline, find_baseline
from ..records.results import Decision, Mode, PresetResult
from ..records.verdicts import Verdict
from ..redact import scrub

LABEL = "accept-baseline"
MOST_REASONS = 3


@dataclass(frozen=True)
class PullRequest:
    """Its two folders of baselines."""

    base: Path
    own: Path
    why_own: str  # empty if the base branch judges it

    @classmethod
    def of(cls, config: pytest.Config, own: Path, mode: Mode) -> "PullRequest | None":
        if (base := config.getoption("vllmbench_base")) is None:
            return None
        if mode != "gate":
            raise InputError("--vllmbench-base is only for a run of the gate")
        from ..reports.github import pull_request_labels

        why = f"it has the label {LABEL}" if LABEL in pull_request_labels() else ""
        if config.getoption("vllmbench_only_baselines"):
            why = "it changes nothing but baselines"
        return cls(config.invocation_params.dir / base, own, why)

    @property
    def judge(self) -> Path:
        return self.own if self.why_own else self.base

    def account(self, result: PresetResult, name: str, decide: Callable[[Baseline], Decision]) -> list[str]:
        """Says who judged, and what the other side's baseline of the preset `name` makes of the same run."""
        head = (
            f"This pull request is judged against its own baseline, since {self.why_own}."
            if self.why_own
            else "This pull request is judged against the base branch's baseline."
        )
        try:
            base, own = (find_baseline(folder, result.machine, name) for folder in (self.base, self.own))
        except InputError as error:
            return [head, scrub(str(error))]
        other, whose = (base, "the base branch's") if self.why_own else (own, "its own")
        if base == own:
            can_be_meant = not self.why_own and result.verdict in (Verdict.REGRESSION, Verdict.CHANGED_OUTPUT)
            advice = f"If the change is meant, add its new baseline to it, and have a maintainer add the label {LABEL}."
            return [head, *[advice] * can_be_meant]
        if other is None:
            return [head, f"There is no baseline on the other side, {whose}."]
        decision = decide(other)
        lines = [
            head,
            f"Against {whose} baseline: {decision.verdict}.",
            *map(str, decision.failures[:MOST_REASONS]),
        ]
        if not self.why_own and result.verdict.fails and not decision.verdict.fails:
            lines.append(f"To accept the new baseline, a maintainer adds the label {LABEL}.")
        return lines
