"""What a run found. This is the result JSON; `vllmbench schema result` prints its schema."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

FORMAT = 1

Level = Literal["fail", "void", "mark"]
Mode = Literal["gate", "update", "extend", "measure", "import"]
Identity = dict[str, str]


class Summary(Struct, omit_defaults=True):
    """One metric. The percentiles and sd are over requests, the rounds over whole passes."""

    value: float
    rounds: list[float] = []
    sd: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


class Finding(Struct, frozen=True):
    code: str
    level: Level
    message: str


class Comparison(Struct, omit_defaults=True):
    """A metric against its baseline. Changes are fractions of the baseline's value."""

    verdict: Literal["pass", "regression", "inconclusive", "reported"]
    baseline: float
    change: float
    low: float
    high: float
    detectable: float
    note: str = ""


class Output(Struct, omit_defaults=True):
    prompt: str
    text: str
    hash: str
    token_ids: list[int] = []
    unstable: Literal["", "within a boot", "across boots"] = ""
    other_hashes: list[str] = []


class OutputChange(Struct, omit_defaults=True):
    prompt: str
    old: str
    new: str
    where: str


class ScoredText(Struct):
    """Generated tokens with how the model rated each, kept to score on a later server."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    top_ids: list[int]


class Measurement(Struct, omit_defaults=True):
    key: str
    kind: str
    quality: bool = False
    synthetic: bool = False
    params: dict[str, Any] = {}
    workload: dict[str, Any] = {}
    metrics: dict[str, Summary] = {}
    findings: list[Finding] = []
    cells: dict[str, str] = {}  # case -> "ok", or how it went wrong
    details: dict[str, str] = {}
    outputs: dict[str, Output] = {}
    scored: list[ScoredText] = []
    comparisons: dict[str, Comparison] = {}
    output_changes: list[OutputChange] = []
    compared_cases: int = 0
    uncompared: str = ""  # why no baseline was used

    @property
    def void(self) -> bool:
        return any(finding.level != "mark" for finding in self.findings)

    def note(self, code: str, level: Level, message: str) -> None:
        self.findings.append(Finding(code, level, message))


Cause = Literal[
    "", "unstable", "quality", "changed", "regression", "threshold", "invalid", "baseline", "other"
]


class Case(Struct, omit_defaults=True):
    """One test on one preset."""

    key: str
    outcome: Literal["passed", "failed", "skipped"]
    nodeid: str = ""
    cause: Cause = ""
    message: str = ""
    measurements: list[Measurement] = []


class Machine(Struct, omit_defaults=True):
    name: str
    facts: dict[str, str] = {}


class PresetResult(Struct, omit_defaults=True):
    name: str
    machine: Machine
    verdict: str = ""
    advice: str = ""
    settings: str = ""  # a digest of the preset
    identity: Identity = {}
    changes: list[str] = []  # how the identity differs from the baseline's
    baseline_boots: int = 0
    unmatched: int = 0  # baseline entries that this run should have measured
    boots: int = 0
    telemetry: dict[str, dict[str, float]] = {}  # by phase
    notes: list[str] = []
    errors: list[str] = []
    cases: list[Case] = []

    def measurements(self) -> Iterator[Measurement]:
        for case in self.cases:
            yield from case.measurements

    def trusted(self) -> list[Measurement]:
        """Wrong answers void every number of the run."""
        return [] if self.failure("quality") else [m for m in self.measurements() if not m.void]

    def failure(self, *causes: Cause) -> Case | None:
        """The first failed test, or the first with one of these causes."""
        failed = (case for case in self.cases if case.outcome == "failed")
        return next((case for case in failed if not causes or case.cause in causes), None)


class RunResult(Struct):
    format: int
    id: str
    time: str
    mode: Mode
    command: str
    presets: list[PresetResult]
    interrupted: bool = False
    partial: bool = False  # tests were picked by -k, -m or node id
    whole: bool = False  # no test and no test file was left out


class HistoryEntry(Struct, omit_defaults=True):
    format: int
    run: str
    time: str
    preset: str
    machine: str
    verdict: str
    metrics: dict[str, dict[str, float]]
    identity: Identity = {}
    settings: str = ""
    workloads: dict[str, str] = {}  # a digest for each key; figures of two workloads never compare


class Experiment(Struct, omit_defaults=True):
    format: int
    id: str
    time: str
    kind: str
    preset: str
    change: dict[str, list[str | None]]  # key -> [from, to]
    stack: Identity
    verdict: str
    reason: str = ""
    metric: str = ""
    numbers: dict[str, float] = {}
    evidence: str = ""
    note: str = ""


def identity_changes(old: Identity, new: Identity) -> list[str]:
    return [
        f"{key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def configured(identity: Identity) -> Identity:
    """The identity without what varies from one boot of the same setup to the next."""
    return {key: value for key, value in identity.items() if not key.startswith("boot.")}
