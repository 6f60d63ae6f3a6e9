"""Rewriting the marked block of a README, and nothing else of it."""

import codecs
import re
from pathlib import Path

from ...errors import InputError
from ...files import MIB, write_atomically

START = "<!-- vllmbench table -->"
END = "<!-- /vllmbench table -->"
LIMIT = 16 * MIB
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")


def _decoded(data: bytes) -> tuple[str, str]:
    """Gives the text with its BOM, and an encoding that turns it into the same bytes again."""
    encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "utf-8")
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError:
        return data.decode("latin-1"), "latin-1"


def _markers(lines: list[str]) -> list[tuple[int, str]]:
    """Finds the lines that are markers. One in a fenced example is not."""
    markers = []
    fence = ""
    for at, line in enumerate(lines):
        text = line.lstrip("\ufeff").strip()
        if fence:
            if text.startswith(fence) and not text.strip(fence[0]):
                fence = ""
        elif opened := _FENCE.match(text):
            fence = opened[1]
        elif text in (START, END):
            markers.append((at, text))
    return markers


def with_table(data: bytes, table: str, where: str) -> bytes:
    text, encoding = _decoded(data)
    lines = _LINE.findall(text)
    markers = _markers(lines)
    if [marker for _, marker in markers] != [START, END]:
        found = ", ".join(f"{marker} on line {at + 1}" for at, marker in markers[:4]) or "no markers"
        raise InputError(
            f"{where}: has {found}, and was not changed; "
            f"put these two lines, once and in this order, where the table goes:\n{START}\n{END}"
        )
    (start, _), (end, _) = markers
    newline = lines[start][len(lines[start].rstrip("\r\n")) :]
    if encoding == "latin-1":  # we cannot know its real encoding, and Markdown reads &#177; in any
        table = table.encode("ascii", "xmlcharrefreplace").decode()
    block = f"\n{table}\n".replace("\n", newline)
    return "".join([*lines[: start + 1], block, *lines[end:]]).encode(encoding)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(LIMIT + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}; check the path") from None


def has_markers(path: Path) -> bool:
    return path.is_file() and bool(_markers(_LINE.findall(_decoded(_read(path))[0])))


def update(path: Path, table: str) -> bool:
    """Puts the table between the markers of a file, and tells whether that changed it."""
    old = _read(path)
    if len(old) > LIMIT:
        raise InputError(f"{path}: is over the limit of {LIMIT // MIB} MiB; use a smaller file")
    new = with_table(old, table, str(path))
    if new != old:
        write_atomically(path.resolve(), new)  # a link stays a link
    return new != old
