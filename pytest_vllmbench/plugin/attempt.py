"""One run of one test, from its setup to its teardown."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from ..bench.notebook import Notebook
from ..errors import InputError, InvalidMeasurement, ServerError
from ..presets.rules import changed_rules
from ..presets.schema import Preset
from ..records.inquiry import Inquiry
from ..records.raw import Prompt, Reply
from ..records.results import Case
from ..records.verdicts import Cause
from ..redact import printable, scrub, scrub_shortened
from ..servers.deployment import Deployment
from .variants import Variant

MESSAGE_LIMIT = 8000
Outcome = Literal["passed", "failed", "skipped"]


class Failed(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """A failure of ours: a message with its cause, and no traceback."""

    __module__ = "builtins"  # as pytest's own has, or its summary shows our module in place of the message

    def __init__(self, cause: Cause, message: str, by_gate: bool = False) -> None:
        label = "fast-but-invalid: " if cause is Cause.QUALITY else ""
        super().__init__(printable(label + message), pytrace=False)
        self.cause, self.by_gate = cause, by_gate


def failure_text(report: pytest.TestReport, error: BaseException | None = None) -> str:
    """Gives a failure's message, without its traceback or any secret."""
    crash = getattr(report.longrepr, "reprcrash", None)
    text = error.msg if isinstance(error, Failed) else crash.message if crash else report.longreprtext
    return scrub(scrub_shortened(text.removeprefix("Failed: ")))[:MESSAGE_LIMIT]


@dataclass(frozen=True)
class Visit:
    """What one test put on a server, so that another boot can be given the same."""

    item: pytest.Item
    rounds: dict[str, int]  # of each measurement
    seconds: float
    skipped: bool


@dataclass
class Attempt:
    """Gathers the reports of a test and of its subtests into one case."""

    item: pytest.Item
    name: str  # of the selected preset
    key: str
    variant: Variant
    preset: Preset  # after markers, and after any override of the fixture
    written_rules: dict[str, Any]
    earlier: list[Case]
    confirming: bool
    rested: bool = False  # its confirming boot has not served what the first one had
    repeats: Visit | None = None  # the attempt whose rounds it plays again
    deployment: Deployment | None = None
    notebook: Notebook | None = None
    outcome: Outcome = "skipped"
    cause: Cause = Cause.NONE
    message: str = "its body did not run"
    by_gate: bool = False
    expected_to_fail: bool = False
    skip_reason: str | None = None  # kept where the gate turns the skip into a failure
    calling: bool = False  # reports that come meanwhile are those of subtests
    wants_confirming: bool = False
    wants_load: bool = False  # this boot would clear its loss, if it had had the same load
    over_budget: bool = False
    unused: bool = False
    seconds: float = 0.0  # of its body
    inquiry: Inquiry | None = None

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.seconds = time.monotonic() - began

    def check_reply(self, prompt: Prompt, reply: Reply) -> Iterator[str]:
        try:
            complaints = self.item.ihook.pytest_vllmbench_check_reply(
                prompt=prompt, reply=reply.expanded(), item=self.item
            )
        except (AssertionError, pytest.fail.Exception) as error:
            complaints = [str(error) or "an assert in pytest_vllmbench_check_reply failed"]
        for said in complaints:
            if said is False:  # it reads as "not right", and must never pass
                yield "a check rejected it"
            elif said is not True and said == 0:
                raise InputError(
                    f"pytest_vllmbench_check_reply returned {said!r}, which could mean right or wrong; "
                    "return None for a right reply, and a complaint for a wrong one"
                )
            elif said and said is not True:
                yield str(said)

    def cause_of(self, error: BaseException | None, when: str) -> tuple[Cause, bool]:
        """Why it failed, and whether its measurements alone already say so."""
        measurements = self.notebook.measurements if self.notebook else []
        if isinstance(error, Failed):
            return error.cause, error.by_gate
        if isinstance(error, AssertionError) and when == "call":
            quality = self.item.get_closest_marker("vllm_quality") or any(
                m.quality for m in measurements[-1:]
            )
            return Cause.QUALITY if quality else Cause.THRESHOLD, False
        return Cause.INVALID if isinstance(error, (InvalidMeasurement, ServerError)) else Cause.OTHER, False

    def absorb(self, report: pytest.TestReport, error: BaseException | None) -> None:
        if self.outcome == "failed" and not (self.by_gate and report.failed):
            is_news = report.failed and self.cause_of(error, report.when or "")[0] is Cause.OTHER
            if is_news and (text := failure_text(report, error)) not in self.message:
                self.message += f"\nand then: {text}"
        elif report.failed:
            self.outcome, self.message = "failed", failure_text(report, error)
            self.cause, self.by_gate = self.cause_of(error, report.when or "")
        elif report.skipped and hasattr(report, "wasxfail"):
            self.outcome, self.expected_to_fail, self.message = "skipped", True, "it is expected to fail"
        elif report.skipped and isinstance(report.longrepr, tuple) and report.when != "teardown":
            self.outcome, self.message = "skipped", scrub(report.longrepr[2].removeprefix("Skipped: "))
        elif report.when == "call":
            self.outcome, self.message = "passed", ""

    def case(self) -> Case:
        # An expected failure is nothing to compare or record.
        notebook = None if self.expected_to_fail else self.notebook
        skipped = self.by_gate and self.skip_reason is not None
        return Case(
            self.key,
            "skipped" if skipped else self.outcome,
            nodeid=scrub(self.item.nodeid),
            cause=self.cause,
            message=self.skip_reason or "" if skipped else self.message,
            measurements=list(notebook.measurements) if notebook else [],
            by_gate=self.by_gate,
            skips=list(notebook.skips) if notebook else [],
            variant=self.variant.label,
            rules=changed_rules(self.written_rules, self.preset),
            earlier=self.earlier,
            confirming=self.confirming,
            cost=notebook.cost(self.seconds) if notebook and not self.over_budget else None,
            over_budget=self.over_budget,
            unused=self.unused,
            rested=self.rested,
            inquiry=self.inquiry,
        )

    def visit(self) -> Visit:
        measurements = self.notebook.measurements if self.notebook else []
        rounds = {
            m.key: max(len(one.rounds) for one in m.metrics.values()) for m in measurements if m.metrics
        }
        return Visit(self.item, rounds, self.seconds, self.outcome == "skipped")
