"""Evidence made by hand, for testing the decision with no server."""

import random

from pytest_vllmbench.gate.advice import Recording
from pytest_vllmbench.gate.baseline import Baseline
from pytest_vllmbench.gate.conclusion import concluded, decision_on
from pytest_vllmbench.gate.decision import Policy
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.results import (
    Boot,
    Case,
    Machine,
    Measurement,
    Output,
    PresetResult,
    ScoredText,
    Summary,
)
from pytest_vllmbench.records.verdicts import Grade
from pytest_vllmbench.stats.sample import typical

H100 = Machine("box", {"gpu": "NVIDIA H100 NVL"})
DESK, CI, STRICT = Policy(), Policy(True), Policy(True, True)
COMMANDS = Recording("RECORD", "PRUNE")


def rounds(level, spread=0.01, count=15, seed=0):
    rng = random.Random(f"{seed}{level}")
    return [level * (1 + rng.gauss(0, spread)) for _ in range(count)]


def summary(value):
    if isinstance(value, Summary):
        return value
    return Summary(typical(value), value) if isinstance(value, list) else Summary(value, [value] * 5)


def timed(key="t::speed", flaws=(), workload=None, kind="throughput", **metrics):
    found = Measurement(
        key,
        kind,
        workload=workload or {"output_tokens": 128},
        metrics={name: summary(value) for name, value in metrics.items()},
    )
    for code in flaws:
        found.note(code, "why")
    return found


def own(name, value, error=0.0, better="higher", quality=False, count=0):
    workload = {"kind": "own", "better": better, "unit": ""}
    metrics = {name: Summary(value, [value], error=error, count=count)}
    return Measurement(f"t::own#{name}", "own", quality, workload=workload, metrics=metrics)


def graded(pattern, kind="checks", key="t::items"):
    """A character for each item: 1 is right, 0 is wrong, and a space leaves it out."""
    grades = {
        f"q{at}": Grade.OK if mark == "1" else Grade.MISSED for at, mark in enumerate(pattern) if mark != " "
    }
    details = {item: "'no'" for item, grade in grades.items() if grade is Grade.MISSED}
    metrics = {"check_pass_rate": Summary.of(pattern.count("1") / len(grades))}
    return Measurement(
        key, kind, True, workload={"kind": kind}, metrics=metrics, grades=grades, details=details
    )


def texts(*answers, partings=None):
    """An answer with a | in it gave each of those texts within the boot."""
    outputs = {}
    for at, answer in enumerate(answers):
        first, *others = answer.split("|")
        ids = list(map(len, first.split()))
        outputs[f"p{at}"] = Output(
            f"prompt {at}", first, first, ids, "within a boot" if others else "", others
        )
    metrics = {"stable_share": Summary.of(1.0)}
    fields = {"metrics": metrics, "outputs": outputs, "partings": partings or {}}
    return Measurement("t::outputs", "outputs", True, workload={"kind": "outputs"}, **fields)


def scored(logprobs=(-1.0,) * 10, top=range(10), tokens=range(10)):
    text = ScoredText([1], list(tokens), list(logprobs), list(top))
    return Measurement("t::drift", "drift", True, workload={"kind": "drift"}, scored=[text])


def case(*measurements, key=None, outcome="passed", **fields):
    return Case(
        key or measurements[0].key.partition("#")[0], outcome, measurements=list(measurements), **fields
    )


def run(*parts, identity=None, machine=H100, **fields):
    """Each part is a case, or the one measurement of a test that passed."""
    cases, identity = (
        [part if isinstance(part, Case) else case(part) for part in parts],
        identity or {"version": "1"},
    )
    return PresetResult(
        "p", machine, identity=identity, cases=cases, **{"servers": [Boot("", identity)]} | fields
    )


def gated(now, *recorded, policy=DESK, commands=COMMANDS, **preset):
    """`now` with the decision on it, against a baseline of the `recorded` boots."""
    reference = Reference(Baseline.of(recorded), now.machine) if recorded else None
    preset = Preset(**preset)
    return concluded(now, decision_on(now, preset, reference, policy), preset, reference, commands)


def told(result):
    """Each ruling that is not simply held, as one line."""
    return [
        f"{r.status} {r.check} {r.cause or '-'} [{r.key} {r.metric}] {r.reason}"
        for r in result.rulings
        if r.status != "held" or r.reason
    ]


def held(result):
    return [
        (r.check, r.key, r.metric, r.compared)
        for r in result.rulings
        if r.status == "held" and r.check != "test"
    ]
