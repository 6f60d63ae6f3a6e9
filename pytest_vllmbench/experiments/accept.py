"""Taking what changed in a run into the baseline."""

import os
from collections.abc import Callable, Sequence

from ..errors import InputError
from ..gate import accepting, recording
from ..gate.baseline import Baseline
from ..gate.conclusion import decision_on
from ..gate.decision import Policy
from ..presets.schema import Preset
from ..progress import Say
from ..records.raw import digest
from ..records.results import (
    FORMAT,
    Decision,
    Experiment,
    PresetResult,
    RunResult,
    configured,
    identity_changes,
    owner_of,
)
from ..records.store import append_lines, new_id, now
from ..records.verdicts import Status
from ..redact import MASK, pastable, scrub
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
    for case in (case for case in boot.cases if case.measurements):  # a test may have a server of its own
        if changes := identity_changes(configured(run.identity_of(case)), configured(boot.identity_of(case))):
            raise InputError(
                f"the server has changed since that run ({'; '.join(changes)}); run the tests again"
            )


def _record_command(arm: Arm, result: PresetResult, *options: str) -> str:
    settings = [word for setting in arm.overrides for word in ("--set", setting)]
    for_pytest = _at_home(result.invocation.pytest_args if result.invocation else ())
    return pastable(
        ["vllmbench", "record", arm.name, *settings, *options, *(["--", *for_pytest] if for_pytest else ())]
    )


def _require_mere_changes(name: str, reasons: Sequence[object]) -> None:
    if reasons:
        raise InputError(
            f"{name}: only new text, a loss or a gain can be accepted, and this is none: {reasons[0]}. "
            "Fix that, or record the baseline anew"
        )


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
        _require_mere_changes(result.name, accepting.obstacles(result.decision))
        self.arm, self._preset = _same_arm(project, result, settings)
        reference = project.reference(result.name, result.machine)
        if reference is None or result.machine.changes_since(reference.baseline.machine):
            raise InputError(
                f"{result.name}: has no baseline of this machine; run `{_record_command(self.arm, result)}`"
            )
        self._reference, baseline = reference, reference.baseline
        if baseline.machine.facts.get("client") != result.machine.facts.get("client"):
            raise InputError(
                f"{result.name}: its baseline does not say which machine it is from; "
                f"run `{_record_command(self.arm, result, '--prune')}`"
            )
        _require_mere_changes(result.name, accepting.lost_answers(baseline, result))
        self._baseline, valid = baseline, {found.key for found in result.trusted()}
        # The baseline may have moved on since the run, and what it holds already needs no boot.
        self._decision = self._judged(result)
        self.keys = [key for key in accepting.changed_keys(self._decision) if key in valid]
        self._own = [] if result.kept else [result]

    def _judged(self, boot: PresetResult) -> Decision:
        return decision_on(boot, self._preset, self._reference, Policy())

    @property
    def new_boots(self) -> int:
        return accepting.boots_needed(self._baseline, self._result, self.keys) - len(self._own)

    def pytest_args(self) -> list[str]:
        tests, invocation = set(map(owner_of, self.keys)), self._result.invocation
        others = [f"--deselect={case.nodeid}" for case in self._result.cases if case.key not in tests]
        return [*_at_home(invocation.pytest_args if invocation else ()), *others, "--vllmbench-keep-sizes"]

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
        fresh = [self._judged(boot) for boot in boots]
        for boot, decision in zip(boots, fresh, strict=True):
            _require_mere_changes(
                f"{boot.name}, on a new boot",
                [*accepting.obstacles(decision), *accepting.lost_answers(self._baseline, boot)],
            )
        keys = [key for key in self.keys if accepting.is_seen_again(key, self._decision, fresh)]
        notes = [
            f"{key} is as in the baseline on a fresh boot, so it stays"
            for key in self.keys
            if key not in keys
        ]
        if not keys:
            return [*notes, "nothing was accepted"]
        own = [] if accepting.stands_out(keys, self._decision, fresh) else self._own
        taken = [accepting.only(boot, keys) for boot in [*boots, *own] or [self._result]]
        notes += recording.record(self._project.baselines, taken, self._preset, extend=False, prune=False)[1]
        return [
            *filter(None, [_log(self._project, self._run, self._result, self._baseline, keys, note)]),
            *notes,
        ]
