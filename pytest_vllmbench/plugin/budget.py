"""Fitting a run to --vllmbench-budget."""

import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import pytest

from ..client.session import Session
from ..errors import VllmbenchError
from ..presets.schema import Workload
from ..records.raw import Prompt
from ..records.results import Cost
from ..records.schedule import GUESS, spoken
from ..workloads import prose
from ..workloads.formulas import tpot_ms
from . import collection
from .planning import Planner

_FIRST_CHOICE = ("decode", "realistic", "audit", "outputs")  # between them, these show most faults
FREE = 0.5  # seconds; such a test as a rule only finds that it does not apply
PROBE_WORDS = 300
PROBE_TOKENS = 16
USUAL_REQUESTS = 3  # one after another in a test, with its warm-up


def _usual_cost(session: Session, workload: Workload) -> Cost | None:
    """Estimates a test of the preset's own sizes from two small requests. The first may compile something."""
    prompt = Prompt.of(" ".join(prose.words("speeds", PROBE_WORDS)))
    with suppress(VllmbenchError):
        reply = session.ask([session.request(prompt, PROBE_TOKENS, force=True) for _ in range(2)])[1]
        if (step_ms := tpot_ms(reply)) and reply.first_token and reply.prompt_tokens:
            prefill = (reply.first_token - reply.sent) * workload.prompt_tokens / reply.prompt_tokens
            return Cost(USUAL_REQUESTS * (prefill + workload.output_tokens * step_ms / 1000))
    return None


class Budget:
    """Before each test it plans the rest anew: the telling tests first, then as many of the others as fit."""

    def __init__(self, seconds: float | None, planner: Planner, presets: Sequence[str]) -> None:
        self._seconds, self._planner, self._presets = seconds or inf, planner, presets
        self._end, self._reserved = time.monotonic() + self._seconds, 0.0

    @property
    def excuse(self) -> str:
        return f"the budget of {spoken(self._seconds)} had no time for it"

    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def has_spare(self, seconds: float) -> bool:
        """Whether so much can be spent without taking it from the tests to come."""
        return seconds < self.seconds_left() - self._reserved

    def admits(self, item: pytest.Item, session: Session, workload: Workload, shares_worker: bool) -> bool:
        if self._seconds == inf:
            return True
        name, planner = collection.preset_of(item) or "", self._planner
        own = planner.tests_of(name, item.session.items)
        coming = own[own.index(item) :] if item in own else [item]
        if name not in planner.live_costs and any(planner.planned(test).source == GUESS for test in coming):
            planner.live_costs[name] = _usual_cost(session, workload)
        seconds = {test: planner.planned(test).cost.seconds for test in coming}
        if seconds[item] < FREE and planner.is_timed(item):
            return True
        presets_left = len(self._presets) - self._presets.index(name) if shares_worker else 1
        left, chosen = self.seconds_left() / presets_left, []
        for test in sorted(coming, key=lambda test: (self._rank(test), seconds[test])):
            if seconds[test] <= left:
                chosen.append(test)
                left -= seconds[test]
        self._reserved = self.seconds_left() - left - (seconds[item] if item in chosen else 0.0)
        return item in chosen

    def _rank(self, item: pytest.Item) -> int:
        """Goes by the test's name, and by what its baseline says that it measures."""
        words = [*getattr(item, "originalname", "").split("_"), *self._planner.kinds(item)]
        return next((rank for rank, kind in enumerate(_FIRST_CHOICE) if kind in words), len(_FIRST_CHOICE))
