"""The summary that ends a run. It fits one screen, and says each thing once."""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from typing import NamedTuple

from ..records.results import OWN, PresetResult
from ..records.verdicts import Status, Verdict
from ..redact import printable
from . import overview, tables
from .overview import NextStep
from .remarks import Remark, remarks, sharpness, usual_line
from .tables import Row, aligned
from .words import count
from .wrapping import abridged, clipped, wrapped

WIDTH = 100
PASS_LINES = 7  # at that width, under its heading
MOST_LINES = 19
ENDLESS = 10**6
MOST_DETAILS = 3  # lines of one problem, where there are others
MOST_CHANGE_LINES = 4
MOST_GIVEN_UP = 8
MOST_FIGURES = 3
LONGEST_NAME = 36
_FIGURES = ("decode_tps", "ttft_ms", "output_tps", "input_tps", "acceptance_length")
_REPORT = "`vllmbench report`"


class Line(NamedTuple):
    """A line with its colour, if it has one."""

    text: str
    tone: str = ""


def _first_lines(lines: list[str], room: int, with_the_last: bool = False) -> list[str]:
    """Cuts a long text short, and says so."""
    if len(lines) <= max(room, 3):
        return lines
    last = lines[-1:] if with_the_last else []
    kept = max(1, room - 1 - len(last))
    return [*lines[:kept], f"  ... {len(lines) - kept - len(last)} more lines are in {_REPORT}", *last]


def _first_items(items: Sequence[list[Line]], room: int, noun: str) -> list[Line]:
    """Takes whole items while they fit, and counts the rest. The first is always taken."""
    lines: list[Line] = []
    for at, item in enumerate(items):
        is_last = at == len(items) - 1
        if at and len(lines) + len(item) + (not is_last) > room:
            return [*lines, Line(f"  and {count(len(items) - at, f'more {noun}')} in {_REPORT}")]
        lines += item
    return lines


class _Screen:
    """Lays out the parts of one preset's summary."""

    def __init__(self, result: PresetResult, width: int, is_whole: bool) -> None:
        self._result = result
        self._width = width
        self._is_whole = is_whole

    def lines(self, text: str, tone: str = "") -> list[Line]:
        return [Line(line, tone) for line in wrapped(printable(text), self._width)]

    def _most(self, lines: int) -> int:
        return ENDLESS if self._is_whole else lines

    def given_up(self) -> list[Line]:
        items = [self.lines(text, "yellow") for text in self._result.given_up]
        return _first_items(items, self._most(MOST_GIVEN_UP), "lowered bar")

    def _table(self, room: int) -> list[Line]:
        rows = overview.worse_rows(self._result)
        if not rows:
            return []
        others = max(map(len, aligned([["", *row[1:]] for row in rows], right=(2, 3, 4))))
        longest_name = max(LONGEST_NAME * self._width // WIDTH, self._width - others - 2)
        for row in rows:
            row[0] = abridged(printable(row[0]), self._most(longest_name))
        tone = "red" if self._result.verdict.fails else "yellow"
        head, *body = (printable(f"  {line}") for line in aligned(rows, right=(2, 3, 4)))
        items = [[Line(clipped(line, self._most(self._width)), tone)] for line in body]
        return [Line(clipped(head, self._width)), *_first_items(items, room - 1, "test")]

    def _problems(self, problems: Sequence[overview.Problem], room: int) -> list[Line]:
        items = []
        for at, problem in enumerate(problems):
            most = MOST_DETAILS + 1 if at else room - min(len(problems) - 1, MOST_DETAILS)
            lines = wrapped(printable("\n".join([problem.line, *problem.details])), self._width)
            tone = "red" if problem.status is Status.BROKEN else "yellow"
            names_the_log = self._result.verdict is Verdict.UNSTABLE
            items.append([Line(line, tone) for line in _first_lines(lines, self._most(most), names_the_log)])
        return _first_items(items, room, "problem")

    def findings(self, room: int) -> list[Line]:
        """Gives the table and the other problems, with whichever made the verdict first."""
        result = self._result
        problems = overview.problems(result)
        numbers = overview.worse_numbers(result)
        if not numbers or not problems:
            return self._table(room) + self._problems(problems, room)
        worst = next(iter(result.decision.failures), numbers[0])
        if worst in numbers:
            after = self._problems(problems, room // 3)
            return self._table(room - len(after)) + after
        after = self._table(max(3, room // 3))
        return self._problems(problems, room - len(after)) + after

    def explanation(self, room: int) -> list[Line]:
        """Gives the cause, with as many of the changes as `room` lines take."""
        lead, changes, timing = overview.explanation(self._result)
        room = self._most(room)
        shown = [clipped(change, self._most(self._width - 20)) for change in changes]
        for number in range(len(shown), -1, -1):
            rest = [f"and {len(shown) - number} more"] if shown[number:] else []
            lines = self.lines(f"{lead} {'; '.join([*shown[:number], *rest])}".strip())
            if len(lines) <= room or number <= 1:
                break
        return lines + self.lines(timing)

    def remarks(self, found: Sequence[Remark], room: int) -> list[Line]:
        """Gives the new ones that fit, and one line for all the others. An urgent one takes room if need be."""
        if self._is_whole:
            return [line for remark in found for line in self.lines(remark.text, "yellow" * remark.is_urgent)]
        new = [remark for remark in found if not remark.is_usual]
        lines: list[Line] = []
        usual = usual_line(list(found))
        left_out = 0
        for at, remark in enumerate(new):
            texts = _first_lines(wrapped(printable(remark.text), self._width), MOST_DETAILS + 1)
            own = [Line(text, "yellow" * remark.is_urgent) for text in texts]
            needs_a_last_line = bool(usual or left_out or new[at + 1 :])
            if (remark.is_urgent and at < MOST_DETAILS) or len(lines) + len(own) + needs_a_last_line <= room:
                lines += own
            else:
                left_out += 1
        more = f"The report has {count(left_out, 'new note')}." if left_out else ""
        return lines + self.lines(f"{usual} {more}".strip())

    def next_step(self, step: NextStep) -> list[Line]:
        joined = self.lines(f"{step.advice} {step.lead}".strip())
        apart = self.lines(step.advice) + self.lines(step.lead)
        return [*min(apart, joined, key=len), Line(printable(step.command), "bold")]

    def figures(self, room: int) -> list[Line]:
        """Gives the main numbers of the first tests, and how large a loss could have passed."""
        sharp = self.lines(sharpness(self._result))
        if len(sharp) > room:
            return []
        lines = list(_figures(self._result))[: min(MOST_FIGURES, room - len(sharp))]
        return [*(Line(clipped(printable(line), self._width), "green") for line in lines), *sharp]


def _figures(result: PresetResult) -> Iterator[str]:
    for found in result.trusted():
        names = [name for name in (found.metrics if found.kind == OWN else _FIGURES) if name in found.metrics]
        if names and not found.quality:
            figures = ", ".join(f"{name} {tables.with_change(found, name)}" for name in names[:MOST_FIGURES])
            yield f"{tables.short(found.key)}: {figures}"


def _every_number(result: PresetResult) -> Iterable[str]:
    rows = tables.grouped(tables.metric_rows(result, True))
    lines = aligned([Row._fields, *rows], right=(3, 4, 5, 6)) if rows else []
    if any(row.catches for row in rows):
        lines.append(f"(spread: between rounds; catches: {tables.CATCHES})")
    for table in (tables.needle_grid(result), *map(tables.class_table, result.trusted())):
        lines += ["", *aligned(table, right=range(1, 20))] if table else []
    for measurement in (m for m in result.measurements() if m.kind == "acceptance" and tables.positions(m)):
        rates = "  ".join(f"{rate:.0%}" for rate in tables.positions(measurement))
        lines += ["", f"accepted by draft position: {rates}"]
    return map(printable, [*lines, ""] if lines else [])


def summary(
    result: PresetResult,
    verbose: bool = False,
    width: int = WIDTH,
    step: NextStep | None = None,
    told: Sequence[Remark] = (),
) -> list[Line]:
    """Lays out a preset's summary, without the remarks in `told`.

    With `verbose` nothing is cut short, and every number comes first.
    """
    verdict = result.verdict
    is_whole = verbose or verdict in (Verdict.RECORDED, Verdict.MEASURED)
    screen = _Screen(result, width, is_whole)
    tone = overview.colour(verdict)
    start = screen.lines(f"{result.name}: {verdict}. {overview.headline(result)}", tone) + screen.given_up()
    end = [line for text in result.judged_by for line in screen.lines(text)]
    if step:
        end += screen.next_step(step)
    room = ceil((PASS_LINES if verdict is Verdict.PASS else MOST_LINES) * max(1, WIDTH / width))
    room = ENDLESS if is_whole else room - len(start) - len(end)

    found = [remark for remark in remarks(result) if remark not in told]
    least_remarks = len(screen.remarks(found, 0)) if not is_whole else 0
    explanation = screen.explanation(min(MOST_CHANGE_LINES, room - least_remarks))
    findings = screen.findings(room - least_remarks - len(explanation))
    room -= len(findings) + len(explanation)
    notes = screen.remarks(found, room)
    figures = [] if findings or verdict.fails else screen.figures(room - len(notes))
    numbers = [Line(text) for text in _every_number(result)] if verbose else []
    return [*numbers, *start, *findings, *explanation, *figures, *notes, *end]


def summary_text(result: PresetResult, verbose: bool = False) -> str:
    return "\n".join(line.text for line in summary(result, verbose))


class BootSummaries:
    """Summarises one boot after another, without the remarks that an earlier boot has had."""

    def __init__(self) -> None:
        self._told: list[Remark] = []

    def text(self, boot: PresetResult) -> str:
        lines = summary(boot, told=self._told)
        self._told += remarks(boot)
        return "".join(f"{line.text}\n" for line in lines)
