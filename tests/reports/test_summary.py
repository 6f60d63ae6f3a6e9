"""The summary fits one screen, says each thing once, and hides nothing new."""

import re

import pytest
from builders import CI, case, gated, own, rounds, run, texts, timed
from msgspec.structs import replace
from rich.cells import cell_len
from support import SPECULATION, SUITE, ending, said, summed_up

from pytest_vllmbench.gate.price import price_in_words
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.results import Cost, Price
from pytest_vllmbench.reports import overview, tables, terminal
from pytest_vllmbench.reports.wrapping import wrapped

JARGON = re.compile(r"\b(sees|held|void|mark)\b")
SKIPPED = case(key="t::test_tools", outcome="skipped", message="the server makes no tool call", cost=Cost())


def speeds(decode=100, ttft=50, count=25):
    return [timed(f"t::test_{at}", decode_tps=rounds(decode), ttft_ms=rounds(ttft)) for at in range(count)]


def screen(result, width=100):
    step = overview.next_step(result, ".vllmbench/runs/id")
    return [line.text for line in terminal.summary(result, width=width, step=step)]


def noted(code, message, key="t::test_log"):
    found = timed(key, decode_tps=rounds(100))
    found.note(code, message)
    return found


def test_a_regression_has_the_verdict_a_row_for_each_test_the_cause_and_one_command():
    slower = [
        timed("t::test_0", decode_tps=rounds(80), ttft_ms=rounds(50)),
        timed("t::test_1", decode_tps=rounds(90), ttft_ms=rounds(100)),
    ]
    now = run(*slower, *speeds()[2:], SKIPPED, identity={"version": "2"})
    assert screen(gated(now, *[run(*speeds(), SKIPPED)] * 5)) == [
        "p: regression. 2 of 25 tests got worse than the baseline, so the run fails.",
        "  test  metric        baseline         now   change",
        "  1     ttft_ms        49.7 ms     99.8 ms  +101.1%  also worse: decode_tps",
        "  0     decode_tps  99.8 tok/s  79.8 tok/s   -20.1%",
        "Likely cause: the one change to the setup, version: 1 -> 2",
        "Known from the baseline: 1 skipped test, 2 untimed workloads.",
        "Undo the change, or accept the loss with `RECORD`. To confirm the cause, run:",
        "vllmbench why .vllmbench/runs/id",
    ]


@pytest.mark.parametrize(("decode", "most"), [(100, 7), (50, 19)], ids=["pass", "regression"])
def test_however_much_there_is_to_say_it_fits_and_counts_the_rest(decode, most):
    identity = {f"server.flag-{at}": "語" * 70 for at in range(30)}
    notes = [noted(Code.FALLBACK, "x" * 300), noted(Code.QUEUED, "a long note " * 20, "t::test_other")]
    before = run(*speeds(), *(timed(found.key, decode_tps=rounds(100)) for found in notes))
    lines = screen(gated(run(*speeds(decode), *notes, SKIPPED, identity=identity), *[before] * 5))
    assert (len(lines) <= most, max(map(cell_len, lines)) <= 100) == (True, True), lines
    assert re.search(r"and \d+ more", " ".join(lines))
    assert re.search(r"The report has \d new note", " ".join(lines))
    if decode == 50:
        rows = sum("decode_tps" in line for line in lines)
        assert f"  and {25 - rows} more tests in `vllmbench report`" in lines


def test_only_what_every_boot_of_the_baseline_had_is_folded():
    old, new = (noted(Code.FALLBACK, line) for line in ("no Triton", "no FlashInfer"))
    plain = timed(old.key, decode_tps=rounds(100))
    folded = screen(gated(run(old), run(old), run(old)))
    assert "Known from the baseline: 1 note, 2 untimed workloads." in folded
    assert "no Triton" not in " ".join(folded)
    for now, before in ((new, [old, old]), (old, [plain, old]), (old, [old, plain])):
        lines = screen(gated(run(now), *map(run, before)))
        assert f"Note: log: fallback: {now.findings[0].message}" in lines
    busy = noted(Code.BUSY_HOST, "a compiler")
    assert "Note: log: busy_host: a compiler" in screen(gated(run(busy), run(busy)))


def test_a_skip_is_folded_only_if_the_baseline_skipped_it_too():
    speed = case(*speeds(count=1), cost=Cost(1.0))
    new_test = screen(gated(run(speed, SKIPPED), run(speed)))
    assert "Skipped: tools: the server makes no tool call" in new_test
    skipped_now = run(speed, SKIPPED, missing={SKIPPED.key: "it was skipped"})
    lost = gated(skipped_now, run(speed, case(key=SKIPPED.key)))
    assert (lost.verdict, screen(lost)[1].startswith("Not checked: tools: ")) == ("unchecked", True)
    assert "skipped test" not in " ".join(screen(lost))


def test_a_warning_is_never_crowded_out_of_a_pass():
    identity = {f"server.flag-{at}": "x" * 60 for at in range(9)} | {"boot.kv_tokens": "100"}
    before = run(*speeds(), identity={"boot.kv_tokens": "1000"})
    result = gated(run(*speeds(), identity=identity, notes=["n " * 80] * 4), before)
    assert (result.verdict, "Warning: KV capacity fell from 1,000 to 100 tokens") == (
        "pass",
        screen(result)[3],
    )


@pytest.mark.parametrize(
    ("changed", "explanation", "verb"),
    [
        (["server.a", "boot.kv_tokens"], "server.a: 1 -> 2. Perhaps as a result: boot.kv_tokens", "confirm"),
        (["server.a", "server.b"], "one of these changes since the baseline: server.a", "find"),
    ],
)
def test_what_follows_from_the_one_change_is_no_second_suspect(changed, explanation, verb):
    before = run(*speeds(count=1), identity=dict.fromkeys(changed, "1"))
    now = run(*speeds(50, count=1), identity=dict.fromkeys(changed, "2"))
    text = " ".join(" ".join(screen(gated(now, *[before] * 5))).split())
    assert explanation in text
    assert f"To {verb} the cause" in text


def test_a_doubt_shows_what_the_change_could_be():
    result = gated(run(timed(decode_tps=rounds(94, 0.05, 3))), run(timed(decode_tps=rounds(100))))
    assert screen(result)[0].startswith("p: inconclusive. 1 of 1 test may have got worse, or it may be noise")
    assert re.search(r"could be -\d+\.\d% to [+-]\d", screen(result)[2])


def test_under_ci_the_headline_says_why_the_unchecked_fails():
    result = gated(run(*speeds(count=2)), run(*speeds(count=1)), policy=CI)
    assert screen(result)[:2] == [
        "p: failed. Something was not checked, and in a strict or CI run that fails.",
        "Not checked: 1: no baseline",
    ]


def test_wrong_answers_show_no_speed():
    wrong = case(key="t::test_needle", outcome="failed", cause=overview.Cause.QUALITY, message="missed")
    lines = screen(gated(run(wrong, *speeds(50)), run(*speeds())))
    assert "tok/s" not in " ".join(lines)
    assert lines[1] == "Failed: needle: missed"


def test_every_changed_answer_is_shown_in_words():
    old = [f"The answer to question {at} is that the sea is full of salt and fish" for at in range(4)]
    lines = screen(gated(run(texts(*(text.replace("salt", "sand dunes") for text in old))), run(texts(*old))))
    assert [line for line in lines if "prompt " in line] == [
        f"  'prompt {at}' differs at token 14" for at in range(4)
    ]
    assert lines[3:5] == [
        '    was: "...0 is that the sea is full of salt and fish"',
        '    now: "...0 is that the sea is full of sand dunes and fish"',
    ]


@pytest.mark.parametrize(
    ("before", "now", "words"), [(0.0, 0.2, "from 0"), (1e-9, 0.2, "2e+08 times"), (0.1, 0.2, "+100.0%")]
)
def test_a_change_from_nothing_is_no_percentage(before, now, words):
    result = gated(run(own("kl", now, better="lower")), run(own("kl", before, better="lower")))
    assert next(tables.metric_rows(result, True)).change == words
    assert ("+100.0%" in result.rulings[-1].reason) == (words == "+100.0%")


def test_rounds_that_differ_widely_get_a_wide_interval():
    result = gated(run(timed(ttft_ms=[75.0, 30.0, 74.0])), *[run(timed(ttft_ms=rounds(75)))] * 5)
    found = next(result.measurements()).comparisons["ttft_ms"]
    assert (found.low < -0.5, found.high > 0.5) == (True, True)


def test_a_price_in_words():
    price = Price("short", 2.2e-09, 0.0, 1.0, 0.0)
    assert price_in_words(price) == "with no change to the model's predictions"
    assert price_in_words(replace(price, kl=2e-4)).startswith("for a KL of 0.0002")
    assert price_in_words(None) == "but its effect on the answers was not measured"


def test_only_a_command_or_a_path_runs_past_the_width():
    command = f"`vllmbench record p --set {'a b ' * 20}`"
    path = "/logs" * 20
    lines = wrapped(f"run {command} or read {path} or {'x' * 90}", 40)
    assert [line.strip() for line in lines if len(line) > 40] == [command, path]
    assert "".join(lines).count("x") == 90


def test_a_wrapped_line_cannot_become_a_workflow_command(project, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    project.suite(f"import pytest\ndef test_a(vllm_bench): pytest.skip({'::error::x ' * 30!r})")
    assert not [line for line in ending(project.run()) if line.lstrip().startswith("::")]


def test_the_shipped_suites_at_a_hundred_columns(project, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    project.use_shipped_suites()
    project.preset(server=SPECULATION, quality={"audit": {"paths": ["alone", "after"]}})
    project.record()
    passed = project.run()
    assert (passed.ret, len(ending(passed)) <= 8) == (0, True), said(passed)
    assert "Known from the baseline: 3 skipped tests, " in said(passed)
    assert passed.parseoutcomes()["skipped"] == 3 < sum(case.unused for case in project.latest.cases)
    assert "the server makes no tool call" in said(project.run("-v", "-k", "tool_calls or realistic"))

    slower = project.run(tpot=0.004)
    assert len(ending(slower)) <= 20
    assert max(map(len, [*ending(passed), *ending(slower)])) <= 100
    assert (said(slower).count("SCRIPT_TPOT"), slower.parseoutcomes()["failed"]) == (1, 6)
    assert len(re.findall(r"(?m)^.*realistic.*decode_tps", said(slower))) == 1
    assert not JARGON.search(said(passed) + said(slower))

    crashed = project.run(boot="crash")
    assert [line.partition(":")[0] for line in ending(crashed)[1:] if line[0] != " "][:3] == [
        "p",
        "Failed",
        "Likely cause",
    ]
    assert "the one change to the setup, env.SCRIPT_BOOT: unset -> crash" in said(crashed)
    assert not re.search("::test_|checked", "\n".join(ending(crashed)))


def test_pytests_own_list_of_failures_stays_where_it_says_more_or_is_asked_for(project):
    project.preset(expect={"decode_tps": "> 9000"})
    assert "FAILURES" not in said(project.run())
    assert "= FAILURES =" in said(project.run("--tb=short"))
    assert "\nFAILED " in said(project.run("-ra"))
    project.suite(SUITE + "    print('my own clue')\n")
    assert "my own clue" in said(project.run())
    project.suite(SUITE + "def test_own(vllm_bench):\n    assert 'left' == 'right'\n")
    assert ">       assert 'left' == 'right'" in said(project.run())


def test_of_several_presets_the_failure_comes_last(project):
    project.preset("a", expect={"decode_tps": "> 9000"})
    lines = ending(project.run("-k", "speed", presets=("a", "p")))
    assert [line.partition(".")[0] for line in lines if line[:3] in ("a: ", "p: ")] == [
        "p: uncompared",
        "a: failed",
    ]
    assert lines[-1].endswith(" --preset a")


ONE = "import os, pytest\ndef test_speed(vllm_bench): vllm_bench.throughput(32, 8)\n"


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("@pytest.mark.skip(reason='broken')\ndef test_new(vllm_bench): pass", "broken"),
        ("@pytest.mark.xfail\ndef test_new(vllm_bench): assert 0", "it is expected to fail"),
        (
            "@pytest.fixture\ndef data(): pytest.skip('no data')\ndef test_new(data, vllm_bench): pass",
            "no data",
        ),
    ],
    ids=["marker", "xfail", "fixture"],
)
def test_a_new_skip_is_shown_until_the_baseline_has_it(project, test, reason):
    project.suite(ONE)
    project.record()
    project.suite(ONE + test)
    assert f"Skipped: new: {reason}" in ending(project.run())
    project.record()
    assert "Known from the baseline: 1 skipped test" in summed_up(project.run())


def test_a_skip_for_a_new_reason_is_shown(project, monkeypatch):
    project.suite(ONE + "def test_tools(vllm_bench): pytest.skip(os.environ.get('WHY', 'no parser'))")
    project.record()
    monkeypatch.setenv("WHY", "the server answered 500")
    assert "Skipped: tools: the server answered 500" in ending(project.run())


def test_a_second_failure_of_one_test_is_told_too(project):
    project.suite(
        ONE + "@pytest.fixture\ndef after(vllm_bench):\n    yield\n"
        "    vllm_bench.throughput(prompts='second.jsonl')\n"
        "def test_both(vllm_bench, after): vllm_bench.throughput(prompts='first.jsonl')\n"
    )
    assert re.search(r"first\.jsonl.* and then: .*second\.jsonl", summed_up(project.run()))


def test_an_ordinary_test_that_fails_is_quoted(project):
    project.suite(ONE + "def test_plain(): assert 0, 'the ' + 'reason'")
    assert "it uses no server AssertionError: the reason" in summed_up(project.run())


def test_a_preset_that_was_never_reached_does_not_bury_the_failure(project):
    project.suite(ONE)
    project.record()
    project.preset("q")
    assert project.run("-x", presets=["p", "q"], tpot=0.004).outlines[-1].startswith("vllmbench why")


@pytest.mark.parametrize("width", [60, 100])
def test_long_names_that_differ_at_the_end_can_be_told_apart(width):
    def tests(*levels):
        name = "t::test_throughput[prompt_tokens=1024-output_tokens=128-depth=0-c={}]"
        return run(
            *(timed(name.format(c), decode_tps=rounds(at)) for c, at in zip((16, 64), levels, strict=True))
        )

    lines = screen(gated(tests(80, 50), *[tests(100, 100)] * 5), width)
    assert re.findall(r"c=\d+", " ".join(lines)) == ["c=64", "c=16"]
