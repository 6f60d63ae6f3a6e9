import random
from math import log

import pytest
from pytest_vllmbench.gate.judge import Judge

from pytest_vllmbench.gate import abba, rule
from pytest_vllmbench.gate.baseline import Baseline, Entry
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.results import Machine, Measurement, Summary

H100 = Machine("box", {"gpu": "NVIDIA H100 NVL"})


def rounds(level, spread=0.01, count=15, seed=0):
    rng = random.Random(f"{seed}{level}")
    return [level * (1 + rng.gauss(0, spread)) for _ in range(count)]


def compared(metric, boots, now, machine=H100, workload=None, **gate):
    entry = Entry("throughput", len(boots), "s", {"output_tokens": 128}, {metric: boots})
    preset = Preset(gate=gate)
    measurement = Measurement("t", "throughput", workload=workload or entry.workload)
    measurement.metrics[metric] = Summary(rule.typical(now), now)
    Judge(preset, Baseline(1, "p", H100, False, {}, {"t": entry}), machine).compare(measurement, preset.gate)
    return measurement.comparisons.get(metric) or measurement.uncompared


STEADY = [rounds(100, seed=boot) for boot in range(5)]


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
    assert found.verdict == verdict
    assert found.low < level / 100 - 1 < found.high


def test_an_implausible_gain_is_no_pass():
    found = compared("ttft_ms", STEADY, rounds(3))
    assert (found.verdict, found.note[:16]) == ("inconclusive", "implausible gain")


def test_a_preset_sets_tolerance_direction_and_what_is_gated():
    assert compared("decode_tps", STEADY, rounds(88), tolerances={"decode_tps": "20%"}).verdict == "pass"
    assert (
        compared("decode_tps", STEADY, rounds(115), directions={"decode_tps": "lower"}).verdict
        == "regression"
    )
    assert compared("e2e_ms", STEADY, rounds(150), metrics=["e2e_ms"]).verdict == "regression"


def test_drift_between_boots_widens_the_bar_and_says_so():
    drifting = [rounds(level) for level in (242, 200, 225, 238, 207)]
    found = compared("decode_tps", drifting, rounds(198))
    assert found.verdict == "inconclusive"
    assert found.detectable > 0.25 > 0.1 > compared("decode_tps", STEADY, rounds(100)).detectable


def test_one_stalled_round_changes_no_verdict():
    assert compared("decode_tps", STEADY, [*rounds(100, count=4), 50]).verdict == "pass"


def test_another_machine_or_workload_is_refused_with_the_cause():
    other = Machine("box", {"gpu": "NVIDIA H100 PCIe"})
    assert "gpu: NVIDIA H100 NVL -> NVIDIA H100 PCIe" in compared("decode_tps", STEADY, rounds(100), other)
    assert "output_tokens: 128 -> 64" in compared(
        "decode_tps", STEADY, rounds(100), workload={"output_tokens": 64}
    )


@pytest.mark.parametrize(
    ("tail", "freedom", "t"), [(0.025, 1, 12.706), (0.025, 5, 2.571), (0.005, 13, 3.012), (0.01, 4, 3.747)]
)
def test_students_t(tail, freedom, t):
    assert abba.t_quantile(tail, freedom) == pytest.approx(t, abs=1e-3)


def test_abba_takes_a_steady_trend_out():
    effect = abba.effect([0.03 * boot - log(1.05) * abba.is_b(boot) for boot in range(8)])
    assert (effect.gain, effect.error) == pytest.approx((log(1.05), 0))
    assert abba.effect([0.03 * boot for boot in range(8)]).verdict() == "no-win"
