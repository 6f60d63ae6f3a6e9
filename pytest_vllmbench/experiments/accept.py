"""Taking what changed in a run into the baseline.

Only the bars that moved are moved, so that a small loss beside an accepted gain still counts against the
old level. If the fresh boots are clearly better than the run, only they are recorded. If the run had
another setup, each entry that passed becomes that setup's too, with no boot. If the log's line cannot be
written, the baseline stays as it was.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

from ..errors import InputError
from ..files import require_writable
from ..gate import accepting, recording
from ..gate.baseline import Baseline
from ..gate.conclusion import decision_on
from ..gate.decision import Policy
from ..progress import Say
from ..records.identity import Identity, changed_keys, configured, is_minor, setup_changes
from ..records.results import FORMAT, Decision, Experiment, PresetResult, Ruling, RunResult, owner_of
from ..records.store import appending, new_id, now
from ..records.verdicts import Verdict
from ..redact import pastable, scrub
from .log import log_path
from .project import Arm, Project
from .record import take_boots
from .rerun import pytest_args_of, same_arm
from .trials import Trials

MOST_REASONS = 5


def _require_same_server(run: PresetResult, boot: PresetResult) -> None:
    if boot.machine.name != run.machine.name:
        raise InputError(
            f"the run was on {run.machine.name}, and this is {boot.machine.name}; "
            "accept it there, or take the run as it is with --boots 0"
        )
    for case in (case for case in boot.cases if case.measurements):  # a test may have a server of its own
        if changes := setup_changes(run.identity_of(case), boot.identity_of(case)):
            raise InputError(
                f"the server has changed since that run ({'; '.join(changes)}); run the tests again"
            )


def _record_command(arm: Arm, result: PresetResult, *options: str) -> str:
    settings = [word for setting in arm.overrides for word in ("--set", setting)]
    for_pytest = pytest_args_of(result)
    return pastable(
        ["vllmbench", "record", arm.name, *settings, *options, *(["--", *for_pytest] if for_pytest else ())]
    )


def _require_mere_changes(name: str, reasons: Sequence[object]) -> None:
    if reasons:
        raise InputError(
            f"{name}: only new text, a loss or a gain can be accepted, and this is none: {reasons[0]}. "
            "Fix that, or record the baseline anew"
        )


def _in_words(change: Ruling) -> str:
    if change.came_right:
        return f"{change.key}: {change.came_right} item(s) came right"
    return str(change) if change.reason else f"{change.key}: {change.metric} gained"


class Adoption:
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
        self.arm, self._preset = same_arm(project, result, settings)
        if borrowed := self._preset.gate.reference:
            raise InputError(f"preset {result.name}: is gated by the baseline of {borrowed}; record that one")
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
        self.setups = accepting.new_setups(baseline, result)  # for the entries that have another one

    def _adoptable(self, boots: Sequence[PresetResult]) -> dict[str, Identity]:
        """Picks the entries that held, in the run or on all fresh boots, and that still hold as the new setup's.

        Some allowances are made only for another setup, such as those for another drafter.
        """
        moved = deepcopy(self._baseline)
        moved.move_to_setups(self.setups)
        references = [self._reference, self._reference.with_baseline(moved)]

        def held(boot: PresetResult) -> set[str]:
            decisions = (decision_on(boot, self._preset, reference, Policy()) for reference in references)
            return set.intersection(*(accepting.held_keys(boot, decision) for decision in decisions))

        keys = held(self._result)
        if boots:
            keys |= set.intersection(*map(held, boots))
        return {key: setup for key, setup in self.setups.items() if key in keys}

    def _judged(self, boot: PresetResult) -> Decision:
        return decision_on(boot, self._preset, self._reference, Policy())

    @property
    def new_boots(self) -> int:
        if not self.keys:
            return 0
        return accepting.boots_needed(self._baseline, self._result, self.keys) - (not self._result.kept)

    def pytest_args(self) -> list[str]:
        tests = set(map(owner_of, self.keys))
        others = [f"--deselect={case.nodeid}" for case in self._result.cases if case.key not in tests]
        return [*pytest_args_of(self._result), *others, "--vllmbench-keep-sizes"]

    def _fresh_boots(
        self, count: int, pytest_args: Sequence[str], say: Say, show: Callable[[PresetResult], None]
    ) -> list[PresetResult]:
        trials = Trials(self._project, [*self.pytest_args(), *pytest_args], ["accept", self._run.id], say)
        boots = trials.run(lambda: take_boots(trials, self.arm, count, show)) if count else []
        trials.finish()
        for boot in boots:
            if boot.verdict.fails:
                raise InputError(
                    f"a new boot is {boot.verdict}, so nothing was accepted; see {trials.evidence}"
                )
            _require_same_server(self._result, boot)
        return boots

    def carry_out(
        self,
        count: int,
        pytest_args: Sequence[str],
        note: str,
        say: Say,
        show: Callable[[PresetResult], None],
    ) -> list[str]:
        """Boots so many times, and takes the changes in. Gives what the user should know."""
        require_writable(self._project.baselines)
        return self.take(self._fresh_boots(count, pytest_args, say, show) if self.keys else [], note)

    def _with_the_run(self, boots: Sequence[PresetResult], keys: Sequence[str]) -> list[PresetResult]:
        """Adds the run to its fresh boots, unless it is unlike them. Refuses boots that are worse than it."""
        run = accepting.only(self._result, keys)
        fresh = [accepting.only(boot, keys) for boot in boots]
        if not fresh:
            return [run]
        moves = accepting.moves_between(
            Baseline.of([run]), Baseline.of(fresh), self._reference, self._result, self._preset
        )
        against_baseline = accepting.moves_between(
            self._baseline, Baseline.of(fresh), self._reference, self._result, self._preset
        )
        for (key, metric), found in moves.items():
            is_worse = found.verdict is Verdict.REGRESSION or found.of_limit > 1
            overall = against_baseline.get((key, metric))
            if is_worse and overall and overall.of_limit > 0 and overall.verdict is not Verdict.PASS:
                raise InputError(
                    f"{key}: on the new boots {metric} moved by {overall.change:+.1%}, which is much further "
                    "than in that run, so nothing was accepted; run the tests again"
                )
        is_alike = all(
            found.verdict is not Verdict.REGRESSION and not found.gain and abs(found.of_limit) <= 1
            for found in moves.values()
        )
        return [*fresh, run] if is_alike and not self._result.kept else fresh

    def take(self, boots: Sequence[PresetResult], note: str) -> list[str]:
        """Writes the changes that these fresh boots show again, with their line in the log."""
        fresh = [self._judged(boot) for boot in boots]
        for boot, decision in zip(boots, fresh, strict=True):
            _require_mere_changes(
                f"{boot.name}, on a new boot",
                [*accepting.obstacles(decision), *accepting.lost_answers(self._baseline, boot)],
            )
        changes = [
            ruling for ruling in accepting.seen_again(self._decision, fresh) if ruling.key in self.keys
        ]
        keys = list(dict.fromkeys(ruling.key for ruling in changes))
        notes = [
            f"the fresh boots did not show the change in {key} again, so its entry stays"
            for key in self.keys
            if key not in keys
        ]
        setups = {key: setup for key, setup in self._adoptable(boots).items() if key not in keys}
        if setups:
            notes.append(
                f"{len(setups)} entries that passed are now those of the new setup, with their bars as they were"
            )
        if left := [key for key in self.setups if key not in setups and key not in keys]:
            notes.append(
                f"these did not clearly hold, and keep the old setup: {', '.join(left)}; "
                "run the tests again and accept that run, or record them anew"
            )
        if not (keys or setups):
            return [*notes, "nothing was accepted"]
        if not keys:
            logged = partial(self._logged, [], {}, setups, note, notes)
            path = recording.adopt(self._project.baselines, self._result, setups, logged)
            return [*notes, f"recorded {path}"]
        taken = self._with_the_run(boots, keys)
        moving = accepting.moving_metrics(
            changes, Baseline.of(taken), self._reference, self._result, self._preset
        )
        logged = partial(self._logged, changes, moving, setups, note, notes)
        _, written = recording.record(
            self._project.baselines, taken, self._preset, moving=moving, setups=setups, logged=logged
        )
        return [*notes, *written]

    @contextmanager
    def _logged(
        self,
        changes: Sequence[Ruling],
        moving: recording.Moving,
        adopted: Collection[str],
        note: str,
        warnings: list[str],
        old: Baseline | None,
        new: Baseline,
    ) -> Iterator[None]:
        """Logs how the new baseline differs from the old one, and takes that back if it is not written."""
        result = self._result
        if old != self._baseline:
            raise InputError(f"{result.name}: its baseline has changed meanwhile; run accept again")
        moves = accepting.moves_between(self._baseline, new, self._reference, result, self._preset)
        numbers = {
            f"{key} {metric}": float(f"{found.change:.3g}")
            for (key, metric), found in moves.items()
            if metric in moving.get(key, ())
        }
        reasons = [f"{name} {change:+.1%}" for name, change in numbers.items()]
        reasons += [_in_words(ruling) for ruling in changes if f"{ruling.key} {ruling.metric}" not in numbers]
        if len(reasons) > MOST_REASONS:
            reasons[MOST_REASONS:] = [f"and {len(reasons) - MOST_REASONS} more"]
        entries = (
            self._baseline.entries[key] for key in [*moving, *adopted] if key in self._baseline.entries
        )
        before = configured(next(map(self._reference.setup_of, entries), result.identity))
        after = configured(result.identity)
        differing = [name for name in changed_keys(before, after) if not is_minor(name)]
        differing = differing or changed_keys(before, after)
        entry = Experiment(
            FORMAT,
            id=new_id(),
            time=now(),
            kind="accept",
            preset=result.name,
            change={name: [before.get(name), after.get(name)] for name in differing},
            stack={"machine": result.machine.name},
            verdict="accepted",
            reason="; ".join(reasons) or "a new setup, on which nothing moved",
            numbers=numbers,
            evidence=f"run {self._run.id}",
            note=scrub(note),
        )
        with appending(log_path(self._project), [entry]) as warning:
            yield
        warnings += filter(None, [warning])
