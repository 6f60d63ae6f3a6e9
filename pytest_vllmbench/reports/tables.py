"""The rows that every report shares, as plain text cells."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..gate.validity import variation
from ..records.catalog import HEADLINE, definition
from ..records.results import Case, Measurement, PresetResult

_BRIEF = (
    *HEADLINE,
    "prefill_tps",
    "acceptance_rate",
    "cache_hit_rate",
    "max_rate_rps",
    "speed_retention",
    "rss_growth_mib",
    "vram_growth_mib",
    "tokens_per_joule",
    "bandwidth_share",
    "boot_s",
    "kv_tokens",
)


class Row(NamedTuple):
    test: str
    metric: str
    value: str
    spread: str
    baseline: str
    change: str
    sees: str
    verdict: str


def number(value: float) -> str:
    return (
        f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:.4g}" if abs(value) >= 100 else f"{value:.3g}"
    )


def short(key: str) -> str:
    return key.partition("::")[2].removeprefix("test_") or key


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def _verdict(case: Case, measurement: Measurement, metric: str) -> str:
    found = measurement.comparisons.get(metric)
    if f"{metric} is " in case.message and case.outcome == "failed":
        return "missed"
    if found and found.verdict != "reported":
        return found.verdict
    if not measurement.quality:
        return "no baseline" if measurement.uncompared and metric in HEADLINE else ""
    if measurement.output_changes:
        return f"{len(measurement.output_changes)} of {measurement.compared_cases} changed"
    if measurement.outputs and case.outcome != "failed":
        return (
            f"pass, {measurement.compared_cases} of {len(measurement.outputs)} gated"
            if measurement.compared_cases
            else "not gated"
        )
    return "failed" if case.outcome == "failed" else "pass"


def metric_rows(result: PresetResult, everything: bool) -> Iterator[Row]:
    wrong_answers = result.failure("quality")
    for case in result.cases:
        for measurement in case.measurements:
            void = measurement.void or (wrong_answers and not measurement.quality)
            for metric, summary in measurement.metrics.items():
                found = None if void else measurement.comparisons.get(metric)
                verdict = "void" if void else _verdict(case, measurement, metric)
                if everything or metric in _BRIEF or verdict not in ("", "void"):
                    unit, spread = getattr(definition(metric), "unit", ""), variation(summary.rounds)
                    yield Row(
                        short(measurement.key),
                        metric,
                        f"{number(summary.value)} {unit}".strip(),
                        "" if spread is None else f"±{spread:.1%}",
                        number(found.baseline) if found else "",
                        f"{round(found.change, 3) or 0:+.1%}" if found else "",
                        f"{found.detectable:.0%}" if found and found.verdict != "reported" else "",
                        verdict,
                    )


def grouped(rows: Iterable[Row]) -> list[Row]:
    """A test's name is shown once, on its first row."""
    return [
        row._replace(test="") if at else row
        for _, own in groupby(rows, lambda row: row.test)
        for at, row in enumerate(own)
    ]


def needle_grid(result: PresetResult) -> list[list[str]]:
    """Lengths down and depths across, or nothing."""
    rows: dict[str, dict[str, str]] = {}
    for measurement in (m for m in result.measurements() if m.kind == "needle"):
        load = " under load" if measurement.params.get("load") else ""
        for cell, status in measurement.cells.items():
            length, _, depth = cell.partition(" at ")
            rows.setdefault(length + load, {})[depth] = "found" if status == "ok" else status
    depths = sorted({depth for row in rows.values() for depth in row}, key=lambda depth: float(depth[:-1]))
    body = [[length, *(row.get(depth, "") for depth in depths)] for length, row in rows.items()]
    return [["needle", *depths], *body] if body else []


def class_table(measurement: Measurement) -> list[list[str]]:
    """Speed and acceptance for each class of prompt, or nothing."""
    metrics = measurement.metrics
    classes = [name.partition(".")[2] for name in metrics if name.startswith("ttft_ms.")]
    columns = [
        name for name in ("decode_tps", "ttft_ms", "acceptance_rate", "acceptance_length") if name in metrics
    ]
    body = [
        [own, *(number(metrics[f"{c}.{own}"].value) if f"{c}.{own}" in metrics else "" for c in columns)]
        for own in classes
    ]
    return [[short(measurement.key), *columns], *body] if body and not measurement.void else []


def positions(measurement: Measurement) -> list[float]:
    found = {
        int(n.partition(".")[2]): s.value
        for n, s in measurement.metrics.items()
        if n.startswith("acceptance_at.")
    }
    return [found[position] for position in sorted(found)]


def remarks(result: PresetResult) -> list[str]:
    """Findings and notes on comparisons, each with its test."""
    lines = []
    for measurement in result.measurements():
        test = short(measurement.key)
        lines += [f"{f.level}: {test}: {f.code}: {f.message}" for f in measurement.findings]
        lines += [
            f"mark: {test}: {name}: {c.note}"
            for name, c in measurement.comparisons.items()
            if c.note and c.verdict != "reported"
        ]
        if unstable := [output for output in measurement.outputs.values() if output.unstable]:
            lines.append(
                f"mark: {test}: {len(unstable)} of {len(measurement.outputs)} prompts are not stable within this boot"
            )
    return lines
