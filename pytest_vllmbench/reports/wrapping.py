"""Fitting text to the width of a terminal. Commands and paths stay whole, so that they can be copied."""

import re
import textwrap

from rich.cells import cell_len, chop_cells, set_cell_size

_COMMAND = re.compile(r"`(?:vllmbench|pytest) [^`]+`")
_PATH = re.compile(r"[~.\w-]*(/[^/\s]+){2,}")
_GLUE = "\0"  # stands for the spaces of a command meanwhile


def wrapped(text: str, width: int) -> list[str]:
    """Breaks a text into lines. All but its first are indented."""
    lines = []
    for at, paragraph in enumerate(
        _COMMAND.sub(lambda found: found[0].replace(" ", _GLUE), text).split("\n")
    ):
        first = "  " if at and not paragraph.startswith(" ") else ""
        indent = "    " if at or paragraph.startswith(" ") else "  "
        for line in textwrap.wrap(
            paragraph,
            width,
            initial_indent=first,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        ):
            stays_whole = _GLUE in line or _PATH.fullmatch(line.strip())
            lines += [line.replace(_GLUE, " ")] if stays_whole else chop_cells(line, width)
    return lines


def clipped(text: str, width: int) -> str:
    """Cuts off the end of a line that is too long."""
    return text if cell_len(text) <= width else set_cell_size(text, width - 3).rstrip(", ") + "..."


def abridged(name: str, width: int) -> str:
    """Cuts the middle out of a name that is too long, since tests often differ only at the end."""
    if len(name) <= width:
        return name
    start = width // 3
    return f"{name[:start]}...{name[start + 3 - width :]}"
