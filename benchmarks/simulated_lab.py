"""The product's own rounds, recording, decision and A/B, run on the made-up measurements of simulated_machine.py."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from simulated_machine import TIMED_TESTS, Boot, Noise, Rounds, Setup

from pytest_vllmbench.experiments.ab import Duel, Goal
from pytest_vllmbench.experiments.outcome import Outcome
from pytest_vllmbench.experiments.record import take_boots
from pytest_vllmbench.experiments.stored import Stored
from pytest_vllmbench.gate.conclusion import decision_on
from pytest_vllmbench.gate.decision import Policy
from pytest_vllmbench.gate.pacing import Pace
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.results import Case, Machine, PresetResult, Ruling
from pytest_vllmbench.records.verdicts import Verdict
from pytest_vllmbench.stats.estimate import is_b

PRESET = Preset(name="p")
CI = Policy.of_gate({"CI": "true"})


def result_of(cases: list[Case], selection: str = "") -> PresetResult:
    return PresetResult("p", Machine("simulated"), Verdict.MEASURED, cases=cases, selection=selection)


def rulings_on(case: Case, reference: Reference | None) -> list[Ruling]:
    if reference is None:
        return []
    return decision_on(result_of([case], case.key), PRESET, reference, CI, whole=False).rulings


def is_suspect(case: Case, reference: Reference) -> bool:
    return any(ruling.is_suspect for ruling in rulings_on(case, reference))


def rounds_of(case: Case) -> int:
    return len(case.measurements[0].metrics["step_ms"].rounds)


@dataclass
class Lab:
    """One machine, with some of the shipped speed tests."""

    rng: random.Random
    noise: Noise
    tests: Sequence[str] = tuple(TIMED_TESTS)

    def boot(self, setup: Setup) -> Boot:
        return Boot(self.rng, self.noise, setup)

    def run_test(
        self, boot: Boot, name: str, reference: Reference | None, recording: bool = False, again: int = 0
    ) -> Case:
        rounds = Rounds(boot, name)
        pace = Pace(PRESET, recording, brief=TIMED_TESTS[name].brief, again=again)
        while True:
            rounds.play()
            if rounds.played >= pace.least(rounds.seconds / rounds.played):
                case = Case(f"t::{name}", "passed", measurements=[rounds.measurement])
                rulings = rulings_on(case, reference)
                if not pace.wants_more(case.measurements[0], rulings, rounds.played, rounds.seconds):
                    return case

    def measure(self, setup: Setup, recording: bool = False) -> PresetResult:
        boot = self.boot(setup)
        return result_of([self.run_test(boot, name, None, recording) for name in self.tests])

    def record(self, setup: Setup, boots: int = 5) -> list[PresetResult]:
        """Takes the boots of a baseline, as `record` does."""
        lab = self

        class StandIn:
            """For both the trials and the arm."""

            project, planned = None, 0

            def preset(self, project: None) -> Preset:
                return PRESET

            def say(self, text: str) -> None:
                pass

            def boot(self, *_: object, **__: object) -> PresetResult:
                return lab.measure(setup, recording=True)

        stand_in: Any = StandIn()
        return take_boots(stand_in, stand_in, boots, lambda result: None)

    def _confirmed(self, boot: Boot, name: str, first: Case, load: float, reference: Reference) -> Case:
        """Follows plugin/confirming.py: the test on the rested boot, and if that clears it, again after the load."""

        def attempt(*earlier: Case, rested: bool) -> Case:
            case = self.run_test(boot, name, reference, again=rounds_of(first))
            return replace(case, earlier=list(earlier), confirming=True, rested=rested)

        case = attempt(first, rested=load > 0)
        if case.rested and not is_suspect(replace(case, rested=False), reference):
            boot.load += load
            case = attempt(first, replace(case, earlier=[]), rested=False)
        return case

    def gate(self, setup: Setup, reference: Reference) -> PresetResult:
        """Runs the gate as under CI."""
        boot, cases, failed = self.boot(setup), [], False
        for name in self.tests:
            load = boot.load
            case = self.run_test(boot, name, reference)
            if not failed and is_suspect(case, reference):
                boot = self.boot(setup)
                case = self._confirmed(boot, name, case, load, reference)
                failed = is_suspect(case, reference)
            cases.append(case)
        decision = decision_on(result_of(cases), PRESET, reference, CI)
        return replace(result_of(cases), verdict=decision.verdict, rulings=decision.rulings)

    def ab(self, a: Setup, b: Setup, reference: Reference | None, goal: Goal | None = None) -> Outcome:
        duel = Duel(goal or Goal(), PRESET, PRESET, Stored(reference, PRESET) if reference else None)
        boots: list[PresetResult] = []
        while True:
            boots.append(self.measure(b if is_b(len(boots)) else a))
            if outcome := duel.outcome_so_far(boots):
                outcome.boots = boots
                return outcome
