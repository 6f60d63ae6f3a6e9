"""Measurements of the shipped speed tests on a simulated GPU, for the shipped decision to judge."""

import random
from dataclasses import dataclass
from functools import cache
from math import exp, inf, log, sqrt
from statistics import fmean
from typing import NamedTuple

from pytest_vllmbench.records.results import Drafted, Measurement, Summary
from pytest_vllmbench.stats.sample import typical

STALLED_ROUNDS = 0.03
BAD_BOOTS, BAD_BOOT_LOSS = 0.03, (0.05, 0.30)
LUCK = 0.07  # of one answer of 128 tokens, in tokens per step; real GPUs show 4 to 6% in longer ones
FAST_BOOT_GAIN = 0.05
TOKENS_PER_STEP, STEP_MS, TOKENS = 2.2, 73.0, 128


class Noise(NamedTuple):
    """Deviations between rounds and between boots, of a step and of the first token."""

    step_rounds: float
    step_boots: float
    first_rounds: float
    first_boots: float
    fast_boots: float = 0.0  # the share of boots that are 5% faster
    slow_rounds: float = 0.0  # the share of rounds that take twice as long
    ageing: float = 0.0  # by how much a boot slows with each minute of load


# The first two are the middle and the top of what real GPUs show between boots; the others, between days.
# The last three are made up: each has one habit that could hide a loss, or fake a gain.
MACHINES = {
    "quiet": Noise(0.005, 0.003, 0.012, 0.02),
    "restless": Noise(0.015, 0.007, 0.022, 0.039),
    "L4, day to day": Noise(0.008, 0.009, 0.015, 0.023),
    "H100 pool, day to day": Noise(0.008, 0.061, 0.015, 0.077),
    "ageing": Noise(0.005, 0.003, 0.012, 0.02, ageing=0.01),
    "erratic": Noise(0.015, 0.007, 0.022, 0.039, slow_rounds=0.1),
    "fast boots": Noise(0.005, 0.003, 0.012, 0.02, fast_boots=0.15),
}


class TimedTest(NamedTuple):
    """One timed test of suites/test_speed.py."""

    prompts: range
    streams: int
    ttft_ms: float
    brief: bool = True
    synthetic: bool = False
    sampled: bool = False


TIMED_TESTS = {
    "realistic": TimedTest(range(6), 1, 60),
    "acceptance": TimedTest(range(48), 8, 900),
    "sampled": TimedTest(range(100, 104), 4, 150, sampled=True),
    "full": TimedTest(range(8), 8, 280),
    "deep": TimedTest(range(200, 201), 1, 19_000, synthetic=True),
    "throughput c=1": TimedTest(range(300, 301), 1, 1400, brief=False, synthetic=True),
    "throughput c=4": TimedTest(range(300, 304), 4, 3400, brief=False, synthetic=True),
}


@cache
def _luck(text: str, prompt: int) -> float:
    return random.Random(f"{text}{prompt}").gauss(0, LUCK)


def harmonic_mean(values: list[float]) -> float:
    """That of `statistics` is exact, and would take most of the time."""
    return len(values) / sum(1 / value for value in values)


@dataclass(frozen=True)
class Setup:
    """What is under test. Equal seeds of `text` give the same answers, and so the same luck."""

    text: str
    slower: float = 0.0  # its steps
    slow_rounds: float = 0.0  # the share of rounds that it makes twice as long
    worn_after: float = inf  # the seconds of load after which its steps take twice as long
    outside_steps: float = 0.0  # the time that a batch loses where no step is timed
    sampled_acceptance: float = 1.0  # what is left of its tokens per step when it samples


class Boot:
    """Half of the drift is shared by all tests of a boot. A bad boot is slow in all of them."""

    def __init__(self, rng: random.Random, noise: Noise, setup: Setup) -> None:
        self.rng = rng
        self.noise = noise
        self.setup = setup
        self.load = 0.0  # seconds
        self._shared = rng.gauss(0, 1)
        self._odd = log(1 + rng.uniform(*BAD_BOOT_LOSS)) if rng.random() < BAD_BOOTS else 0.0
        if rng.random() < noise.fast_boots:
            self._odd -= log(1 + FAST_BOOT_GAIN)

    def level(self, drift: float) -> float:
        return exp(self._odd + drift * sqrt(0.5) * (self._shared + self.rng.gauss(0, 1)))

    def slowness(self) -> float:
        """Draws what the next round suffers in both its steps and its first token."""
        rng = self.rng
        stall = rng.uniform(1.1, 1.4) if rng.random() < STALLED_ROUNDS else 1.0
        if rng.random() < self.noise.slow_rounds + self.setup.slow_rounds:
            stall = 2.0
        return stall * (1 + self.noise.ageing * self.load / 60)


class Rounds:
    """One test on one boot."""

    def __init__(self, boot: Boot, name: str) -> None:
        self._boot = boot
        self._name = name
        self._test = TIMED_TESTS[name]
        self._step = STEP_MS * boot.level(boot.noise.step_boots)
        self._first = self._test.ttft_ms * boot.level(boot.noise.first_boots)
        self._luck = [_luck(boot.setup.text, prompt) for prompt in self._test.prompts]
        self._values: dict[str, list[float]] = {}
        self._per_step: list[list[float]] = []
        self.played = 0
        self.seconds = 0.0

    def play(self) -> None:
        boot, test = self._boot, self._test
        rng, setup, slowness = boot.rng, boot.setup, boot.slowness()
        step = self._step * slowness * exp(rng.gauss(0, boot.noise.step_rounds))
        step *= 1 + setup.slower
        if boot.load >= setup.worn_after:
            step *= 2
        first = self._first * slowness * exp(rng.gauss(0, boot.noise.first_rounds))
        per_step = [TOKENS_PER_STEP * exp(luck) for luck in self._luck]
        if test.sampled:
            per_step = [
                TOKENS_PER_STEP * setup.sampled_acceptance * exp(rng.gauss(0, LUCK)) for _ in per_step
            ]
        waves = (per_step[at : at + test.streams] for at in range(0, len(per_step), test.streams))
        seconds = sum(first + TOKENS * step / min(wave) for wave in waves) / 1000
        if test.streams > 1:
            seconds *= 1 + setup.outside_steps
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
        self.played += 1
        self.seconds += seconds
        boot.load += seconds

    @property
    def measurement(self) -> Measurement:
        test, text = self._test, "" if self._test.sampled else self._boot.setup.text
        by_prompt = zip(test.prompts, zip(*self._per_step, strict=True), strict=True)
        return Measurement(
            f"t::{self._name}",
            "acceptance" if self._name == "acceptance" else "throughput",
            synthetic=test.synthetic,
            params={"concurrency": test.streams},
            workload={"concurrency": test.streams, "sampling": {"temperature": 0.7 if test.sampled else 0}},
            metrics={name: Summary(typical(rounds), list(rounds)) for name, rounds in self._values.items()},
            drafted={str(prompt): Drafted(fmean(own), text) for prompt, own in by_prompt},
        )
