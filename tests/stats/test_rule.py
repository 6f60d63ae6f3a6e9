"""The borders of the gate's rule, and of an experiment's."""

from math import log

import pytest

from pytest_vllmbench.stats.effect import Effect, which_moved
from pytest_vllmbench.stats.estimate import Estimate
from pytest_vllmbench.stats.noise import Noise
from pytest_vllmbench.stats.rule import Call, judge, judge_rate, judge_spread, race, rests_on_its_sample
from pytest_vllmbench.stats.sample import Sample, costs
from pytest_vllmbench.stats.thresholds import Limits

LIMITS = Limits.of(0.03, 0.01, first_token=False)
BETTER, SAME, UNCLEAR, WORSE = Call


def luck(loss, error=0.15):
    return Estimate(loss, sample_error=error)


@pytest.mark.parametrize(
    ("loss", "error", "call", "is_large"),
    [
        (0.029, 0.001, SAME, False),
        (0.031, 0.001, WORSE, False),
        (0.039, 0.02, SAME, False),
        (0.042, 0.02, UNCLEAR, False),
        (0.061, 0.02, WORSE, False),
        (0.0, 0.057, SAME, False),
        (0.0, 0.059, UNCLEAR, False),
        (0.045, 0.03, SAME, False),
        (0.05, 0.03, UNCLEAR, False),
        (0.099, 0.5, UNCLEAR, False),
        (0.101, 0.5, UNCLEAR, True),
        (-0.028, 0.001, SAME, False),
        (-0.03, 0.001, BETTER, False),
        (-0.05, 0.02, SAME, False),
    ],
)
def test_the_borders_of_each_call(loss, error, call, is_large):
    found = judge(Effect(Estimate(log(1 + loss), error)), LIMITS)
    assert (found.call, found.of_limit > 1) == (call, is_large)


@pytest.mark.parametrize(
    ("machine", "acceptance", "other_drafter", "call", "is_large"),
    [
        (0.05, luck(-0.2), False, WORSE, False),  # a lucky text hides no slower machine
        (0.05, luck(-0.2), True, SAME, False),  # a new drafter may pay for it
        (0.05, luck(-0.06, 0.01), False, SAME, False),  # and so may acceptance that is really higher
        (0.0, luck(0.08), False, SAME, False),
        (0.0, luck(0.2), False, UNCLEAR, True),  # luck may explain it, and has not cleared it
        (0.0, luck(0.08, 0.01), False, WORSE, False),
        (0.0, luck(-0.2), False, SAME, False),  # luck is no gain
        (-0.1, luck(0.0), False, SAME, False),
        (-0.1, luck(0.0, 0.01), False, BETTER, False),
    ],
)
def test_luck_counts_neither_way(machine, acceptance, other_drafter, call, is_large):
    found = judge(Effect(Estimate(machine, 0.005), acceptance, 1.0, other_drafter), LIMITS)
    assert (found.call, found.of_limit > 1) == (call, is_large)


@pytest.mark.parametrize(
    ("loss", "boot_error", "round_error", "settled"),
    [
        (0.0, 0.005, 0.005, True),
        (0.025, 0.005, 0.005, False),
        (0.2, 0.005, 0.005, True),
        (0.1, 0.1, 0.01, False),
    ],
)
def test_it_is_settled_when_no_rounds_could_change_what_follows(loss, boot_error, round_error, settled):
    assert judge(Effect(Estimate(loss, boot_error, round_error)), LIMITS).settled == settled


@pytest.mark.parametrize(
    ("rounds", "usual", "found"),
    [
        ([1, 1.1], 0, None),
        ([1, 2], 0, (UNCLEAR, False)),
        ([0.6, 1.1], 0, (UNCLEAR, False)),  # two lucky rounds of a wild server
        ([1] * 10 + [2], 0, (UNCLEAR, False)),
        ([1] * 11 + [2], 0, None),  # outvoted
        ([1, 1, 2, 2], 0, (WORSE, False)),
        ([1] * 10 + [2, 2], 0, (WORSE, True)),
        ([1] * 10 + [0.5, 0.5], 0, None),  # no round is slow
        ([1] * 10 + [2, 2], 0.2, None),  # that is how the machine is
    ],
)
def test_a_spread_far_over_the_baselines(rounds, usual, found):
    judged = judge_spread(Sample([[0, 0.01]]), Sample([costs(rounds, True)]), Noise(0, spread=usual), LIMITS)
    assert (judged and (judged.call, judged.settled)) == found


@pytest.mark.parametrize(
    ("loss", "chance", "before", "call", "is_large"),
    [
        (0.3, 0.009, 0.85, WORSE, True),
        (0.3, 0.2, 0.85, UNCLEAR, True),
        (0.02, 0.001, 0.85, SAME, False),
        (1.0, 0.5, 0.005, UNCLEAR, False),  # two errors in 200, after one
        (1.0, 0.04, 0.03, UNCLEAR, True),
        (-0.3, 0.009, 0.5, BETTER, False),
    ],
)
def test_a_rate_goes_by_its_exact_chance(loss, chance, before, call, is_large):
    found = judge_rate(luck(loss, abs(loss)), chance, before, LIMITS)
    assert (found.call, found.of_limit > 1) == (call, is_large)


@pytest.mark.parametrize(
    ("gain", "error", "call"),
    [
        (0.041, 0.01, BETTER),  # the bar is 4.03 errors, at 0.5% and five degrees of freedom
        (0.040, 0.01, UNCLEAR),
        (-0.041, 0.01, WORSE),
        (-0.040, 0.01, SAME),
        (-0.005, 0.01, UNCLEAR),
        (-0.007, 0.01, SAME),
        (0.0199, 0.0, BETTER),
        (0.0197, 0.0, SAME),
    ],
)
def test_the_borders_of_an_experiment(gain, error, call):
    assert race(Effect(Estimate(-gain, error, freedom=5)), 0.02) == call


@pytest.mark.parametrize(
    ("machine", "acceptance", "call", "needs_prompts"),
    [
        (0.0, luck(0.2), UNCLEAR, True),
        (0.0, luck(-0.2), UNCLEAR, True),
        (0.1, luck(-0.2), WORSE, False),
        (0.0, luck(-0.031, 0.01), UNCLEAR, False),  # a lucky sample has a chance at each of three looks
        (0.0, luck(-0.034, 0.01), BETTER, False),
    ],
)
def test_an_experiment_takes_no_luck_for_a_change(machine, acceptance, call, needs_prompts):
    effect = Effect(Estimate(machine, 0.003), acceptance)
    assert (race(effect, 0.02), rests_on_its_sample(effect, 0.02)) == (call, needs_prompts)


@pytest.mark.parametrize(
    ("steps", "acceptance", "words"),
    [
        (Estimate(log(1.04), 0.01), luck(0.0), "steps 4.0% slower, acceptance unchanged"),
        (Estimate(-0.004), luck(0.1), "steps unchanged, acceptance down 9.5% (within the luck of the text)"),
        (
            Estimate(0.04, 0.03),
            luck(-log(1.1), 0.01),
            "steps 4.1% slower (within the noise), acceptance up 10.0%",
        ),
        (None, luck(-log(0.9), 0.0), "acceptance down 10.0%"),
    ],
)
def test_which_part_moved_in_words(steps, acceptance, words):
    assert which_moved(steps, acceptance) == words
