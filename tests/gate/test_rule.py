"""The statistics, against values worked out by hand."""

import random
from math import log, sqrt

import pytest
from builders import case, gated, own, rounds, run, timed
from pytest_vllmbench.gate.flips import Flips

from pytest_vllmbench.gate import abba, rule
from pytest_vllmbench.records.results import Summary

STEADY = [rounds(100, seed=boot) for boot in range(5)]


def compared(metric, boots, now, **gate):
    result = gated(run(timed(**{metric: now})), *(run(timed(**{metric: boot})) for boot in boots), gate=gate)
    return result.cases[0].measurements[0].comparisons[metric]


@pytest.mark.parametrize(
    ("metric", "level", "verdict"),
    [
        ("decode_tps", 100, "pass"),
        ("decode_tps", 88, "regression"),
        ("decode_tps", 115, "pass"),
        ("ttft_ms", 88, "pass"),
        ("ttft_ms", 115, "regression"),
        ("e2e_ms", 150, "reported"),
    ],
)
def test_each_metric_has_its_direction(metric, level, verdict):
    found = compared(metric, STEADY, rounds(level))
    assert (found.verdict, found.baseline) == (verdict, pytest.approx(100, rel=0.005))
    assert found.low < level / 100 - 1 < found.high < found.low + 0.11


def test_an_implausible_gain_is_no_pass():
    found = compared("ttft_ms", STEADY, rounds(49))
    assert (found.verdict, found.note) == (
        "inconclusive",
        "implausible gain: check that the work was really done",
    )
    assert compared("ttft_ms", STEADY, rounds(51)).note == ""


def test_a_preset_sets_tolerance_direction_and_what_is_gated():
    assert compared("decode_tps", STEADY, rounds(88), tolerances={"decode_tps": "20%"}).verdict == "pass"
    assert compared("decode_tps", STEADY, rounds(88), tolerance="20%").verdict == "pass"
    assert (
        compared("decode_tps", STEADY, rounds(115), directions={"decode_tps": "lower"}).verdict
        == "regression"
    )
    assert compared("e2e_ms", STEADY, rounds(150), metrics=["e2e_ms"]).verdict == "regression"
    assert compared("e2e_ms", STEADY, rounds(150), tolerances={"e2e_ms": 0.1}).verdict == "regression"
    assert compared("decode_tps", STEADY, rounds(50), metrics=[]).verdict == "reported"
    assert compared("decode_tps", STEADY, rounds(88), drift=0.1).verdict == "inconclusive"


def test_drift_between_boots_widens_the_bar_and_says_so():
    found = compared("decode_tps", [rounds(level) for level in (242, 200, 225, 238, 207)], rounds(198))
    assert found.verdict == "inconclusive"
    assert found.detectable > 0.25 > 0.1 > compared("decode_tps", STEADY, rounds(100)).detectable


def test_one_stalled_round_changes_no_verdict():
    assert compared("decode_tps", STEADY, [*rounds(100, count=4), 50]).verdict == "pass"


def test_one_quiet_boot_has_the_error_of_the_assumed_drift():
    found, error = compared("ttft_ms", [100.0], 110.0), 0.03 * sqrt(2)
    assert (found.change, log(1 + found.low), log(1 + found.high)) == pytest.approx(
        (0.1, log(1.1) - 1.96 * error, log(1.1) + 1.96 * error)
    )
    assert log(1 + found.detectable) == pytest.approx((2.8782 + 1.6449) * error, rel=1e-4)


def test_values_that_reach_zero_are_compared_as_shares_of_the_baseline():
    found = compared("goodput_rps", [[0.0, *[10.0] * 9]], [4.5] * 5)
    assert (found.verdict, found.baseline, found.change) == (
        "regression",
        pytest.approx(10),
        pytest.approx(-5.5 / 9),
    )
    assert compared("goodput_rps", [10.0], 0.0).change == -1
    assert compared("goodput_rps", [0.0], 0.0).verdict == "pass"
    assert compared("ttft_ms", [0.0], 7.0).change == 1
    assert compared("ttft_ms", [0.5], 0.25).change == pytest.approx(-0.5)


def test_a_percentile_has_the_error_of_its_rank_on_both_sides():
    def tail(p95, error):
        return run(timed(ttft_ms=Summary(10, [10.0], None, 9, p95, 99, 0, [0, error, 0])))

    def found(now, boots):
        result = gated(now, *[tail(100.0, 0)] * boots, gate={"metrics": ["ttft_ms.p95"], "drift": 0})
        return result.cases[0].measurements[0].comparisons["ttft_ms.p95"]

    assert [found(tail(150.0, error), 1).verdict for error in (3, 30)] == ["regression", "inconclusive"]
    assert log((1 + found(tail(150.0, 15), 4).high) / 1.5) == pytest.approx(1.96 * 0.1 * sqrt(1.25))


@pytest.mark.parametrize(
    ("value", "error", "verdict"),
    [
        (0.8, 0.2, "pass"),
        (0.79, 0.2, "pass"),
        (0.76, 0.2, "inconclusive"),
        (0.7, 0.01, "regression"),
        (0.765, 0.008, "inconclusive"),
    ],
)
def test_a_rate_is_judged_with_its_sampling_error(value, error, verdict):
    result = gated(run(own("gsm8k", value, error)), run(own("gsm8k", 0.8, error)))
    found = result.cases[0].measurements[0].comparisons["gsm8k"]
    assert (result.verdict, found.change) == (verdict, pytest.approx(value / 0.8 - 1))
    assert found.high - found.change == pytest.approx(1.96 * sqrt(2 * (error / 0.8) ** 2 + 2 * 0.01**2))


def test_the_noise_of_the_machine_is_pooled_and_does_not_reach_an_own_number():
    def boot(level, score=1.0):
        return run(
            timed("t::a", decode_tps=level, ttft_ms=level),
            timed("t::b", decode_tps=100 * score),
            own("x", score),
        )

    result = gated(boot(100.0, 0.85), *map(boot, (80.0, 100.0, 120.0)))
    assert [(r.key, r.status) for r in result.rulings if r.key in ("t::b", "t::own#x") and r.metric] == [
        ("t::b", "unsure"),
        ("t::own#x", "broken"),
    ]


def test_the_chance_of_a_false_alarm_is_shared_among_all_gated_metrics():
    def sees(count):
        boot = run(
            *(timed(f"t::{at}", step_ms=100.0, e2e_ms=1.0) for at in range(count)),
            own("x", 1.0, better="lower"),
        )
        return [
            log(1 + m.comparisons[name].detectable) / (0.01 * sqrt(2)) - 1.6449
            for m in gated(boot, boot).measurements()
            for name in ("step_ms", "x")
            if name in m.metrics
        ]

    assert sees(19) == pytest.approx([3.719] * 20, abs=1e-3)


def test_centres_and_spreads():
    assert rule.trimmed_mean([9, 1, 2, 3, 100]) == pytest.approx(14 / 3)
    assert rule.trimmed_mean([1, 2, 3, 100]) == 2.5
    assert [rule.typical(values) for values in ([1, 4], [0.25, 1], [0, 4], [0.1] * 3)] == pytest.approx(
        [2, 0.5, 2, 0.1]
    )
    assert (rule.jitter([0, 1, 3]), rule.jitter([5])) == (2 * 1.048, 0)
    assert rule.costs([0], False) == [-log(1e-9)]
    recorded = rule.Recorded([[0, 1], [10, 11]])
    assert (recorded.centre, recorded.jitter) == (5.5, 1.048)
    assert recorded.seen_drift == pytest.approx(50 - 1.15 * 1.048**2 / 2)
    assert rule.Recorded([[0, 1], [0, 1]]).seen_drift == rule.Recorded([[0, 9]]).seen_drift == 0


def test_the_assumed_drift_raises_what_was_seen_and_never_lowers_it():
    calm, wild = rule.Recorded([[0.0]] * 5), rule.Recorded([[0.0], [0.2]])
    assert rule.Noise.of("rate", [], 0, 0.01, rule.Seen()) == rule.Noise(1, 0.01**2, 0)
    assert rule.Noise.of("rate", [calm, calm, wild], 3, 0.02, rule.Seen()) == rule.Noise(3, 0.02**2, 0)
    jittery = rule.Noise.of("rate", [rule.Recorded([[0, 0.1]])], 1, 0.01, rule.Seen())
    assert jittery.assumed_drift == pytest.approx((0.4 * 0.1048) ** 2)
    assert [rule.assumed_drift("first token", drift) for drift in (0.002, 0.02, 0.08)] == [0.006, 0.03, 0.08]
    assert rule.Noise(1, 7, 0).drift(calm) == 3
    assert rule.Noise(1, 8, 1).drift(calm) == 4
    assert rule.Noise(1, 0, 0).drift(wild) == pytest.approx(0.02)


def test_the_error_adds_rounds_boots_and_sampling():
    found = rule.assess(
        rule.Recorded([[0, 0.1]] * 2), [0.2, 0.3, 0.4, 0.3], rule.Noise(1, 0, 0.5), sampling=0.25
    )
    assert (found.worse, found.error**2) == pytest.approx((0.25, 0.75 + 1.15 * 0.1048**2 / 2 + 0.25))


@pytest.mark.parametrize(
    ("loss", "error", "verdict"),
    [
        (0.029, 0.001, "pass"),
        (0.031, 0.001, "regression"),
        (0.039, 0.02, "pass"),
        (0.042, 0.02, "inconclusive"),
        (0.061, 0.02, "regression"),
        (0.0, 0.057, "pass"),
        (0.0, 0.059, "inconclusive"),
        (0.045, 0.03, "pass"),
        (0.05, 0.03, "inconclusive"),
    ],
)
def test_the_borders_of_each_verdict(loss, error, verdict):
    noise = rule.Noise(1, 0, error**2 / 2)
    assert rule.assess(rule.Recorded([[0.0]]), [log(1 + loss)], noise).verdict == verdict


@pytest.mark.parametrize(
    ("lost", "gained", "chance", "verdict"),
    [
        (0, 0, 1, "pass"),
        (2, 0, 0.25, "pass"),
        (6, 0, 1 / 64, "inconclusive"),
        (7, 0, 1 / 128, "regression"),
        (9, 2, 67 / 2048, "inconclusive"),
        (20, 20, 0.5627, "pass"),
    ],
)
def test_flips_are_judged_in_both_directions(lost, gained, chance, verdict):
    flips = Flips(50, lost, gained, 80)
    found = flips.comparison(0.04)
    assert (flips.chance, found.verdict) == (pytest.approx(chance, rel=1e-3), verdict)
    change, reach = (gained - lost) / 50, 1.96 * sqrt(lost + gained) / 50
    assert (found.baseline, found.change, found.low, found.high, found.detectable) == pytest.approx(
        (0.625, change, change - reach, change + reach, 0.14)
    )


def test_an_item_that_wavers_counts_by_its_share():
    flips = Flips.between(
        {"a": 1, "b": 0.75, "c": 0.5, "d": 0}, {"a": False, "b": False, "c": True, "d": True}
    )
    assert flips == Flips(2.25, 1.75, 1.5, 4)
    assert Flips(0, 0, 1, 40).comparison(0.03).change == 1


@pytest.mark.parametrize(
    ("tail", "freedom", "t"), [(0.025, 1, 12.706), (0.025, 5, 2.571), (0.005, 13, 3.012), (0.01, 4, 3.747)]
)
def test_students_t(tail, freedom, t):
    assert abba.t_quantile.__wrapped__(tail, freedom) == pytest.approx(t, abs=1e-3)


def test_abba_takes_a_steady_trend_out():
    assert [abba.is_b(boot) for boot in range(5)] == [False, True, True, False, False]
    effect = abba.effect([0.03 * boot - log(1.05) * abba.is_b(boot) for boot in range(8)])
    assert (effect.gain, effect.error) == pytest.approx((log(1.05), 0))
    assert abba.effect([0.03 * boot for boot in range(8)]).verdict() == "no-win"
    assert abba.effect([0.1, 0, 0, -0.1, -0.1, 0, 0, 0.1]) == abba.Effect(0, pytest.approx(sqrt(0.004)), 5)


@pytest.mark.parametrize(
    ("gain", "error", "verdict"),
    [
        (0.041, 0.01, "win"),  # the bar is 4.03 errors, at 0.5% and five degrees of freedom
        (0.040, 0.01, "inconclusive"),
        (-0.041, 0.01, "regression"),
        (-0.040, 0.01, "no-win"),
        (-0.005, 0.01, "inconclusive"),
        (-0.007, 0.01, "no-win"),
        (0.0199, 0.0, "win"),
        (0.0197, 0.0, "no-win"),
    ],
)
def test_the_borders_of_an_ab(gain, error, verdict):
    assert abba.Effect(gain, error, 5).verdict() == verdict


def test_a_wild_sample_does_not_widen_its_own_bar_and_a_few_items_check_nothing():
    recorded = run(own("x", 100.0, 1.0, "lower", count=50))
    assert gated(run(own("x", 790.0, 590.0, "lower", count=50)), recorded).verdict == "regression"
    assert [gated(run(own("x", 100.0, 1.0, "lower", count=n)), recorded).verdict for n in (25, 24)] == [
        "pass",
        "unchecked",
    ]


def test_ten_noisy_own_numbers_rarely_cry_wolf():
    rng = random.Random(1)

    def boot():
        return run(case(*(own(f"x{at}", rng.gauss(100, 5)) for at in range(10))))

    assert sum(gated(boot(), *(boot() for _ in range(5))).verdict == "regression" for _ in range(200)) <= 3
