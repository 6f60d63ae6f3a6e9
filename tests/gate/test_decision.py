"""Each obligation, and the verdict that follows."""

import msgspec
import pytest
from builders import CI, DESK, STRICT, case, gated, graded, held, own, run, scored, texts, timed, told
from msgspec.structs import replace

from pytest_vllmbench.gate.advice import Recording
from pytest_vllmbench.gate.compare import compare_runs
from pytest_vllmbench.gate.conclusion import decision_on, while_measuring, while_recording
from pytest_vllmbench.gate.decision import Policy
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.results import Boot, Machine, Parting, Skip, Summary
from pytest_vllmbench.records.verdicts import Cause, Verdict

FAST, SLOW, DOUBTFUL = (timed(decode_tps=speed, output_tps=90.0) for speed in (100.0, 50.0, 96.5))
VOID = timed(flaws=[Code.FOREIGN_TRAFFIC, Code.NOISY, Code.THROTTLED], decode_tps=50.0)
OTHER = timed("t::other", ttft_ms=10.0)
LOST = "in the baseline, and not measured"
HALVED = "regression: decode_tps went from 100 to 50 (-50.0%; 95% interval -51.4% to -48.6%)"
VARIED = "held outputs - [t::outputs stable_share] t::outputs: 1 of 3 answers are not gated, as they varied in the baseline"
UNSURE = "To settle it, quiet the machine, and run it again."


def failed(cause, key="t::test", **fields):
    return case(key=key, outcome="failed", cause=cause, message="it broke", **fields)


def skipped(key="t::speed", message="later", **fields):
    return case(key=key, outcome="skipped", message=message, **fields)


@pytest.mark.parametrize(
    ("now", "verdicts"),
    [
        (run(FAST), "pass pass pass"),
        (run(DOUBTFUL), "inconclusive inconclusive failed"),
        (run(VOID), "unchecked failed failed"),
        (run(FAST, OTHER), "unchecked failed failed"),
        (run(DOUBTFUL, OTHER), "unchecked failed failed"),
        (run(OTHER), "uncompared failed failed"),
        (run(skipped()), "skipped failed failed"),
        (run(SLOW), "regression regression regression"),
        (run(FAST, interrupted=True), "interrupted interrupted interrupted"),
        (run(SLOW, interrupted=True), "regression regression regression"),
    ],
)
def test_the_verdict_at_a_desk_in_ci_and_when_strict(now, verdicts):
    before, results = msgspec.json.encode(now), [gated(now, run(FAST), policy=p) for p in (DESK, CI, STRICT)]
    assert [result.verdict for result in results] == verdicts.split()
    passing = ("pass", "inconclusive", "unchecked", "uncompared", "skipped")
    assert [result.decision.exit_code for result in results] == [
        int(v not in passing) for v in verdicts.split()
    ]
    assert msgspec.json.encode(now) == before


def test_the_policy_comes_from_the_environment_and_the_option():
    assert [Policy.of_gate({"CI": value}) for value in ("true", "1", "", "0", "False")] == [
        *[Policy(unchecked_fails=True, confirms_by_default=True)] * 2,
        *[DESK] * 3,
    ]
    assert (Policy.of_gate({}), Policy.of_gate({}, True)) == (DESK, STRICT)


@pytest.mark.parametrize(
    ("cause", "verdict", "advice"),
    [
        (Cause.UNSTABLE, "unstable", "Fix that error, or undo the change."),
        (Cause.QUALITY, "fast-but-invalid", "No baseline shows what changed. Do not serve with this setup."),
        (Cause.REGRESSION, "regression", "Undo the change, or accept the loss with `RECORD`."),
        (
            Cause.CHANGED,
            "changed-output",
            "The report has the whole answers. If they are right, accept them with `RECORD`.",
        ),
        (Cause.THRESHOLD, "failed", "Fix the setup, or change the threshold."),
        (Cause.INVALID, "failed", "Remove the cause that is named, and run again."),
        (Cause.BASELINE, "failed", "If that is meant, record a baseline with `RECORD`."),
        (Cause.OTHER, "failed", "Fix what failed."),
    ],
)
def test_the_worst_cause_gives_the_verdict_and_the_advice(cause, verdict, advice):
    lesser = [failed(other, f"t::{other}") for other in reversed(Cause) if other.rank > cause.rank]
    result = gated(run(*lesser[1:], failed(cause, "t::a")))
    assert (result.verdict, result.advice, told(result)[-1]) == (
        verdict,
        advice,
        f"broken test {cause} [t::a ] it broke",
    )


def test_the_other_advice():
    def advice(now, **more):
        return gated(now, run(FAST), **more).advice

    assert (advice(run(FAST)), advice(run(DOUBTFUL)), advice(run(DOUBTFUL), policy=STRICT)) == (
        "Nothing to do.",
        UNSURE,
        UNSURE,
    )
    assert advice(run(OTHER)) == "Record a baseline with `RECORD`."
    assert (
        advice(run(case(key="t::speed")))
        == "Bring back what was not checked, or drop it from the baseline with `PRUNE`."
    )
    assert advice(run(FAST, errors=["no"])) == "Fix what failed."
    assert advice(run(FAST), log={"require": "x"}) == "Fix what failed."
    assert advice(run(FAST, servers=[Boot(lost="x")])).startswith("Fix that error")
    assert advice(run(SLOW), commands=Recording("", "", True)).endswith(
        "accept the loss in the preset that gate.reference names."
    )


def test_a_pass_says_what_it_held():
    healthy = run(
        timed(decode_tps=9.0, e2e_ms=1.0, cache_hit_rate=0.5), graded("110"), texts("a", "b"), scored()
    )
    result = gated(healthy, healthy, expect={"decode_tps": "> 1"})
    ungated = "t::items: 1 item(s) are not gated, as the baseline missed them: q2"
    assert (result.verdict, told(result)) == ("pass", [f"held items - [t::items check_pass_rate] {ungated}"])
    assert held(result) == [
        ("threshold", "t::speed", "decode_tps", 0),
        ("metric", "t::speed", "decode_tps", 1),
        ("cache", "t::speed", "cache_hit_rate", 1),
        ("items", "t::items", "check_pass_rate", 2),
        ("outputs", "t::outputs", "stable_share", 2),
        ("rescoring", "t::drift", "top1_agreement", 1),
        ("rescoring", "t::drift", "logprob_change", 1),
    ]
    assert [r.key for r in result.rulings if r.check == "test"] == [one.key for one in healthy.cases]
    assert [found.compared_cases for found in result.measurements()] == [0, 2, 2, 1]
    assert {n: c.verdict for n, c in result.cases[0].measurements[0].comparisons.items()} == {
        "decode_tps": "pass",
        "e2e_ms": "reported",
        "cache_hit_rate": "reported",
    }


def test_the_run_itself():
    assert told(gated(run(case(key="t::a"), servers=[Boot(lost="it died")], errors=["after failed"]))) == [
        "broken run unstable [ ] it died",
        "broken run other [ ] after failed",
    ]
    assert len(told(gated(run(failed(Cause.UNSTABLE), servers=[Boot(lost="it died")])))) == 1
    assert told(gated(run(failed(Cause.NONE)))) == ["broken test other [t::test ] it broke"]
    assert told(gated(run())) == ["unchecked run other [ ] no test ran: none was selected"]
    skips = [skipped(f"t::{at}", why) for at, why in enumerate("aabcd")]
    assert told(gated(run(*skips))) == ["unchecked run other [ ] no test ran: a; b; c"]
    assert gated(run(*skips, sharded=True), policy=CI).verdict == "skipped"
    assert gated(run(case(key="t::a")), policy=CI).verdict == "uncompared"
    assert gated(run(case(FAST, outcome="skipped")), run(FAST), policy=CI).verdict == "pass"


def test_findings_fail_or_void_whatever_the_test_did():
    result = gated(run(VOID), run(FAST))
    assert told(result) == [
        "unchecked validity invalid [t::speed ] its numbers were discarded: foreign_traffic: why",
        "unchecked validity invalid [t::speed ] its numbers were discarded: throttled: why",
    ]
    assert (result.cases[0].measurements[0].uncompared, result.cases[0].measurements[0].comparisons) == (
        "void",
        {},
    )
    assert told(gated(run(timed(flaws=[Code.COLLAPSED, Code.RESTART])), run(FAST))) == [
        "broken validity quality [t::speed ] collapsed: why",
        "broken validity invalid [t::speed ] restart: why",
    ]
    unbegun = replace(timed("t::a", flaws=[Code.RESTART]), workload={})
    assert [line.split()[1] for line in told(gated(run(unbegun, FAST)))] == ["validity", "baseline"]


def test_another_machine_or_workload_is_refused_with_the_cause():
    result = gated(run(SLOW, machine=Machine("box", {"gpu": "A", "cpu": "B"})), run(FAST))
    why = "the baseline is from another machine (cpu: unset -> B; gpu: NVIDIA H100 NVL -> A)"
    assert told(result) == [f"broken baseline baseline [t::speed ] not compared: {why}"]
    assert result.cases[0].measurements[0].uncompared == why
    assert told(gated(run(timed(workload={"output_tokens": 64, "c": 2}, decode_tps=1.0)), run(FAST))) == [
        "broken baseline baseline [t::speed ] not compared: the workload changed (c: unset -> 2; output_tokens: 128 -> 64)"
    ]
    assert told(gated(run(FAST, OTHER), run(FAST))) == ["unchecked baseline baseline [t::other ] no baseline"]


@pytest.mark.parametrize(
    ("now", "why"),
    [
        (run(OTHER), "its test is gone"),
        (run(OTHER, missing={"t::speed": "deselected"}, selection="-k x"), "deselected"),
        (run(OTHER, skipped(), selection="-k x"), "it is now skipped: later"),
        (
            run(OTHER, case(key="t::speed", skips=[Skip("t::x", "no"), Skip("t::speed", "too long")])),
            "it is now skipped: too long",
        ),
        (run(OTHER, case(key="t::speed"), selection="-k x"), "its test no longer measures this"),
        (run(OTHER, failed(Cause.OTHER, "t::speed")), "its test failed first"),
    ],
)
def test_an_entry_that_is_not_measured_again_is_unchecked(now, why):
    result = gated(now, run(FAST, OTHER))
    assert (told(result)[-1], result.unmatched) == (f"unchecked entry baseline [t::speed ] {LOST}: {why}", 1)


def test_only_the_users_selection_narrows_the_scope():
    recorded = run(FAST, OTHER, case(key="t::plain"))
    assert gated(run(OTHER, selection="-k other"), recorded, policy=STRICT).verdict == "pass"
    assert told(gated(run(FAST, OTHER, skipped("t::plain")), recorded)) == [
        "unchecked entry baseline [t::plain ] it passed in the baseline, and did not run now: later"
    ]


def test_a_metric_that_moved_or_is_on_one_side_only():
    assert told(gated(run(SLOW), run(FAST))) == [f"broken metric regression [t::speed decode_tps] {HALVED}"]
    assert told(gated(run(DOUBTFUL), run(FAST))) == [
        "unsure metric invalid [t::speed decode_tps] decode_tps went from 100 to 96.5 (-3.5%; 95% interval -6.1% to -0.8%)"
    ]
    assert told(gated(run(FAST), run(timed(decode_tps=10.0))))[0].endswith(
        "%); implausible gain: check that the work was really done"
    )
    for now in (SLOW, DOUBTFUL):
        assert [(r.compared, bool(r.comparison)) for r in gated(run(now), run(FAST)).rulings if r.metric] == [
            (1, True)
        ] * 2
    assert told(
        gated(
            run(timed(decode_tps=100.0, ttft_ms=1.0, e2e_ms=1.0)),
            run(FAST),
            gate={"tolerances": {"e2e_ms": 0.1, "tpot_ms": 0.1}},
        )
    ) == [
        "unchecked metric baseline [t::speed output_tps] the baseline has output_tps, and this run does not",
        "unchecked metric baseline [t::speed e2e_ms] this run has e2e_ms, and the baseline does not",
    ]
    assert gated(run(own("x", 0.5, quality=True)), run(own("x", 1.0))).verdict == "fast-but-invalid"
    assert (
        gated(run(own("x", 2.0, better="lower")), run(own("x", 1.0, better="lower"))).verdict == "regression"
    )


def test_a_tests_own_rules_apply_to_it_alone():
    lenient = case(
        SLOW,
        rules={"gate": {"tolerance": 1.0, "drift": 0}, "expect": {"ttft_ms": None, "decode_tps": "< 60"}},
    )
    other = timed("t::other", ttft_ms=10.0, decode_tps=100.0)
    result = gated(run(lenient, other), run(timed(decode_tps=90.0), other), expect={"ttft_ms": "< 11"})
    assert result.verdict == "pass"
    assert [row[1:3] for row in held(result) if row[0] == "threshold"] == [
        ("t::speed", "decode_tps"),
        ("t::other", "ttft_ms"),
    ]


def test_a_cache_that_stops_hitting():
    recorded = run(timed(cache_hit_rate=0.875))
    assert told(gated(run(timed(cache_hit_rate=0.0)), recorded)) == [
        "broken cache regression [t::speed cache_hit_rate] regression: the prefix cache no longer hits: cache_hit_rate went from 0.875 to 0"
    ]
    assert told(gated(run(timed(e2e_ms=1.0)), recorded)) == [
        "unchecked cache baseline [t::speed cache_hit_rate] the server no longer reports cached tokens"
    ]
    assert told(gated(run(OTHER, skipped(skips=[Skip("t::speed", "none", True)])), run(FAST, OTHER))) == [
        "broken entry regression [t::speed ] regression: the prefix cache no longer hits"
    ]
    assert told(gated(*[run(timed(cache_hit_rate=0.0, decode_tps=1.0))] * 2)) == []


def test_in_a_small_set_each_item_counts_unless_it_was_never_steady():
    result = gated(run(graded("00001")), run(graded("11100")), run(graded("11010")))
    assert told(result) == [
        "broken items quality [t::items check_pass_rate] regression: q0 passed in the baseline, and is now missed: 'no'\n"
        "regression: q1 passed in the baseline, and is now missed: 'no'"
    ]
    assert result.decision.failures[0].compared == 5
    assert gated(run(graded("0" + "1" * 28)), run(graded("1" * 29))).verdict == "fast-but-invalid"
    assert (
        gated(run(graded("0" + "1" * 59, "needle")), run(graded("1" * 60, "needle"))).verdict
        == "fast-but-invalid"
    )
    assert (
        gated(run(replace(graded("0"), quality=False, details={})), run(graded("1")))
        .decision.failures[0]
        .reason.endswith("now missed")
    )
    assert gated(run(replace(graded("0"), quality=False)), run(graded("1"))).verdict == "regression"
    assert told(gated(run(graded("1  11")), run(graded("111")))) == [
        "unchecked items baseline [t::items check_pass_rate] 4 item(s) are not in both runs: q1, q2, q3, q4"
    ]


def test_a_large_set_is_judged_by_its_flips():
    def judged(wrong, **gate):
        return gated(run(graded("0" * wrong + "1" * (30 - wrong))), run(graded("1" * 29 + "0")), gate=gate)

    moved = "check_pass_rate: of 30 items, {} went wrong and 1 came right ({}; luck does that with a chance of {})"
    assert (
        held(judged(1))
        == held(judged(9, tolerances={"check_pass_rate": 0.5}))
        == [("items", "t::items", "check_pass_rate", 30)]
    )
    assert told(judged(3))[0].startswith(
        "unsure items invalid [t::items check_pass_rate] " + moved.format(3, "-6.9%", 0.31)
    )
    assert told(judged(4))[0].startswith(
        "unsure items quality [t::items check_pass_rate] not cleared: " + moved.format(4, "-10.3%", 0.19)
    )
    assert told(judged(12))[0].split("\n  ") == [
        "broken items quality [t::items check_pass_rate] regression: " + moved.format(12, "-37.9%", 0.0017),
        *(f"q{at} passed in the baseline, and is now missed: 'no'" for at in range(5)),
    ]
    shown = [next(judged(wrong).measurements()) for wrong in (1, 4, 12)]
    assert [(m.comparisons["check_pass_rate"].verdict, m.compared_cases) for m in shown] == [
        ("pass", 30),
        ("inconclusive", 30),
        ("regression", 30),
    ]


def test_changed_text_under_each_policy():
    recorded, now = (
        run(texts("one two three", "b", "c|d")),
        run(texts("one two nine", "b", "e", partings={"one two three one two nine": Parting(0.1, 0.3)})),
    )
    diff = (
        "the output changed for 1 of 2 prompt(s)\n  'prompt 0' differs at token 3 (a near tie)\n"
        '    was: "one two three"\n    now: "one two nine"'
    )
    failing, warning, off = (
        gated(now, recorded, gate={"outputs": policy}) for policy in ("fail", "warn", "off")
    )
    assert told(failing) == [VARIED, f"broken outputs changed [t::outputs stable_share] {diff}"]
    assert told(warning) == [VARIED, f"held outputs - [t::outputs stable_share] {diff}"]
    assert warning.verdict == "pass"
    assert (told(off), held(off)) == (
        ["unchecked gated name other [ ] nothing that these tests measure is gated; see gate.metrics"],
        [],
    )
    for result in (failing, warning):
        (found,) = result.measurements()
        assert [(c.prompt, c.old, c.new) for c in found.output_changes] == [
            ("prompt 0", "one two three", "one two nine")
        ]
        assert found.compared_cases == 2


@pytest.mark.parametrize(
    ("old", "new", "where"),
    [
        ("añb", "añé", 'character 3\n    was: "añb"\n    now: "añé"'),
        ("ab", "ab c", 'character 3\n    was: "ab"\n    now: "ab c"'),
        (
            "x" * 60 + "a" * 50,
            "x" * 60 + "b" * 50,
            f'character 61\n    was: "...{"x" * 36}{"a" * 36}..."\n    now: "...{"x" * 36}{"b" * 36}..."',
        ),
        (" ab", " ac", 'character 3\n    was: " ab"\n    now: " ac"'),
    ],
)
def test_a_diff_shows_whole_words_where_it_can(old, new, where):
    assert told(gated(run(texts(new)), run(texts(old))))[0].endswith(f"differs at {where}")


def test_text_that_wavers():
    never = "none of the 1 prompts has stable output, so no hash is gated; set `gate.outputs: auto`, so that the audit and the drift score stand in"
    line = f"broken outputs baseline [t::outputs stable_share] {never}"
    assert told(gated(run(texts("a")), run(texts("a")), run(texts("b")), gate={"outputs": "fail"})) == [line]
    assert told(gated(run(texts("a|b")), gate={"outputs": "fail"}))[1:] == [line]
    assert told(gated(run(texts("a|b")), gate={"outputs": "warn"}))[1:] == []
    result = gated(run(texts("x|a", "b", "c")), run(texts("a", "b", "c|d")))
    assert told(result) == [
        VARIED,
        "unsure outputs invalid [t::outputs stable_share] 1 answer(s) that were stable now differ between repeats",
    ]
    assert next(result.measurements()).compared_cases == 2
    assert gated(run(texts("x|y", "b")), run(texts("a", "b"))).verdict == "changed-output"


def test_the_drift_score():
    recorded = run(scored())
    assert (
        gated(
            run(scored([-1.0625] * 10, [*range(9), 0])), recorded, quality={"max_logprob_change": 0.0625}
        ).verdict
        == "pass"
    )
    result = gated(run(scored([-1.5, -0.5] * 5, [*range(8), 0, 0])), recorded)
    assert told(result) == [
        "broken rescoring quality [t::drift top1_agreement] drift: top1_agreement is 0.800, under quality.min_agreement (0.9)",
        "broken rescoring quality [t::drift logprob_change] drift: logprob_change is 0.500, over quality.max_logprob_change (0.1)",
    ]
    assert next(result.measurements()).compared_cases == 1
    assert told(gated(run(scored(tokens=range(1, 11))), recorded)) == [
        "unchecked rescoring baseline [t::drift ] the two runs did not score the same text"
    ]


def test_thresholds():
    def lines(now, *recorded, **expect):
        return [line for line in told(gated(now, *recorded, expect=expect)) if line.split()[1] == "threshold"]

    expects = "decode_tps is 50, and the preset expects >= 60"
    assert lines(run(SLOW, OTHER), decode_tps=">= 60") == [
        f"broken threshold threshold [t::speed decode_tps] {expects}"
    ]
    assert lines(run(SLOW, timed("t::b", decode_tps=70.0)), **{"decode_tps @ t::b": ">= 60"}) == []
    assert lines(run(graded("10")), check_pass_rate="> 0.9")[0].startswith("broken threshold quality")
    assert lines(run(VOID), decode_tps=">= 60") == [
        f"unchecked threshold invalid [t::speed decode_tps] {expects}, but that number was discarded (foreign_traffic, throttled)"
    ]
    assert lines(run(timed(output_tps=90.0)), run(FAST), decode_tps=">= 60") == [
        "unchecked threshold baseline [t::speed decode_tps] decode_tps is no longer measured, and the preset expects >= 60"
    ]
    assert lines(run(FAST, OTHER), run(FAST, OTHER), decode_tps=">= 60") == []
    tail = timed(ttft_ms=Summary(1, [1.0], None, 2, 3, 4))
    assert [len(lines(run(tail), **{f"ttft_ms.{name}": "== 3"})) for name in ("p50", "p95", "p99")] == [
        1,
        0,
        1,
    ]


def test_a_threshold_that_nothing_measures():
    def lines(now, name="ttft_ms"):
        return [line for line in told(gated(now, expect={name: "> 0"})) if line.split()[1] == "threshold"]

    reason = "threshold other [ ttft_ms] expect: nothing measured ttft_ms, so it was not checked"
    assert lines(run(FAST, skipped("t::b"))) == [
        f"broken {reason}; add a test that measures it, or remove it"
    ]
    for excused in (
        run(FAST, interrupted=True),
        run(FAST, failed(Cause.OTHER)),
        run(FAST, missing={"t::b": ""}),
        run(skipped()),
    ):
        assert lines(excused) == [f"unchecked {reason}"]
    assert lines(run(scored()), "top1_agreement")[0].startswith("unchecked")
    assert lines(run(FAST), "top1_agreement")[0].startswith("broken")
    narrowed = run(FAST, skipped("t::b"), selection="-k x")
    assert lines(narrowed) == lines(narrowed, "ttft_ms @ t::c") == []
    assert lines(narrowed, "ttft_ms @ t::b") == [f"unchecked {reason}".replace("ms, so", "ms @ t::b, so")]


def test_log_rules_are_checked_for_each_boot():
    def lines(*logs, **more):
        boots = [Boot("", {"a": "b"}, log=log) for log in logs]
        result = gated(
            run(case(key="t::a"), servers=[*boots, Boot(), Boot("v", {"a": "b"})]),
            log={"forbid": "bad", "require": "good"},
        )
        return told(result), len(held(result))

    fine = {"bad": None, "good": "all good"}
    assert lines(fine) == ([], 1)
    assert lines(fine, {"bad": "too bad", "good": None})[0] == [
        "broken log invalid [ ] log.forbid: the log says: too bad",
        "broken log invalid [ ] log.require: no line has 'good'",
    ]
    why = "the server's whole log could not be read, as an attached one's cannot"
    assert lines({})[0] == [
        f"unchecked log other [ ] log.forbid: 'bad': {why}",
        f"unchecked log other [ ] log.require: 'good': {why}",
    ]


def test_gated_names_must_match():
    def lines(now, *recorded, **gate):
        return [line for line in told(gated(now, *recorded, gate=gate)) if " gated name " in line]

    assert lines(run(FAST), tolerances={"decode_tps.cod": 0.1}) == [
        "broken gated name other [ decode_tps.cod] gate: no test that is gated by decode_tps.cod measures it; did you mean 'decode_tps'?"
    ]
    narrowed = run(FAST, selection="-k x")
    for now, recorded, gate, count in [
        (run(FAST), [], {"directions": {"mine": "lower"}}, 1),
        (run(FAST), [], {"metrics": ["goodput_rps"], "tolerances": {"ttft_ms": 0.1}}, 1),
        (run(FAST), [], {"metrics": ["goodput_rps", "decode_tps"]}, 0),
        (run(FAST), [], {"metrics": [], "tolerances": {"ttft_ms": 0.1}}, 0),
        (run(graded("1")), [], {"metrics": ["goodput_rps"]}, 0),
        (run(FAST, failed(Cause.OTHER)), [], {"metrics": ["mine"]}, 0),
        (run(FAST), [run(own("mine", 1.0))], {"tolerances": {"mine": 0.1}}, 0),
        (narrowed, [run(own("mine", 1.0))], {"metrics": ["mine"]}, 0),
        (run(case(FAST, rules={"gate": {"metrics": ["mine"]}}), own("mine", 1.0)), [], {}, 1),
        (run(FAST), [run(FAST)], {"metrics": []}, 1),
        (run(FAST, sharded=True), [run(FAST)], {"metrics": []}, 0),
        (narrowed, [], {"tolerances": {"decode_tps.cod": 0.1}}, 0),
        (narrowed, [run(FAST)], {"tolerances": {"decode_tps.cod": 0.1}}, 1),
        (narrowed, [run(FAST)], {"tolerances": {"mine": 0.1}}, 0),
    ]:
        assert len(lines(now, *recorded, **gate)) == count, gate


def test_a_rerun_undoes_only_the_tests_own_error():
    assert gated(run(case(FAST, earlier=[case(SLOW)])), run(FAST)).verdict == "regression"
    assert (
        gated(run(case(FAST, earlier=[failed(Cause.QUALITY, "t::speed")])), run(FAST)).verdict
        == "fast-but-invalid"
    )
    assert (
        told(gated(run(case(FAST, earlier=[failed(Cause.OTHER, "t::speed"), case(VOID)])), run(FAST))) == []
    )


def test_a_confirming_boot_must_show_the_same_regression():
    def confirmed(first, second):
        return gated(
            run(case(second, earlier=[case(first)], confirming=True), timed("t::b", decode_tps=50.0)),
            run(FAST, timed("t::b", decode_tps=50.0)),
        )

    once = "a loss on one boot, and not on another under the same load"
    assert told(confirmed(SLOW, timed(decode_tps=60.0, output_tps=90.0)))[0].count("to 60") == 1
    assert len(told(confirmed(SLOW, SLOW))) == 1
    (cleared,) = told(confirmed(SLOW, FAST))
    assert cleared.startswith(f"unsure metric invalid [t::speed decode_tps] decode_tps: {once} (-50.0% and ")
    result = confirmed(SLOW, timed(decode_tps=100.0, output_tps=9.0))
    assert [(c.verdict, c.note) for c in next(result.measurements()).comparisons.values()] == [
        ("inconclusive", once)
    ] * 2
    assert confirmed(SLOW, VOID).verdict == confirmed(SLOW, timed(output_tps=90.0)).verdict == "regression"
    assert confirmed(timed(flaws=[Code.COLLAPSED]), FAST).verdict == "fast-but-invalid"


def test_recording_and_measuring_need_no_baseline_and_only_recording_holds_speed_thresholds():
    def verdict(applies, **expect):
        return decision_on(
            run(FAST, graded("10")),
            Preset(expect=expect),
            None,
            Policy(True, success=Verdict.RECORDED),
            applies,
        ).verdict

    assert verdict(while_recording) == verdict(while_measuring, decode_tps="> 999") == "recorded"
    assert (
        verdict(while_recording, decode_tps="> 999"),
        verdict(while_measuring, check_pass_rate="> 0.9"),
    ) == ("failed", "fast-but-invalid")


def test_a_result_says_what_changed_and_what_was_no_obligation():
    recorded = [
        run(FAST, OTHER, own("x", 1.0), timed("t::thin", ttft_ms=1.0)),
        run(FAST, OTHER, own("x", 1.0)),
    ]
    now = run(*recorded[0].cases, identity={"version": "2"}, notes=["mine"])
    result = gated(
        now, *recorded, gate={"metrics": ["decode_tps", "goodput_rps"], "tolerances": {"recall": 0.1}}
    )
    assert (result.changes, result.baseline_boots, result.unmatched) == (["version: 1 -> 2"], 2, 0)
    assert result.notes == [
        "mine",
        "gate: no test measures goodput_rps on this server",
        "gate: no test measures recall on this server",
        "x is only reported, since gate.metrics leaves it out",
        "the entry of t::thin has only 1 boot(s)",
    ]
    narrowed = gated(
        run(FAST, own("x", 1.0), selection="-k x"),
        expect={"ttft_ms @ a": "< 1", "decode_tps": "> 1"},
        gate={"tolerances": {"recall": 0.1}},
    )
    assert (narrowed.notes, narrowed.baseline_boots) == (
        ["no selected test checks the threshold on ttft_ms @ a"],
        0,
    )


def test_compare_forgets_the_decision_of_the_day():
    drifted = replace(scored([-1.05] * 10), metrics={"logprob_change": Summary.of(9.0)})
    then = run(
        case(SLOW, outcome="failed", cause=Cause.REGRESSION, message="slow", by_gate=True),
        drifted,
        notes=["old"],
    )
    result = compare_runs(run(SLOW, scored()), then, Preset(), CI)
    assert (result.verdict, result.notes, result.cases[0].outcome, result.cases[0].cause) == (
        "pass",
        [],
        "passed",
        "",
    )
    assert result.cases[1].measurements[0].metrics["logprob_change"].value == pytest.approx(0.05)
    assert compare_runs(run(FAST), then, Preset(), DESK).verdict == "regression"
    assert compare_runs(run(SLOW), run(SLOW, errors=["after"]), Preset(), DESK).verdict == "failed"
    assert compare_runs(run(SLOW), run(SLOW, machine=Machine("m")), Preset(), DESK).verdict == "failed"
    wrong = gated(run(SLOW, failed(Cause.QUALITY)))
    assert told(compare_runs(wrong, run(SLOW), Preset(), DESK)) == [
        "broken run other [ ] the first run's answers were wrong, so its speed does not count"
    ]


def test_rules_and_changes_add_up_over_tests_that_differ():
    first = case(FAST, rules={"log": {"forbid": ["a"]}})
    second = case(timed("t::b", decode_tps=100.0), rules={"log": {"forbid": ["b"]}}, variant="v")
    boots = [Boot("", {"x": "2"}, log={"a": "a"}), Boot("v", {"y": "2"}, log={"b": "b"})]
    result = gated(run(first, second, servers=boots), run(FAST, second), expect={"decode_tps": "> 200"})
    assert [(r.check, r.key) for r in result.decision.failures] == [
        ("threshold", "t::speed"),
        ("threshold", "t::b"),
        ("log", ""),
        ("log", ""),
    ]
    assert result.changes == ["version: 1 -> unset", "x: unset -> 2", "y: unset -> 2"]
    assert next(result.measurements()).uncompared == ""


@pytest.mark.parametrize(
    ("unit", "value", "status"),
    [("%", 12, "broken"), ("%", 85, "held"), ("", 0.85, "held"), ("", 0.12, "broken")],
)
def test_a_threshold_in_percent_follows_the_unit_of_the_number(unit, value, status):
    (number := own("acc", value)).workload["unit"] = unit
    (ruling,) = (r for r in gated(run(number), expect={"acc": ">= 80%"}).rulings if r.check == "threshold")
    assert ruling.status == status
