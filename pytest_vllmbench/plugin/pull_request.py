"""Whose rules and baselines judge a pull request: the base branch's, or with the label its own."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from msgspec.structs import replace

from ..errors import InputError
from ..gate import bars
from ..gate.baseline import Baseline, find_baseline, read_baselines
from ..presets import loosening
from ..presets.library import Library
from ..presets.schema import Preset
from ..records.results import Decision, Mode, PresetResult
from ..records.verdicts import Verdict
from ..redact import scrub
from ..reports.github import LABEL, pull_request_labels, who_labelled
from .base_commit import BaseCommit

MOST_REASONS = 3
FREE_LOSS = 0.01  # two recordings of one server differ by so much


class PullRequest:
    """Its two sides."""

    def __init__(self, config: pytest.Config, base: Path, own: Path) -> None:
        self._config = config
        self._base = base
        self._own = own
        self._is_labelled = LABEL in pull_request_labels()
        # Each copy of the action names the commit in this variable, and the older ones pass no option.
        commit = config.getoption("vllmbench_base_commit") or os.environ.get("VLLMBENCH_IN_BASE")
        self._commit = BaseCommit(commit, config.rootpath) if commit else None
        self._given_up: dict[str, list[str]] = {}

    @classmethod
    def of(cls, config: pytest.Config, own: Path, mode: Mode) -> "PullRequest | None":
        base = config.getoption("vllmbench_base")
        if base is None:
            if config.getoption("vllmbench_base_commit"):
                raise InputError("--vllmbench-base-commit needs --vllmbench-base")
            return None
        if mode != "gate":
            raise InputError("--vllmbench-base is only for a run of the gate")
        return cls(config, config.invocation_params.dir / base, own)

    def baselines(self, name: str) -> dict[str, Baseline]:
        """Gives those that judge a preset. A first baseline lowers nothing, so by itself it needs no label."""
        if self._is_labelled:
            return read_baselines(self._own, name)
        first = read_baselines(self._own, name) if self._config.getoption("vllmbench_only_baselines") else {}
        return first | read_baselines(self._base, name)

    def _lowered_bars(self, preset: Preset) -> Iterator[str]:
        own = read_baselines(self._own, preset.name)
        for machine, base in read_baselines(self._base, preset.name).items():
            if machine not in own:
                yield f"this drops the baseline of {machine}"
                continue
            yield from bars.given_up(base, own[machine], preset.gate, FREE_LOSS)
            yield from bars.blunted(base, own[machine], preset.gate)
            yield from bars.no_longer_guarded(base, own[machine])

    def bound(self, preset: Preset, library: Library, given: str) -> Preset:
        """Notes what the pull request gives up. Without the label, gives the preset with those rules put back."""
        changes: list[loosening.Change] = []
        lines = list(self._lowered_bars(preset))
        if self._commit and self._commit.tracks(library.find(given)):
            # A setting from pytest's own configuration is the pull request's, and one from the job is not.
            typed = "\n".join(map(str, self._config.invocation_params.args))
            settings = [one for one in self._config.getoption("vllmbench_set") or () if one in typed]
            base = self._commit.preset(library, given, settings)
            if base:
                changes = loosening.loosened(base, preset)
            elif preset.gate.reference or read_baselines(self._base, preset.name):
                lines.append(f"the base branch has no preset {given} here, so its rules are not known")
        lines += [f"this changes a rule: {change}" for change in changes]
        lines += [
            f"this changes a rule: {change}"
            for change in (self._commit.changed_markers() if self._commit else ())
        ]
        self._given_up[preset.name] = list(map(scrub, lines))
        return preset if self._is_labelled else loosening.undone(preset, changes)

    def accounted(
        self, evidence: PresetResult, verdict: Verdict, name: str, decide: Callable[[Baseline], Decision]
    ) -> PresetResult:
        """Adds who judged the run, and what it gives up. `name` is the preset whose baseline gates it."""
        given_up = self._given_up[evidence.name]
        errors = list(evidence.errors)
        if given_up and not self._is_labelled:
            errors.append(
                f"this pull request lowers what the base branch asks for, which needs the label {LABEL}"
            )
        judged_by = [self._who_judges(), *self._other_side(evidence, verdict, name, decide)]
        return replace(evidence, errors=errors, given_up=given_up, judged_by=judged_by)

    def _who_judges(self) -> str:
        if not self._is_labelled:
            return "This pull request is judged against the base branch's baseline and rules."
        who = os.environ.get("VLLMBENCH_IN_LABELLER") or who_labelled()
        added = f"{who} added it" if who else "who added it is not known"
        return f"This pull request is judged against its own baseline and rules, since it has the label {LABEL}; {added}."

    def _other_side(
        self, result: PresetResult, verdict: Verdict, name: str, decide: Callable[[Baseline], Decision]
    ) -> Iterator[str]:
        """Says what the baseline that did not judge makes of the same run."""
        try:
            base, own = (find_baseline(folder, result.machine, name) for folder in (self._base, self._own))
        except InputError as error:
            yield scrub(str(error))
            return
        if base == own:
            if not self._is_labelled and verdict in (Verdict.REGRESSION, Verdict.CHANGED_OUTPUT):
                yield f"If the change is meant, add its new baseline to it, and have a maintainer add the label {LABEL}."
            return
        other, whose = (base, "the base branch's") if self._is_labelled else (own, "its own")
        if not (base and own and other):
            yield f"{'The base branch' if own else 'This pull request'} has no baseline of this machine."
            return
        decision = decide(other)
        yield f"Against {whose} baseline: {decision.verdict}."
        yield from map(str, decision.failures[:MOST_REASONS])
        if not self._is_labelled and verdict.fails and not decision.verdict.fails:
            yield f"To accept the new baseline, a maintainer adds the label {LABEL}."
