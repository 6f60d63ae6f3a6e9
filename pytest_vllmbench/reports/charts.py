"""The data behind each chart of the report. report.js draws them with Plotly."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..records.results import PresetResult
from ..records.verdicts import Verdict
from . import tables
from .history import Series

Chart = dict[str, Any]
MOST_CHANGES = 8


def _axis(name: str, lower_is_better: bool = False) -> str:
    return f"{name} ({'lower' if lower_is_better else 'higher'} is better)"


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
            "worse": "right" if m.lower_is_better(metric) else "left",
            "verdict": c.verdict,
            "change": c.change,
            "low": c.low,
            "high": c.high,
        }
        for m in result.trusted()
        for metric, c in m.comparisons.items()
        if c.verdict is not Verdict.REPORTED and c.baseline
    ]
    rows.sort(key=lambda row: ("regression", "inconclusive", "pass").index(str(row["verdict"])))
    return (
        [{"kind": "changes", "title": "Each gated number, with its 95% interval", "rows": rows}]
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
        *_lines("Decode speed over context depth", "depth (tokens)", _axis("tok/s for a stream"), by_depth),
        *_lines("Throughput over concurrency", "concurrent requests", _axis("tok/s in all"), by_load),
        *_lines("Latency against throughput", _axis("tok/s in all"), _axis("first token, ms", True), trade),
        *_lines("Acceptance by draft position", "draft position", _axis("share accepted"), accepted, "bars"),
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


def histories(series: Sequence[Series], run: str) -> dict[str, Chart]:
    return {
        f"{tables.short(one.key)} {one.metric}": {
            "x": one.times,
            "y": [float(f"{value:.5g}") for value in one.values],
            "metric": one.metric,
            "axis": _axis(one.metric, one.lower_is_better),
            "changes": {at: changed[:MOST_CHANGES] for at, changed in one.changes.items()},
            "own": one.runs.index(run) if run in one.runs else None,
        }
        for one in sorted(series, key=lambda one: (one.metric != "decode_tps", -len(one.values)))
    }


def by_arm(
    title: str, x: str, metric: str, lower_is_better: bool, arms: dict[str, list[tuple[Any, float]]]
) -> list[Chart]:
    return _lines(title, x, _axis(metric, lower_is_better), arms, "points")


def by_point(metric: str, lower_is_better: bool, values: list[tuple[Any, float]]) -> list[Chart]:
    return _lines(
        "Each point", "", _axis(metric, lower_is_better), {metric: values} if values else {}, "phases"
    )
