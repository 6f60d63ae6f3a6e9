"""The data behind each chart of the report. report.js draws them with Plotly."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ..records.results import PresetResult
from ..records.verdicts import Verdict
from . import tables
from .history import Series

Chart = dict[str, Any]
MOST_REQUESTS = 200  # of one test's last round, on the timeline
SHOWN_TEXT = 2000


def _lines(
    title: str, x: str, y: str, series: dict[str, list[tuple[Any, float]]], kind: str = "lines"
) -> list[Chart]:
    traces = [
        {"name": name, "x": [p[0] for p in sorted(points)], "y": [p[1] for p in sorted(points)]}
        for name, points in series.items()
    ]
    return [{"kind": kind, "title": title, "x": x, "y": y, "traces": traces}] if traces else []


def changes(result: PresetResult) -> list[Chart]:
    rows = [
        {
            "name": f"{tables.short(m.key)} {metric}",
            "verdict": c.verdict,
            "change": c.change,
            "low": c.low,
            "high": c.high,
        }
        for m in result.trusted()
        for metric, c in m.comparisons.items()
        if c.verdict is not Verdict.REPORTED
    ]
    rows.sort(key=lambda row: ("regression", "inconclusive", "pass").index(str(row["verdict"])))
    return (
        [{"kind": "changes", "title": "Change against the baseline, with 95% intervals", "rows": rows}]
        if rows
        else []
    )


def speed(result: PresetResult) -> list[Chart]:
    by_depth, by_load, trade, accepted = (defaultdict[str, list[tuple[Any, float]]](list) for _ in range(4))
    for measurement in result.trusted():
        params, values = (
            measurement.params,
            {name: summary.value for name, summary in measurement.metrics.items()},
        )
        cached = ", cached" if params.get("cached") else ""
        if "depth" in params and "decode_tps" in values:
            by_depth[f"concurrency {params['concurrency']}{cached}"].append(
                (params["depth"], values["decode_tps"])
            )
            by_load[f"depth {params['depth']}{cached}"].append((params["concurrency"], values["output_tps"]))
        if "output_tps" in values and "ttft_ms" in values:
            trade[f"depth {params['depth']}{cached}" if "depth" in params else measurement.kind].append(
                (values["output_tps"], values["ttft_ms"])
            )
        if not measurement.synthetic and (rates := tables.positions(measurement)):
            accepted[tables.short(measurement.key)] = list(enumerate(rates))
    return [
        *_lines("Decode speed over context depth", "depth (tokens)", "tok/s for one stream", by_depth),
        *_lines("Throughput over concurrency", "concurrent requests", "tok/s in all", by_load),
        *_lines("Latency against throughput", "tok/s in all", "time to first token (ms)", trade),
        *_lines(
            "Acceptance by draft position", "draft position", "share of drafts accepted", accepted, "bars"
        ),
    ]


def resources(result: PresetResult) -> list[Chart]:
    def by_phase(**names: str) -> dict[str, list[tuple[Any, float]]]:
        phases = [
            (phase, figures) for phase, figures in result.telemetry.items() if not phase.startswith("warm-up")
        ]
        return {
            label: points
            for name, label in names.items()
            if (
                points := [
                    (f"{at + 1:02} {tables.short(phase)}", f[name])
                    for at, (phase, f) in enumerate(phases)
                    if name in f
                ]
            )
        }

    power = by_phase(power_w="mean", peak_power_w="peak")
    memory = by_phase(vram_peak_mib="VRAM above idle", rss_peak_mib="server RSS", ram_peak_mib="host RAM")
    return [
        *_lines("GPU power by phase", "", "W", power, "phases"),
        *_lines("Peak memory by phase", "", "MiB", memory, "phases"),
    ]


def timelines(lines: Iterable[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """For each test, the requests of its last round, in seconds from the first."""
    found: dict[str, list[dict[str, Any]]] = {}
    phases: dict[str, tuple[str, float]] = {}
    key = ""
    for line in lines:
        if "key" in line:
            key = tables.short(line["key"])
            if key not in phases or phases[key][0] != line["phase"]:
                phases[key], found[key] = (line["phase"], line["started"]), []
        elif len(found[key]) < MOST_REQUESTS:
            reply, start = line["reply"], phases[key][1]
            times = {
                name: round(reply.get(name, reply["ended"]) - start, 4)
                for name in ("sent", "first_token", "ended")
            }
            text = reply.get("error") or reply.get("reasoning", "") + reply.get("text", "")
            counts = {name: reply.get(name) for name in ("prompt_tokens", "output_tokens", "finish_reason")}
            found[key].append(times | counts | {"text": text[:SHOWN_TEXT], "prompt": line.get("prompt", "")})
    return found


def histories(series: Sequence[Series]) -> dict[str, Chart]:
    return {
        f"{tables.short(one.key)} {one.metric}": {
            "x": one.times,
            "y": [float(f"{value:.5g}") for value in one.values],
            "metric": one.metric,
            "changes": {at: changed[:4] for at, changed in one.changes.items()},
        }
        for one in sorted(series, key=lambda one: (one.metric != "decode_tps", -len(one.values)))
    }
