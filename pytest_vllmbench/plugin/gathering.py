"""Putting the workers' updates together into one result for each preset."""

from collections.abc import Collection
from pathlib import Path

from ..records.results import Case, Machine, PresetResult, owner_of
from ..redact import scrub
from .messages import Census, WorkerInput, WorkerUpdate

_DROPPED = "pytest's configuration or a plugin deselected it"
_NOT_RUN = "the run ended before it"
_GONE = "its test is gone, or its file was skipped"


class Gathered:
    """The evidence of one preset, as far as it has come."""

    def __init__(self, name: str, orders: WorkerInput, root: Path) -> None:
        self.name, self._orders, self._root = name, orders, root
        self.cases: dict[str, Case] = {}
        self._states: dict[str, PresetResult] = {}  # a worker that crashed is followed by another
        self._telemetry: dict[str, dict[str, float]] = {}

    def take(self, update: WorkerUpdate) -> None:
        self.cases[update.case.key] = update.case
        self._states[update.worker] = update.state
        self._telemetry |= update.state.telemetry

    @property
    def machine(self) -> Machine | None:
        return next((state.machine for state in self._states.values() if state.machine.facts), None)

    def _scope(self, census: Census, recorded: Collection[str]) -> tuple[bool, dict[str, str]]:
        """Whether the user left tests out, and the others that did not run."""
        own, collected = self._orders.selection, census.get(self.name, {})
        reasons = {"selected": _NOT_RUN, "dropped": _DROPPED}
        missing = {test: reasons[state] for test, state in collected.items() if state in reasons}
        narrowed = own.leaves_files_out(self._root / self._orders.suites) or "declined" in collected.values()
        for test in (test for test in map(owner_of, recorded) if test not in collected):
            if own.would_run(test, self.name, self._root / self._orders.suites, self._root):
                missing[test] = _GONE if census else _NOT_RUN
            else:
                narrowed = True
        return narrowed, {test: why for test, why in missing.items() if test not in self.cases}

    def result(self, census: Census, recorded: Collection[str], stopped: bool) -> PresetResult:
        states, own = self._states.values(), self._orders.selection
        servers = [boot for state in states for boot in state.servers]
        ready = sorted((boot for boot in servers if boot.identity), key=lambda boot: bool(boot.variant))
        narrowed, missing = self._scope(census, recorded)
        unreached = any(
            state == "selected" and test in missing for test, state in census.get(self.name, {}).items()
        )
        return PresetResult(
            self.name,
            self.machine or Machine("unknown"),
            identity=ready[0].identity if ready else {},
            boots=len(servers),
            telemetry=self._telemetry,
            notes=[note for state in states for note in state.notes],
            errors=[error for state in states for error in state.errors],
            cases=list(self.cases.values()),
            servers=servers,
            selection=scrub(own.text) if narrowed else "",
            sharded=bool(own.shard),
            missing=missing,
            interrupted=stopped or unreached,
            attached_to=max((state.attached_to for state in states), default=""),
        )
