"""The rows that every report shares, as plain text cells."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from ..gate.baseline import Baseline
from ..gate.comparison import Pairing
from ..gate.metrics import gated_in
from ..gate.reference import Reference
from ..gate.validity import variation
from ..presets.schema import Preset
from ..records.catalog import HEADLINE
from ..records.results import OWN, Comparison, Measurement, PresetResult, Ruling
from ..records.verdicts import Check, Grade, Status, Verdict

CATCHES = "a loss of this size fails 95 runs in 100, and a smaller one may pass"
DISCARDED = "discarded"
MANY_TIMES = 10
_WORDS = {Status.HELD: "pass", Status.UNSURE: "inconclusive", Status.UNCHECKED: "unchecked"}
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
    """One metric of one test."""

    test: str
    metric: str
    value: str
    spread: str
    baseline: str
    change: str
    catches: str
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


def figure(measurement: Measurement, metric: str, value: float) -> str:
    return f"{number(value)} {measurement.unit(metric)}".strip()


def percent(change: float) -> str:
    return f"{round(change, 3) or 0:+.1%}"


def change_in_words(found: Comparison) -> str:
    """Gives a change in percent, unless it is from 0 or next to it, where a percentage means nothing."""
    if found.change and not found.baseline:
        return "from 0"
    return f"{1 + found.change:.2g} times" if found.change >= MANY_TIMES else percent(found.change)


def _verdict(measurement: Measurement, metric: str, rulings: Sequence[Ruling]) -> str:
    """From the worst ruling on this metric, or else on its measurement or test."""
    own = [ruling for ruling in rulings if ruling.metric == metric]
    whole = [r for r in rulings if not r.metric and (measurement.quality or r.check is Check.BASELINE)]
    worst = max([*own, *whole], key=lambda r: (list(Status).index(r.status), r.compared), default=None)
    if worst is None or (
        worst.check is Check.BASELINE and not (own or measurement.quality or is_headline(measurement, metric))
    ):
        return ""
    if not own and worst.status is Status.HELD and any(r.status is Status.BROKEN for r in rulings):
        return ""  # it is no pass, and what failed has a row of its own
    if worst.check is Check.GUARD:
        return "guards nothing"
    if worst.changes:
        return f"{len(worst.changes)} of {worst.compared} changed"
    if worst.status is Status.HELD and measurement.outputs:
        return (
            f"pass, {worst.compared} of {len(measurement.outputs)} gated" if worst.compared else "not gated"
        )
    if worst.status is Status.BROKEN and worst.check is not Check.BASELINE:
        return "missed" if worst.check is Check.THRESHOLD else "regression" if worst.compared else "failed"
    if worst.status is Status.HELD and set(measurement.grades.values()) - {Grade.OK}:
        return "pass, no worse than the baseline" if worst.compared else "pass, as no floor is missed"
    return "no baseline" if worst.check is Check.BASELINE else _WORDS[worst.status]


def is_headline(measurement: Measurement, metric: str) -> bool:
    return metric in HEADLINE or measurement.kind == OWN


def metric_rows(result: PresetResult, everything: bool) -> Iterator[Row]:
    wrong_answers, by_key = result.decision.wrong_answers, defaultdict[str, list[Ruling]](list)
    for ruling in result.rulings:
        by_key[ruling.key].append(ruling)
    for case, measurement in ((one, found) for one in result.cases for found in one.measurements):
        void = measurement.void or (wrong_answers and not measurement.quality)
        rulings = [*by_key[measurement.key], *(r for r in by_key[case.key] if r.check is Check.TEST)]
        for metric in dict.fromkeys([*measurement.metrics, *(ruling.metric for ruling in rulings)]):
            if (summary := measurement.summary(metric)) is None:
                continue
            if metric == "tokens_per_step" and not (
                everything
                or measurement.drafted
                or (metric in measurement.comparisons and measurement.comparisons[metric].change)
            ):
                continue
            found = None if void else measurement.comparisons.get(metric)
            verdict = DISCARDED if void else _verdict(measurement, metric, rulings)
            if everything or metric in _BRIEF or measurement.kind == OWN or verdict not in ("", DISCARDED):
                spread = variation(summary.rounds)
                yield Row(
                    short(measurement.key),
                    metric,
                    figure(measurement, metric, summary.value),
                    "" if spread is None else f"±{spread:.1%}",
                    number(found.baseline) if found else "",
                    change_in_words(found) if found else "",
                    f"{found.detectable:.0%}" if found and found.verdict is not Verdict.REPORTED else "",
                    verdict,
                )


def with_change(measurement: Measurement, metric: str) -> str:
    if metric not in measurement.metrics:
        return ""
    change = f" ({change_in_words(found)})" if (found := measurement.comparisons.get(metric)) else ""
    return figure(measurement, metric, measurement.metrics[metric].value) + change


def step_rows(result: PresetResult) -> list[list[str]]:
    """Decode speed with its two parts, where the server speculates."""
    metrics = ["decode_tps", "step_ms", "tokens_per_step", "acceptance_rate"]
    rows = [
        [short(found.key), *(with_change(found, metric) for metric in metrics)]
        for found in result.trusted()
        if found.drafted or "acceptance_rate" in found.metrics
    ]
    return [["test", *metrics], *rows] if rows else []


def baseline_rows(baseline: Baseline, preset: Preset) -> list[list[str]]:
    """Each gated metric, with the loss that a run like its first boot would catch."""
    rows, reference, gate = (
        [["test", "metric", "value", "boots", "catches"]],
        Reference(baseline),
        preset.gate,
    )
    for key, entry in baseline.entries.items():
        first_boot = replace(
            entry,
            metrics={name: boots[:1] for name, boots in entry.metrics.items()},
            percentiles={name: boots[:1] for name, boots in entry.percentiles.items()},
        )
        pairing = Pairing(entry, first_boot, reference, gate)
        for metric in gated_in(entry, gate):
            if metric == "tokens_per_step" and not entry.drafted:
                continue
            found = pairing.compare(metric)
            catches = "" if entry.grades else f"{found.detectable:.0%}"
            rows.append([short(key), metric, number(found.baseline), str(len(entry.values(metric))), catches])
    return rows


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
        for cell, status in measurement.grades.items():
            length, _, depth = cell.partition(" at ")
            rows.setdefault(length + load, {})[depth] = "found" if status is Grade.OK else status
    depths = sorted({depth for row in rows.values() for depth in row}, key=lambda depth: float(depth[:-1]))
    body = [[length, *(row.get(depth, "") for depth in depths)] for length, row in rows.items()]
    return [["needle", *depths], *body] if body else []


def class_table(measurement: Measurement) -> list[list[str]]:
    """Speed and acceptance for each class of prompt, or nothing."""
    metrics = measurement.metrics
    classes = dict.fromkeys(
        name.partition(".")[2] for name in metrics if name.startswith(("ttft_ms.", "acceptance_rate."))
    )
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
