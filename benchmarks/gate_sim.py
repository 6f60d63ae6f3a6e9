"""False alarms and power of the shipped gate and A/B on simulated machines. Seeded.

Only the measurements are made up. The rounds, the recording, the decision and the A/B are the product's own code.
"""

import argparse
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import Any

from msgspec.structs import replace
from simulated_machine import CELLS, MACHINES, Boot, Setup

from pytest_vllmbench.experiments.ab import Goal, outcome_so_far
from pytest_vllmbench.experiments.effects import Known
from pytest_vllmbench.experiments.record import take_boots
from pytest_vllmbench.gate import abba
from pytest_vllmbench.gate.baseline import Baseline
from pytest_vllmbench.gate.conclusion import decision_on
from pytest_vllmbench.gate.decision import Policy, is_slowdown
from pytest_vllmbench.gate.pacing import Pace
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.results import Case, Machine, PresetResult, Ruling
from pytest_vllmbench.records.verdicts import Verdict

PRESET, POLICY = Preset(), Policy(unchecked_fails=True)
RUNS_PER_BASELINE = 5


def result_of(cases: list[Case], selection: str = "") -> PresetResult:
    return PresetResult("p", Machine("simulated"), Verdict.MEASURED, cases=cases, selection=selection)


def rulings_on(case: Case, reference: Reference | None) -> list[Ruling]:
    return (
        decision_on(result_of([case], case.key), PRESET, reference, POLICY, whole=False).rulings
        if reference
        else []
    )


def run_test(
    boot: Boot, name: str, reference: Reference | None, recording: bool = False
) -> tuple[Case, bool]:
    """Also tells whether it is a regression on this boot."""
    rounds, pace = boot.start(name), Pace(PRESET, recording, brief=CELLS[name].brief)
    while True:
        rounds.play()
        if rounds.played >= pace.least(rounds.seconds / rounds.played):
            case = Case(f"t::{name}", "passed", measurements=[found := rounds.measurement])
            if not pace.wants_more(
                found, rulings := rulings_on(case, reference), rounds.played, rounds.seconds
            ):
                return case, any(map(is_slowdown, rulings))


class Lab:
    """One machine. It also stands in for the trials and the arm of `record`."""

    project, planned = None, 0

    def __init__(self, rng: random.Random, machine: str) -> None:
        self._rng, self._noise, self.text = rng, MACHINES[machine], str(rng.random())
        itself: Any = self
        self.reference = Reference(Baseline.of(take_boots(itself, itself, 5, lambda result: None)))

    def preset(self, project: None) -> Preset:
        return PRESET

    def say(self, text: str) -> None:
        pass

    def boot(self, *_: object) -> PresetResult:
        return self.measure(Setup(self.text), recording=True)

    def measure(self, setup: Setup, recording: bool = False) -> PresetResult:
        boot = Boot(self._rng, self._noise, setup)
        return result_of([run_test(boot, name, None, recording)[0] for name in CELLS])

    def gate(self, setup: Setup) -> tuple[Verdict, bool]:
        """As under CI, where a slow test runs again on a fresh boot. Also tells whether one boot alone would fail."""
        boot, cases, alarmed, failed = Boot(self._rng, self._noise, setup), [], False, False
        for name in CELLS:
            case, is_slow = run_test(boot, name, self.reference)
            if is_slow and not failed:
                boot, first, alarmed = Boot(self._rng, self._noise, setup), case, True
                case = replace(run_test(boot, name, self.reference)[0], earlier=[first], confirming=True)
                failed = any(map(is_slowdown, rulings_on(case, self.reference)))
            cases.append(case)
        return decision_on(result_of(cases), PRESET, self.reference, POLICY).verdict, alarmed

    def ab(self, b: Setup, with_baseline: bool) -> tuple[Verdict, int]:
        known, boots = Known(self.reference, PRESET.gate) if with_baseline else None, list[PresetResult]()
        while True:
            boots.append(self.measure(b if abba.is_b(len(boots)) else Setup(self.text)))
            if outcome := outcome_so_far(boots, Goal(), PRESET, PRESET, known):
                return outcome.verdict, len(boots)


def labs(machine: str, runs: int) -> list[tuple[Lab, str]]:
    """For each run, a machine with its baseline, and the seed of a new text."""
    rng = random.Random(machine)
    made = [Lab(rng, machine) for _ in range(-(-runs // RUNS_PER_BASELINE))]
    return [(made[run // RUNS_PER_BASELINE], f"{machine}{run}") for run in range(runs)]


def gate_row(machine: str, runs: int) -> dict[str, float]:
    """The text is new in every run, which is the harder case."""
    trials = labs(machine, runs)
    healthy = [lab.gate(Setup(text)) for lab, text in trials]
    row = {
        "Healthy: fails under CI": fmean(verdict.fails for verdict, _ in healthy),
        "Healthy: fails unconfirmed": fmean(alarmed for _, alarmed in healthy),
        "Healthy: inconclusive": fmean(verdict is Verdict.INCONCLUSIVE for verdict, _ in healthy),
    }
    for loss in (0.05, 0.10):
        some = trials if loss == 0.05 else trials[::RUNS_PER_BASELINE]
        row[f"Steps {loss:.0%} slower: caught"] = fmean(
            lab.gate(Setup(text, loss))[0].fails for lab, text in some
        )
    return row


def ab_row(machine: str, runs: int, with_baseline: bool = True) -> dict[str, float]:
    trials = labs(machine, runs)
    lucky = [lab.ab(Setup(text), with_baseline)[0] for lab, text in trials]
    some = trials[::RUNS_PER_BASELINE]
    same = [lab.ab(Setup(lab.text), with_baseline) for lab, _ in some]
    gains = [lab.ab(Setup(lab.text, 1 / 1.05 - 1), with_baseline) for lab, _ in some]
    lucky_gains = [lab.ab(Setup(text, 1 / 1.05 - 1), with_baseline)[0] for lab, text in some]
    return {
        "New text alone: `win`": fmean(verdict is Verdict.WIN for verdict in lucky),
        "New text alone: `regression`": fmean(verdict is Verdict.REGRESSION for verdict in lucky),
        "No change: `no-win`": fmean(verdict is Verdict.NO_WIN for verdict, _ in same),
        "+5%, new text: `win`": fmean(verdict is Verdict.WIN for verdict in lucky_gains),
        "+5%: `win`": fmean(verdict is Verdict.WIN for verdict, _ in gains),
        "+5%: mean boots": fmean(boots for _, boots in gains),
    }


def show(rows: dict[str, dict[str, float]]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| Machine | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, row in rows.items():
        cells = (f"{value:.1f}" if "boots" in column else f"{value:.1%}" for column, value in row.items())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="for each machine (default: 500)")
    runs = parser.parse_args().runs
    with ProcessPoolExecutor() as pool:
        trials = {name: pool.submit(ab_row, name, runs) for name in ("quiet", "restless")}
        trials["quiet, with no baseline"] = pool.submit(ab_row, "quiet", runs // 2, False)
        gates = {name: pool.submit(gate_row, name, runs) for name in MACHINES}
        for table in (gates, trials):
            show({name: row.result() for name, row in table.items()})


if __name__ == "__main__":
    main()
