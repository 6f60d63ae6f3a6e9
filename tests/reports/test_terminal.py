"""What a person reads while a run goes on, and when it ends."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

from builders import gated, graded, rounds, run, timed
from msgspec.structs import replace
from support import SUITE, said, write_files

from pytest_vllmbench.experiments.sweep import beats
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.results import HistoryEntry
from pytest_vllmbench.records.verdicts import Verdict
from pytest_vllmbench.reports import history, markdown, tables, terminal


def test_notes_of_one_kind_fold_and_name_their_tests():
    noisy = [timed(f"t::test_{at}", [Code.NOISY], decode_tps=100.0) for at in range(3)]
    assert "Note: 0, 1, 2: noisy: why" in terminal.summary_text(gated(run(*noisy)))


def test_a_note_does_not_put_the_figures_of_one_test_on_another():
    tests = [timed(f"t::test_{streams}", decode_tps=100.0) for streams in (4, 2)]
    for found, streams in zip(tests, (4, 2), strict=True):
        found.note(Code.QUEUED, f"1 of {streams} streams")
    assert "Note: 4: queued: 1 of 4 streams (and similar in 2)" in terminal.summary_text(gated(run(*tests)))


def test_a_rate_of_zero_that_passes_says_why():
    rows = [
        next(tables.metric_rows(gated(run(graded(marks)), run(graded(marks))), False))
        for marks in ("00", "10")
    ]
    assert [(row.value, row.verdict) for row in rows] == [
        ("0", "guards nothing"),
        ("0.5", "pass, no worse than the baseline"),
    ]


def test_with_no_terminal_plain_lines_give_the_test_the_round_and_the_time_left(project):
    project.suite("import pytest_vllmbench.plugin.display as d\nd.PLAIN_INTERVAL = 0\n" + SUITE)
    output = said(project.run())
    assert re.search(r"(?m)^vllmbench: p: test 3 of 3: speed, round 2; about \d+ s left$", output)
    assert "\x1b" not in output
    assert not re.search(r"(?m)^(suites/test_suite.py |\.+$)", output)  # pytest's dots, between our lines


def test_a_terminal_gets_one_live_line_and_colour(project):
    project.suite("import pytest_vllmbench.plugin.display as d\nd.LIVE_INTERVAL = 0\n" + SUITE)
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    command, seen = [sys.executable, "-m", "pytest", "suites", "--preset=p"], b""
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=env),
        suppress(OSError),
    ):
        os.close(theirs)
        while data := os.read(ours, 65536):
            seen += data
    os.close(ours)
    assert re.search(rb"\r\x1b\[2K\x1b\[36mp: test 3 of 3: speed, round 2; about \d+ s left", seen)
    assert re.search(rb"\x1b\[33mp: uncompared", seen)
    assert seen.rfind(b"\x1b[?25h") > seen.rfind(b"\x1b[?25l")  # the cursor is shown


def test_a_table_to_paste_is_markdown_in_which_text_stays_text():
    assert markdown.pasteable([["test", "n"], ["x[c=4]", "+1%"], ["a|<b>[c](d)", "22"]], right=[1]).split(
        "\n"
    ) == [
        "| test                 |   n |",
        "|----------------------|-----|",
        "| x[c=4]               | +1% |",
        "| a\\|&lt;b&gt;\\[c\\](d) |  22 |",
    ]


def test_a_trifle_of_latency_keeps_no_clear_loser_on_the_front():
    assert beats((0.0, 10.1), (0.2, 10.0), 0.02)
    assert not beats((0.0, 15.0), (0.2, 10.0), 0.02)
    assert not beats((0.0, 10.1), (0.01, 10.0), 0.02)


def entry(day, speeds, **identity):
    metrics = {f"t::test_{name}": {"decode_tps": speed} for name, speed in speeds.items()}
    return HistoryEntry(
        2, f"r{day}", f"2026-01-{day:02}", "p", "box", Verdict.PASS, metrics, {"v": "1"} | identity
    )


def test_history_shows_each_change_and_leaves_a_passing_set_out_of_its_trend():
    tried = replace(entry(2, {"a": 50.0}, k="8"), overridden=True, settings="other")
    entries = [entry(1, {"a": 100.0}), tried, entry(3, {"a": 110.0}, v="2")]
    (series,) = history.series_of(history.without_trials(entries), None)
    assert (series.values, series.changes) == ([100, 110], {1: ["v: 1 -> 2"]})
    assert [row[4:] for row in history.run_rows(entries, [series], 2)[1:]] == [
        ["a decode_tps 50", "-50.0%", "k: unset -> 8 (not in the trend)"],
        ["a decode_tps 110", "+10.0%", "v: 1 -> 2"],
    ]
    nightly = [replace(tried, time=f"2026-02-0{day}") for day in (1, 2)]
    assert len(history.without_trials([*entries, *nightly])) == 5


def test_a_point_is_blamed_on_what_changed_since_the_last_point_of_its_series():
    entries = [entry(1, {"a": 100.0}), entry(2, {"b": 1.0}, v="2"), entry(3, {"a": 50.0}, v="2")]
    assert history.series_of(entries, None)[0].changes == {1: ["v: 1 -> 2"]}


def test_an_entry_by_hand_warns_like_ours(project, cli):
    assert "no experiment matches" in cli("log", "add")[1]  # a search for that word, as it always was
    assert "write an entry as" in cli("log", "add", "p", "--note", "slow")[1]
    words = [
        "--set",
        "enforce-eager=true",
        "--verdict",
        "regression",
        "--note",
        "30% slower",
        "--date",
        "2026-03-01",
    ]
    assert cli("log", "add", "p", *words)[0] == 0
    warning = cli("ab", "p", "--set", "enforce-eager=true", "--dry-run")[1]
    assert (
        "already failed on this stack:\n  2026-03-01  regression  p: server.enforce-eager: unset -> true"
        in warning
    )
    assert "30% slower" in warning


def test_an_entry_by_hand_after_a_torn_line_says_so(project, cli):
    write_files(project.path, {"baselines/experiments.jsonl": '{"format": 2, "id'})
    status, text = cli(
        "log", "add", "p", "--set", "enforce-eager=true", "--verdict", "regression", "--note", "slow"
    )
    assert status == 0 and "its last line was unfinished" in text


def test_two_tests_that_slowed_alike_each_have_their_row():
    fast, slow = (
        [timed(f"t::test_{at}", decode_tps=speed) for at in "ab"] for speed in (rounds(100), rounds(50))
    )
    rows = [line.text.split()[:2] for line in terminal.summary(gated(run(*slow), *[run(*fast)] * 5))]
    assert rows[2:4] == [["a", "decode_tps"], ["b", "decode_tps"]]
