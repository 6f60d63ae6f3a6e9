"""Everyday jobs with the report, in Chromium."""

import gzip
import json
import re

import pytest
from browser import opened
from support import SPECULATION, said

from pytest_vllmbench.records.raw import Batch, Prompt, Reply, Request
from pytest_vllmbench.records.store import pack_batch
from pytest_vllmbench.reports.timelines import MOST_REQUESTS, timelines

SUITE = """
import pytest

def test_tools(vllm_bench):
    vllm_bench.tool_calls()

def test_drift(vllm_bench):
    vllm_bench.drift()

@pytest.mark.parametrize("streams", [1, 2, 3])
def test_speed(vllm_bench, streams):
    vllm_bench.throughput(prompts=["Begin here. " + "Tell a story. " * 40], concurrency=streams)
"""
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
DESK = {"viewport": {"width": 1280, "height": 800}}
LONGEST = "t => Math.max(...[...t.querySelectorAll('td')].map(c => c.getBoundingClientRect().right))"


def report(project):
    assert project.cli("report").ret == 0
    return project.store.folder / "report.html"


def swipe_up(page, chart):
    chart.scroll_into_view_if_needed()
    box, before = chart.bounding_box(), page.evaluate("scrollY")
    x, y, touch = (
        box["x"] + box["width"] * 0.7,
        box["y"] + box["height"] / 2,
        page.context.new_cdp_session(page),
    )
    for kind, step in [("touchStart", 0), *(("touchMove", step) for step in range(1, 8))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 15 * step}]})
        page.wait_for_timeout(20)
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    return page.evaluate("scrollY") - before


def test_a_regression_at_a_desk_by_keyboard_and_on_a_phone_in_light_and_dark(project):
    project.suite(SUITE)
    project.preset(server=SPECULATION)
    project.record()
    assert project.run().ret == 0
    assert project.run(tpot=0.003, slow_every=11).ret == 1
    path = report(project)
    with opened(path, permissions=["clipboard-read", "clipboard-write"], **DESK) as page:
        head = page.locator("header")
        assert all(f"speed[{streams}]" in head.locator(".worse").inner_text() for streams in (1, 2, 3))
        assert "%" in head.locator(".worse li").first.inner_text()
        assert "Skipped: tools: the server makes no tool call" in head.locator("details").text_content()
        assert head.locator(".worse li").first.bounding_box()["y"] < 300
        assert "← worse" in page.locator("[data-charts=changes]").text_content()
        assert {"Steps and acceptance", "Price"} <= set(page.locator("nav a").all_inner_texts())

        history = page.locator("[data-picker=histories]")
        assert "(this run): from" in history.inner_text()
        assert "env.SCRIPT_TPOT: unset -> 0.003" in history.inner_text()
        assert history.locator(".chart").evaluate("c => c.data.at(-1).name") == "this run"

        requests = page.locator("[data-picker=timelines]")
        assert requests.locator("select").first.input_value().startswith("speed[")
        names = requests.locator(".request option").all_inner_texts()
        assert all(any(f"round {number}, " in name for name in names) for number in (1, 2, 3))
        assert requests.locator(".request option:checked").inner_text().endswith(" ms, the slowest")
        assert "> Begin here. Tell" in requests.locator("pre").inner_text()

        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()").startswith("vllmbench why .vllmbench/runs/2")
        page.locator("nav a", has_text="Requests").focus()
        for key in ("Enter", "Tab", "ArrowUp", "Tab", "Home"):
            page.keyboard.press(key)
        chosen = [found.input_value() for found in requests.locator("select").all()]
        assert (chosen[1], page.evaluate("scrollY") > 500) == ("1", True)
        page.emulate_media(color_scheme="dark")
        page.wait_for_function("() => document.querySelector('.chart').layout.font.color == '#e6ebf0'")
        assert [found.input_value() for found in requests.locator("select").all()] == chosen
    for scheme in ("light", "dark"):
        with opened(path, color_scheme=scheme, **PHONE) as page:
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            assert max(table.evaluate(LONGEST) for table in page.locator("table").all()) <= 390
            assert swipe_up(page, page.locator("[data-picker=timelines] .chart")) > 50


def test_a_wrong_answer_shows_each_path_and_the_bad_tokens(project):
    project.suite("def test_audit(vllm_bench):\n    vllm_bench.audit(['alone', 'short'])")
    assert project.run(state_fault="always").ret == 1
    with opened(report(project), **DESK) as page:
        assert (
            "audit: wrong for a lone request: decode and prefill disagree"
            in page.locator("header").inner_text()
        )
        assert page.locator("tr", has_text="alone").first.locator("td").last.inner_text() == "wrong"
        text = page.locator("pre:has(mark)").first
        assert text.locator("mark").count() > 1
        assert len(text.inner_text().split()) > 30


@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("ab p --set SCRIPT_TPOT=0.001", "| speed "),
        ("sweep p --vary SCRIPT_TPOT=0.001,0.003", "| env.SCRIPT_TPOT=0.001 "),
    ],
    ids=["ab", "sweep"],
)
def test_an_experiment_ends_with_a_table_and_has_a_report_of_its_own(project, command, row):
    result = project.cli(*command.split(), "--max-boots=4", "--", "-k", "speed")
    (line,) = (line for line in result.outlines[-6:] if line.startswith(row))
    assert 95 < float(line.partition("+")[2].partition("%")[0]) < 105, said(result)
    (folder,) = (project.store.folder / "experiments").iterdir()
    assert project.cli("report", folder.name).ret == 0
    with opened(project.store.folder / "report.html", **PHONE) as page:
        assert page.locator("h1").inner_text().startswith("win")
        assert page.locator(".js-plotly-plot").last.evaluate("c => c.data.map(t => t.x.length)") == [2, 2]
        for_an_issue, repeat = page.locator(".copyable pre").all_inner_texts()
        assert line.replace(" ", "") in for_an_issue.replace(" ", "")
        assert repeat == f"vllmbench {command} --max-boots=4 -- -k speed"
        circumstances = page.locator("main > p").first.inner_text()
        assert re.search(r"\d{4}-\d\d-\d\d .* UTC · on box · 1 test \(.*-k speed\)", circumstances)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_of_too_many_requests_the_slowest_are_kept_whatever_their_round():
    lines = []
    for number in range(3 * MOST_REQUESTS):
        reply = {"sent": number, "ended": number + (9 if number == 4 else 1)}
        lines += [{"key": "t::a", "phase": f"round {number}", "started": number}, {"reply": reply}]
    found = timelines(lines)["a"]
    assert (found["count"], found["slowest"], len(found["requests"])) == (3 * MOST_REQUESTS, 5, MOST_REQUESTS)
    assert found["requests"][0]["phase"] == "round 4"


def test_a_long_prompt_keeps_its_start_and_its_end():
    batch = Batch([Request("chat", {}, Prompt.of(f"Start {'x' * 5000} end?"))], [Reply(0.0, 1.0)], 0.0, 1)
    prompt = json.loads(gzip.decompress(pack_batch(batch, "t", "")).splitlines()[1])["prompt"]
    assert (prompt[:7], prompt[-6:], "4,211 characters are left out" in prompt) == ("Start x", "x end?", True)
