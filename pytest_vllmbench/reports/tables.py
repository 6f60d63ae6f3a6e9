"""The rows that every report shares, as plain text cells."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..gate.baseline import ENOUGH_BOOTS, Baseline
from ..gate.comparison import compare, is_gated
from ..gate.reference import Reference
from ..gate.validity import variation
from ..presets.schema import Preset
from ..records.catalog import HEADLINE
from ..records.findings import Level
from ..records.results import OWN, Measurement, PresetResult, Ruling, Summary
from ..records.verdicts import Check, Grade, Status, Verdict
from .coverage import uncovered

MOST_NAMED = 6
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


def _verdict(measurement: Measurement, metric: str, rulings: Sequence[Ruling]) -> str:
    """From the worst ruling on this metric, or else on its measurement or test."""
    own = [ruling for ruling in rulings if ruling.metric == metric]
    whole = [r for r in rulings if not r.metric and (measurement.quality or r.check is Check.BASELINE)]
    worst = max([*own, *whole], key=lambda r: (list(Status).index(r.status), r.compared), default=None)
    if worst is None or (
        worst.check is Check.BASELINE and not (own or measurement.quality or is_headline(measurement, metric))
    ):
        return ""
    if worst.changes:
        return f"{len(worst.changes)} of {worst.compared} changed"
    if worst.status is Status.HELD and measurement.outputs:
        return (
            f"pass, {worst.compared} of {len(measurement.outputs)} gated" if worst.compared else "not gated"
        )
    if worst.status is Status.BROKEN and worst.check is not Check.BASELINE:
        return "missed" if worst.check is Check.THRESHOLD else "regression" if worst.compared else "failed"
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
            verdict = "void" if void else _verdict(measurement, metric, rulings)
            if everything or metric in _BRIEF or measurement.kind == OWN or verdict not in ("", "void"):
                spread = variation(summary.rounds)
                yield Row(
                    short(measurement.key),
                    metric,
                    f"{number(summary.value)} {measurement.unit(metric)}".strip(),
                    "" if spread is None else f"±{spread:.1%}",
                    number(found.baseline) if found else "",
                    f"{round(found.change, 3) or 0:+.1%}" if found else "",
                    f"{found.detectable:.0%}" if found and found.verdict is not Verdict.REPORTED else "",
                    verdict,
                )


def baseline_rows(baseline: Baseline, preset: Preset) -> list[list[str]]:
    """Each gated metric, with the loss that a run like its first boot would catch."""
    rows, reference, gate = [["test", "metric", "value", "boots", "sees"]], Reference(baseline), preset.gate
    for key, entry in baseline.entries.items():
        for metric in (
            name for name in (*entry.metrics, *entry.percentiles) if is_gated(name, entry.kind, gate)
        ):
            if metric == "tokens_per_step" and not entry.drafted:
                continue
            rounds = entry.values(metric)[0]
            like = Summary(rounds[0], rounds, error=entry.errors.get(metric, 0.0))
            found = compare(metric, entry, like, gate, reference.noise(entry, metric, gate))
            sees = "" if entry.grades else f"{found.detectable:.0%}"
            rows.append([short(key), metric, number(found.baseline), str(len(entry.values(metric))), sees])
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


def remarks(result: PresetResult) -> list[str]:
    """Marks on numbers that count all the same."""
    lines = []
    for measurement in result.measurements():
        test = short(measurement.key)
        lines += [
            f"mark: {test}: {finding}" for finding in measurement.findings if finding.level is Level.MARK
        ]
        if unstable := sum(bool(output.unstable) for output in measurement.outputs.values()):
            lines.append(
                f"mark: {test}: {unstable} of {len(measurement.outputs)} prompts are not stable within this boot"
            )
    return [*trade(result), *lines, *(f"note: {note}" for note in result.notes)]


def trade(result: PresetResult) -> list[str]:
    """Each clear gain in speed, with what it cost."""
    price, gains = result.decision.price, []
    for ruling in (
        r for r in result.rulings if r.check is Check.METRIC and r.metric in ("decode_tps", "output_tps")
    ):
        if ruling.comparison and ruling.comparison.low > 0:
            parts = f" ({ruling.comparison.note})" if ruling.comparison.note else ""
            gains.append((ruling.comparison.change, f"{ruling.metric} in {short(ruling.key)}{parts}"))
    if not gains or result.decision.wrong_answers:
        return [f"price: {price}"] if price and price.kl else []
    listed = ", ".join(f"{change:+.0%} {where}" for change, where in sorted(gains, reverse=True)[:MOST_NAMED])
    return [f"gain: {listed} {f'for {price}' if price else 'at a price that no drift() measured'}"]


def doubts(result: PresetResult) -> list[str]:
    """What was not checked, came to no answer, or only warns."""
    decision = result.decision
    unchecked = [
        ruling for ruling in decision.that_are(Status.UNCHECKED) if ruling.check is not Check.BASELINE
    ]
    lines = [f"warning: {ruling.reason}" for ruling in decision.that_are(Status.HELD) if ruling.reason]
    lines += [f"inconclusive: {ruling}" for ruling in decision.that_are(Status.UNSURE) if ruling.reason]
    lines += [f"not checked: {ruling}" for ruling in unchecked if ruling.check is not Check.BUDGET]
    if late := [ruling for ruling in unchecked if ruling.check is Check.BUDGET]:
        lines.append(f"not checked: {', '.join(short(ruling.key) for ruling in late)}: {late[0].reason}")
    if gaps := list(uncovered(result)):
        lines.append(f"not covered: speed {'; '.join(gaps)}")
    if new := [r.key for r in decision.that_are(Status.UNCHECKED) if r.check is Check.BASELINE]:
        names = ", ".join(map(short, new[:MOST_NAMED])) + ", ..." * (len(new) > MOST_NAMED)
        lines.append(f"not checked: no baseline for {len(new)} measurement(s): {names}")
    if result.selection:
        lines.append(
            f"scope: only the tests that you selected ({result.selection}); the rest was not checked"
        )
    return lines


def failures(result: PresetResult) -> list[Ruling]:
    """The broken rulings, worst first. A reason that several tests share is given once."""
    first: dict[str, Ruling] = {}
    for ruling in result.decision.failures:
        if ruling.status is Status.BROKEN:
            first.setdefault(ruling.reason, ruling)
    return list(first.values())


def coverage(result: PresetResult) -> str:
    decision, skipped = result.decision, sum(case.outcome == "skipped" for case in result.cases)
    made = sum(
        {
            (r.key, r.metric if r.check is Check.METRIC else ""): r.compared
            for r in result.rulings
            if r.compared
        }.values()
    )
    unsure, unchecked = (len(decision.that_are(status)) for status in (Status.UNSURE, Status.UNCHECKED))
    line = f"comparisons: {made} made, {unsure} inconclusive, {unchecked} absent or void"
    line += f"; {skipped} test(s) skipped" if skipped else ""
    if result.baseline_boots:
        line += f"; the baseline has {result.baseline_boots} boot(s)"
        line += ", so it is provisional" if result.baseline_boots < ENOUGH_BOOTS else ""
    return line
