"""The summary that ends a run."""

from ..records.results import PresetResult
from ..records.verdicts import Verdict
from . import tables
from .tables import Row, aligned

MOST_FAILURES = 12


def colour(verdict: Verdict) -> str:
    return "green" if verdict.clean else "yellow" if verdict.warns else "red"


def _side_tables(result: PresetResult) -> list[str]:
    lines = []
    for table in (tables.needle_grid(result), *map(tables.class_table, result.measurements())):
        lines += ["", *aligned(table, right=range(1, 20))] if table else []
    for measurement in (m for m in result.measurements() if m.kind == "acceptance" and tables.positions(m)):
        lines += [
            "",
            "accepted by draft position: "
            + "  ".join(f"{rate:.0%}" for rate in tables.positions(measurement)),
        ]
    return lines


def summary(result: PresetResult, verbose: bool) -> list[str]:
    rows = tables.grouped(tables.metric_rows(result, verbose))
    lines = aligned([Row._fields, *rows], right=(3, 4, 5, 6)) if rows else []
    if any(row.sees for row in rows):
        lines.append("(spread: between rounds; sees: the smallest loss that this run would have caught)")
    lines += [*_side_tables(result), ""]
    if result.changes:
        lines += ["changed since the baseline:", *(f"  {change}" for change in result.changes)]
    shown = {case.key for case in result.cases if case.outcome == "failed"}  # pytest has told these in full
    broken = [
        line
        for ruling in tables.failures(result)
        for line in [
            f"{'failed' if ruling.key else 'error'}: {ruling}",
            *(() if ruling.test in shown else ruling.reason.split("\n")[1:]),
        ]
    ]
    more = (
        [f"and {len(broken) - MOST_FAILURES} more lines; the report has them all"]
        if len(broken) > MOST_FAILURES
        else []
    )
    return [
        *lines,
        *tables.remarks(result),
        *tables.doubts(result),
        *broken[:MOST_FAILURES],
        *more,
        tables.coverage(result),
        *result.judged_by,
    ]
