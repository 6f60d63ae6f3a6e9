"""A small run of benchmarks/gate_sim.py, which is seeded. The bounds are several errors from its long run."""

import gate_sim
import pytest


def test_the_gate_rarely_cries_wolf_and_catches_slower_steps():
    fails, _, inconclusive, at_5, at_10, missed_at_20 = gate_sim.gate_row("quiet", 20).values()
    assert (fails, inconclusive < 0.4, at_5, at_10, missed_at_20) == (0, True, 1, 1, 0)


@pytest.mark.parametrize("fault", gate_sim.FAULTS)
def test_no_allowance_hides_a_fault(fault):
    missed = [not trial.gate(**gate_sim.FAULTS[fault]).verdict.fails for trial in gate_sim.trials("quiet", 5)]
    assert sum(missed) <= ("rounds" in fault)  # a short run may meet no slow round at all


def test_an_ab_finds_no_gain_in_luck_and_a_true_one_soon():
    inert, _, lucky, _, true, boots = gate_sim.ab_row("quiet", 15).values()
    assert (inert, lucky, true, boots <= 8) == (0, 0, 1, True)
