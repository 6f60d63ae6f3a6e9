"""The summary that ends a run: what is wrong, what changed, what was not checked, and in brief what held."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..records.results import OWN, Measurement, PresetResult
from ..records.verdicts import Check, Status, Verdict
from . import sentences, tables
from .tables import Row, aligned

MOST_FAILURES, MOST_ROWS, MOST_CHANGES, MOST_UNSURE, MOST_REMARKS, MOST_FIGURES = 12, 5, 8, 3, 6, 3
WITHIN_SIGHT = 10  # lines from the end
_FIGURES = ("decode_tps", "ttft_ms", "output_tps", "input_tps", "acceptance_length")


class Line(NamedTuple):
    """Its tone is a colour, or none."""

    text: str
    tone: str = ""


def colour(verdict: Verdict) -> str:
    return "green" if verdict.clean else "yellow" if verdict.warns else "red"


def _cut(lines: list[str], most: int, verbose: bool) -> list[str]:
    if verbose or len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"  and {len(lines) - most} more lines, which the report and pytest -v show"]


def _wrong(result: PresetResult, verbose: bool) -> list[str]:
    slower, lines = sentences.slowdowns(result), list[str]()
    for ruling, also in sentences.failures(result):
        if not sentences.is_tabled(ruling):
            lines.append(f"{'failed' if ruling.key else 'error'}: {ruling}{also}")
            lines += _cut(ruling.reason.split("\n")[1:], 4 if ruling.key else MOST_FAILURES, verbose)
        elif ruling is slower[0]:
            rows = aligned(tables.regression_rows(result, slower), right=(2, 3, 4))
            lines += ["worse than the baseline:", *_cut([f"  {row}" for row in rows], 1 + MOST_ROWS, verbose)]
            lines.append(sentences.likely_cause(result, ruling))
    return _cut(lines, MOST_FAILURES + MOST_ROWS, verbose)


def _changed(result: PresetResult, verbose: bool) -> list[str]:
    changes = _cut([f"  {change}" for change in sentences.changes(result)], MOST_CHANGES, verbose)
    return [*(["changed since the baseline:", *changes] if changes else []), *sentences.trade(result)]


def _doubts(result: PresetResult, verbose: bool) -> list[str]:
    return [*_cut(sentences.inconclusive(result), MOST_UNSURE, verbose), *sentences.caveats(result)]


def _figures(measurement: Measurement) -> str:
    metrics = [
        name
        for name in (measurement.metrics if measurement.kind == OWN else _FIGURES)
        if name in measurement.metrics
    ]
    return ", ".join(f"{name} {tables.with_change(measurement, name)}" for name in metrics[:3])


def _held(result: PresetResult) -> Iterator[str]:
    troubled = {
        r.test for r in result.rulings if r.status is not Status.HELD and r.check is not Check.BASELINE
    }
    healthy = [case for case in result.cases if case.outcome == "passed" and case.key not in troubled]
    if checked := [case.key for case in healthy if any(found.quality for found in case.measurements)]:
        yield f"answers: {len(checked)} test(s) passed: {sentences.named(checked)}"
    keys = {found.key for case in healthy for found in case.measurements}
    timed = [
        found for found in result.trusted() if found.key in keys and not found.quality and _figures(found)
    ]
    for found in timed[:MOST_FIGURES]:
        yield f"{tables.short(found.key)}: {_figures(found)}"
    held = [r.comparison for r in result.decision.that_are(Status.HELD) if r.comparison and r.key in keys]
    if held and not result.decision.wrong_answers:
        low, high = (pick(found.detectable for found in held) for pick in (min, max))
        sees = f"{low:.0%}" if round(low, 2) == round(high, 2) else f"{low:.0%} to {high:.0%}"
        yield f"held: {len(held)} number(s), in which a loss of {sees} would very likely have failed; pytest -v shows each"
    elif timed[MOST_FIGURES:]:
        yield f"{len(timed) - MOST_FIGURES} more test(s) were timed; pytest -v shows each number"


def _every_number(result: PresetResult) -> list[str]:
    rows = tables.grouped(tables.metric_rows(result, True))
    lines = aligned([Row._fields, *rows], right=(3, 4, 5, 6)) if rows else []
    if any(row.sees for row in rows):
        lines.append(f"(spread: between rounds; sees: {sentences.SEES})")
    for table in (tables.needle_grid(result), *map(tables.class_table, result.measurements())):
        lines += ["", *aligned(table, right=range(1, 20))] if table else []
    for measurement in (m for m in result.measurements() if m.kind == "acceptance" and tables.positions(m)):
        rates = "  ".join(f"{rate:.0%}" for rate in tables.positions(measurement))
        lines += ["", f"accepted by draft position: {rates}"]
    return [*lines, ""] if lines else []


def _toned(lines: Iterable[str], tone: str = "") -> list[Line]:
    return [Line(line, tone) for line in lines]


def summary(result: PresetResult, verbose: bool = False) -> list[Line]:
    """With `verbose`, the table of every number comes first, so that the end is still what matters."""
    lines = [
        *_toned(_cut(result.given_up, MOST_CHANGES, verbose), "yellow"),
        *_toned(_wrong(result, verbose), "red"),
        *_toned(_changed(result, verbose)),
        *_toned(_doubts(result, verbose), "yellow"),
        *_toned(
            _cut(
                sentences.remarks(result, not verbose),
                MOST_REMARKS,
                verbose or result.verdict is Verdict.RECORDED,
            )
        ),
        *_toned(_held(result), "green"),
        *_toned([sentences.coverage(result), *result.judged_by]),
    ]
    if (failures := sentences.failures(result)) and len(lines) > WITHIN_SIGHT:
        worst = failures[0].ruling
        cause = f"; {sentences.likely_cause(result, worst)}" if sentences.is_tabled(worst) else ""
        lines.append(Line(f"worst: {worst}{cause}", "red"))
    return [*_toned(_every_number(result) if verbose else ()), *lines]


def summary_text(result: PresetResult, verbose: bool = False) -> str:
    return "\n".join(line.text for line in summary(result, verbose))
