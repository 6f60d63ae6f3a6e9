"""Steps over boots, tokens per step over prompts, and each kind's own drift."""

import random
from math import exp, log
from statistics import harmonic_mean

import pytest
from builders import CI, COMMANDS, gated, rounds, run, timed
from msgspec.structs import replace

from pytest_vllmbench.gate.baseline import Baseline
from pytest_vllmbench.gate.conclusion import decision_on
from pytest_vllmbench.gate.history import series_in
from pytest_vllmbench.gate.metrics import Scale
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.gate.restoring import restoring
from pytest_vllmbench.presets.schema import Gate, Preset
from pytest_vllmbench.records.results import Drafted, HistoryEntry
from pytest_vllmbench.records.verdicts import Verdict
from pytest_vllmbench.reports.terminal import summary_text

DRAFTER = {"server.speculative-config.num_speculative_tokens": "3"}
OTHER_DRAFTER = {"server.speculative-config.num_speculative_tokens": "5"}


def boot(step=50.0, gain=0.0, text="usual", prompts=48, identity=DRAFTER, seed=0):
    per_step = [2 * (1 + gain) * exp(random.Random(f"{text}{at}").gauss(0, 0.05)) for at in range(prompts)]
    steps, mean = rounds(step, 0.003, 3, seed), harmonic_mean(per_step)
    found = timed(
        step_ms=steps,
        tokens_per_step=mean,
        acceptance_length=mean,
        decode_tps=[1000 * mean / s for s in steps],
    )
    found.drafted.update({str(at): Drafted(value, text) for at, value in enumerate(per_step)})
    return run(found, identity=identity)


def judged(gate=None, prompts=48, **now):
    recorded = [boot(prompts=prompts, seed=seed) for seed in range(5)]
    return gated(boot(prompts=prompts, seed=9, **now), *recorded, gate=gate or {})


def broken(result):
    return {ruling.metric: ruling.reason.rpartition("); ")[2] for ruling in result.decision.failures}


@pytest.mark.parametrize("prompts", [1, 3, 12, 48])
def test_luck_in_the_text_is_no_regression_and_hides_no_slower_step(prompts):
    for text in map(str, range(25)):
        assert not judged(prompts=prompts, text=text).verdict.fails
        assert "step_ms" in broken(judged(prompts=prompts, text=text, step=52.5))


def test_it_says_which_part_moved():
    assert broken(judged(step=53))["decode_tps"] == "steps 6.4% slower, acceptance unchanged"
    assert broken(judged(gain=-0.06))["decode_tps"] == "steps unchanged, acceptance down 6.0%"
    assert "tokens_per_step" in broken(judged(gain=-0.1, text="new"))
    assert "tokens_per_step" in broken(judged(gain=-0.06, prompts=1))  # the same text has no luck


@pytest.mark.parametrize("text", ["usual", "new"])
def test_slower_steps_may_pay_for_themselves(text):
    assert judged(step=55, gain=0.15, text=text, identity=OTHER_DRAFTER).verdict == "pass"
    assert "step_ms" in broken(judged(step=60, gain=0.08, text=text, identity=OTHER_DRAFTER))
    assert broken(judged(step=42, gain=-0.1, text=text, identity=OTHER_DRAFTER)).keys() == {
        "acceptance_length"
    }


def test_one_prompt_cannot_condemn_a_new_drafter():
    results = [judged(step=55, gain=0.12, text=str(n), prompts=1, identity=OTHER_DRAFTER) for n in range(25)]
    assert not any(result.verdict.fails for result in results)
    assert "give it more prompts" in results[0].advice


def test_one_new_text_does_not_excuse_the_others():
    now = boot(gain=-0.08, seed=9)
    drafted = now.cases[0].measurements[0].drafted
    drafted.update(
        {
            name: Drafted(d.tokens_per_step * (0.93, 1.07)[int(name) % 2], d.text)
            for name, d in drafted.items()
        }
    )
    drafted["0"] = replace(drafted["0"], text="new")
    assert "tokens_per_step" in broken(gated(now, *(boot(seed=seed) for seed in range(5))))


def test_a_large_loss_on_one_new_text_is_no_pass():
    assert judged(gain=-0.33, text="new", prompts=1).verdict == "inconclusive"
    assert "tokens_per_step" in broken(judged(gain=-0.5, text="new", prompts=1))
    lookup = {"server.speculative-config.method": "ngram"}
    assert judged(gain=-0.5, text="new", prompts=1, identity=lookup).verdict == "inconclusive"


def test_the_parts_follow_what_a_preset_says_of_decode_tps():
    assert judged({"tolerances": {"decode_tps": "20%"}}, step=55).verdict == "pass"
    assert "step_ms" in broken(judged({"metrics": ["decode_tps"]}, step=55, text="new", prompts=1))
    assert judged({"metrics": ["acceptance_length"]}, step=55).verdict == "pass"


def with_more_prompts(gain=0.0, gain_of_all=0.0, text="usual", seed=0, prompts=48):
    """A timed test of one prompt, and one with so many others."""
    timed_one = boot(gain=gain + gain_of_all, text=text, prompts=1, seed=seed).cases[0].measurements[0]
    others = boot(gain=gain_of_all, text=text, seed=seed, prompts=prompts).cases[0].measurements[0]
    drafted = {f"other {name}": one for name, one in others.drafted.items()}
    return run(timed_one, replace(others, key="t::many", drafted=drafted), identity=DRAFTER)


@pytest.mark.parametrize(
    ("gain", "gain_of_all", "verdict"),
    [(-0.13, 0.0, "pass"), (-0.3, 0.0, "failed"), (0.0, -0.13, "regression")],
    ids=["luck", "more than luck", "all prompts"],
)
def test_more_prompts_clear_an_unlucky_text_and_nothing_else(gain, gain_of_all, verdict):
    recorded = [with_more_prompts(seed=seed) for seed in range(5)]
    result = gated(with_more_prompts(gain, gain_of_all, "new", 9), *recorded, policy=CI)
    assert (result.verdict, "put down to luck" in summary_text(result)) == (verdict, verdict == "pass")


def test_prompts_that_lost_too_clear_nothing():
    recorded = [with_more_prompts(seed=seed, prompts=1) for seed in range(5)]
    result = gated(with_more_prompts(0.0, -0.2, "new", 9, prompts=1), *recorded, policy=CI)
    assert "decode_tps" in broken(result)


def test_one_unlucky_prompt_that_nothing_clears_fails_under_ci():
    recorded = [boot(prompts=1, seed=seed) for seed in range(5)]
    result = gated(boot(gain=-0.2, text="new", prompts=1, seed=9), *recorded, policy=CI)
    assert (result.verdict, "give it more prompts" in result.advice) == ("failed", True)
    assert "put down to luck" not in summary_text(result)


def test_the_first_token_may_drift_more_than_a_rate():
    recorded = [
        run(timed(ttft_ms=rounds(100, 0.002, seed=n), tpot_ms=rounds(100, 0.002, seed=n))) for n in range(5)
    ]
    gate = {"metrics": ["ttft_ms", "tpot_ms"]}
    assert broken(gated(run(timed(ttft_ms=104.0, tpot_ms=104.0)), *recorded, gate=gate)).keys() == {"tpot_ms"}
    assert gated(run(timed(ttft_ms=104.0, tpot_ms=100)), *recorded, gate=gate).verdict == "pass"
    assert "ttft_ms" in broken(gated(run(timed(ttft_ms=110, tpot_ms=100)), *recorded, gate=gate))


def history(values, verdict=Verdict.PASS, **fields):
    return [
        HistoryEntry(2, "", "", "p", "box", verdict, {"t::speed": {"step_ms": value}}, **fields)
        for value in values
    ]


def drift_with(entries):
    baseline = Baseline.of([boot(seed=seed) for seed in range(5)])
    (entry,) = baseline.entries.values()
    noise = Reference(baseline, None, series_in(entries, "p").get("box", [])).noise(entry, "step_ms", Gate())
    return noise.drift(Scale.of("step_ms", entry, Gate()).sample("step_ms", entry)) ** 0.5


def test_a_history_widens_or_narrows_the_drift_and_only_its_calm_boots_count():
    restless, usual = [50, 50.9] * 6, drift_with([])
    assert drift_with(history(restless)) == pytest.approx(1.048 * log(1.018))
    assert drift_with(history([50, 50.05] * 10)) < 0.6 * usual
    assert drift_with(history([50] * 6 + [55] * 6)) < usual  # a step is no drift
    two_setups = [
        replace(entry, identity={"version": str(at % 2)}) for at, entry in enumerate(history(restless))
    ]
    assert drift_with(two_setups) < usual
    for ignored in (
        history(restless[:5]),
        history(restless, Verdict.REGRESSION),
        history(restless, kept=True),
        history(restless, busy_host=True),
    ):
        assert drift_with(ignored) == usual


@pytest.mark.parametrize(
    ("step", "status", "decided_by"), [(52.5, "unsure", "history"), (56.0, "broken", ""), (50.0, "held", "")]
)
def test_the_wildest_history_hides_no_large_loss_and_says_when_it_decides(step, status, decided_by):
    baseline = Baseline.of([boot(seed=seed) for seed in range(5)])
    reference = Reference(baseline, None, series_in(history([50, 54.5] * 10), "p")["box"])
    rulings = decision_on(boot(step, seed=9), Preset(), reference, CI).rulings
    (steps,) = (ruling for ruling in rulings if ruling.metric == "step_ms")
    assert (steps.status, steps.comparison.decided_by) == (status, decided_by)


@pytest.mark.parametrize(
    ("old", "new", "settings"),
    [
        (
            {"server.a": "1", "boot.kv_tokens": "9"},
            {"server.a": "2", "env.X": "1"},
            ["env.X=null", "server.a=1"],
        ),
        ({}, {"server.map.a": "1", "server.map.b": "2"}, ["server.map=null"]),
        (
            {"requirements": "vllm==1", "version": "1"},
            {"requirements": "vllm==2", "version": "2"},
            ['launch.requirements=["vllm==1"]'],
        ),
        ({"version": "1"}, {"version": "2"}, None),
        ({"server.a": "1", "driver": "1"}, {"driver": "2"}, None),
        ({}, {"env.VLLM_FROM_THE_SHELL": "1"}, None),
    ],
)
def test_the_settings_that_bring_a_baseline_back(old, new, settings):
    assert restoring(old, new, Preset(env={"X": "1"})) == settings


def test_a_slowdown_with_no_change_of_setup_may_be_the_machine():
    assert "Likely cause: the machine" in summary_text(judged(step=55))
    assert COMMANDS.record in judged(step=55).advice
    assert "heat" not in judged(gain=-0.1).advice
    assert "the machine" not in summary_text(judged(gain=-0.1))
