"""The summary that ends a run."""

from ..gate.baseline import ENOUGH_BOOTS
from ..gate.judge import NO_BASELINE
from ..gate.verdict import Tally, record_command
from ..records.results import PresetResult
from . import tables
from .tables import Row, aligned

COLOURS = dict.fromkeys(("pass", "recorded", "measured"), "green")
COLOURS |= dict.fromkeys(("inconclusive", "uncompared", "skipped", "interrupted"), "yellow")


def coverage(result: PresetResult) -> str:
    tally = Tally.of(result)
    skipped = sum(case.outcome == "skipped" for case in result.cases)
    line = f"comparisons: {tally.compared} made, {tally.inconclusive} inconclusive or void, {tally.absent} absent"
    line += f"; {skipped} test(s) skipped" if skipped else ""
    if result.baseline_boots:
        line += f"; the baseline has {result.baseline_boots} boot(s)"
        line += ", so it is provisional" if result.baseline_boots < ENOUGH_BOOTS else ""
    return line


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
    for case in (case for case in result.cases if case.outcome == "passed"):
        for change in (change for measurement in case.measurements for change in measurement.output_changes):
            lines.append(f"warning: the output changed for {change.prompt[:60]!r}: {change.where}")
    lines += tables.remarks(result)
    lines += [f"note: {note}" for note in result.notes] + [f"error: {error}" for error in result.errors]
    if missing := sum(measurement.uncompared == NO_BASELINE for measurement in result.measurements()):
        lines.append(
            f"warning: no baseline for {missing} measurement(s); record one with `{record_command(result.name)}`"
        )
    return [*lines, coverage(result)]
