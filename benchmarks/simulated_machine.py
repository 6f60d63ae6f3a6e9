"""Measurements of the shipped speed tests on a simulated GPU, for the shipped decision to judge."""

import random
from dataclasses import dataclass
from math import exp, log, sqrt
from statistics import fmean, harmonic_mean
from typing import NamedTuple

from pytest_vllmbench.gate import rule
from pytest_vllmbench.records.results import Drafted, Measurement, Summary

STALLED_ROUNDS = 0.03
BAD_BOOTS, BAD_BOOT_LOSS = 0.03, (0.05, 0.30)
LUCK = 0.07  # of one answer of 128 tokens, in tokens per step; real GPUs show 4 to 6% in longer ones
TOKENS_PER_STEP, STEP_MS, TOKENS = 2.2, 73.0, 128


class Noise(NamedTuple):
    """Deviations between rounds and between boots, of a step and of the first token."""

    step_rounds: float
    step_boots: float
    first_rounds: float
    first_boots: float


# The first two are the middle and the top of what real GPUs show between boots; the others, between days.
MACHINES = {
    "quiet": Noise(0.005, 0.003, 0.012, 0.02),
    "restless": Noise(0.015, 0.007, 0.022, 0.039),
    "L4, day to day": Noise(0.008, 0.009, 0.015, 0.023),
    "H100 pool, day to day": Noise(0.008, 0.061, 0.015, 0.077),
}


class Cell(NamedTuple):
    """One timed test of suites/test_speed.py."""

    prompts: range
    streams: int
    ttft_ms: float
    brief: bool = True
    synthetic: bool = False
    sampled: bool = False


CELLS = {
    "realistic": Cell(range(6), 1, 60),
    "acceptance": Cell(range(48), 8, 900),
    "sampled": Cell(range(100, 104), 4, 150, sampled=True),
    "full": Cell(range(8), 8, 280),
    "deep": Cell(range(200, 201), 1, 19_000, synthetic=True),
    "throughput c=1": Cell(range(300, 301), 1, 1400, brief=False, synthetic=True),
    "throughput c=4": Cell(range(300, 304), 4, 3400, brief=False, synthetic=True),
}


@dataclass(frozen=True)
class Setup:
    """What is under test. Equal seeds of `text` give the same answers, and so the same luck."""

    text: str
    slower: float = 0.0  # its steps


class Boot:
    """Half of the drift is shared by all tests of a boot. A bad boot is slow in all of them."""

    def __init__(self, rng: random.Random, noise: Noise, setup: Setup) -> None:
        self._rng, self._noise, self._setup = rng, noise, setup
        self._shared = rng.gauss(0, 1)
        self._bad = log(1 + rng.uniform(*BAD_BOOT_LOSS)) if rng.random() < BAD_BOOTS else 0.0

    def _level(self, drift: float) -> float:
        return self._bad + drift * sqrt(0.5) * (self._shared + self._rng.gauss(0, 1))

    def start(self, name: str) -> "Rounds":
        step = STEP_MS * (1 + self._setup.slower) * exp(self._level(self._noise.step_boots))
        first = CELLS[name].ttft_ms * exp(self._level(self._noise.first_boots))
        return Rounds(self._rng, self._noise, name, self._setup.text, step, first)


class Rounds:
    """One test on one boot."""

    def __init__(
        self, rng: random.Random, noise: Noise, name: str, text: str, step: float, first: float
    ) -> None:
        self._rng, self._noise, self._name, self._text, self._levels = rng, noise, name, text, (step, first)
        self._cell, self.played, self.seconds = CELLS[name], 0, 0.0
        self._values: dict[str, list[float]] = {}
        self._per_step: list[list[float]] = []
        self._luck = [random.Random(f"{text}{prompt}").gauss(0, LUCK) for prompt in self._cell.prompts]

    def play(self) -> None:
        rng, cell = self._rng, self._cell
        stall = rng.uniform(1.1, 1.4) if rng.random() < STALLED_ROUNDS else 1.0
        step = self._levels[0] * stall * exp(rng.gauss(0, self._noise.step_rounds))
        first = self._levels[1] * stall * exp(rng.gauss(0, self._noise.first_rounds))
        per_step = [
            TOKENS_PER_STEP * exp(rng.gauss(0, LUCK) if cell.sampled else luck) for luck in self._luck
        ]
        waves = (per_step[at : at + cell.streams] for at in range(0, len(per_step), cell.streams))
        seconds = sum(first + TOKENS * step / min(wave) for wave in waves) / 1000
        mean = harmonic_mean(per_step)
        values = {"step_ms": step, "tokens_per_step": mean, "acceptance_length": mean}
        if self._name != "acceptance":
            values |= {
                "decode_tps": 1000 * mean / step,
                "output_tps": TOKENS * len(per_step) / seconds,
                "ttft_ms": first,
            }
        for metric, value in values.items():
            self._values.setdefault(metric, []).append(value)
        self._per_step.append(per_step)
        self.played, self.seconds = self.played + 1, self.seconds + seconds

    @property
    def measurement(self) -> Measurement:
        cell, text = self._cell, "" if self._cell.sampled else self._text
        by_prompt = zip(cell.prompts, zip(*self._per_step, strict=True), strict=True)
        return Measurement(
            f"t::{self._name}",
            "acceptance" if self._name == "acceptance" else "throughput",
            synthetic=cell.synthetic,
            params={"concurrency": cell.streams},
            workload={"name": self._name},
            metrics={
                name: Summary(rule.typical(rounds), list(rounds)) for name, rounds in self._values.items()
            },
            drafted={str(prompt): Drafted(fmean(own), text) for prompt, own in by_prompt},
        )
