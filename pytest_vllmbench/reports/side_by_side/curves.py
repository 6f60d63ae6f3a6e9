"""The data of the page's charts: a line for each column, over concurrency or over context depth."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...gate.baseline import Entry
from ..charts import Chart
from . import headlines
from .columns import Column
from .figures import figure_of

Point = tuple[int, float, float, float, str]  # x, the value, the ends of its interval, and its test


class Curve(NamedTuple):
    """One kind of chart."""

    title: str
    metric: str
    axis: str  # a key of the workload
    axis_label: str


_CURVES = (
    Curve("Throughput over concurrency", "output_tps", "concurrency", "concurrent requests"),
    Curve("Input throughput over concurrency", "input_tps", "concurrency", "concurrent requests"),
    Curve("Decode speed over context depth", "decode_tps", "depth", "context depth (tokens)"),
    Curve("First token over context depth", "ttft_ms", "depth", "context depth (tokens)"),
)
_OF_THE_MODEL = ("prompts", "tokenizer", "base_model")  # the note on the model covers these
_SHOWN = ("concurrency", "depth", "prompt_tokens", "output_tokens")


def _family(key: str, entry: Entry, curve: Curve) -> tuple[str, str]:
    """Gives what the points of one chart share: its caption, and the rest of their workload."""
    rest = {name: value for name, value in entry.workload.items() if name not in (curve.axis, *_OF_THE_MODEL)}
    test = headlines.label_of_test(key).partition(",")[0]
    sizes = [f"{name.replace('_', ' ')} {rest[name]}" for name in _SHOWN if name in rest]
    test = re.sub(r"[0-9]+", "N", test)
    return ", ".join([test, *sizes]), repr([re.sub(r"[0-9]+", "", key), sorted(rest.items())])


def _points(columns: Sequence[Column], curve: Curve) -> dict[tuple[str, str], dict[int, list[Point]]]:
    """Gives the points of each chart, by the place of their column."""
    charts: dict[tuple[str, str], dict[int, list[Point]]] = {}
    for at, column in enumerate(columns):
        in_order = sorted(
            column.measured.items(), key=lambda one: headlines.place_of_test(one[0], one[1].entry)
        )
        for key, measured in in_order:
            x = measured.entry.workload.get(curve.axis)
            figure = figure_of(measured.entry, curve.metric)
            if figure and isinstance(x, int) and not measured.discarded:
                low, high = figure.interval or (figure.value, figure.value)
                lines = charts.setdefault(_family(key, measured.entry, curve), {})
                lines.setdefault(at, []).append((x, figure.value, low, high, key))
    return charts


def curves(columns: Sequence[Column], name_of: Callable[[int, set[str]], str]) -> list[Chart]:
    """Gives the charts. `name_of` names a line by the place of its column and by its tests."""
    charts = []
    for curve in _CURVES:
        for (caption, _), lines in _points(columns, curve).items():
            steps = sorted({point[0] for points in lines.values() for point in points})
            if len(steps) < 2:
                continue
            traces: list[dict[str, Any]] = []
            for at, points in lines.items():
                name = name_of(at, {point[-1] for point in points})
                traces.append({"name": name, "column": at, "points": sorted(points)})
            better = "lower" if curve.metric == "ttft_ms" else "higher"
            unit = "ms" if curve.metric == "ttft_ms" else "tok/s"
            charts.append(
                {
                    "title": curve.title,
                    "caption": caption,
                    "x": curve.axis_label,
                    "y": f"{unit} ({better} is better)",
                    "steps": steps,
                    "traces": traces,
                }
            )
    return charts
