"""A run in other tools' formats. Void numbers, and all of a run whose quality failed, are left out."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from datetime import datetime
from statistics import fmean, median, pstdev, quantiles, stdev
from typing import Any

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Gauge, delete_from_gateway, generate_latest, push_to_gateway

from .. import __version__
from ..errors import InputError
from ..records.catalog import definition
from ..records.results import OWN, Measurement, PresetResult, RunResult, Summary
from . import markdown


def _rows(run: RunResult) -> Iterator[tuple[PresetResult, Measurement, str, Summary]]:
    for result in run.presets:
        for measurement in result.trusted():
            for metric, summary in measurement.metrics.items():
                yield result, measurement, metric, summary


def _seconds(unit: str, summary: Summary) -> list[float]:
    """A rate as seconds for each token, so that pytest-benchmark's OPS reads as that rate."""
    if not summary.rounds or min(summary.rounds) <= 0 or unit not in ("ms", "s", "tok/s", "req/s"):
        return []
    return [
        1 / value if unit.endswith("/s") else value / (1000 if unit == "ms" else 1)
        for value in summary.rounds
    ]


def _statistics(data: list[float]) -> dict[str, Any]:
    mean, deviation = fmean(data), stdev(data) if len(data) > 1 else 0.0
    q1, _, q3 = quantiles(data, method="inclusive") if len(data) > 1 else data * 3
    inside = [value for value in data if q1 - 1.5 * (q3 - q1) <= value <= q3 + 1.5 * (q3 - q1)]
    far, beyond = sum(abs(value - mean) > deviation for value in data), len(data) - len(inside)
    return {
        "min": min(data), "max": max(data), "mean": mean, "stddev": deviation, "median": median(data),
        "q1": q1, "q3": q3, "iqr": q3 - q1, "ld15iqr": min(inside), "hd15iqr": max(inside),
        "iqr_outliers": beyond, "stddev_outliers": far, "outliers": f"{far};{beyond}",
        "rounds": len(data), "iterations": 1, "ops": 1 / mean, "total": sum(data), "data": data,
    }  # fmt: skip


def pytest_benchmark(run: RunResult) -> str:
    benchmarks = [
        {
            "group": metric,
            "name": f"{measurement.key.partition('::')[2]} {result.name} {metric}",
            "fullname": f"{measurement.key} {result.name} {metric}",
            "params": {"preset": result.name, "metric": metric},
            "param": result.name,
            "extra_info": {"value": summary.value, "unit": measurement.unit(metric)},
            "options": {},
            "stats": _statistics(data),
        }
        for result, measurement, metric, summary in _rows(run)
        if (data := _seconds(measurement.unit(metric), summary))
    ]
    machine = {"node": run.presets[0].machine.name, **run.presets[0].machine.facts}
    document = {
        "machine_info": machine,
        "commit_info": {},
        "benchmarks": benchmarks,
        "datetime": run.time,
        "version": __version__,
    }
    return json.dumps(document, indent=2) + "\n"


def _registry(run: RunResult) -> CollectorRegistry:
    registry, gauges = CollectorRegistry(), {}
    passed = Gauge("vllmbench_passed", "1 unless the run failed", ["preset", "machine"], registry=registry)
    when = Gauge(
        "vllmbench_run_time_seconds", "When it ran, since 1970", ["preset", "machine"], registry=registry
    )
    for result in run.presets:
        passed.labels(result.name, result.machine.name).set(not result.verdict.fails)
        when.labels(result.name, result.machine.name).set(datetime.fromisoformat(run.time).timestamp())
    for result, measurement, metric, summary in _rows(run):
        name, _, part = ("own", "", metric) if measurement.kind == OWN else metric.partition(".")
        if (
            text := "A number that a test recorded"
            if name == "own"
            else getattr(definition(name), "formula", "")
        ):
            if name not in gauges:
                gauges[name] = Gauge(
                    f"vllmbench_{name}",
                    text,
                    ["preset", "machine", "test", "part"],
                    registry=registry,
                )
            gauges[name].labels(result.name, result.machine.name, measurement.key, part).set(summary.value)
    return registry


def prometheus(run: RunResult) -> str:
    return generate_latest(_registry(run)).decode()


def push(run: RunResult, gateway: str) -> None:
    """Pushes a group for each preset and machine, so that one job's push does not replace another's."""
    for result in run.presets:
        registry = _registry(replace(run, presets=[result]))
        by_machine = {"preset": result.name, "machine": result.machine.name}
        # An attached server's machine is known only while it lives.
        by_address = {"preset": result.name, "instance": result.attached_to}
        try:
            push_to_gateway(gateway, "vllmbench", registry, by_address if result.attached_to else by_machine)
            if result.attached_to:  # an earlier release pushed this group, which would never change again
                delete_from_gateway(gateway, "vllmbench", by_machine)
        except (OSError, ValueError) as error:
            raise InputError(f"{gateway}: the push failed: {error}; check the address") from None


def inert(value: object) -> object:
    """Quotes text that starts like a formula, which a spreadsheet would run."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value


def as_csv(run: RunResult) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(
        [
            "run",
            "time",
            "preset",
            "machine",
            "test",
            "metric",
            "value",
            "unit",
            "sd",
            "p50",
            "p95",
            "p99",
            "baseline",
            "change",
            "verdict",
        ]
    )
    for result, measurement, metric, s in _rows(run):
        found = measurement.comparisons.get(metric)
        compared = [found.baseline, found.change, found.verdict] if found else [None] * 3
        where = [run.id, run.time, result.name, result.machine.name, measurement.key]
        writer.writerow(
            map(
                inert,
                [*where, metric, s.value, measurement.unit(metric), s.sd, s.p50, s.p95, s.p99, *compared],
            )
        )
    return output.getvalue()


def benchy_table(run: RunResult) -> str:
    rows = [
        [
            "model",
            "test",
            "t/s (total)",
            "t/s (req)",
            "peak t/s",
            "peak t/s (req)",
            "ttfr (ms)",
            "est_ppt (ms)",
            "e2e_ttft (ms)",
        ]
    ]
    for result in run.presets:
        for measurement in (
            m for m in result.trusted() if "pp_tps" in m.metrics and "prompt_tokens" in m.params
        ):
            rows += _benchy_rows(result.identity.get("model", result.name), measurement)
    # Programs read this table too, so it goes without the invisible spaces that defuse a mention.
    return markdown.table(rows).replace("\u200b", "") + "\n"


def _benchy_rows(model: str, measurement: Measurement) -> list[list[str]]:
    def cells(*metrics: str) -> list[str]:
        found = [measurement.metrics.get(metric) for metric in metrics]
        return [f"{fmean(s.rounds):.2f} ± {pstdev(s.rounds):.2f}" if s and s.rounds else "" for s in found]

    params = measurement.params
    where = (f" @ d{params['depth']}" if params.get("depth") else "") + f" (c{params['concurrency']})"
    context = [
        [model, f"ctx_{phase}{where}", *cells(f"ctx_{phase}_tps", *[""] * 6)]
        for phase in ("pp", "tg")
        if params.get("cached")
    ]
    return [
        *context,
        [
            model,
            f"pp{params['prompt_tokens']}{where}",
            *cells("pp_tps", "pp_req_tps", "", "", "ttfr_ms", "est_ppt_ms", "ttft_ms"),
        ],
        [
            model,
            f"tg{params['output_tokens']}{where}",
            *cells("tg_tps", "tg_req_tps", "peak_tps", "peak_req_tps", "", "", ""),
        ],
    ]


def action_benchmark(run: RunResult, smaller: bool) -> str:
    """github-action-benchmark takes one direction for each file."""
    entries = [
        {
            "name": f"{result.name} {measurement.key} {metric}",
            "unit": measurement.unit(metric) or "ratio",
            "value": summary.value,
        }
        | ({"range": f"± {stdev(summary.rounds):.4g}"} if len(summary.rounds) > 1 else {})
        for result, measurement, metric, summary in _rows(run)
        if (measurement.kind == OWN or bool(getattr(definition(metric), "better", "")))
        and measurement.lower_is_better(metric) == smaller
    ]
    return json.dumps(entries, indent=2) + "\n"


EXPORTS: dict[str, Callable[[RunResult], str]] = {
    "pytest-benchmark": pytest_benchmark,
    "prometheus": prometheus,
    "csv": as_csv,
    "llama-benchy": benchy_table,
    "action-bigger": lambda run: action_benchmark(run, smaller=False),
    "action-smaller": lambda run: action_benchmark(run, smaller=True),
    "markdown": lambda run: markdown.summary(run, 1 << 30),
}
