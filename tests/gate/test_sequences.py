"""Random sequences of commands on a simulated server that changes between them.

The measurements are made up, and the baseline, the history and the log are real files.
"""

import os
import random
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean

from builders import graded
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec import structs
from simulated_lab import CI, PRESET, Lab
from simulated_machine import MACHINES, STEP_MS, Setup

from pytest_vllmbench import InputError
from pytest_vllmbench.experiments.ab import Duel, Goal
from pytest_vllmbench.experiments.accept import Adoption
from pytest_vllmbench.experiments.contrast import Contrast
from pytest_vllmbench.experiments.log import read_log
from pytest_vllmbench.experiments.project import Project
from pytest_vllmbench.gate import recording
from pytest_vllmbench.gate.compare import compare_runs
from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.records.raw import digest
from pytest_vllmbench.records.results import FORMAT, Case, Invocation, Machine, RunResult
from pytest_vllmbench.records.store import Store, new_id, now

TESTS = ("needle", "realistic", "full", "throughput c=4")
JUDGED = [
    "t::full",
    "t::throughput c=4",
]  # they follow a load, so a server that ages is old in all their rounds
LOAD = 20  # seconds, which the first timed round exceeds


@dataclass
class LabWithNeedle(Lab):
    needles: list = field(default_factory=lambda: ["11"])

    def run_test(self, boot, name, *args, **more):
        if name == "needle":
            return Case("t::needle", "passed", measurements=[graded(self.needles[0], "needle", "t::needle")])
        return super().run_test(boot, name, *args, **more)


class Commands(RuleBasedStateMachine):
    """Keeps its own account of the levels that were recorded or logged."""

    @initialize(seed=st.integers(0, 10**6), machine=st.sampled_from(["quiet", "restless", "fast boots"]))
    def begin(self, seed, machine):
        root = Path(tempfile.mkdtemp())
        (root / "p.yaml").write_text("notes: simulated")
        self.project = Project(root, Library(root), root / "baselines", Store(root / "results"))
        self.lab = LabWithNeedle(random.Random(seed), MACHINES[machine], TESTS)
        self.server = Setup("first")
        self.last_run = None
        self.record(5)

    def teardown(self):
        if hasattr(self, "project"):
            shutil.rmtree(self.project.root)

    @property
    def reference(self):
        return self.project.reference("p", Machine("simulated"))

    def is_bad(self, server):
        step = STEP_MS * (1 + server.slower) * (2 if server.worn_after == LOAD else 1)
        is_wrong = any(was > found for was, found in zip(self.right, self.lab.needles[0], strict=True))
        return is_wrong or any(step >= 1.2 * self.levels[key] for key in JUDGED)

    @rule(factor=st.sampled_from([0.8, 0.95, 1.027, 1.027, 1.08, 1.21, 1.21, 1.5]))
    def change_speed(self, factor):
        self.server = replace(self.server, slower=(1 + self.server.slower) * factor - 1)

    @rule(
        fault=st.sampled_from(
            [{"worn_after": LOAD}, {"slow_rounds": 0.25}, {"text": "second"}, {"text": "third"}]
        )
    )
    def age_turn_erratic_or_change_text(self, fault):
        self.server = replace(self.server, **fault)

    @rule()
    def lose_a_needle(self):
        self.lab.needles[0] = "10"

    @rule()
    def mend(self):
        self.server = Setup(self.server.text)
        self.lab.needles[0] = "11"

    @rule(boots=st.sampled_from([1, 5]))
    def record(self, boots):
        taken = self.lab.record(self.server, boots)
        recording.record(self.project.baselines, taken, PRESET)
        steps = [{m.key: m.metrics.get("step_ms") for m in boot.measurements()} for boot in taken]
        self.levels = {key: geometric_mean(boot[key].value for boot in steps) for key in JUDGED}
        self.right = self.lab.needles[0]

    @rule(boots=st.integers(1, 2))
    def extend(self, boots):
        with suppress(recording.Unrecordable):
            recording.record(self.project.baselines, self.lab.record(self.server, boots), PRESET, extend=True)
        self.gate()

    @rule()
    def gate(self):
        result = self.lab.gate(self.server, self.reference)
        assert result.verdict.fails or not self.is_bad(self.server)
        preset = self.project.library.load("p")
        result = structs.replace(result, invocation=Invocation("p"), settings=digest(preset.settings))
        self.last_run = RunResult(FORMAT, new_id(), now(), "gate", "", [result])
        self.project.store.add_to_history(self.last_run)

    @precondition(lambda self: self.last_run)
    @rule(boots=st.sampled_from([0, 2, 4]))
    def accept(self, boots):
        """The server may have changed since the run that is accepted."""
        before = len(read_log(self.project, []))
        with suppress(InputError):
            adoption = Adoption(self.project, self.last_run, self.last_run.presets[0], [])
            adoption.take(self.lab.record(self.server, boots) if boots else [], "")
        for entry in read_log(self.project, [])[before:]:
            for key in JUDGED:
                self.levels[key] *= 1 + entry.numbers.get(f"{key} step_ms", 0)
            if "came right" in entry.reason:
                self.right = "11"
        self.gate()

    @rule(factor=st.sampled_from([0.85, 0.95, 1.0, 1.2]), text=st.sampled_from([None, "other"]))
    def ab(self, factor, text):
        b = replace(self.server, slower=(1 + self.server.slower) * factor - 1, text=text or self.server.text)
        outcome = self.lab.ab(self.server, b, self.reference, Goal(max_boots=8))
        assert outcome.verdict != "win" or not self.is_bad(b)
        if len(outcome.boots) > 1:
            self.assert_that_all_agree(*outcome.boots[:2])

    def assert_that_all_agree(self, a, b):
        by_ab = Duel(Goal(), PRESET, PRESET).look([a, b])[0].verdict
        by_sweep_and_bisect = Contrast.of_arms([a], [b], "decode_tps", "", PRESET.gate).verdict(Goal.margin)
        by_compare = compare_runs(a, b, PRESET, CI)
        speeds = [ruling for ruling in by_compare.rulings if ruling.metric == "decode_tps"]
        if by_sweep_and_bisect == "regression":
            assert (by_ab, by_compare.verdict != "pass") == ("regression", True)
        if by_ab == "win":
            assert (by_sweep_and_bisect, by_compare.verdict.fails) == ("win", False)
        if all(ruling.is_gain for ruling in speeds):
            assert by_sweep_and_bisect != "regression"


TestCommands = Commands.TestCase
TestCommands.settings = settings(
    max_examples=int(os.environ.get("VLLMBENCH_TEST_SEQUENCES", 12)),
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
