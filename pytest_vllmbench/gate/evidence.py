"""What a run was asked to do, and what it found."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ..presets.rules import with_rules
from ..presets.schema import Preset
from ..records.identity import Identity
from ..records.raw import digest
from ..records.results import Boot, Case, Measurement, PresetResult


@dataclass(frozen=True)
class Scope:
    """The tests that a run answers for. Only the user's own selection narrows it."""

    presets: Mapping[str, Preset]  # for each test that ran: the preset with that test's own rules
    variants: Mapping[str, str]  # and the server that it ran on
    identities: Mapping[str, Identity]
    missing: Mapping[str, str]  # tests that were asked for and did not run, with the reason
    narrowed: bool = False
    sharded: bool = False

    @classmethod
    def of(cls, result: PresetResult, preset: Preset) -> "Scope":
        ran = [case for case in result.cases if case.outcome != "skipped" or case.measurements]
        distinct = {digest(case.rules): case.rules for case in ran}
        ruled = {name: with_rules(preset, rules) for name, rules in distinct.items()}
        skipped = {case.key: case.message for case in result.cases if case.outcome == "skipped"}
        return cls(
            {case.key: ruled[digest(case.rules)] for case in ran},
            {case.key: case.variant for case in ran},
            {case.key: result.identity_of(case) for case in ran},
            result.missing | skipped,
            bool(result.selection),
            result.sharded,
        )

    def covers(self, test: str) -> bool:
        return not self.narrowed or test in self.presets or test in self.missing


@dataclass(frozen=True)
class Evidence:
    """One preset's run. Nothing that decides may change it."""

    cases: tuple[Case, ...]
    boots: tuple[Boot, ...] = ()
    errors: tuple[str, ...] = ()
    interrupted: bool = False
    whole: bool = True  # else it is one test of a run that goes on
    beside: "Evidence | None" = None  # the whole run, of which this is an earlier attempt at one test

    @classmethod
    def of(cls, result: PresetResult, whole: bool = True) -> "Evidence":
        return cls(
            tuple(result.cases), tuple(result.servers), tuple(result.errors), result.interrupted, whole
        )

    @cached_property
    def tests(self) -> Mapping[str, Case]:
        return {case.key: case for case in self.cases}

    @cached_property
    def measurements(self) -> Mapping[str, Measurement]:
        return {found.key: found for case in self.cases for found in case.measurements}

    @property
    def cut_short(self) -> bool:
        """Whether something may be absent only because a failure, an interrupt or the end of the budget came first."""
        return self.interrupted or any(case.outcome == "failed" or case.over_budget for case in self.cases)
