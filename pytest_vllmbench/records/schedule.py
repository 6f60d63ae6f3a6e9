"""What a run is expected to take, and times as people write them."""

import re

from msgspec import Struct

from ..errors import InputError
from .results import Cost

GUESS = "a guess"
GUESSED_TEST = Cost(15.0, more_seconds=5.0)
GUESSED_BOOT = 180.0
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


class Timing(Struct, frozen=True):
    """What a boot and its tests took somewhere."""

    source: str  # in words, such as "the baseline"
    costs: dict[str, Cost]  # by test
    boot_seconds: float


class PlannedTest(Struct, frozen=True):
    """One test in a plan."""

    test: str
    cost: Cost
    source: str
    quality: bool


class Schedule(Struct, frozen=True):
    """The plan of one preset."""

    tests: list[PlannedTest]
    boot_seconds: float  # of all the servers that its tests need
    boot_source: str
    boots: int  # of its baseline

    @property
    def sources(self) -> list[str]:
        of_the_boot = [self.boot_source] if self.boot_seconds else []
        return list(dict.fromkeys([*(test.source for test in self.tests), *of_the_boot]))

    def seconds(self, *, recording: bool = False, quality: bool = True) -> float:
        """Gives the time of one run, with its boot."""
        costs = [test.cost for test in self.tests if quality or not test.quality]
        return self.boot_seconds + sum(cost.seconds + cost.more_seconds * recording for cost in costs)
