"""Taking what changed in a run into the baseline."""

import os
from collections.abc import Callable, Sequence

from ..errors import InputError
from ..gate import accepting, recording
from ..gate.baseline import Baseline, find_baseline
from ..gate.conclusion import decision_on
from ..gate.decision import Policy
from ..gate.reference import Reference
from ..presets.schema import Preset
from ..progress import Say
from ..records.raw import digest
from ..records.results import (
    FORMAT,
    Experiment,
    PresetResult,
    RunResult,
    configured,
    identity_changes,
    owner_of,
)
from ..records.store import append_lines, new_id, now
from ..records.verdicts import Status
from ..redact import MASK, scrub
from .log import log_path
from .project import Arm, Project
from .record import take_boots
from .trials import Trials

MOST_REASONS = 5


def _at_home(words: Sequence[str]) -> list[str]:
    return [word.replace("$HOME", os.path.expanduser("~")) for word in words]


def _same_arm(project: Project, result: PresetResult, settings: Sequence[str]) -> tuple[Arm, Preset]:
    if (invocation := result.invocation) is None:
        raise InputError(
            f"this run did not keep its settings; run it again, or use `vllmbench record {result.name}`"
        )
    own = [setting for setting in _at_home(invocation.settings) if MASK not in setting]
    preset = (arm := Arm(_at_home([invocation.preset])[0], (*own, *settings))).preset(project)
    if digest(preset.settings) != result.settings:
        fix = (
            "run the tests again"
            if own == _at_home(invocation.settings)
            else "give its secret again with --set"
        )
        raise InputError(f"preset {result.name}: is no longer as it was in that run; {fix}")
    if preset.gate.reference:
        raise InputError(
            f"preset {result.name}: is gated by the baseline of {preset.gate.reference}; record that one"
        )
    return arm, preset


def _require_same_server(run: PresetResult, boot: PresetResult) -> None:
    if boot.machine.name != run.machine.name:
        raise InputError(
            f"the run was on {run.machine.name}, and this is {boot.machine.name}; "
            "accept it there, or take the run as it is with --boots 0"
        )
    if changes := identity_changes(configured(run.identity), configured(boot.identity)):
        raise InputError(f"the server has changed since that run ({'; '.join(changes)}); run the tests again")


def _seen_again(
    keys: Sequence[str], boots: Sequence[PresetResult], baseline: Baseline, preset: Preset
) -> list[str]:
    """One slow or lucky boot must not move the baseline."""
    decisions = [decision_on(boot, preset, Reference(baseline, boot.machine), Policy()) for boot in boots]
    again = {key for decision in decisions for key in accepting.changed_keys(decision)}
    again |= {ruling.key for decision in decisions for ruling in decision.that_are(Status.UNSURE)}
    return [key for key in keys if key in again or not boots]


def _log(
    project: Project, run: RunResult, result: PresetResult, old: Baseline, keys: Sequence[str], note: str
) -> str | None:
    rulings = [
        r for r in result.rulings if r.key in keys and (r.status is not Status.HELD or accepting.is_gain(r))
    ]
    numbers = {f"{r.key} {r.metric}": float(f"{r.comparison.change:.3g}") for r in rulings if r.comparison}
    stack = next((old.entries[key].stack for key in keys if key in old.entries), "")
    before, after = configured(old.stacks.get(stack, result.identity)), configured(result.identity)
    reasons = [str(r) if r.reason else f"{r.key}: {r.metric} gained" for r in rulings] or list(keys)
    entry = Experiment(
        FORMAT,
        id=new_id(),
        time=now(),
        kind="accept",
        preset=result.name,
        change={
            k: [before.get(k), after.get(k)] for k in sorted(before | after) if before.get(k) != after.get(k)
        },
        stack={"machine": result.machine.name},
        verdict="accepted",
        reason="; ".join(reasons[:MOST_REASONS]),
        numbers=numbers,
        evidence=f"run {run.id}",
        note=scrub(note),
    )
    return append_lines(log_path(project), [entry])


class Acceptance:
    """One preset of a run, checked before anything boots."""

    def __init__(
        self, project: Project, run: RunResult, result: PresetResult, settings: Sequence[str]
    ) -> None:
        self._project, self._run, self._result = project, run, result
        if run.mode != "gate" or result.interrupted:
            raise InputError(
                f"run {run.id} is no finished run of the gate, so it has nothing to accept; name another"
            )
        for ruling in accepting.obstacles(result.decision):
            raise InputError(
                f"{result.name}: only new text, a loss or a gain can be accepted, and this is none: {ruling}. "
                "Fix that, or record the baseline anew"
            )
        self.arm, self._preset = _same_arm(project, result, settings)
        baseline = find_baseline(project.baselines, result.machine, result.name)
        if baseline is None or result.machine.changes_since(baseline.machine):
            raise InputError(
                f"{result.name}: has no baseline of this machine; run `vllmbench record {self.arm.name}`"
            )
        self._baseline, valid = baseline, {found.key for found in result.trusted()}
        # The baseline may have moved on since the run, and what it holds already needs no boot.
        self.keys = _seen_again(
            [k for k in accepting.changed_keys(result.decision) if k in valid],
            [result],
            baseline,
            self._preset,
        )
        self._own = [] if result.kept else [result]

    @property
    def new_boots(self) -> int:
        return accepting.boots_needed(self._baseline, self._result, self.keys) - len(self._own)

    def pytest_args(self) -> list[str]:
        tests, invocation = set(map(owner_of, self.keys)), self._result.invocation
        others = [f"--deselect={case.nodeid}" for case in self._result.cases if case.key not in tests]
        return [*_at_home(invocation.pytest_args if invocation else ()), *others]

    def carry_out(
        self,
        count: int,
        pytest_args: Sequence[str],
        note: str,
        say: Say,
        show: Callable[[PresetResult], None],
    ) -> list[str]:
        """Gives what the user should know."""
        trials = Trials(self._project, [*self.pytest_args(), *pytest_args], ["accept", self._run.id], say)
        boots = trials.run(lambda: take_boots(trials, self.arm, count, show)) if count else []
        trials.finish()
        for boot in boots:
            if boot.verdict.fails:
                raise InputError(
                    f"a new boot is {boot.verdict}, so nothing was accepted; see {trials.evidence}"
                )
            _require_same_server(self._result, boot)
        keys = _seen_again(self.keys, boots, self._baseline, self._preset)
        notes = [
            f"{key} is as in the baseline on a fresh boot, so it stays"
            for key in self.keys
            if key not in keys
        ]
        if not keys:
            return [*notes, "nothing was accepted"]
        taken = [accepting.only(boot, keys) for boot in [*boots, *self._own] or [self._result]]
        notes += recording.record(self._project.baselines, taken, self._preset, extend=False, prune=False)[1]
        return [
            *filter(None, [_log(self._project, self._run, self._result, self._baseline, keys, note)]),
            *notes,
        ]
