from browser import opened
from msgspec.structs import force_setattr, replace

from pytest_vllmbench.records.results import OutputChange
from pytest_vllmbench.records.store import append_lines

HOSTILE = '</script><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7 * 7 }}<a href="x">'


def test_the_report_works_offline_in_the_dark_on_a_phone_and_text_stays_text(store, cli):
    run = store.load("latest")
    result = run.presets[0]
    measurement = next(m for m in result.measurements() if m.comparisons and not m.quality)
    force_setattr(measurement, "key", measurement.key + HOSTILE)
    measurement.output_changes.append(OutputChange(HOSTILE, "a b", f"a {HOSTILE}", ""))
    result.changes.append(HOSTILE)
    store.save(run)
    assert cli("report")[0] == 0
    with opened(
        store.folder / "report.html", color_scheme="dark", viewport={"width": 390, "height": 800}
    ) as page:
        assert page.locator("h1").first.inner_text().startswith("regression")
        assert page.locator("ins").first.inner_text().startswith(" </script><img")
        assert page.locator("main img, main a:not(nav a)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 26)"
        assert {"Speed", "History", "Experiments", "Repeat this run"} <= set(
            page.locator("h2").all_inner_texts()
        )


def test_a_sweep_of_ever_slower_points_is_no_slide(store, cli):
    entry = store.history([])[-1]
    arms = [
        replace(entry, verdict="measured", settings=str(k), metrics={"t": {"decode_tps": 100.0 - 3 * k}})
        for k in range(12)
    ]
    append_lines(store.history_path, arms)
    assert "slow slide" not in cli("history")[1]
    store.history_path.write_text(store.history_path.read_text().replace('"measured"', '"pass"'))
    assert "slow slide" in cli("history")[1]


def test_a_slow_slide_over_a_thousand_runs_is_drawn_and_pointed_out(store, cli):
    entry = store.history([])[-1]
    store.history_path.unlink()
    speeds = [100 - max(0, number - 960) / 3 + number % 3 / 2 for number in range(1000)]
    append_lines(
        store.history_path, [replace(entry, metrics={"t": {"decode_tps": speed}}) for speed in speeds]
    )
    assert "slow slide: smollm2-cpu t decode_tps slid by -1" in cli("history")[1]
    cli("report")
    with opened(store.folder / "report.html") as page:
        assert (
            page.evaluate("document.querySelector('[data-picker=histories] .chart').data[0].y.length") == 1000
        )
        assert "slid by" in page.locator("main").inner_text()
