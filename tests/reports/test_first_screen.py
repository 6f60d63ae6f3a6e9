"""What the report shows at once, in Chromium on a phone."""

import pytest
from browser import opened
from builders import case, gated, rounds, run, texts, timed
from support import SUITE

from pytest_vllmbench.gate.advice import Recording
from pytest_vllmbench.records.results import FORMAT, RunResult
from pytest_vllmbench.records.store import Store
from pytest_vllmbench.records.verdicts import Cause
from pytest_vllmbench.reports import html

# What a small phone's browser leaves of its screen.
PHONE = {"viewport": {"width": 375, "height": 635}, "has_touch": True, "is_mobile": True}
RUN_ID = "20260101-120000-abcde"


def speeds(loss):
    return [
        timed(
            f"t::test_throughput[depth={1024 * at}-c=16]",
            decode_tps=rounds(100 - loss * (1 + at / 25)),
            output_tps=rounds(1000 - 10 * loss),
            ttft_ms=rounds(50 + loss),
        )
        for at in range(25)
    ]


@pytest.fixture
def page_of(tmp_path, monkeypatch):
    def write(result):
        monkeypatch.chdir(tmp_path)
        whole = RunResult(FORMAT, RUN_ID, "2026-01-01T12:00:00+00:00", "gate", "pytest", [result])
        (tmp_path / "report.html").write_text(html.render(whole, Store(tmp_path / ".vllmbench"), [], []))
        return tmp_path / "report.html"

    return write


def test_25_regressions_show_the_count_the_worst_the_cause_and_the_command(page_of):
    now = run(*speeds(25), identity={"server.max-num-batched-tokens": "8", "boot.kv_tokens": "230000"})
    before = run(*speeds(0), identity={"server.max-num-batched-tokens": "512", "boot.kv_tokens": "200000"})
    commands = Recording("", "", accept=f"vllmbench accept {RUN_ID}")
    with opened(page_of(gated(now, *[before] * 5, commands=commands)), **PHONE) as page:
        for words in (
            "regression",
            "25 of 25 tests got worse than the baseline, so the run fails.",
            "throughput[depth=24576-c=16]",
            "22 more",
            "server.max-num-batched-tokens: 512 -> 8",
            f"vllmbench why .vllmbench/runs/{RUN_ID}",
        ):
            box = page.locator("header").get_by_text(words).first.bounding_box()
            assert box["y"] + box["height"] <= 635, words
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.get_by_text("22 more").click()
        assert page.locator("header").inner_text().count("throughput[") == 25


def test_a_run_with_wrong_answers_shows_no_speed_as_a_good_one(page_of):
    wrong = case(key="t::test_needle", outcome="failed", cause=Cause.QUALITY, message="missed")
    classes = timed("t::test_realistic", decode_tps=777.0, **{"decode_tps.code": 777.0, "ttft_ms.code": 9.0})
    with opened(page_of(gated(run(wrong, classes), run(classes))), **PHONE) as page:
        assert "no speed counts" in page.locator("header").inner_text()
        rows = page.locator("tr", has_text="777").all_text_contents()
        assert rows
        assert all(row.endswith("discarded") for row in rows)
        assert page.locator(".js-plotly-plot").count() == 0


def test_each_changed_answer_is_shown_whole_before_and_after(page_of):
    old = [f"the sea {at} is full of salt" for at in range(4)]
    new = [f"the sea {at} is mostly water" for at in range(4)]
    with opened(page_of(gated(run(texts(*new)), run(texts(*old)))), **PHONE) as page:
        assert "the output changed for 4 of 4 prompt(s)" in page.locator("header").inner_text()
        assert page.locator("pre[data-label=was]").all_inner_texts() == old
        assert page.locator("pre[data-label=now]").all_inner_texts() == new
        assert page.locator("del").first.inner_text() == " full of salt"
        assert "(id " not in page.locator("main").inner_text()


def test_a_failed_boot_shows_the_setting_that_changed_and_the_log(project):
    project.record()
    project.run(boot="crash")
    project.cli("report")
    with opened(project.store.folder / "report.html", **PHONE) as page:
        assert "env.SCRIPT_BOOT: unset -> crash" in page.locator("header").inner_text()
        log = next((project.store.folder / "runs").glob(f"{project.store.load('latest').id}/p/server.log"))
        assert page.locator("h2:text('The end of the log') + pre").text_content() == log.read_text()


def test_after_back_a_picker_names_the_test_whose_data_it_shows(project):
    project.suite(SUITE + "def test_other(vllm_bench): vllm_bench.throughput(prompts=['Sing a song.'])")
    project.run("-k", "speed or other")
    project.cli("report")
    with opened(project.store.folder / "report.html") as page:
        requests = page.locator("[data-picker=timelines]")
        requests.locator("select").first.select_option("other")
        page.goto("about:blank")
        page.go_back()
        page.wait_for_timeout(300)  # the browser restores a form after the page has loaded
        prompt = {"speed": "Tell a story.", "other": "Sing a song."}[
            requests.locator("select").first.input_value()
        ]
        assert prompt in requests.locator("pre").inner_text()
