"""Presets and runs side by side."""

import csv
import io
import json
import random
import shutil

import builders as b
import pytest
from browser import opened
from msgspec.structs import replace
from support import DATA, SPECULATION, said, write_files

from pytest_vllmbench.errors import InputError
from pytest_vllmbench.gate.baseline import Baseline, Entry, baseline_path
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.results import FORMAT, Invocation, Machine, Measurement, RunResult, Summary
from pytest_vllmbench.records.store import Store, readable_json
from pytest_vllmbench.records.verdicts import Cause, Grade, Verdict
from pytest_vllmbench.reports.side_by_side.columns import of_baseline, of_run
from pytest_vllmbench.reports.side_by_side.curves import curves
from pytest_vllmbench.reports.side_by_side.figures import Figure, figure_of
from pytest_vllmbench.reports.side_by_side.formats import as_csv, as_markdown, as_page
from pytest_vllmbench.reports.side_by_side.readme import END, START, with_table
from pytest_vllmbench.reports.side_by_side.table import table_of
from pytest_vllmbench.stats.sample import typical

MODEL = {"model": "m", "boot.kv_tokens": "1234567"}


def boot(*parts, name="p", identity=MODEL, **fields):
    return replace(b.run(*parts or [b.timed(decode_tps=100)], identity=identity, **fields), name=name)


def stored(*results, id="20260101-1", mode="gate"):
    return RunResult(FORMAT, id, "2026-01-01T00:00:00+00:00", mode, "pytest", list(results))


def column(*parts, **fields):
    result = boot(*parts, **fields)
    return of_run(stored(result), result)


def wrong(*parts):
    failed = b.case(b.graded("0001"), outcome="failed", cause=Cause.QUALITY)
    return b.gated(boot(failed, *parts))


def texts(table):
    return {(row.test, row.metric): [value.text for value in row.values] for row in table.rows}


def point(depth, concurrency, speed=100, **workload):
    workload = {"depth": depth, "concurrency": concurrency, "prompts": f"{depth}{concurrency}", **workload}
    rounds = b.rounds(speed, count=5)
    key = f"t::test_grid[depth={depth}-c={concurrency}]"
    return b.timed(key, workload=workload, decode_tps=rounds, output_tps=rounds)


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        (Figure(152.3, (149.4, 155.4)), "152 ± 3"),
        (Figure(1520.3, (1520.2, 1520.4)), "1,520 ± 1"),
        (Figure(1.71, (1.71, 1.71)), "1.71 ± 0"),
        (Figure(30, (12, 75)), "30.0 (12.0 to 75.0)"),
        (Figure(-2, (-2.1, -1.9)), "-2.00 ± 0.10"),
        (Figure(0.00001234), "0.0000123"),
        (Figure(99.99), "100"),
        (Figure(0), "0"),
        (Figure(2e-12), "2e-12"),
        (Figure(0.9375, (0.601, 0.991), "cases", 8), "7.5/8 (60 to 100%)"),
    ],
)
def test_a_figure_reads_well(figure, text):
    assert str(figure) == text


@pytest.mark.parametrize(
    ("boots", "rounds", "drift"), [(1, 3, 0), (1, 8, 0), (3, 5, 0.03), (5, 5, 0.03), (5, 1, 0.03)]
)
def test_the_interval_holds_the_true_speed_95_times_in_100(boots, rounds, drift):
    rng = random.Random(0)
    hits = 0
    for _ in range(1000):
        levels = [rng.gauss(100, 100 * drift) for _ in range(boots)]
        values = [[rng.gauss(level, 1) for _ in range(rounds)] for level in levels]
        low, high = figure_of(
            Entry("throughput", boots, "", {}, {"decode_tps": values}), "decode_tps"
        ).interval
        hits += low <= 100 <= high
    assert 925 < hits < 985


@pytest.mark.parametrize(("cases", "share"), [(8, 0.75), (20, 0.88), (200, 0.5)])
def test_the_interval_holds_the_true_share_of_right_answers(cases, share):
    rng = random.Random(0)
    hits = 0
    for _ in range(500):
        pattern = "".join(rng.choices("10", [share, 1 - share], k=cases))
        low, high = table_of([column(b.graded(pattern))]).rows[0].values[0].figure.interval
        hits += low <= share <= high
    assert hits > 460


def test_a_score_stays_within_its_scale_and_a_cut_answer_counts_neither_way():
    cut = b.graded("111")
    cut.grades["q9"] = Grade.OUT_OF_BUDGET
    table = table_of([column(cut, b.own("score", 1.0, error=0.0466, count=20))])
    assert texts(table)["items", "check_pass_rate"] == ["3/3 (34 to 100%)"]
    assert table.rows[1].values[0].figure.interval == pytest.approx((0.863, 1), abs=0.001)
    assert "Answers that ran out of tokens are not counted." in table.notes


def test_a_baseline_shows_what_was_measured_and_not_where_the_gate_holds_its_bar():
    baseline = Baseline.of([boot(), boot()])
    baseline.entries["t::speed"].offsets["decode_tps"] = 0.2
    assert texts(table_of([of_baseline(baseline)]))["speed", "decode_tps"] == ["100 ± 0"]


def test_one_boot_and_one_measurement_say_what_they_cannot_show():
    once = b.timed("t::once", decode_tps=Summary.of(50))
    several = as_markdown(table_of([of_baseline(Baseline.of([boot(identity={"model": "m"})] * 3))]))
    assert "over the boots" in several
    assert "drift" not in several
    assert "unknown" not in several
    mixed = as_markdown(table_of([of_baseline(Baseline.of([boot(), boot(), boot(once)]))]))
    assert "50.0 (notes 2, 3)" in mixed
    assert "2. This comes from only 1 boot.\n3. One boot cannot show the drift" in mixed
    assert "measured once, so its uncertainty is unknown" in mixed


def test_kv_capacity_keeps_the_digits_that_a_baseline_rounds_away():
    log = b.timed("t::log", kind="boot", kv_tokens=Summary.of(1234567))
    table = table_of([of_baseline(Baseline.of([boot(log)] * 2)), column(), column(identity={"model": "m"})])
    assert texts(table)["server", "kv_tokens"] == ["1,234,567 ± 0", "1,234,567", "–"]


def test_a_bad_number_is_in_no_format_and_a_missing_one_is_not_zero():
    lied = wrong(point(0, 1, 7777), point(0, 2, 7777))
    flawed = b.timed(point(0, 1).key, [Code.FOREIGN_TRAFFIC], point(0, 1).workload, decode_tps=7777)
    died = b.timed("t::died", [Code.FAILED_REQUEST])
    columns = [of_run(stored(lied), lied), column(flawed, died, name="q"), column(point(0, 1), name="r")]
    table = table_of(columns)
    assert texts(table)["grid, depth=0, c=1", "decode_tps"][:2] == ["discarded", "discarded"]
    assert texts(table)["grid, depth=0, c=2", "output_tps"] == ["discarded", "–", "–"]
    assert texts(table)["died", ""] == ["–", "discarded", "–"]
    assert texts(table)["items", "check_pass_rate"] == ["1/4 (0 to 80%)", "–", "–"]
    assert "Discarded, because the server's answers were wrong (in items)." in table.notes
    assert "Discarded, because the measurement was not valid: foreign traffic." in table.notes
    assert "void" not in as_markdown(table)
    assert curves(columns, lambda at, keys: "") == []
    lines = [line for line in csv.DictReader(io.StringIO(as_csv(table))) if line["column"] != "r"]
    speeds = {
        (line["status"], line["value"]) for line in lines if line["unit"] == "tok/s" or not line["value"]
    }
    assert speeds == {("discarded", ""), ("not measured", "")}


def speed(**workload):
    return b.timed(workload={"formulas": 1, "output_tokens": 128, "prompts": "a"} | workload, decode_tps=100)


@pytest.mark.parametrize(
    ("parts", "fields", "reason"),
    [
        ([speed()], {"identity": MODEL | {"server.dtype": "half"}}, None),
        ([speed()], {"machine": Machine("box", {"gpu": "A100"})}, "another machine (gpu: NVIDIA H100 NVL -> A100)"),
        ([speed()], {"machine": replace(b.H100, name="twin")}, "another machine of the same kind"),
        ([speed()], {"machine": Machine("new", {"gpu": "H100"}, b.H100)}, None),
        ([speed()], {"machine": Machine("imported")}, "one of the machines is unknown"),
        ([speed()], {"identity": {"model": "n"}}, "another model"),
        ([speed()], {"identity": MODEL | {"model.revision": "2"}}, "another revision of the model"),
        ([speed()], {"identity": {"version": "1"}}, "one of the models is unknown"),
        ([speed(output_tokens=64, prompts="b")], {}, "another workload (output_tokens: 128 -> 64)"),
        ([speed(prompts="b")], {}, "another workload (other prompts)"),
        ([speed(formulas=2)], {}, "another version of the metric's formula"),
        ([b.graded("10")], {}, None),
        ([b.graded("1 1")], {}, "other cases"),
        ([b.own("score", 0.5, 0.1, count=30)], {}, "other cases"),
    ],
)  # fmt: skip
def test_it_says_what_is_not_comparable(parts, fields, reason):
    own = b.own("score", 0.5, 0.1, count=20)
    first = column(speed(), b.graded("11"), own, identity=MODEL | {"model.revision": "1"})
    notes = table_of([first, column(*parts, name="q", **fields)]).notes
    expected = [f"Not comparable with p: {reason}."] if reason else []
    assert [note for note in notes if "comparable" in note] == expected


def test_each_column_is_held_against_every_earlier_one():
    columns = [column(speed(prompts=prompts), name=name) for name, prompts in zip("pqr", "abc", strict=True)]
    notes = table_of(columns).rows[0].values[2].notes
    assert notes == ["Not comparable with p or q: another workload (other prompts)."]


@pytest.mark.parametrize(
    ("parts", "fields", "note"),
    [
        ([b.timed(flaws=[Code.QUEUED], decode_tps=1)], {}, "waited for others"),
        ([b.case(b.timed(decode_tps=1), outcome="failed", cause=Cause.OTHER)], {}, "This test failed"),
        ([], {"errors": ["it died"]}, "did not pass: its verdict is failed"),
        ([], {}, "No measurement here shows that the answers were right"),
        ([], {"interrupted": True}, "did not finish"),
        ([], {"selection": "-k speed"}, "only some of the tests"),
        ([], {"invocation": Invocation("p", ["server.dtype=half"])}, "changed the preset"),
        ([], {"servers": [b.Boot("", MODEL | {"server.dtype": "half"})]}, "server.dtype: unset -> half"),
    ],
)
def test_it_notes_what_changes_the_reading_of_a_run(parts, fields, note):
    result = b.gated(boot(*parts, **fields))
    assert note in " ".join(table_of([of_run(stored(result), result)]).notes)


def test_the_default_rows_are_the_headlines_in_a_natural_order():
    metrics = {"decode_tps": 1, "output_tps": 1, "tpot_ms": 1, "acceptance_length": 2, "tokens_per_joule": 3}
    real = b.timed("t::test_z", kind="realistic", workload={"concurrency": 1}, **metrics)
    made_up = {"concurrency": 4, "prompt_tokens": 64}
    deep = [b.timed(f"t::test_a[d={depth}]", workload=made_up, **metrics) for depth in (1024, 512)]
    imported = Measurement("u::c1", "tool", metrics={"tool:tps": Summary.of(1)})
    rows = table_of([column(b.graded("1"), *deep, real, imported)]).rows
    assert [f"{row.test}: {row.label}" for row in rows if row.test != "a, d=1024"] == [
        "z: decode speed (tok/s)",
        "z: draft acceptance (tok/step)",
        "z: energy efficiency (tok/J)",
        "a, d=512: decode speed (tok/s)",
        "a, d=512: throughput (tok/s)",
        "a, d=512: energy efficiency (tok/J)",
        "c1: tool:tps",
        "items: right answers",
        "server: KV capacity (tok)",
    ]
    assert rows[6].test == "a, d=1024"


def test_tests_of_one_name_in_two_files_stay_apart():
    table = table_of([column(b.timed("a.py::test_x", decode_tps=1), b.timed("b.py::test_x", decode_tps=2))])
    assert [row.test for row in table.rows[:2]] == ["a.py::test_x", "b.py::test_x"]


def test_a_chart_joins_only_points_of_one_workload():
    first = column(point(0, 1), point(0, 8), point(512, 1))
    other = column(point(0, 1, output_tokens=9), point(0, 8, output_tokens=9))
    charts = curves([first, other], lambda at, keys: "pq"[at])
    assert [(c["title"][:6], c["caption"], c["steps"], c["traces"][0]["name"]) for c in charts] == [
        ("Throug", "grid, depth 0", [1, 8], "p"),
        ("Throug", "grid, depth 0, output tokens 9", [1, 8], "q"),
        ("Decode", "grid, concurrency 1", [0, 512], "p"),
    ]


def test_a_line_of_a_chart_carries_the_notes_of_its_points():
    columns = [column(point(0, 1), point(0, 2)), column(point(0, 1), point(0, 2, prompts="x"), name="q")]
    table = table_of(columns)
    assert table.notes[2] == "Not comparable with p: another workload (other prompts)."
    assert '"name":"q (notes 1, 2, 3)"' in as_page(table)


def test_wild_boots_give_a_wide_interval_and_no_overflow():
    baseline = Baseline.of([boot(b.own("chance", 1e-90)), boot(b.own("chance", 1e-2))])
    assert texts(table_of([of_baseline(baseline)]))["own", "chance"] == ["1e-46 (3.72e-90 to 0.00269)"]


@pytest.fixture
def hostile():
    name = "=1+1|<img src=x onerror=alert(1)></script>\n" + END
    identity = {"model": "@all [x](http://e.test) hf_" + "a" * 30, "env.HF_TOKEN": "hunter2hunter2"}
    parts = [point(0, 1), point(0, 2), b.own("-2+3 *x*", -1.5)]
    return table_of([column(*parts, name=name, identity=identity), column(point(0, 1), point(0, 2))])


def test_text_stays_text_and_secrets_stay_out(hostile):
    markdown = as_markdown(hostile)
    rows = [line.replace("\\|", "") for line in markdown.splitlines() if line.startswith("|")]
    assert {row.count("|") for row in rows} == {5}
    for markup in ("<", "@all", "[x](", "*x*"):
        assert markup not in markdown
    line = next(line for line in csv.DictReader(io.StringIO(as_csv(hostile))) if "2+3" in line["metric"])
    assert [line[name][:2] for name in ("column", "model", "metric", "value")] == ["'=", "'@", "'-", "-1"]
    for text in (markdown, as_csv(hostile), as_page(hostile)):
        assert "hunter2" not in text
        assert "a" * 30 + " " not in text.replace(",", " ").replace("</span>", " ")


@pytest.mark.parametrize("width", [1200, 390])
def test_the_page_draws_its_charts_and_fits_the_screen(hostile, tmp_path, width):
    path = tmp_path / "table.html"
    path.write_text(as_page(hostile), encoding="utf-8")
    with opened(path, viewport={"width": width, "height": 800}) as page:
        page.wait_for_selector(".curve .errorbar")
        assert page.locator(".curve .scatterlayer .point").count() == 4
        assert page.locator("main img").count() == 0
        assert page.locator("thead th").first.text_content() == hostile.titles[0]
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(
    ("encoding", "bom", "newline", "written"),
    [
        ("utf-8", "", "\n", "1 ± 2"),
        ("utf-8", "\ufeff", "\r\n", "1 ± 2"),
        ("utf-16-le", "\ufeff", "\r\n", "1 ± 2"),
        ("windows-1252", "", "\n", "1 &#177; 2"),
    ],
)
def test_only_the_block_of_a_readme_changes(encoding, bom, newline, written):
    before = f"{bom}{START} {newline}"
    after = f"{END}\r\ncafé \x0c\n```md\n{START}\n```\nno line end"
    new = with_table(f"{before}old{newline}{after}".encode(encoding), "1 ± 2\n", "README.md")
    assert new == f"{before}{newline}{written}{newline}{newline}{after}".encode(encoding)
    assert with_table(new, "1 ± 2\n", "README.md") == new


@pytest.mark.parametrize(
    "lines", [[], [START], [END], [END, START], [START, END, START, END], ["```", START, END, "```"]]
)
def test_wrong_markers_are_refused_with_the_right_ones(lines):
    with pytest.raises(InputError, match=f"(?s)README.md: has .*\n{START}\n{END}$"):
        with_table("\n".join(lines).encode(), "table\n", "README.md")


@pytest.fixture
def lab(pytester):
    """The preset p has a baseline, q has only runs, and r has nothing."""
    pytester.makeini("[pytest]")
    presets = {"p.yaml": "model: m\naliases: [main]", "q.yaml": "model: m", "r.yaml": "model: m"}
    write_files(pytester.path / "suites" / "presets", presets)
    baseline = readable_json(Baseline.of([boot()] * 5))
    write_files(pytester.path, {str(baseline_path(pytester.path / "baselines", "box", "p")): baseline})
    store = Store(pytester.path / ".vllmbench")
    store.save(stored(boot(name="q"), id="1a"))
    store.save(stored(boot(), boot(name="q"), id="2a"))
    store.save(stored(boot(name="q"), boot(name="s"), id="3a", mode="measure"))
    store.save(stored(boot(name="q", invocation=Invocation("q", ["model=n"])), id="4a"))
    return store


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (["p", "q"], [("p", "baseline"), ("q", "2a")]),
        (["main", "p", "baselines/box/p.json"], [("p", "baseline")]),
        (["2"], [("p", "2a"), ("q", "2a")]),
        (["p", ".vllmbench/runs/2a"], [("p baseline", "baseline"), ("p run", "2a"), ("q", "2a")]),
        (["latest", "1a"], [("q (1)", "4a"), ("q (2)", "1a")]),
        (["s"], [("s", "3a")]),
    ],
)
def test_names_become_columns(lab, cli, names, columns):
    status, output = cli("table", *names, "--format=csv", "--metric=decode_tps")
    assert status == 0
    assert [(line["column"], line["source"]) for line in csv.DictReader(io.StringIO(output))] == columns


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pp"], "no preset or run is 'pp'; did you mean 'p'?"),
        ([""], "a NAME is empty"),
        (["r"], "run `vllmbench record r`"),
        (["tox.ini"], "tox.ini: is torn or damaged"),
        (["p", "--metric=decode"], "did you mean 'decode_tps'?"),
        (["p", "--readme=none.md"], "none.md: cannot be read"),
        (["p", "--readme=README.md", "--format=csv"], "leave out -o and --format"),
        (["p", "-o", "README.md"], "use --readme"),
    ],
)
def test_bad_input_gets_a_clear_error(lab, cli, pytester, words, message):
    readme = pytester.path / "README.md"
    readme.write_text(f"{START}\n{END}\n")
    status, output = cli("table", *words)
    assert (status, readme.read_text()) == (2, f"{START}\n{END}\n")
    assert message in output


@pytest.mark.parametrize(
    ("preset", "edit"),
    [("model: n", "model is now n"), ("model: m\nserver: {dtype: half}", "server.dtype is now half")],
)
def test_it_says_when_the_preset_is_no_longer_the_one_that_was_measured(lab, cli, pytester, preset, edit):
    assert "has changed" not in cli("table", "p")[1]
    write_files(pytester.path / "suites" / "presets", {"p.yaml": preset})
    assert f"The preset has changed since this was measured ({edit})." in cli("table", "p")[1]


def test_it_warns_if_a_baseline_is_shown_and_the_latest_run_failed(lab, cli):
    lab.add_to_history(stored(boot(verdict=Verdict.FAST_BUT_INVALID)))
    assert "whose latest run ended as fast-but-invalid" in cli("table", "p")[1]


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
def test_stored_files_of_each_format_make_a_table(pytester, cli, folder):
    shutil.copytree(DATA / folder / "project", pytester.path, dirs_exist_ok=True)
    names = [DATA / folder / "result.json", DATA / folder / "baseline.json", "p"]
    assert cli("table", *names, "-o", "table.csv")[0] == 0
    lines = list(csv.DictReader((pytester.path / "table.csv").open()))
    key = "test_speed.py::test_throughput[depth=0-c=2]"
    speeds = [float(line["value"]) for line in lines if (line["test"], line["metric"]) == (key, "decode_tps")]
    cases = json.loads(names[0].read_text())["presets"][0]["cases"]
    reported = next(case for case in cases if case["key"] == key)["measurements"][0]["metrics"]["decode_tps"]
    assert len(speeds) == 3
    assert speeds[0] == pytest.approx(typical(reported["rounds"]), rel=1e-4)
    assert not any("has changed" in line["notes"] for line in lines)


def test_a_recording_and_a_run_go_into_a_readme(project):
    project.preset("q", server=SPECULATION)
    project.record(boots=2)
    assert project.run(presets=["q"]).ret == 0
    (project.path / "real.md").write_text(f"# Lab\n{START}\n{END}\nBye\n")
    readme = project.path / "README.md"
    readme.symlink_to("real.md")
    printed = project.cli("table", "p", "q")
    assert "wrote README.md" in said(project.cli("table", "p", "q", "--readme=README.md"))
    assert "up to date" in said(project.cli("table", "p", "q", "--readme=README.md"))
    table = "\n".join(printed.outlines)
    assert (project.path / "real.md").read_text() == f"# Lab\n{START}\n\n{table}\n\n{END}\nBye\n"
    for words in ("baseline of 2 boots", "speculative-config.method", "draft acceptance", "1/1 (", " ± "):
        assert words in table
    assert "has changed" not in table
    assert "Not comparable" not in table


def test_the_luck_of_the_text_is_named_even_where_acceptance_is_not_shown():
    drafting = column(b.timed(decode_tps=100, acceptance_length=2))
    assert "depends on the text" in as_markdown(table_of([drafting], ["decode_tps"]))
    assert "depends on the text" not in as_markdown(table_of([column()]))
