import math

import pytest

from pytest_vllmbench import InputError


def test_a_number_samples_a_rate_and_items(bench):
    own = bench()
    assert own.record("pass@1", 3).metrics == {"pass@1": 3}
    waits = own.record("wait", iter(range(101)), "lower", "ms").wait
    assert (waits, waits.p95, waits.summary.error) == pytest.approx((50, 95, 29.3 / math.sqrt(101)), rel=1e-3)
    assert own.record("right", [True] * 83 + [False] * 17).right.summary.error == pytest.approx(
        0.038, abs=1e-3
    )
    assert own.record("percent", 83, unit="%", n=100).percent.summary.error == pytest.approx(3.8, abs=0.1)
    items = own.record("items", {1: True, "b": 0.0})
    assert (items["items"], items.cells) == (0.5, {"1": "ok", "b": "missed"})


def test_higher_is_better_unless_the_name_sounds_like_a_cost_and_then_the_test_must_say(bench):
    own = bench()
    for name, unit in [("gsm8k", ""), ("tokens_per_s", "tok/s"), ("passes", "%")]:
        assert own.record(name, 1, unit=unit)._measurement.workload["better"] == "higher"
    for name, unit in [
        ("a", "s"),
        ("a_ms", ""),
        ("latency_p99", ""),
        ("a", "milliseconds"),
        ("error rate", ""),
    ]:
        with pytest.raises(InputError, match="say which way is better"):
            own.record(name, 1, unit=unit)


def test_what_cannot_be_gated_is_refused(bench):
    own = bench()
    own.record("twice", 1)
    for name, arguments, message in [
        ("a", {"value": math.nan}, "not a finite number"),
        ("a", {"value": None}, "not a finite number"),
        ("a", {"value": "0.83"}, "not a finite number"),
        ("a", {"value": [1, math.inf]}, "not a finite number"),
        ("a", {"value": []}, "there are no samples"),
        ("a", {"value": {}}, "there are no samples"),
        ("a", {"value": {"x": 0.5}}, "right or wrong"),
        ("a", {"value": 83, "n": 100}, "a rate from 0 to 1"),
        ("a", {"value": 0.5, "n": 0}, "at least 1"),
        ("a", {"value": [1, 0], "n": 9}, "leave n out"),
        ("a", {"value": 1, "better": "more"}, "'higher' or 'lower'"),
        ("recall", {"value": 1}, "one of our metrics"),
        ("decode_tsp", {"value": 1}, "did you mean 'decode_tps'"),
        ("a#b", {"value": 1}, "cannot name a metric"),
        ("twice", {"value": 1}, "recorded it already"),
    ]:
        with pytest.raises(InputError, match=message):
            own.record(name, **arguments)


def test_a_check_may_take_its_row_and_a_miss_shows_the_question_and_the_wanted_answer(bench):
    rows, served = [{"prompt": "Say: 4", "answer": "4"}, {"prompt": "Say: 5", "answer": "6"}], bench()
    run = served.checks(rows, lambda answer, row: answer == row["answer"])
    assert run.misses == "check 2: missed: '5', asked 'Say: 5', wanted '6'"
    assert served.checks(rows, lambda answer, wanted="5": answer == wanted).cells["check 2"] == "ok"
