"""Fitting a run to --vllmbench-budget."""

import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import pytest

from ..client.session import Session
from ..errors import VllmbenchError
from ..records.raw import Prompt
from ..records.schedule import spoken
from ..workloads import prose
from ..workloads.estimates import Speeds
from ..workloads.formulas import tpot_ms
from . import collection
from .planning import Planner, calls_in

_FIRST_CHOICE = ("decode", "realistic", "audit", "outputs")  # between them, these show most faults
FREE = 0.5  # seconds; such a test as a rule only finds that it does not apply
PROBE_WORDS, PROBE_TOKENS = 300, 16


def _speeds_of(session: Session) -> Speeds:
    """From the second of two requests, since the first may compile something."""
    prompt = Prompt.of(" ".join(prose.words("speeds", PROBE_WORDS)))
    with suppress(VllmbenchError):
        reply = session.ask([session.request(prompt, PROBE_TOKENS, force=True) for _ in range(2)])[1]
        if (step := tpot_ms(reply)) and reply.first_token and reply.prompt_tokens:
            return Speeds(1000 / step, reply.prompt_tokens / (reply.first_token - reply.sent))
    return Speeds()


class Budget:
    """Before each test it plans the rest anew: the telling tests first, then as many of the others as fit."""

    def __init__(self, seconds: float | None, planner: Planner, presets: Sequence[str]) -> None:
        self._seconds, self._planner, self._presets = seconds or inf, planner, presets
        self._end, self._reserved = time.monotonic() + self._seconds, 0.0

    @property
    def excuse(self) -> str:
        return f"the budget of {spoken(self._seconds)} had no time for it"

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def has_spare(self, seconds: float) -> bool:
        """Whether so much can be spent without taking it from the tests to come."""
        return seconds < self.left - self._reserved

    def admits(self, item: pytest.Item, session: Session, shares_worker: bool) -> bool:
        if self._seconds == inf:
            return True
        name, planner = collection.preset_of(item) or "", self._planner
        own = planner.tests_of(name, item.session.items)
        coming = own[own.index(item) :] if item in own else [item]
        if name not in planner.speeds and any(planner.cell(test).guessed for test in coming):
            planner.speeds[name] = _speeds_of(session)
        if (cost := planner.cell(item).cost) and cost.seconds < FREE:
            return True
        seconds = {test: cost.seconds if (cost := planner.cell(test).cost) else 0.0 for test in coming}
        presets_left = len(self._presets) - self._presets.index(name) if shares_worker else 1
        left, chosen = self.left / presets_left, []
        for test in sorted(coming, key=lambda test: (_rank(test), seconds[test])):
            if seconds[test] <= left:
                chosen.append(test)
                left -= seconds[test]
        self._reserved = self.left - left - (seconds[item] if item in chosen else 0.0)
        return item in chosen


def _rank(item: pytest.Item) -> int:
    names = [call.name for call in calls_in(item)]
    return next((rank for rank, name in enumerate(_FIRST_CHOICE) if name in names), len(_FIRST_CHOICE))
