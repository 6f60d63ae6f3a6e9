"""What the controller tells each worker, and what comes back with each test report.

Workers read no preset or baseline themselves, so another host needs only the tests.
"""

from typing import Any

from msgspec import Struct

from ..gate.baseline import Baseline
from ..records.results import Case, Mode, PresetResult


class Briefing(Struct):
    run_id: str
    mode: Mode
    recording: bool
    strict: bool
    needs_baseline: bool
    selected: list[str]
    presets: dict[str, dict[str, Any]]
    baselines: dict[str, dict[str, Baseline]]  # by preset, then by machine
    suites: str  # the folder that keys are relative to, from the rootdir
    machine_label: str | None
    run_folder: str | None  # None on another host
    controller: int | None = None


class Dispatch(Struct):
    state: PresetResult  # without its cases
    case: Case | None = None
    raw: bytes = b""
    logs: dict[str, bytes] = {}  # from another host: what each log gained
