"""What a run is expected to take, and times as people write them."""

import re

from msgspec import Struct

from ..errors import InputError
from .results import Cost

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?(d|h|m|s)(?:in)? ?"


def parse_duration(text: str, where: str) -> float:
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text.lower()))
    if not (re.fullmatch(f"(?:{_PART})+", text.lower()) and seconds):
        raise InputError(
            f"{where}: '{text}' is not a time; write it with its unit, such as 90s, 10m or 1h30m"
        )
    return seconds


def spoken(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Cell(Struct, frozen=True):
    """One test in a plan."""

    test: str
    cost: Cost | None  # None where its code does not tell
    guessed: bool  # else it is from the baseline
    quality: bool


class Schedule(Struct, frozen=True):
    """The plan of one preset."""

    cells: list[Cell]
    boot_seconds: float  # of all the servers that its tests need
    boot_guessed: bool
    boots: int  # of its baseline

    @property
    def guessed(self) -> bool:
        return self.boot_guessed or any(cell.guessed for cell in self.cells)

    def seconds(self, *, recording: bool = False, quality: bool = True) -> float:
        """Of one run, with its boot."""
        costs = [cell.cost for cell in self.cells if cell.cost and (quality or not cell.quality)]
        return self.boot_seconds + sum(cost.seconds + cost.more_seconds * recording for cost in costs)
