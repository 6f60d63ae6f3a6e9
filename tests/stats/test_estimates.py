"""Samples, noise and estimates, against values worked out by hand."""

from math import log, sqrt

import pytest

from pytest_vllmbench.stats.counts import Flips, chance_of_rates
from pytest_vllmbench.stats.estimate import Estimate, bad_boot, between, is_b, over_abba, without
from pytest_vllmbench.stats.noise import Learned, Noise, Pair, assumed_drift, is_luck, over_prompts
from pytest_vllmbench.stats.sample import Sample, costs, jitter, trimmed_mean, typical
from pytest_vllmbench.stats.student import quantile
from pytest_vllmbench.stats.thresholds import AB_ALPHA, Limits

LIMITS = Limits.of(0.03, 0.01, first_token=False)


def test_centres_and_spreads():
    assert trimmed_mean([9, 1, 2, 3, 100]) == pytest.approx(14 / 3)
    assert trimmed_mean([1, 2, 3, 100]) == 2.5
    assert list(map(typical, ([1, 4], [0.25, 1], [0, 4], [0.1] * 3))) == pytest.approx([2, 0.5, 2, 0.1])
    assert (jitter([0, 1, 3]), jitter([5])) == (2 * 1.048, 0)
    assert costs([0], False) == [-log(1e-9)]
    sample = Sample([[0, 1], [10, 11]])
    assert (sample.centre, sample.jitter, sample.spread) == (5.5, 1.048, sqrt(0.5))
    assert sample.seen_drift == pytest.approx(50 - 1.15 * 1.048**2 / 2)
    assert Sample([[0], [10]], sampling=20).seen_drift == 30
    assert Sample([[0, 1], [0, 1]]).seen_drift == Sample([[0, 9]]).seen_drift == 0


@pytest.mark.parametrize(
    ("tail", "freedom", "t"),
    [(0.025, 1, 12.706), (0.025, 5, 2.571), (0.005, 13, 3.012), (0.01, 4, 3.747), (0.025, None, 1.96)],
)
def test_students_t(tail, freedom, t):
    assert quantile.__wrapped__(tail, freedom) == pytest.approx(t, abs=1e-3)


@pytest.mark.parametrize(
    ("tolerance", "drift", "first_token", "ruled_out"),
    [
        (0.03, 0.01, False, 0.10),
        (0.03, 0.01, True, 0.20),
        (0.35, 0.01, False, 0.442),
        (0.03, 0.1, False, 0.258),
    ],
)
def test_the_loss_that_a_pass_must_rule_out_follows_what_the_user_states(
    tolerance, drift, first_token, ruled_out
):
    limits = Limits.of(tolerance, drift, first_token=first_token)
    assert limits.ruled_out == pytest.approx(log(1 + ruled_out), abs=1e-3)


def test_the_assumed_drift_raises_what_was_seen_and_never_lowers_it():
    calm, wild = Sample([[0.0]] * 5), Sample([[0.0], [0.2]])
    assert Noise.of("rate", [], 0.01, Learned()) == Noise(0.01**2)
    assert Noise.of("rate", [calm, calm, wild], 0.02, Learned()) == Noise(0.02**2)
    assert Noise.of("rate", [Sample([[0, 0.1]])], 0.01, Learned()).assumed == pytest.approx(
        (0.4 * 0.1048) ** 2
    )
    assert [assumed_drift("first token", drift) for drift in (0.002, 0.02, 0.08)] == [0.006, 0.03, 0.08]
    assert (Noise(7).drift(calm), Noise(8, 1).drift(calm)) == (3, 4)
    assert Noise(0).drift(wild) == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("losses", "deviation", "runs"),
    [
        ([0, 0.01] * 3, 0.01048, 5),
        ([0, 0.01, 0, 0.01, 0], 0, 0),  # too few
        ([0, -0.2] * 6, 0, 5),  # gains are left out
        ([0, 0.09] * 6, log(1.1) / 4.5, 11),  # capped
        ([0] * 6 + [0.05] * 6, 0, 11),  # a step is no drift
        ([0, 0.01] * 30, 0.01048, 20),
    ],
)
def test_what_a_history_teaches(losses, deviation, runs):
    learned = Learned.of([losses], LIMITS)
    assert (sqrt(learned.variance), learned.runs) == (pytest.approx(deviation), runs)


def test_the_error_adds_rounds_boots_and_sampling():
    found = between(Sample([[0, 0.1]] * 2, 0.1), Sample([[0.2, 0.3, 0.4, 0.3]], 0.15), drift=0.5)
    assert (found.loss, found.error**2) == pytest.approx((0.25, 0.75 + 1.15 * 0.1048**2 / 2 + 0.25))


def test_a_steady_control_does_not_hide_the_spread_of_a_wild_candidate():
    found = between(Sample([[0, 0.001, 0.002]] * 5), Sample([costs([75, 30, 74], True)]), drift=0)
    assert found.round_error > 0.5


def test_a_gain_pays_for_a_loss_and_never_becomes_its_gain():
    loss = Estimate(0.1, 0.03)
    assert loss.paid_by(Estimate(-0.04, 0.04)) == Estimate(pytest.approx(0.06), 0.05)
    assert loss.paid_by(Estimate(-0.5)).loss == 0
    assert loss.paid_by(Estimate(0.5)) == loss


def test_abba_takes_a_steady_trend_out():
    assert [is_b(boot) for boot in range(5)] == [False, True, True, False, False]
    found = over_abba([0.03 * boot - log(1.05) * is_b(boot) for boot in range(8)])
    assert (found.loss, found.error) == pytest.approx((-log(1.05), 0))
    assert over_abba([0.1, 0, 0, -0.1, -0.1, 0, 0, 0.1]) == Estimate(0, pytest.approx(sqrt(0.004)), freedom=5)


def test_the_bound_for_a_known_drift():
    assert Estimate(0, 0.003 * sqrt(2)).bound(AB_ALPHA) == pytest.approx(0.0163, abs=1e-4)
    assert Estimate(0, 0.01 / sqrt(2)).bound(AB_ALPHA) == pytest.approx(0.0267, abs=1e-4)


@pytest.mark.parametrize(
    ("boots", "bad"),
    [
        ([0, 0, 0.1, 0, 0, 0, 0, 0], 2),
        ([0, 0, 0.1, 0, 0, 0.1, 0, 0], None),  # that is how B is
        ([0, 0, 0.1, 0], None),  # one of two could be either
        ([0, 0, 0.01, 0, 0, 0, 0, 0], None),
        ([-0.1, 0, 0, 0, 0, 0, 0, 0], None),
    ],
)
def test_only_a_lone_slow_boot_among_enough_is_set_aside(boots, bad):
    assert bad_boot(boots, 0.003) == bad
    assert without([0, 1, 9, 0, 0, 2, 3, 0], 2) == [0, 1, 2, 0, 0, 2, 3, 0]


@pytest.mark.parametrize(
    ("pairs", "error", "freedom"),
    [
        ([Pair(0.1, False)], 0, None),
        ([Pair(0.1, True)], 0.15, 3),
        ([Pair(0.1, False), Pair(-0.1, False)], sqrt(0.02) / 2, None),
        ([Pair(0.1, True), Pair(0.1, False)], sqrt(0.15**2 / 2) / 2, 4),
    ],
)
def test_the_luck_of_some_prompts(pairs, error, freedom):
    found = over_prompts(pairs)
    assert (found.sample_error, found.sample_freedom) == (pytest.approx(error), freedom)


@pytest.mark.parametrize(
    ("own", "luck"),
    [
        ([Pair(0.18, True)], True),
        ([Pair(0.22, True)], False),
        ([Pair(0.12, True)] * 4, False),
        ([Pair(0.05, False)], False),  # the same text has no luck
    ],
)
def test_other_prompts_show_how_far_luck_goes(own, luck):
    assert is_luck(own, [Pair(0.05, True), Pair(-0.05, True)] * 24) == luck


def test_few_other_prompts_have_luck_of_their_own():
    assert [is_luck([Pair(loss, True)], [Pair(0.0, True)]) for loss in (0.7, 0.8)] == [True, False]


@pytest.mark.parametrize(
    ("lost", "gained", "chance"),
    [(0, 0, 1), (2, 0, 0.25), (0, 7, 1 / 128), (9, 2, 67 / 2048), (20, 20, 0.5627)],
)
def test_mcnemars_test(lost, gained, chance):
    assert Flips(50, lost, gained, 80).chance == pytest.approx(chance, rel=1e-3)


def test_an_item_that_wavers_counts_by_its_share():
    now = {"a": False, "b": False, "c": True, "d": True}
    assert Flips.between({"a": 1, "b": 0.75, "c": 0.5, "d": 0}, now) == Flips(2.25, 1.75, 1.5, 4)


@pytest.mark.parametrize(
    ("rates", "chance"),
    [
        ((0.25, 4, 0.75, 4), 17 / 70),
        ((1, 4, 0, 4), 1 / 70),
        ((0, 200, 0.045, 200), 0.001781),
        ((0, 9, 0, 9), 1),
    ],
)
def test_fishers_test(rates, chance):
    assert chance_of_rates(*rates) == pytest.approx(chance, rel=1e-3)
