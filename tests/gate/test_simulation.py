"""A small run of benchmarks/gate_sim.py, which is seeded. The bounds are several errors from its long run."""

import runpy

import pytest
from support import ROOT


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return runpy.run_path(str(ROOT / "benchmarks" / "gate_sim.py"))


def test_the_gate_rarely_cries_wolf_and_catches_slower_steps(simulation):
    fails, _, inconclusive, at_5, at_10 = simulation["gate_row"]("quiet", 40).values()
    assert (fails, inconclusive < 0.3, at_5 > 0.9, at_10) == (0, True, True, 1)


def test_an_ab_finds_no_gain_in_luck_and_a_true_one_soon(simulation):
    row = simulation["ab_row"]("quiet", 25)
    assert (row["New text alone: `win`"], row["+5%: `win`"] >= 0.8, row["+5%: mean boots"] < 8) == (
        0,
        True,
        True,
    )
