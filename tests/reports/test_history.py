"""Naming the run at which a metric shifted."""

import math
import random

from pytest_vllmbench.reports.history import Series


def series(levels, seed=0, noise=0.01, bad=0.0, **more):
    rng = random.Random(seed)
    values = [level * math.exp(rng.gauss(0, noise)) * (0.7 if rng.random() < bad else 1) for level in levels]
    return Series(
        "p", "box", "t", "decode_tps", False, [f"r{at}" for at in range(len(levels))], values=values, **more
    )


def test_a_shift_names_its_run_and_what_changed_there():
    levels = [100] * 70 + [92] * 6
    assert series(levels, noise=0).shift() == (
        "p t decode_tps moved by -8.0% at run r70; nothing in the setup changed there, so the machine may have moved"
    )
    assert series(levels, changes={70: ["version: 1 -> 2"]}).shift().endswith("at run r70; version: 1 -> 2")
    found = [series([100] * 13 + [92] * 6, seed, bad=0.03).shift() or "" for seed in range(200)]
    assert sum("at run r13;" in line for line in found) > 120


def test_noise_bad_boots_and_a_slide_are_no_shift():
    for count in (8, 20, 60):
        assert sum(bool(series([100] * count, seed, 0.03, 0.03).shift()) for seed in range(200)) <= 4
    assert series([100 - 0.3 * run for run in range(60)]).shift() is None
    assert series([100] * 20 + [70]).shift() is None
