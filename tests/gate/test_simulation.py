"""A small run of benchmarks/gate_sim.py, which is seeded. The bounds are several errors from its long run."""

import runpy

from support import ROOT

SIMULATION = runpy.run_path(str(ROOT / "benchmarks" / "gate_sim.py"))


def test_the_gate_rarely_cries_wolf_and_catches_a_tenth():
    alarms, unsure, at_5, at_10, at_20 = SIMULATION["gate_row"]("typical", 5, 120)
    assert (alarms <= 0.025, unsure < 0.02) == (True, True)
    assert (0.25 < at_5 < 0.6, at_10 > 0.92, at_20) == (True, True, 1)


def test_an_ab_rarely_finds_a_gain_that_is_not_there_and_finds_one_that_is():
    false_wins, no_wins, _, at_5, losses, boots = SIMULATION["ab_row"]("noisy", 400)
    assert (false_wins < 0.035, 0.1 < no_wins < 0.22, 0.18 < at_5 < 0.34) == (True,) * 3
    false_wins, no_wins, _, at_5, losses, boots = SIMULATION["ab_row"]("typical", 400)
    assert (false_wins < 0.02, at_5 > 0.95, losses > 0.65, 9 < boots < 10) == (True,) * 4
