"""False alarms and power of the shipped gate and A/B on simulated machines. Seeded.

Only the measurements are made up. The rounds, the recording, the decision and the A/B are the product's own code.

Each baseline has five boots, and each run is under CI. The server speculates, and its text is new in every
run. simulated_machine.py has the noise of each machine, its stalled rounds and its bad boots.

Besides plain slowdowns it tries four faults that an allowance could hide: steps that are twice as slow
after two minutes of load, a quarter of the rounds twice as slow, batches that lose 15% outside their steps,
and acceptance that is 16% lower when sampling. A short run can end before it meets one of the first two.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from simulated_lab import Lab
from simulated_machine import MACHINES, Setup

from pytest_vllmbench.experiments.outcome import Outcome
from pytest_vllmbench.gate.baseline import Baseline
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.records.results import PresetResult
from pytest_vllmbench.records.verdicts import Verdict

RUNS_PER_BASELINE = 5
FASTER = 1 / 1.05 - 1
# Losses that an allowance could hide.
FAULTS: dict[str, dict[str, Any]] = {
    "Steps twice as slow after 2 minutes of load": {"worn_after": 120},
    "A quarter of rounds twice as slow": {"slow_rounds": 0.25},
    "Batches lose 15% outside the steps": {"outside_steps": 0.15},
    "Acceptance 16% lower when sampling": {"sampled_acceptance": 0.84},
}
Row = dict[str, float]


@dataclass(frozen=True)
class Trial:
    """A machine with its baseline, the text that was recorded, and a new one."""

    lab: Lab
    reference: Reference
    old_text: str
    new_text: str

    def gate(self, **changes: Any) -> PresetResult:
        """The text is new in every run, which is the harder case."""
        return self.lab.gate(Setup(self.new_text, **changes), self.reference)

    def ab(self, b: Setup, with_baseline: bool) -> Outcome:
        return self.lab.ab(Setup(self.old_text), b, self.reference if with_baseline else None)


def trials(machine: str, runs: int) -> Iterator[Trial]:
    lab = Lab(random.Random(machine), MACHINES[machine])
    for run in range(runs):
        if run % RUNS_PER_BASELINE == 0:
            text = str(lab.rng.random())
            reference = Reference(Baseline.of(lab.record(Setup(text))))
        yield Trial(lab, reference, text, f"{machine}{run}")


def _share(outcomes: Sequence[Outcome | PresetResult], verdict: Verdict) -> float:
    return fmean(outcome.verdict is verdict for outcome in outcomes)


def gate_row(machine: str, runs: int) -> Row:
    every = list(trials(machine, runs))
    some = every[::RUNS_PER_BASELINE]
    healthy = [trial.gate() for trial in every]
    return {
        "Healthy: fails": fmean(run.verdict.fails for run in healthy),
        "Healthy: boots again": fmean(any(case.confirming for case in run.cases) for run in healthy),
        "Healthy: inconclusive": _share(healthy, Verdict.INCONCLUSIVE),
        "5% slower: fails": fmean(trial.gate(slower=0.05).verdict.fails for trial in some),
        "10% slower: fails": fmean(trial.gate(slower=0.10).verdict.fails for trial in some),
        "20% slower: exits 0": fmean(not trial.gate(slower=0.20).verdict.fails for trial in every),
    }


def fault_row(fault: str, runs: int) -> Row:
    return {
        f"{machine}: exits 0": fmean(
            not trial.gate(**FAULTS[fault]).verdict.fails for trial in trials(machine, runs)
        )
        for machine in ("quiet", "restless")
    }


def ab_row(machine: str, runs: int, with_baseline: bool = True) -> Row:
    every = list(trials(machine, runs))
    some = every[::RUNS_PER_BASELINE]
    same = [trial.ab(Setup(trial.old_text), with_baseline) for trial in every]
    lucky = [trial.ab(Setup(trial.new_text), with_baseline) for trial in some]
    gains = [trial.ab(Setup(trial.old_text, FASTER), with_baseline) for trial in some]
    return {
        "Inert flag: `win`": _share(same, Verdict.WIN),
        "Inert flag: `no-win`": _share(same, Verdict.NO_WIN),
        "New text alone: `win`": _share(lucky, Verdict.WIN),
        "New text alone: `regression`": _share(lucky, Verdict.REGRESSION),
        "5% gain: `win`": _share(gains, Verdict.WIN),
        "5% gain: mean boots": fmean(len(outcome.boots) for outcome in gains),
    }


def show(head: str, rows: dict[str, Row]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| {head} | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, row in rows.items():
        cells = (
            f"{value:.1f}" if column.endswith("boots") else f"{value:.1%}" for column, value in row.items()
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="for each machine (default: 500)")
    runs = parser.parse_args().runs
    with ProcessPoolExecutor() as pool:
        gates = {name: pool.submit(gate_row, name, runs) for name in MACHINES}
        faults = {name: pool.submit(fault_row, name, runs // RUNS_PER_BASELINE) for name in FAULTS}
        steady = ("quiet", "restless", "ageing", "erratic", "fast boots")
        duels = {name: pool.submit(ab_row, name, runs) for name in steady}
        duels["quiet, with no baseline"] = pool.submit(ab_row, "quiet", runs, False)
        for head, table in (("Machine", gates), ("Fault", faults), ("Machine", duels)):
            show(head, {name: row.result() for name, row in table.items()})


if __name__ == "__main__":
    main()
