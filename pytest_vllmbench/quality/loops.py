"""Finding the stretches of a text that repeat one unit."""

from collections.abc import Iterator
from dataclasses import dataclass

WINDOW = 8
ANCHORS = 12


@dataclass(frozen=True)
class Loop:
    """A stretch of text that repeats one unit."""

    unit: str
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def repeats(self) -> float:
        return self.length / len(self.unit)


def _loop_at(text: str, anchor: int, period: int) -> Loop:
    start, end = anchor - period, anchor
    for step in (256, 16, 1):
        while end + step <= len(text) and text[end : end + step] == text[end - period : end - period + step]:
            end += step
        while start >= step and text[start - step : start] == text[start - step + period : start + period]:
            start -= step
    return Loop(text[start : start + period], start, end)


def loops(text: str) -> Iterator[Loop]:
    """Periodic stretches, found from a few probes so that the cost stays near linear."""
    covered = len(text)
    for anchor in range(len(text) - WINDOW, 0, -max(2 * WINDOW, min(200, len(text) // ANCHORS))):
        earlier = anchor
        for _ in range(12 if anchor < covered else 0):
            earlier = text.rfind(text[anchor : anchor + WINDOW], max(0, anchor - 4000), earlier + WINDOW - 1)
            if earlier < 0:
                break
            period = anchor - earlier
            behind, ahead = text[max(0, earlier - period) : earlier], text[anchor : anchor + period]
            if (
                text[earlier:anchor] in (behind, ahead)
                and (loop := _loop_at(text, anchor, period)).repeats >= 2
            ):
                covered = loop.start if loop.repeats > 12 else covered
                yield loop
