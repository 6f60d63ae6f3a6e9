import random
from math import exp, log

import pytest

from pytest_vllmbench.workloads.divergence import Draws, kl, margin, normalised


def rating(*chances):
    return {token: log(chance) for token, chance in enumerate(chances)}


def test_kl_by_hand():
    seen, reference = rating(0.5, 0.2, 0.1, 0.05, 0.05), rating(0.3, 0.3, 0.1, 0.05, 0.05)
    by_hand = 0.5 * log(0.5 / 0.3) + 0.2 * log(0.2 / 0.3) + 0.1 * log(0.1 / 0.2)
    assert (kl(seen, reference), kl(seen, seen)) == (pytest.approx(by_hand), 0)


def test_tops_with_nothing_in_common_are_far_apart():
    one = rating(0.9, 0.04, 0.02, 0.01, 0.01)
    assert kl(one, {token + 10: value for token, value in one.items()}) > 3


def test_it_never_exceeds_the_true_kl_and_logits_read_like_logprobs():
    rng = random.Random(1)
    for _ in range(300):
        p = normalised({token: rng.gauss(0, 2) for token in range(40)})
        q = normalised({token: value + rng.gauss(0, 1) for token, value in p.items()})
        assert 0 <= kl(p, q) <= sum(exp(value) * (value - q[token]) for token, value in p.items()) + 1e-9
        as_logits = [{token: value + shift for token, value in p.items()} for shift in (20, 23)]
        assert kl(*as_logits) == pytest.approx(0, abs=1e-9)


def test_an_unlisted_token_is_at_least_as_far_down_as_the_last():
    assert [margin(token, {1: -0.5, 2: -2.0, 3: -4.0}) for token in (1, 2, 9)] == [0, 1.5, 3.5]


def test_the_samplers_surprise_is_standard_normal_and_finds_the_temperature():
    rng, logprobs = random.Random(2), normalised({token: -0.6 * token for token in range(20)})

    def draws(temperature, count):
        weights = [exp(logprobs[token] / temperature) for token in range(12)]
        return Draws([(token, logprobs) for token in rng.choices(range(12), weights, k=count)], 12)

    scores = [draws(1.5, 100).surprise(1.5) for _ in range(300)]
    assert abs(sum(scores) / 300) < 0.2
    assert 0.8 < sum(score**2 for score in scores) / 300 < 1.2
    assert draws(2.1, 3000).temperature() == pytest.approx(2.1, rel=0.08)
    assert Draws([(11, logprobs), (12, logprobs)], 12).outsiders() == [1]
