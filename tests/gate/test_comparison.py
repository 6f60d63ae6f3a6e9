"""A measurement against its entry, with values worked out by hand."""

import random
from math import log, sqrt

import pytest
from builders import case, gated, own, rounds, run, timed
from msgspec.structs import replace

from pytest_vllmbench.gate.comparison import compare_flips
from pytest_vllmbench.records.results import Summary
from pytest_vllmbench.stats.counts import Flips
from pytest_vllmbench.stats.thresholds import Limits

Z = 1.959964  # errors on each side of a 95% interval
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


def test_one_stalled_round_asks_for_more_rounds_which_outvote_it():
    found = [compared("decode_tps", STEADY, [*rounds(100, count=count), 50]) for count in (4, 11)]
    assert [(one.verdict, one.settled) for one in found] == [("inconclusive", False), ("pass", True)]


def test_one_quiet_boot_has_the_error_of_the_assumed_drift():
    found, error = compared("ttft_ms", [100.0], 110.0), 0.03 * sqrt(2)
    assert (found.change, log(1 + found.low), log(1 + found.high)) == pytest.approx(
        (0.1, log(1.1) - Z * error, log(1.1) + Z * error)
    )
    assert log(1 + found.detectable) == pytest.approx((2.8782 + 1.6449) * error, rel=1e-4)


def test_values_that_reach_zero_are_compared_as_shares_of_the_baseline():
    found = compared("goodput_rps", [[0.0, *[10.0] * 9]], [4.5] * 5)
    assert (found.verdict, found.baseline, found.change) == (
        "regression",
        pytest.approx(10),
        pytest.approx(-0.55),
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
    assert log((1 + found(tail(150.0, 15), 4).high) / 1.5) == pytest.approx(Z * 0.1 * sqrt(1.25))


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
    assert found.high - found.change == pytest.approx(Z * sqrt(2 * (error / 0.8) ** 2 + 2 * 0.01**2))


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


@pytest.mark.parametrize(
    ("lost", "gained", "verdict"),
    [
        (0, 0, "pass"),
        (2, 0, "pass"),
        (6, 0, "inconclusive"),
        (7, 0, "regression"),
        (9, 2, "inconclusive"),
        (20, 20, "pass"),
    ],
)
def test_flips_are_judged_in_both_directions(lost, gained, verdict):
    limits = Limits.of(0.04, 0.01, first_token=False, of_items=True)
    found = compare_flips(Flips(50, lost, gained, 80), 0.04, limits)
    change, reach = (gained - lost) / 50, Z * sqrt(lost + gained) / 50
    assert found.verdict == verdict
    assert (found.baseline, found.change, found.low, found.high, found.detectable) == pytest.approx(
        (0.625, change, change - reach, change + reach, 0.14), abs=1e-4
    )
    assert compare_flips(Flips(0, 0, 1, 40), 0.04, limits).change == 1


def test_a_wild_sample_does_not_widen_its_own_bar_and_a_few_items_check_nothing():
    def mean(value, error, count=50):
        found = own("x", value, error, "lower", count=count)
        found.metrics["x"] = replace(found.metrics["x"], p50=100.0)
        return run(found)

    recorded = mean(100.0, 1.0)
    assert gated(mean(790.0, 590.0), recorded).verdict == "regression"
    assert [gated(mean(100.0, 1.0, count), recorded).verdict for count in (25, 24)] == ["pass", "unchecked"]


def test_ten_noisy_own_numbers_rarely_cry_wolf():
    rng = random.Random(1)

    def boot():
        return run(case(*(own(f"x{at}", rng.gauss(100, 5)) for at in range(10))))

    assert sum(gated(boot(), *(boot() for _ in range(5))).verdict == "regression" for _ in range(200)) <= 3
