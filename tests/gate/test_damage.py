"""A healthy run is damaged at random. It must not pass, and the gate, `compare` and `ab` must agree."""

import json
import random

from builders import CI, case, gated, graded, own, rounds, run, scored, texts, timed
from msgspec.structs import replace
from support import SPECULATION, USERS_ENV, said, write_files

from pytest_vllmbench import Preset
from pytest_vllmbench.experiments.ab import Duel, Goal
from pytest_vllmbench.gate.compare import compare_runs
from pytest_vllmbench.records.findings import Code, Level
from pytest_vllmbench.records.results import Boot
from pytest_vllmbench.records.verdicts import Cause

IN_AN_AB = {"failed": "inconclusive", "changed-output": "diagnostic-only", "pass": "win"}


def ab(a, b, preset):
    """B gains a tenth in the deciding metric, so it wins unless the decision stands in its way."""
    boots = [a, b, b, a]
    duel = Duel(Goal(max_boots=4), preset, preset)
    return next(filter(None, (duel.outcome_so_far(boots[:count]) for count in (1, 2, 3, 4))))


def healthy(rng, gain=1.0):
    def speed(key):
        levels = {"decode_tps": 100 * gain, "output_tps": 90, "ttft_ms": 50}
        return timed(key, **{name: rounds(level, 0.005, seed=rng.random()) for name, level in levels.items()})

    two = case(speed("t::two"), speed("t::two#2"))
    return run(
        speed("t::a"),
        two,
        graded("11110"),
        texts("a", "b"),
        scored(),
        own("gsm8k", 0.8, 0.01),
        case(key="t::plain"),
    )


def damaged(result, rng):
    at = rng.randrange(len(result.cases))
    victim, cases = result.cases[at], list(result.cases)
    last = victim.measurements[-1] if victim.measurements else None
    kind = rng.choice(
        [
            "skip",
            "deselect",
            "death",
            "error",
            *(["rename", "delete", "drop", "finding", "empty"] if last else []),
        ]
    )
    if kind == "skip":
        cases[at] = case(key=victim.key, outcome="skipped")
    elif kind == "deselect":
        return replace(
            result, cases=cases[:at] + cases[at + 1 :], missing=result.missing | {victim.key: "addopts"}
        )
    elif kind == "death":
        return replace(result, servers=[Boot("", result.identity, "it died")])
    elif kind == "error":
        cases[at] = replace(
            victim, outcome="failed", cause=rng.choice([Cause.OTHER, Cause.UNSTABLE, Cause.QUALITY])
        )
    elif kind == "rename":
        cases[at] = case(
            *(replace(m, key=m.key.replace("t::", "u::")) for m in victim.measurements),
            key=f"u{victim.key[1:]}",
        )
    elif kind == "delete":
        del cases[at]
    elif kind == "drop":
        cases[at] = replace(victim, measurements=victim.measurements[:-1])
    else:
        if kind == "finding":
            last = replace(last, findings=[])
            last.note(rng.choice([code for code in Code if code.level is not Level.MARK]), "swallowed")
        else:
            last = replace(
                last, metrics=dict(list(last.metrics.items())[:-1]), grades={}, outputs={}, scored=[]
            )
        cases[at] = replace(victim, measurements=[*victim.measurements[:-1], last])
    return replace(result, cases=cases)


def test_no_damaged_evidence_passes():
    rng = random.Random(13)
    for trial in range(400):
        before, now = healthy(rng), healthy(rng, 1.1)
        for _ in range(harms := trial % 4):
            now = damaged(now, rng)
        desk, ci = gated(now, before), gated(now, before, policy=CI)
        assert (desk.verdict == "pass", ci.decision.exit_code) == (not harms, int(bool(harms))), trial
        assert compare_runs(before, now, Preset(), CI).rulings == ci.rulings, trial
        assert ab(before, now, Preset()).verdict == IN_AN_AB.get(ci.verdict, ci.verdict), trial


SUITE = """
import contextlib, json, os, pathlib, signal, pytest

HARMS = json.loads(pathlib.Path("harms.json").read_text())
CALLS = {
    "speed": lambda bench: bench.throughput(prompts=["Tell a story."], output_tokens=100),
    "grid": lambda bench: bench.throughput(output_tokens=100),
    "needle": lambda bench: bench.needle(256),
    "outputs": lambda bench: bench.outputs(),
}
FAULTS = {"void": {"fault": "foreign"}, "no metric": {"fault": "burst"}, "collapse": {"collapse_over": 3},
          "failed request": {"fault": "error"}, "death": {"fault": "die"}}

def make(name, harm):
    def test(vllm_bench):
        if harm == "skip":
            pytest.skip("not today")
        live = pathlib.Path("live.json")
        live.write_text(json.dumps({"fault": "", "collapse_over": 10**9} | FAULTS.get(harm, {})))
        with contextlib.suppress(Exception):
            CALLS[name](vllm_bench)
    return pytest.mark.unwanted(test) if harm == "deselect" else test

for name in CALLS:
    if HARMS.get(name) != "delete":
        globals()[f"test_{name}{'_2' * (HARMS.get(name) == 'rename')}"] = make(name, HARMS.get(name))
"""
ANY_TEST = ["skip", "deselect", "rename", "delete", "collapse", "failed request", "death"]


def test_no_damaged_run_of_pytest_passes(project, cli, monkeypatch):
    """VLLMBENCH_TEST_DAMAGE sets how many runs."""
    rng, ini = random.Random(5), project.path / "pytest.ini"
    ini.write_text(ini.read_text().rstrip() + " -m 'not unwanted'\nmarkers = unwanted\n")
    project.preset(server=SPECULATION)
    project.suite(SUITE)
    write_files(project.path, {"harms.json": "{}"})
    project.record()
    first, preset = project.store.load("latest"), Preset()
    monkeypatch.setenv("CI", "true")
    for trial in range(1 + int(USERS_ENV.get("VLLMBENCH_TEST_DAMAGE", 7))):
        names = rng.sample(["speed", "grid", "needle", "outputs"], rng.choice([1, 1, 2]) if trial else 0)
        harms = {
            name: rng.choice(ANY_TEST + ["void", "no metric"] * 2 * (name in ("speed", "grid")))
            for name in names
        }
        write_files(project.path, {"harms.json": json.dumps(harms), "live.json": "{}"})
        result, now = project.run(tpot=0.0018), project.latest
        assert (result.ret, now.verdict == "pass") == (int(bool(harms)), not harms), (harms, said(result))
        status, output = cli("compare", first.id, "latest")
        assert (status, f"p: {now.verdict}. " in output) == (result.ret, True), (harms, output)
        assert ab(first.presets[0], now, preset).verdict == IN_AN_AB.get(now.verdict, now.verdict), harms
