"""The baseline file: baselines/MACHINE/PRESET.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import multimode
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from ..files import read_text
from ..records.catalog import RESCORED, STATISTICS
from ..records.identity import Identity, common_to_boots, configured
from ..records.raw import digest
from ..records.results import (
    FORMAT,
    OWN,
    Cost,
    Drafted,
    Machine,
    Measurement,
    Output,
    PresetResult,
    RatedText,
    ScoredText,
)
from ..records.store import STORED_LIMIT, decode, preset_folder
from ..records.verdicts import Grade
from ..workloads.divergence import price_between
from . import outputs

ENOUGH_BOOTS = 5
LARGE_SET = 30  # in a smaller set, every item counts by itself
_Values = Annotated[list[float], Meta(min_length=1)]


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


class Entry(Struct, omit_defaults=True):
    """One measurement, over all the boots that recorded it."""

    kind: str
    boots: int
    stack: str
    workload: dict[str, Any]
    metrics: dict[str, Annotated[list[_Values], Meta(min_length=1)]] = {}  # rounds, by boot
    percentiles: dict[str, _Values] = {}  # a value for each boot
    errors: dict[str, float] = {}  # the largest standard error of a metric that comes from a sample
    counts: dict[str, int] = {}  # and the fewest items behind it
    grades: dict[str, Grade] = field(default_factory=dict, name="cells")
    passes: dict[str, int] = {}  # for each unstable item, the boots in which it was right
    outputs: dict[str, Output] = {}
    scored: list[ScoredText] = []
    rated: list[RatedText] = []
    rated_again: list[RatedText] = []  # of all later ratings by this setup, those that differ most
    vectors: list[list[float]] = []
    drafted: dict[str, Drafted] = {}
    features: list[str] = []  # that worked on every boot
    notes: list[str] = []  # the gists of the findings that every boot had
    offsets: dict[
        str, float
    ] = {}  # by how much its boots are worse than a bar that was not to move, in costs

    @classmethod
    def of(cls, measurement: Measurement) -> "Entry":
        """Gives just the numbers of one measurement, to be compared with those of a recorded entry."""
        entry = cls(measurement.kind, 1, "", measurement.workload, drafted=measurement.drafted)
        for name, summary in measurement.metrics.items():
            entry.metrics[name] = [summary.rounds]
            entry.errors[name] = summary.error
            if summary.count:
                entry.counts[name] = summary.count
            if summary.p50 is not None:
                for percentile in (f"{name}.{statistic}" for statistic in STATISTICS):
                    if found := measurement.summary(percentile):
                        entry.percentiles[percentile] = found.rounds
                        entry.errors[percentile] = found.error
        return entry

    def values(self, metric: str) -> list[list[float]]:
        """The rounds of each boot, or nothing."""
        return self.metrics.get(metric) or [[value] for value in self.percentiles.get(metric, ())]

    @property
    def is_judged_by_flips(self) -> bool:
        return len(self.grades) >= LARGE_SET and self.kind in ("checks", OWN)

    def share_right(self, item: str) -> float:
        if self.grades[item] is not Grade.UNSTABLE:
            return float(self.grades[item] is Grade.OK)
        return self.passes[item] / self.boots if item in self.passes else 0.5  # format 1 kept no count

    def add_boot(self, measurement: Measurement) -> None:
        for item, grade in measurement.grades.items():
            if self.grades.setdefault(item, grade) is not grade:
                self.passes[item] = round(self.share_right(item) * self.boots) + (grade is Grade.OK)
                self.grades[item] = Grade.UNSTABLE
        for prompt, found in measurement.drafted.items():
            self.drafted[prompt] = found.with_others(self.drafted.get(prompt, found), self.boots)
        working = [name for name, found in measurement.features.items() if found.state == "works"]
        self.features = [name for name in working if name in self.features or not self.boots]
        gists = dict.fromkeys(finding.gist for finding in measurement.findings)
        self.notes = [gist for gist in gists if gist in self.notes or not self.boots]
        self.boots += 1
        for metric, summary in measurement.metrics.items():
            if metric in RESCORED:  # these are relative to the baseline that this one replaces
                continue
            self.metrics.setdefault(metric, []).append([_rounded(value) for value in summary.rounds])
            if summary.error:
                self.errors[metric] = max(self.errors.get(metric, 0.0), _rounded(summary.error))
            if summary.count:
                self.counts[metric] = min(self.counts.get(metric, summary.count), summary.count)
            for statistic in STATISTICS:
                if (value := getattr(summary, statistic)) is not None:
                    self.percentiles.setdefault(f"{metric}.{statistic}", []).append(_rounded(value))
        self.outputs = outputs.pooled(self.outputs, measurement.outputs)
        self.scored, self.rated = self.scored or measurement.scored, self.rated or measurement.rated
        self.vectors = self.vectors or measurement.vectors
        others = (self.rated_again, measurement.rated_again, measurement.rated)
        self.rated_again = max(others, key=lambda other: getattr(price_between(self.rated, other), "kl", -1))


class Baseline(Struct, omit_defaults=True):
    """What one preset measured on one machine."""

    format: int
    preset: str
    machine: Machine
    provisional: bool
    stacks: dict[str, Identity]  # several after a -k update on a changed setup, or with vllm_set
    entries: dict[str, Entry]
    passed: list[str] = []  # tests that measure nothing, and passed
    skipped: dict[str, str] = {}  # tests, with their reasons
    costs: dict[str, Cost] = {}  # of each test, in the last boot
    boot_seconds: float = 0.0

    @property
    def boots(self) -> int:
        """What most of its entries have."""
        return max(multimode(entry.boots for entry in self.entries.values()), default=0)

    def add_boot(self, result: PresetResult) -> None:
        """Adds what the boot measured validly. A workload that is not the entry's is left out."""
        for case in result.cases:
            identity = result.identity_of(case)
            stack = digest(configured(identity))
            for measurement in (found for found in case.measurements if not found.void):
                self.stacks[stack] = common_to_boots(self.stacks.get(stack, identity), identity)
                new = Entry(measurement.kind, 0, stack, measurement.workload)
                if (entry := self.entries.setdefault(measurement.key, new)).workload == measurement.workload:
                    entry.add_boot(measurement)
        plain = {case.key for case in result.cases if case.outcome == "passed" and not case.measurements}
        self.passed = sorted({*self.passed, *plain})
        self.skipped |= {case.key: case.skip_reason for case in result.cases if case.skip_reason}
        self.costs |= result.costs
        self.boot_seconds = max((boot.seconds for boot in result.servers), default=0.0)
        self.provisional = self.boots < ENOUGH_BOOTS

    def move_to_setups(self, setups: Mapping[str, Identity]) -> None:
        """Makes some entries those of another setup. Their figures and texts stay."""
        for key in setups.keys() & self.entries.keys():
            stack = self.entries[key].stack = digest(configured(setups[key]))
            self.stacks[stack] = setups[key]
        self.stacks = {entry.stack: self.stacks.get(entry.stack, {}) for entry in self.entries.values()}

    @classmethod
    def empty(cls, result: PresetResult) -> "Baseline":
        return cls(FORMAT, result.name, Machine(result.machine.name, result.machine.facts), True, {}, {})

    @classmethod
    def of(cls, boots: Sequence[PresetResult]) -> "Baseline":
        baseline = cls.empty(boots[0])
        for result in boots:
            baseline.add_boot(result)
        return baseline


def baseline_path(folder: Path, machine: str, preset: str) -> Path:
    return folder / machine / f"{preset_folder(preset)}.json"


def read_baseline(path: Path) -> Baseline | None:
    return decode(read_text(path, STORED_LIMIT), Baseline, str(path)) if path.exists() else None


def read_baselines(folder: Path, preset: str) -> dict[str, Baseline]:
    """A preset's baselines by machine."""
    machines = sorted(path.name for path in folder.glob("*") if path.is_dir())
    found = {machine: read_baseline(baseline_path(folder, machine, preset)) for machine in machines}
    return {machine: baseline for machine, baseline in found.items() if baseline}


def of_machine(recorded: Mapping[str, Baseline], machine: Machine | None) -> Baseline | None:
    return next((recorded[name] for name in (machine.names if machine else ()) if name in recorded), None)


def find_baseline(folder: Path, machine: Machine, preset: str) -> Baseline | None:
    return next(
        filter(None, (read_baseline(baseline_path(folder, name, preset)) for name in machine.names)), None
    )
