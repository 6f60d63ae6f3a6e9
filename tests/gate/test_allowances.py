"""What may clear a large loss, and what may move a bar."""

from math import exp

import pytest
from builders import CI, DESK, case, gated, graded, own, rounds, run, texts, timed, told

from pytest_vllmbench import InputError, Preset
from pytest_vllmbench.gate import accepting, attempts, audit, bars, recording
from pytest_vllmbench.gate.baseline import Baseline
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.records.results import PathTry, Summary
from pytest_vllmbench.records.store import appending
from pytest_vllmbench.reports.terminal import summary_text

STEADY = [run(timed(step_ms=rounds(100, 0.002, 3, seed))) for seed in range(5)]
RESTLESS = [run(timed(step_ms=level)) for level in (85.0, 93.0, 100.0, 107.0, 118.0)]


@pytest.mark.parametrize(
    ("level", "at_a_desk", "in_ci", "words"),
    [
        (109.0, "inconclusive", "inconclusive", "To settle it"),
        (120.0, "inconclusive", "failed", "In a CI job, a doubt this large fails"),
        (170.0, "regression", "regression", "accept the loss"),
    ],
)
def test_a_large_loss_that_noise_leaves_in_doubt_fails_under_ci(level, at_a_desk, in_ci, words):
    results = [gated(run(timed(step_ms=level)), *RESTLESS, policy=policy) for policy in (DESK, CI)]
    assert [(result.verdict, words in result.advice) for result in results] == [
        (at_a_desk, True),
        (in_ci, True),
    ]


@pytest.mark.parametrize(
    ("recorded", "levels", "rested", "verdict", "note"),
    [
        (STEADY, [150, 100], False, "inconclusive", attempts.ONE_BOOT_ONLY),
        (STEADY, [150, 100], True, "regression", attempts.MAY_COME_WITH_USE),
        (STEADY, [150, 150], True, "regression", ""),
        (STEADY, [150, 100, 150], False, "regression", attempts.COMES_WITH_USE),
        (STEADY, [150, 100, 100], False, "inconclusive", attempts.ONE_BOOT_ONLY),
        (RESTLESS, [112, 100], False, "inconclusive", attempts.ONE_BOOT_ONLY),
        (RESTLESS, [120, 108], False, "failed", ""),  # the mean of the two is still too large
        (RESTLESS, [120, 120], False, "failed", ""),
        (RESTLESS, [170, 120], False, "regression", ""),
        (RESTLESS, [108, 120], False, "failed", ""),
    ],
)
def test_only_a_boot_under_the_same_load_clears_a_loss(recorded, levels, rested, verdict, note):
    first, *between, last = (timed(step_ms=float(level)) for level in levels)
    earlier = [case(first), *(case(one, confirming=True, rested=True) for one in between)]
    result = gated(run(case(last, earlier=earlier, confirming=True, rested=rested)), *recorded, policy=CI)
    said = result.rulings[-1].comparison.note
    assert (result.verdict, "" if said.startswith("steps ") else said) == (verdict, note)


def test_a_mere_rerun_clears_no_large_loss():
    again = case(timed(step_ms=100.0), earlier=[case(timed(step_ms=120.0))])
    assert gated(run(again), *RESTLESS, policy=CI).verdict == "failed"


def test_the_host_is_never_blamed_for_a_score():
    result = gated(run(own("x", 0.7, 0.1)), run(own("x", 0.8, 0.1)))
    assert "give it more items" in result.advice
    assert "machine" not in summary_text(gated(run(own("x", 0.4)), run(own("x", 0.8))))


@pytest.mark.parametrize(
    ("recorded", "now", "line", "came_right"),
    [
        (["00"], "00", "unchecked guard other [t::items check_pass_rate] check_pass_rate guards nothing", 0),
        (["10", "01"], "11", "unchecked guard other", 2),
        (["0" * 30], "1" * 30, "unchecked guard other", 30),
        (["1" * 4 + "0" * 56], "0" * 60, "unchecked guard other", 0),
        (["10"], "10", "held items - [t::items check_pass_rate] t::items: 1 item(s) are not gated", 0),
        (["10"], "11", "held items", 1),
        (["11", "10"], "11", "held items", 0),
    ],
)
def test_what_is_not_guarded_is_named_on_every_run(recorded, now, line, came_right):
    result = gated(run(graded(now)), *(run(graded(pattern)) for pattern in recorded))
    assert told(result)[-1].startswith(line)
    assert (result.rulings[-1].came_right, bool(accepting.changed_keys(result.decision))) == (
        came_right,
        came_right > 0,
    )


@pytest.mark.parametrize(
    ("rate", "better", "guards"),
    [(0.08, "higher", False), (0.1, "higher", True), (1.0, "lower", False), (0.8, "lower", True)],
)
def test_a_rate_either_guards_nothing_or_fails_once_all_its_items_are_wrong(rate, better, guards):
    before, now = (run(own("x", value, 0.04, better, count=50)) for value in (rate, float(better == "lower")))
    assert gated(before, before, policy=CI).verdict.fails is not guards
    assert gated(now, before, policy=CI).verdict.fails


def test_a_rate_in_percent_of_very_many_items_and_a_tiny_number_can_fail():
    before, now = own("x", 100.0, 1e-7, count=10**9), own("x", 92.0, 1e-3, count=10**9)
    before.workload["unit"] = now.workload["unit"] = "%"
    assert gated(run(now), run(before)).verdict == "regression"
    assert gated(*(run(own("x", value, better="lower")) for value in (8e-10, 1e-10))).verdict == "regression"


def test_answers_that_all_vary_are_unchecked_unless_waived():
    verdicts = [
        gated(run(texts("a|b")), run(texts("a|b")), policy=CI, gate={"waive": waive}).verdict.fails
        for waive in ([], ["stable_share"])
    ]
    assert verdicts == [True, False]


def test_a_number_that_was_0_and_a_text_that_varied_are_named_too():
    assert "guards nothing" in told(gated(run(own("x", 0.0)), run(own("x", 0.0))))[0]
    assert told(gated(*[run(own("x", 0.0, better="lower"))] * 2)) == []
    assert "1 of 2 answers are not gated" in told(gated(run(texts("a", "b")), run(texts("a", "b|c"))))[0]


@pytest.mark.parametrize(
    ("now", "recorded", "is_obstacle"),
    [
        (graded("01"), graded("11"), True),
        (own("x", 0.5, quality=True), own("x", 0.8), True),
        (own("x", 0.6, 0.2, quality=True), own("x", 0.8, 0.2), True),
        (own("x", 0.6, 0.2), own("x", 0.8, 0.2), False),
        (timed(step_ms=2.0), timed(step_ms=1.0), False),
        (texts("b"), texts("a"), False),
    ],
)
def test_a_wrong_answer_is_never_acceptable(now, recorded, is_obstacle):
    decision = gated(run(now), run(recorded)).decision
    assert (bool(accepting.obstacles(decision)), bool(accepting.changed_keys(decision))) == (
        is_obstacle,
        not is_obstacle,
    )


def test_a_new_workload_lets_no_wrong_answer_in():
    now = graded("10")
    now.workload["tokens"] = 5
    assert accepting.lost_answers(Baseline.of([run(graded("11"))]), run(now)) == [
        "t::items: no longer passes q1"
    ]


@pytest.fixture
def record(tmp_path):
    return lambda *boots, **more: recording.record(tmp_path, list(map(gated, boots)), Preset(), **more)[0]


def test_extensions_do_not_walk_a_bar_down(record):
    record(*STEADY)
    for _ in range(20):
        baseline = record(run(timed(step_ms=102.9)), extend=True)
    entry = baseline.entries["t::speed"]
    found = bars.moves(
        entry,
        Baseline.of([run(timed(step_ms=105.0))]).entries["t::speed"],
        Reference(baseline),
        Preset().gate,
    )
    assert (entry.boots, found["step_ms"].change) == (25, pytest.approx(0.05, abs=0.003))


@pytest.mark.parametrize(
    ("boot", "why"),
    [
        (run(timed(step_ms=108.0), graded("11")), "step_ms went from"),
        (run(timed(step_ms=80.0), graded("11")), "step_ms is far better"),
        (run(timed(step_ms=100.0), graded("10")), "q1 passed in the baseline"),
    ],
)
def test_a_boot_that_does_not_hold_extends_nothing(record, boot, why):
    record(*(run(*one.cases, graded("11")) for one in STEADY))
    with pytest.raises(InputError, match=why):
        record(boot, extend=True)


def test_extensions_do_not_lower_the_bar_of_a_large_set(record):
    record(*[run(graded("1" * 60))] * 5)
    baseline = record(*[run(graded("0" * 5 + "1" * 55))] * 5, extend=True)
    assert baseline.entries["t::items"].share_right("q0") == 1


def test_a_baseline_with_the_same_level_and_wilder_boots_is_blunter():
    steady, restless = Baseline.of(STEADY), Baseline.of(RESTLESS)
    assert "step_ms catches a loss of" in next(bars.blunted(steady, restless, Preset().gate))
    assert not list(bars.blunted(restless, steady, Preset().gate))


def test_only_the_bars_that_are_to_move_do(record):
    record(run(timed(step_ms=100.0, ttft_ms=10.0, output_tps=50.0)))
    new = run(timed(step_ms=102.0, ttft_ms=5.0, output_tps=51.0))
    offsets = record(new, moving={"t::speed": ["ttft_ms"]}).entries["t::speed"].offsets
    assert {name: exp(loss) for name, loss in offsets.items()} == pytest.approx(
        {"step_ms": 1.02, "output_tps": 1 / 1.02}, abs=1e-3
    )
    assert record(new).entries["t::speed"].offsets == {}


def test_a_line_of_the_log_is_taken_back_if_what_it_tells_of_is_not_written(tmp_path):
    (path := tmp_path / "log").write_text("1\n")
    with pytest.raises(InputError), appending(path, [2]):
        assert path.read_text() == "1\n2\n"
        raise InputError("the disk is full")
    assert path.read_text() == "1\n"


@pytest.mark.parametrize(
    ("now", "gone"),
    [
        (run(timed(step_ms=1.0, ttft_ms=1.0), texts("a"), case(key="t::plain")), None),
        (run(timed(step_ms=1.0), texts("a"), case(key="t::plain")), "1 part(s) of t::speed: ttft_ms"),
        (run(timed(step_ms=1.0, ttft_ms=1.0), texts("a|b"), case(key="t::plain")), "'prompt 0'"),
        (run(timed(step_ms=1.0, ttft_ms=1.0), case(key="t::plain")), "drops the entry of t::outputs"),
        (run(timed(step_ms=1.0, ttft_ms=1.0), texts("a")), "drops the test t::plain"),
        (run(timed(workload={"c": 2}), texts("a"), case(key="t::plain")), "changes the workload of t::speed"),
    ],
)
def test_what_a_new_baseline_no_longer_guards(now, gone):
    old = Baseline.of([run(timed(step_ms=1.0, ttft_ms=1.0), texts("a"), case(key="t::plain"))])
    assert [gone in line for line in bars.no_longer_guarded(old, Baseline.of([now]))] == [True] * bool(gone)


@pytest.mark.parametrize(
    ("kls", "status"),
    [
        ([0.001], "held"),
        ([0.015, 0.001], "held"),
        ([0.03, 0.001], "unsure"),
        ([0.015, 0.015], "broken"),
        ([0.2, 0.001], "broken"),
    ],
)
def test_a_second_try_of_the_audit_clears_only_a_slight_excess(kls, status):
    found = timed(kind="audit", audit_kl=Summary.of(max(kls)))
    found.paths["alone"] = [PathTry("alone", 48, kl, float32=True) for kl in kls]
    assert audit.limit_of("alone", found.paths, Preset()) == 0.01
    assert [ruling.status for ruling in gated(run(found)).rulings if ruling.check == "audit"] == [status]
