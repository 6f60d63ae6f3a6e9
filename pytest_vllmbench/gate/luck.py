"""How tokens per step moved over paired prompts, and how much of that may be luck in the text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import expm1, log, sqrt
from statistics import fmean

from ..records.catalog import OF_THE_WALL
from ..records.results import Drafted
from .abba import t_quantile
from .rule import variance

ONE_PROMPT = 0.15  # the luck to expect of a new answer, which counts as one more prompt
NO_LUCK = 200  # degrees of freedom
SHOWN = 0.01  # the chance under which a move is put into words
SMALLEST = 0.005


@dataclass(frozen=True)
class Pair:
    """One prompt on two setups."""

    gain: float  # in log tokens per step
    new_text: bool


def pairs_of(old: Mapping[str, Drafted], new: Mapping[str, Drafted]) -> dict[str, Pair]:
    """A side that does not speculate makes one token in a step, and that is no matter of luck."""
    if not (old and new):
        sign = 1 if new else -1
        return {name: Pair(sign * log(one.tokens_per_step), False) for name, one in (old or new).items()}
    return {
        name: Pair(
            log(one.tokens_per_step / old[name].tokens_per_step), not one.text or one.text != old[name].text
        )
        for name, one in new.items()
        if name in old
    }


@dataclass(frozen=True)
class Shift:
    """The mean gain of some pairs. A new text is as lucky on every boot, so only more prompts lower its error."""

    gain: float
    error: float
    prompts: int
    new_texts: int

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Shift":
        gains, count, new = [pair.gain for pair in pairs], len(pairs), sum(pair.new_text for pair in pairs)
        squares = (count - 1) * variance(gains)
        return cls(fmean(gains), sqrt(squares + ONE_PROMPT**2 * new / count) / count, count, new)

    @property
    def freedom(self) -> int:
        return min(NO_LUCK, self.prompts + 2) if self.new_texts else NO_LUCK

    def reach(self, tail: float) -> float:
        return t_quantile(tail, self.freedom) * self.error

    def luck_in(self, metric: str, streams: int) -> float:
        """The deviation that new texts give a metric. A batch takes as long as its unluckiest answer."""
        at_once = min(self.prompts, streams) if metric.partition(".")[0] in OF_THE_WALL else 1
        return self.error * sqrt(at_once) if self.new_texts else 0.0


def _unchanged(change: float, doubt: str) -> str:
    return f"unchanged within the {doubt}" if abs(change) > 0.02 else "unchanged"


def which_moved(slower: float | None, step_reach: float, shift: Shift | None) -> str:
    """Such as "steps 4% faster, acceptance unchanged". `slower` is the log change of the step time."""
    parts = []
    if slower is not None:
        moved = f"{abs(expm1(slower)):.1%} {'slower' if slower > 0 else 'faster'}"
        parts.append(
            f"steps {moved if abs(slower) > max(SMALLEST, step_reach) else _unchanged(slower, 'noise')}"
        )
    if shift and abs(shift.gain) > max(SMALLEST, shift.reach(SHOWN)):
        parts.append(f"acceptance {'up' if shift.gain > 0 else 'down'} {abs(expm1(shift.gain)):.1%}")
    elif shift:
        parts.append(f"acceptance {_unchanged(shift.gain, 'luck of the text')}")
    return ", ".join(parts)
