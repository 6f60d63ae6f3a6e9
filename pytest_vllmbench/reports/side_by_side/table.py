"""The rows of the table, and the notes that say how to read them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import isclose

from ...errors import InputError, suggest
from ...gate.baseline import Entry
from ...gate.obligations.of_capacity import KV_TOKENS
from ...records.catalog import about_answers
from ...records.identity import PATCH, is_a_setting, setup_changes
from ...records.results import OWN, owner_of
from ...records.verdicts import Grade
from . import differences, headlines
from .columns import DISCARDED, Column
from .figures import Figure, figure_of

MISSING = "–"
MOST_SETTINGS = 8
LONGEST_SETTING = 48
ONE_BOOT = "One boot cannot show the drift between boots, so the real uncertainty is larger."


@dataclass(frozen=True)
class Value:
    """What one column has in one row."""

    text: str = MISSING
    notes: list[str] = field(default_factory=list)
    figure: Figure | None = None
    boots: int = 0
    unit: str = ""


@dataclass(frozen=True)
class Row:
    """A metric of a test. A row with no `metric` says what was measured, or that a whole test was discarded."""

    test: str
    label: str
    values: list[Value]
    key: str = ""
    metric: str = ""


@dataclass(frozen=True)
class Table:
    """Some columns side by side."""

    columns: Sequence[Column]
    titles: list[str]
    facts: list[Row]
    rows: list[Row]

    @property
    def notes(self) -> list[str]:
        """Each note once, in the order of reading."""
        notes = []
        for row in (*self.facts, *self.rows):
            for value in row.values:
                notes += value.notes
        return list(dict.fromkeys(notes))


def _titles(columns: Sequence[Column]) -> list[str]:
    """Gives each column its preset's name, and tells apart those of one preset."""
    titles = []
    for at, column in enumerate(columns):
        alike = [other for other in columns if other.name == column.name]
        if len(alike) == 1:
            titles.append(column.name)
        elif len({other.machine.name for other in alike}) == len(alike):
            titles.append(f"{column.name} on {column.machine.name}")
        elif len({bool(other.run) for other in alike}) == len(alike):
            titles.append(f"{column.name} {'run' if column.run else 'baseline'}")
        else:
            titles.append(f"{column.name} ({at + 1})")
    return titles


def _not_comparable(titles: Sequence[str], reasons: Sequence[str]) -> list[str]:
    """Gives a note for each reason. There is a reason, or nothing, for each earlier column."""
    by_reason: dict[str, list[str]] = {}
    for title, reason in zip(titles, reasons, strict=False):
        if reason:
            by_reason.setdefault(reason, []).append(title)
    return [f"Not comparable with {' or '.join(names)}: {reason}." for reason, names in by_reason.items()]


def _compared_fact(
    columns: Sequence[Column],
    titles: Sequence[str],
    label: str,
    fact: Callable[[Column], str],
    difference: Callable[[Column, Column], str],
) -> Row:
    values = []
    for at, column in enumerate(columns):
        reasons = [difference(earlier, column) for earlier in columns[:at]]
        values.append(Value(fact(column) or MISSING, _not_comparable(titles, reasons)))
    return Row("", label, values)


def _checks_answers(entry: Entry) -> bool:
    return bool(entry.grades or entry.counts) or any(map(about_answers, entry.metrics))


def _source(column: Column) -> Value:
    notes = list(column.notes)
    if column.discarded:
        notes.append(column.discarded)
    elif not any(_checks_answers(measured.entry) for measured in column.measured.values()):
        notes.append("No measurement here shows that the answers were right.")
    if column.boots == 1:
        notes.append(ONE_BOOT)
    if column.run:
        return Value(f"run {column.run}", notes)
    return Value(f"baseline of {_boots(column.boots)}", notes)


def _boots(count: int) -> str:
    if count == 1:
        return "1 boot"
    return f"{count} boots"


def _engine(column: Column) -> str:
    return " ".join(column.identity[key] for key in ("engine", "version") if key in column.identity)


def _setting(key: str, column: Column) -> Value:
    if not column.identity:
        return Value()
    text = column.identity.get(key, "unset")
    if len(text) > LONGEST_SETTING:  # two long values often differ only at their ends
        half = LONGEST_SETTING // 2
        return Value(f"{text[:half]}…{text[-half:]}")
    return Value(text)


def _settings(columns: Sequence[Column]) -> Iterator[Row]:
    """Gives a row for each setting in which the columns differ."""
    known = [column.identity for column in columns if column.identity]
    keys = []
    for key in sorted(set().union(*known), key=lambda key: (not key.startswith("server."), key)):
        differs = len({identity.get(key) for identity in known}) > 1
        if differs and (is_a_setting(key) or key == "image" or key.startswith(PATCH)):
            keys.append(key)
    for key in keys[:MOST_SETTINGS]:
        yield Row("", key.removeprefix("server."), [_setting(key, column) for column in columns])
    if more := len(keys[MOST_SETTINGS:]):
        yield Row("", f"and {more} more that differ", [Value("") for _ in columns])


def _facts(columns: Sequence[Column], titles: Sequence[str]) -> list[Row]:
    compared = partial(_compared_fact, columns, titles)
    return [
        Row("", "source", [_source(column) for column in columns]),
        compared("machine", lambda column: column.machine.name, differences.of_machines),
        compared("model", lambda column: column.identity.get("model", ""), differences.of_models),
        Row("", "engine", [Value(_engine(column) or MISSING) for column in columns]),
        *_settings(columns),
    ]


def _value(column: Column, key: str, metric: str) -> Value:
    measured = column.measured.get(key)
    if measured is None:
        return Value()
    entry = measured.entry
    figure = figure_of(entry, metric)
    if measured.discarded and (figure or not entry.metrics):
        return Value(DISCARDED, [measured.discarded])
    if figure is None:
        return Value()
    notes = list(measured.notes)
    boots = len(entry.values(metric))
    if boots < column.boots:
        notes.append(f"This comes from only {_boots(boots)}.")
    if boots == 1 < column.boots:
        notes.append(ONE_BOOT)
    if changes := setup_changes(column.identity, measured.identity):
        notes.append(f"Measured on another setup than its column's ({differences.some_of(changes)}).")
    if Grade.OUT_OF_BUDGET in entry.grades.values():
        notes.append("Answers that ran out of tokens are not counted.")
    return Value(str(figure), notes, figure, boots, headlines.unit_of(metric, entry))


def _values(columns: Sequence[Column], titles: Sequence[str], key: str, metric: str) -> list[Value]:
    values = [_value(column, key, metric) for column in columns]
    for at, value in enumerate(values):
        if value.figure is None:
            continue
        entry = columns[at].measured[key].entry
        reasons = [""] * at
        for earlier in range(at):
            if values[earlier].figure:
                reasons[earlier] = differences.of_entries(columns[earlier].measured[key].entry, entry)
        value.notes.extend(_not_comparable(titles, reasons))
    return values


def _capacity(column: Column) -> Value:
    """The check of the boot has it for each boot. Without that test, the server's identity has it once."""
    if column.discarded:
        return Value(DISCARDED, [column.discarded])
    stated = column.identity.get(KV_TOKENS, "")
    once = Value()
    if stated.isdecimal():
        figure = Figure(int(stated))
        once = Value(str(figure), figure=figure, boots=1, unit="tok")
    for key, measured in column.measured.items():
        if "kv_tokens" not in measured.entry.metrics or setup_changes(column.identity, measured.identity):
            continue
        value = _value(column, key, "kv_tokens")
        if value.figure and once.figure and isclose(value.figure.value, once.figure.value, rel_tol=1e-4):
            exact = replace(value.figure, value=once.figure.value)  # a baseline keeps five digits
            if exact.interval and isclose(*exact.interval):
                exact = replace(exact, interval=(exact.value, exact.value))
            return replace(value, text=str(exact), figure=exact)
        return value
    return once


def _entries(columns: Sequence[Column]) -> dict[str, Entry]:
    """Gives the fullest entry of each key, in the order of the table."""
    entries: dict[str, Entry] = {}
    for column in columns:
        for key, measured in column.measured.items():
            if key not in entries or len(measured.entry.metrics) > len(entries[key].metrics):
                entries[key] = measured.entry
    return dict(sorted(entries.items(), key=lambda item: headlines.place_of_test(*item)))


def _metrics(columns: Sequence[Column], key: str, wanted: Sequence[str]) -> list[str]:
    names = []
    for column in columns:
        if measured := column.measured.get(key):
            if wanted:
                names += [name for name in wanted if measured.entry.values(name)]
            else:
                beside = [other.entry for other in column.measured.values()]
                names += headlines.headlines(measured.entry, beside)
    order = wanted.index if wanted else headlines.place_of_metric
    return sorted(dict.fromkeys(names), key=order)


def _test_labels(entries: dict[str, Entry]) -> dict[str, str]:
    """Gives each key a short label, unless another test would have the same one."""
    tests = {}
    for key, entry in entries.items():
        tests[key] = owner_of(key) if entry.kind == OWN else key
    uses = Counter(map(headlines.label_of_test, set(tests.values())))
    labels = {}
    for key, test in tests.items():
        label = headlines.label_of_test(test)
        labels[key] = label if uses[label] == 1 else test
    return labels


def _rows(columns: Sequence[Column], titles: Sequence[str], wanted: Sequence[str]) -> Iterator[Row]:
    entries = _entries(columns)
    labels = _test_labels(entries)
    for key, entry in entries.items():
        for metric in _metrics(columns, key, wanted):
            if metric != "kv_tokens":
                unit = headlines.unit_of(metric, entry)
                label = headlines.label_of_metric(metric, unit)
                yield Row(labels[key], label, _values(columns, titles, key, metric), key, metric)
        if not (wanted or entry.metrics):  # it ended before it had a number
            values = _values(columns, titles, key, "")
            if any(value.text == DISCARDED for value in values):
                yield Row(labels[key], "", values, key)
    capacity = [_capacity(column) for column in columns]
    is_known = any(KV_TOKENS in column.identity for column in columns) or any(v.figure for v in capacity)
    if is_known and (not wanted or "kv_tokens" in wanted):
        yield Row("server", headlines.label_of_metric("kv_tokens", "tok"), capacity, "", "kv_tokens")


def table_of(columns: Sequence[Column], metrics: Sequence[str] = ()) -> Table:
    """Puts the columns side by side, with these metrics or else the headline numbers of each test."""
    titles = _titles(columns)
    rows = list(_rows(columns, titles, metrics))
    for metric in metrics:
        if all(row.metric != metric for row in rows):
            known: set[str] = set()
            for column in columns:
                for measured in column.measured.values():
                    known.update(measured.entry.metrics, measured.entry.percentiles)
            raise InputError(f"--metric: no test here has '{metric}'; {suggest(metric, known)}")
    if not rows:
        raise InputError(
            f"there is no number to show for {', '.join(titles)}; run a speed or quality test first"
        )
    return Table(columns, titles, _facts(columns, titles), rows)
