"""The table as Markdown, as CSV and as a page. Users' and models' text stays text in each."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from ...redact import printable, scrub, scrub_data
from .. import markdown
from ..exports import inert
from ..html import filled
from .columns import DISCARDED, Column
from .curves import curves
from .table import MISSING, Row, Table, Value

_CSV_HEAD = (
    "column,preset,source,machine,model,test,metric,unit,value,low,high,interval_over,boots,status,notes"
)


def _has_drafts(column: Column) -> bool:
    return any("acceptance_length" in measured.entry.metrics for measured in column.measured.values())


def legend(table: Table) -> str:
    """Says what the figures of this table mean."""
    values = [value for row in table.rows for value in row.values]
    figures = [value.figure for value in values if value.figure]
    sources = {
        "boots": "over the boots of a baseline",
        "rounds": "over the rounds of a single boot",
        "cases": "over the cases of a score",
    }
    used = [words for name, words in sources.items() if any(name in figure.over for figure in figures)]
    sentences = []
    if used:
        sentences.append(f"A ± or a range is a 95% confidence interval: {', or '.join(used)}.")
    if any(figure.interval is None for figure in figures):
        sentences.append("A number alone was measured once, so its uncertainty is unknown.")
    if any(map(_has_drafts, table.columns)):
        sentences.append("With drafts, speed also depends on the text, which no interval here covers.")
    if any(value.text == MISSING for value in values):
        sentences.append(f"{MISSING} means not measured.")
    return " ".join(sentences)


def _numbers(own: Iterable[str], notes: Sequence[str]) -> list[int]:
    return sorted({notes.index(note) + 1 for note in own})


def _with_notes(text: str, numbers: Sequence[int]) -> str:
    if not numbers:
        return text
    word = "note" if len(numbers) == 1 else "notes"
    return f"{text} ({word} {', '.join(map(str, numbers))})"


def _lines(table: Table) -> Iterator[tuple[str, str, list[tuple[str, list[int]]]]]:
    """Gives each row's test, label, and texts with the numbers of their notes. A test is named once."""
    notes = table.notes
    last = None
    for row in (*table.facts, *table.rows):
        test = "" if row.test == last else row.test or "setup"
        last = row.test
        values = [(scrub(value.text), _numbers(value.notes, notes)) for value in row.values]
        yield scrub(test), scrub(row.label), values


def _inert(text: str) -> str:
    return markdown.text(text.replace(" -> ", " → "))


def as_markdown(table: Table) -> str:
    head = ["test", "metric", *(_inert(scrub(title)) for title in table.titles)]
    body = []
    for test, label, values in _lines(table):
        texts = [test, label, *(_with_notes(*value) for value in values)]
        body.append(list(map(_inert, texts)))
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    lines = []
    for line in (head, ["-" * width for width in widths], *body):
        padded = [text.ljust(width) for text, width in zip(line, widths, strict=True)]
        lines.append(f"| {' | '.join(padded)} |")
    notes = [f"{at}. {_inert(scrub(note))}" for at, note in enumerate(table.notes, 1)]
    parts = ["\n".join(lines), legend(table), "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _notes_on_column(table: Table, at: int) -> Iterator[str]:
    for fact in table.facts:
        yield from fact.values[at].notes


def _csv_figure(value: Value) -> list[object]:
    figure = value.figure
    if figure is None:
        status = DISCARDED if value.text == DISCARDED else "not measured"
        return [None, None, None, None, None, status]
    if figure.interval is None:
        return [_rounded(figure.value), None, None, "unknown", value.boots, "measured"]
    return [*map(_rounded, (figure.value, *figure.interval)), figure.over, value.boots, "measured"]


def _rounded(value: float) -> float:
    return float(f"{value:.8g}")


def _csv_line(table: Table, row: Row, at: int) -> Iterator[object]:
    column = table.columns[at]
    value = row.values[at]
    notes = dict.fromkeys([*_notes_on_column(table, at), *value.notes])
    where = [column.name, column.run or "baseline", column.machine.name, column.identity.get("model")]
    for item in (
        table.titles[at],
        *where,
        row.key,
        row.metric,
        value.unit,
        *_csv_figure(value),
        " ".join(notes),
    ):
        if isinstance(item, str):
            item = printable(scrub(item))
        yield inert(item)


def as_csv(table: Table) -> str:
    """Gives a line for each number, which a spreadsheet or a script can group as it likes."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_CSV_HEAD.split(","))
    for row in table.rows:
        for at in range(len(table.columns)):
            writer.writerow(_csv_line(table, row, at))
    return output.getvalue()


def _name_of_line(table: Table, at: int, keys: set[str]) -> str:
    """Gives a column's title with each note on it or on these tests."""
    own = list(_notes_on_column(table, at))
    for row in table.rows:
        if row.key in keys:
            own += row.values[at].notes
    return _with_notes(table.titles[at], _numbers(own, table.notes))


def as_page(table: Table) -> str:
    return filled(
        "table.html",
        titles=list(map(scrub, table.titles)),
        rows=list(_lines(table)),
        legend=legend(table),
        notes=list(map(scrub, table.notes)),
        charts=scrub_data(curves(table.columns, partial(_name_of_line, table))),
        pasted=as_markdown(table),
    )


FORMATS: dict[str, Callable[[Table], str]] = {"markdown": as_markdown, "csv": as_csv, "html": as_page}
