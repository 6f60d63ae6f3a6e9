"""How many rounds a timed test gets."""

import pytest
from builders import timed

from pytest_vllmbench import Preset
from pytest_vllmbench.gate.pacing import Pace
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.results import Comparison, Ruling
from pytest_vllmbench.records.verdicts import Check, Status, Verdict

CALM, SHAKY = timed(step_ms=[10.0, 10.01, 10.0]), timed(step_ms=[10.0, 11.0, 12.0])
VOID = timed(flaws=[Code.THROTTLED], step_ms=10.0)
MISSED = Ruling(Check.THRESHOLD, Status.BROKEN)


def ruled(status=Status.HELD, settled=True, gain=False):
    return Ruling(Check.METRIC, status, comparison=Comparison(Verdict.PASS, 1, 0, 0, 0, 0, "", settled, gain))


def rounds(pace, rulings, measurement=CALM, seconds=1.0):
    played = pace.least(seconds)
    while pace.wants_more(measurement, rulings, played, played * seconds):
        played += 1
    return played


@pytest.mark.parametrize(
    ("rulings", "short", "long"),
    [
        ([ruled()], 2, 1),
        ([ruled(settled=False)], 5, 2),
        ([ruled(gain=True)], 3, 2),
        ([ruled(Status.BROKEN)], 3, 3),
        ([ruled(Status.BROKEN), ruled(settled=False)], 3, 3),
        ([ruled(Status.UNSURE, settled=False)], 15, 15),
        ([ruled(), MISSED], 5, 5),
        ([], 3, 1),
    ],
)
def test_a_gate_run(rulings, short, long):
    pace = Pace(Preset(), recording=False, brief=True)
    assert (rounds(pace, rulings), rounds(pace, rulings, seconds=20)) == (short, long)


def test_one_long_round_does_only_for_a_brief_test():
    assert [Pace(Preset(), recording=False, brief=brief).least(20) for brief in (True, False)] == [1, 2]


@pytest.mark.parametrize(
    ("measurement", "recording", "seconds", "count"),
    [
        (CALM, True, 1, 3),
        (SHAKY, True, 1, 15),
        (SHAKY, True, 4, 7),
        (SHAKY, False, 1, 5),
        (VOID, True, 20, 5),
    ],
)
def test_with_nothing_to_compare_with(measurement, recording, seconds, count):
    assert rounds(Pace(Preset(), recording), [], measurement, seconds) == count


@pytest.mark.parametrize(
    ("keys", "stated", "counts"),
    [
        ({"workload": {"rounds": 3, "record_rounds": 5}}, None, [3, 5, 5]),
        ({}, 2, [2, 6, 6]),
        ({"expect": {"ttft_ms.p95": "< 1"}}, None, [5, 15, 15]),
        ({"workload": {"record_rounds": 7}}, None, [2, 3, 7]),
    ],
)
def test_stated_rounds_when_it_passes_when_it_does_not_and_in_a_recording(keys, stated, counts):
    gating, recording = (Pace(Preset(**keys), recording, stated) for recording in (False, True))
    assert [
        rounds(gating, [ruled()]),
        rounds(gating, [ruled(Status.BROKEN)]),
        rounds(recording, []),
    ] == counts


def test_a_confirming_boot_plays_as_many_rounds_as_the_first():
    assert rounds(Pace(Preset(), False, again=12), [ruled()]) == 12
