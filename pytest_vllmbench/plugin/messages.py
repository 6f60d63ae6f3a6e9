"""What the controller tells each worker, and what comes back with the test reports.

Workers read no preset or baseline themselves, so another host needs only the tests.
"""

from typing import Any, Literal

from msgspec import Struct

from ..gate.baseline import Baseline
from ..gate.conclusion import Applies, always, while_measuring, while_recording
from ..gate.decision import Policy
from ..gate.history import Series
from ..gate.reference import Reference
from ..records.inquiry import Errand
from ..records.results import Case, Machine, Mode, PresetResult
from ..records.schedule import Timing
from .selection import Selection

# By preset and test: whether it is to run, or the user left it out, or something else did.
Census = dict[str, dict[str, Literal["selected", "declined", "dropped"]]]


class WorkerInput(Struct):
    """All that a worker needs to know about the run."""

    run_id: str
    mode: Mode
    full_rounds: bool
    policy: Policy
    selected: list[str]
    presets: dict[str, dict[str, Any]]
    written_rules: dict[str, dict[str, Any]]  # each preset's rules as its file has them
    baselines: dict[str, dict[str, Baseline]]  # by preset, then by machine
    against: Baseline | None  # in an experiment, the control's first boot
    against_stored: bool  # it will be held against its own baseline, so it scores that text
    selection: Selection
    suites: str  # the folder that keys are relative to, from the rootdir
    machine_label: str | None
    run_folder: str | None  # None on another host
    kept_folder: str | None  # and so is this
    histories: dict[str, dict[str, list[Series]]]  # of earlier runs, by preset and machine
    budget: float | None  # in seconds
    hosts: dict[str, dict[str, Any]]  # those that the worker is not on
    keeps_sizes: bool  # though it is not judged by the baseline
    named_timings: dict[str, Timing]  # by preset: those of the run that --vllmbench-times names
    other_timings: dict[str, list[Timing]]  # and those for a test that its baseline lacks, best first
    controller: int | None = None
    errand: Errand | None = None

    @property
    def applies(self) -> Applies:
        """Which obligations this kind of run has."""
        return always if self.mode == "gate" else while_recording if self.full_rounds else while_measuring

    def baselines_of(self, name: str) -> dict[str, Baseline]:
        """Those that a preset is gated by, or that a recording of it replaces."""
        borrowed = self.presets[name].get("gate", {}).get("reference") if self.mode == "gate" else None
        return self.baselines[borrowed or name]

    def reference(self, name: str, baseline: Baseline, machine: Machine | None) -> Reference:
        return Reference(baseline, machine, self.histories[name].get((machine or baseline.machine).name, []))


class WorkerUpdate(Struct):
    """What one test has found so far."""

    worker: str
    state: PresetResult  # its servers, and the telemetry that is new
    case: Case
    raw: bytes = b""
    logs: dict[str, bytes] = {}  # from another host: what each log gained
