"""Files of rows that users write: JSON Lines, a JSON list, CSV, or a line of text for each."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import MIB, pasting_fix, read_text
from ..presets.flags import words_of

ROWS_LIMIT = 64 * MIB
_SPACE = re.compile(r"\s*")
_STRUCTURED = (
    "messages",
    "conversations",
    "conversation",
    "images",
    "hash_ids",
    "contains",
    "schema",
    "json_schema",
    "stop",
)
# A line that has one of these as a whole cell. Each file needs a column for its prompts or its times.
_HEADER = re.compile(
    r"(?i)(^|[^\w ])[ _-]*(prompt|text|question|instruction|input|content|turns|messages|conversations?|body"
    r"|at|time[ _-]?stamp([ _-]?ms)?)[ _-]*([^\w ]|$)"
)
_WRAPPERS = ("prompts", "data", "requests", "checks", "rows", "items")


def spelled(row: Mapping[str, Any]) -> dict[str, Any]:
    return {"_".join(words_of(str(key))): value for key, value in row.items()}


def pick(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def require_whole_characters(row: Any, where: str) -> None:
    """JSON can spell half of a UTF-16 pair, which no server or file takes."""
    if found := re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False, default=str)):
        raise InputError(
            f"{where}: holds half of an emoji (\\u{ord(found[0]):x}), as text that was cut does; remove it"
        )


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if key in row and row[key] != value:
            raise ValueError(f"'{key}' is set twice")
        row[key] = value
    return row


def _json_rows(text: str, path: Path, wrappers: Sequence[str]) -> list[tuple[str, Any]]:
    rows, position, line, counted = [], 0, 1, 0
    decoder = json.JSONDecoder(object_pairs_hook=_once_each)
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            fix = pasting_fix(text, error.lineno) or (
                "remove the comment"
                if text.startswith(("#", "//", "/*"), error.pos)
                else "check its quotes and commas"
            )
            raise InputError(f"{path}:{error.lineno}: is not valid JSON: {error.msg}; {fix}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{line}: is not usable JSON: {error}") from None
        rows.append((f"{path}:{line}", value))
    if len(rows) == 1:
        only = rows[0][1]
        listed = pick(spelled(only), *wrappers) if isinstance(only, dict) else only
        one_conversation = isinstance(listed, list) and all(
            isinstance(t, dict) and "role" in t for t in listed[:1]
        )
        if isinstance(listed, list) and not (listed and one_conversation):
            return [(f"{path}: item {number}", row) for number, row in enumerate(listed, 1)]
    return rows


def _cell(column: str, text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if "_".join(words_of(column)) in _STRUCTURED and text.lstrip()[:1] in ("[", "{"):
            return json.loads(text)
    return text


def _require_header_first(text: str, path: Path) -> None:
    """Raises where a title or a fence stands above the names of the columns."""
    lines = [
        (number, line) for number, line in enumerate(text.split("\n", 20)[:20], 1) if line.strip(' ,;\t"')
    ]
    headers = [number for number, line in lines if _HEADER.search(line)]
    if headers and headers[0] != lines[0][0]:
        raise InputError(f"{path}:{headers[0]}: names the columns; delete the lines above it")


def _csv_rows(text: str, path: Path) -> list[tuple[str, Any]]:
    """Its first line names the columns, and shows whether commas, semicolons or tabs part them."""
    if hint := re.match(r"sep=(.)\n", text):  # as Excel writes
        text = "\n" + text[hint.end() :]
    _require_header_first(text, path)
    head = text.lstrip("\n").partition("\n")[0]
    csv.field_size_limit(ROWS_LIMIT)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=hint[1] if hint else max(",;\t", key=head.count),
        strict=True,
        skipinitialspace=True,
    )
    try:
        (_, names), *lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))] or [
            (0, [])
        ]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: is not valid CSV: {error}; check its quotes") from None
    for name in (name for name, count in Counter(map(str.strip, names)).items() if name and count > 1):
        raise InputError(f"{path}: the column '{name}' is there twice; keep one")
    if lines and lines[-1][1][0].strip(" :").lower() in ("total", "totals"):
        raise InputError(f"{path}:{lines[-1][0]}: is a row of totals; delete it")
    rows: list[tuple[str, Any]] = []
    for number, cells in lines:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}:{number}: has more cells than there are columns; quote a text with a comma in it"
            )
        rows.append(
            (
                f"{path}:{number}",
                {n: _cell(n, c) for n, c in zip(names, cells, strict=False) if c and n.strip()},
            )
        )
    return rows


def read_rows(path: Path, wrappers: Sequence[str] = _WRAPPERS) -> list[tuple[str, Any]]:
    """Each row, with where it stands. A lone object may hold the rows under one of the `wrappers`."""
    text = read_text(path, ROWS_LIMIT)
    if path.suffix.lower() in (".xlsx", ".yaml", ".yml", ".parquet"):
        raise InputError(f"{path}: this format is not read; save it as JSON Lines, JSON, CSV or plain text")
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = _csv_rows(text, path)
    elif path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\[\s*[{"])', text):
        rows = _json_rows(text, path, wrappers)
    else:
        rows = [
            (f"{path}:{number}", line.strip())
            for number, line in enumerate(text.split("\n"), 1)
            if line.strip()
        ]
    if not rows:
        raise InputError(f"{path}: is empty; add at least one row")
    for where, row in rows if re.search(r"(?i)\\ud[89a-f]", text) else ():
        require_whole_characters(row, where)
    return rows
