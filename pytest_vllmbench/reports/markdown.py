"""Markdown in which users' and models' text stays text."""

import re
from collections.abc import Sequence
from io import StringIO

from ..records.results import Experiment, PresetResult, RunResult
from ..redact import printable
from . import overview, tables
from .remarks import remarks, sharpness, usual_line

_MARKS = {"green": "✅", "yellow": "⚠️", "red": "❌"}
_INERT = re.compile(r"(?!.*(\]\(|://|www\.|\b_|_\b))[\w \[\]()=.,:;/%+'\"!?>▁-█-]*")
MOST_GIVEN_UP = 40
LONGEST_REASON = 2000
CUT = "\n\n*The rest is left out for size; the result JSON has all of it.*\n"


def text(value: object) -> str:
    """One line with no markup, link or mention left in it."""
    line = " ".join(printable(str(value)).split())
    line = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    for raw, safe in (
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("@", "@\u200b"),
        ("://", ":\u200b//"),
        ("www.", "www\u200b."),
    ):
        line = line.replace(raw, safe)
    return line


def block(content: str, language: str = "text") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall(r"`+", content)), default=0))
    return f"{fence}{language}\n{printable(content)}\n{fence}"


def table(rows: Sequence[Sequence[object]]) -> str:
    head, *body = (f"| {' | '.join(map(text, row))} |" for row in rows)
    return "\n".join([head, "|" + " --- |" * len(rows[0]), *body])


def pasteable(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """A table that reads well in a terminal, and is Markdown when it is pasted."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    head, *body = ([Text(cell if _INERT.fullmatch(cell) else text(cell)) for cell in row] for row in rows)
    grid, console = (
        Table(box=box.MARKDOWN),
        Console(file=(out := StringIO()), width=100_000, color_system=None),
    )
    for at, cell in enumerate(head):
        grid.add_column(cell, justify="right" if at in right else "left")
    for row in body:
        grid.add_row(*row)
    console.print(grid)
    return out.getvalue().strip()


def _advice(advice: str) -> str:
    """Its commands are code, so that they can be copied. Nothing inside a code span is markup or a mention."""
    pieces = re.split(r" (`(?:vllmbench|pytest) [^`\n]+`)", advice)
    return "".join(
        f" {printable(piece)}" if at % 2 else " " * piece.startswith(" ") + text(piece)
        for at, piece in enumerate(pieces)
    )


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{text(title)}</summary>\n\n{content}\n\n</details>"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {text(line)}" for line in lines)


def _verdict(result: PresetResult) -> str:
    parts = [f"## {_MARKS[overview.colour(result.verdict)]} {text(result.name)}: {result.verdict}"]
    parts += map(text, result.given_up[:MOST_GIVEN_UP])
    parts += [text(overview.headline(result)), _advice(result.advice), *map(text, result.judged_by)]
    if overview.has_a_cause_to_find(result):
        parts.append("To find the cause, repeat the run on that machine, and then run `vllmbench why`.")
    return "\n\n".join(filter(None, parts))


def _details(result: PresetResult) -> list[str]:
    parts = [f"### {text(result.name)}"]
    if worse := overview.worse_rows(result):
        parts.append(table(worse))
    for problem in overview.problems(result):
        parts.append(text(problem.line[:LONGEST_REASON]))
        if problem.details:
            parts.append(block("\n".join(problem.details)[:LONGEST_REASON]))
    lead, changes, timing = overview.explanation(result)
    parts += [text(lead), block("\n".join(changes)) if changes else "", text(timing), text(sharpness(result))]
    found = remarks(result)
    parts.append(_bullets([remark.text for remark in found if not remark.is_usual]))
    if usual := [remark.text for remark in found if remark.is_usual]:
        parts.append(_folded(usual_line(found), _bullets(usual)))
    if rows := list(tables.metric_rows(result, False)):
        parts.append(_folded("All headline metrics", table([tables.Row._fields, *rows])))
    return list(filter(None, parts))


def summary(run: RunResult, limit: int) -> str:
    """Gives a run's verdicts, and then their details. Past `limit` bytes, whole parts are left out."""
    parts = list(map(_verdict, run.presets))
    parts += [part for result in run.presets for part in _details(result)]
    parts.append(block(run.command))
    kept, room = [], limit - len(CUT)
    for part in parts:
        if (size := len(part.encode()) + 2) <= room:
            kept.append(part)
            room -= size
    return "\n\n".join(kept) + ("\n" if len(kept) == len(parts) else CUT)


def change_of(entry: Experiment) -> str:
    moves = (
        f"{key}: {'unset' if old is None else old} -> {'unset' if new is None else new}"
        for key, (old, new) in entry.change.items()
    )
    return "; ".join(moves) or "nothing"


def stack_of(entry: Experiment) -> str:
    shown = (entry.stack.get(key) for key in ("machine", "served.version", "driver", "model"))
    return ", ".join(filter(None, shown))


def experiment_rows(entries: Sequence[Experiment]) -> list[list[str]]:
    head = ["date", "preset", "change", "verdict", "why", "stack", "note", "evidence"]
    return [
        head,
        *(
            [e.time[:10], e.preset, change_of(e), e.verdict, e.reason, stack_of(e), e.note, e.evidence]
            for e in entries
        ),
    ]
