"""The quality checks that a test can ask for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from os import environ
from pathlib import Path
from typing import Any, Literal

from ..client.control import Refused
from ..client.session import Session
from ..errors import InputError, NotApplicable
from ..importers.prompts import to_prompt
from ..importers.rows import read_rows, spelled
from ..presets.library import with_variables
from ..presets.schema import Quality
from ..quality import canaries, cases, needle
from ..quality.cases import Graded, Question
from ..quality.checks import check_question
from ..quality.tools import CASES, grade_tools
from ..records.findings import Code, Flawed
from ..records.raw import Prompt
from ..records.results import Measurement
from ..records.verdicts import Grade
from ..redact import without_home
from ..servers.connection import Connection
from ..workloads.plans import repeated
from ..workloads.realistic import class_prompts
from .base import BenchBase, measuring
from .run import Run

NEEDLE_BUDGET = 64
ANSWER_BUDGET = 256
Length = int | Literal["max"]


@contextmanager
def needing_a_tool_parser(quality: Quality) -> Iterator[None]:
    try:
        yield
    except (Refused, Flawed) as refusal:
        if "enable-auto-tool-choice" in str(refusal) and not quality.tools:
            raise NotApplicable("the server runs without --enable-auto-tool-choice") from None
        raise


class QualityBench(BenchBase):
    """The checks on answers. What is left as None comes from the preset's `quality`."""

    def _budget(self, default: int) -> int:
        return self._preset.sampling.max_tokens or default

    def _tally(self, measurement: Measurement, metric: str, graded: Mapping[str, Graded]) -> Run:
        cases.tally(measurement, metric, graded)
        collapsed = [name for name, grade in measurement.grades.items() if grade is Grade.COLLAPSED]
        self._notebook.report(
            measurement, [(Code.COLLAPSED, f"{n}: {measurement.details[n]}") for n in collapsed]
        )
        return Run(measurement, [found.reply for found in graded.values()])

    def _ask(self, kind: str, metric: str, questions: Sequence[Question]) -> Run:
        budget, prompts = self._budget(ANSWER_BUDGET), [question.prompt for question in questions]
        measurement = self._open(kind, prompts, {}, quality=True, budget=budget)
        if judged := sum(question.model_judged for question in questions):
            measurement.note(Code.MODEL_JUDGED, f"{judged} answer(s) were graded by {self._quality.judge}")
        return self._tally(
            measurement, metric, cases.ask(self._session, questions, budget, self._quality.collapse)
        )

    @measuring
    def needle(
        self,
        length: Length | Sequence[Length],
        depths: Sequence[float] | None = None,
        *,
        needles: int | None = None,
        decoys: int | None = None,
        load: int | None = None,
    ) -> Run:
        """Hides codes in prompts of `length` tokens, or "max". With a `load`, that many requests run beside."""
        quality, session, budget = self._quality, self._session, self._budget(NEEDLE_BUDGET)
        depths = list(quality.needle_depths if depths is None else depths)
        needles, decoys = needles or quality.needles, quality.decoys if decoys is None else decoys
        load = quality.needle_load if load is None else load
        if not depths or not all(0 <= depth <= 1 for depth in depths) or needles + decoys > 12:
            raise InputError("needle: depths run from 0 to 1, and needles and decoys are 12 at most together")
        asked = [length] if isinstance(length, (int, str)) else list(length)
        if "max" in asked and session.context_limit is None:
            raise NotApplicable("the server does not report its context limit")
        lengths = [(session.context_limit or 0) - budget if size == "max" else int(size) for size in asked]
        session.require_room(max(lengths) + budget)
        seed = self._preset.workload.seed
        questions = [
            needle.needle_question(session, n, at, needles, decoys, seed) for n in lengths for at in depths
        ]
        questions.append(
            needle.needle_question(session, min(lengths), None, needles, decoys, seed, depths[0])
        )
        params = {"lengths": lengths, "depths": depths, "needles": needles, "decoys": decoys, "load": load}
        prompts = [question.prompt for question in questions]
        measurement = self._open("needle", prompts, params, quality=True, budget=budget)
        graded = cases.ask(session, questions, budget, quality.collapse, repeated(class_prompts(2), load))
        if graded.pop(needle.CONTROL).grade is Grade.OK:
            measurement.note(
                Code.LEAK, "the control gave a code that its prompt does not hold, so recall proves nothing"
            )
        return self._tally(measurement, "recall", graded)

    @measuring
    def canaries(self, kinds: Sequence[str] | None = None) -> Run:
        """Copy a phrase, do arithmetic, fill JSON fields. Gives `canary_pass_rate`."""
        if not (questions := canaries.canary_questions(self._quality.canaries if kinds is None else kinds)):
            raise NotApplicable("no canaries are chosen; the kinds are copy, arithmetic and json")
        return self._ask("canaries", "canary_pass_rate", questions)

    @measuring
    def structured_output(self) -> Run:
        """Answers under a JSON Schema. Gives `structured_pass_rate`."""
        if not self._quality.structured:
            raise NotApplicable("quality.structured is off")
        return self._ask("structured", "structured_pass_rate", canaries.structured_questions())

    @measuring
    def tool_calls(self) -> Run:
        """Gives `tool_pass_rate`. Skips where the server has no tool parser, unless `quality.tools` is true."""
        if self._quality.tools is False:
            raise NotApplicable("quality.tools is off")
        budget = self._budget(ANSWER_BUDGET)
        prompts = [Prompt.of(text) for text, _ in CASES.values()]
        measurement = self._open("tools", prompts, {}, quality=True, budget=budget)
        with needing_a_tool_parser(self._quality):
            graded = grade_tools(self._session, budget, self._quality.collapse)
        return self._tally(measurement, "tool_pass_rate", graded)

    @measuring
    def checks(
        self, given: str | Path | Sequence[Mapping[str, Any]], check: Callable[..., object] | None = None
    ) -> Run:
        """Your own prompts, each with exact, contains, regex, schema, judge or a `check` function.

        That function takes the answer, or the answer and its row.
        """
        if isinstance(given, (str, Path)):
            rows = read_rows(self._path(given))
        else:
            rows = [(f"checks[{index}]", row) for index, row in enumerate(given)]
        if not rows:
            raise InputError("checks: the list is empty")
        with ExitStack() as cleanup:
            judge, questions = cache(lambda: self._judge(cleanup)), {}
            for number, (where, row) in enumerate(rows, 1):
                fields = {"check": check, **(spelled(row) if isinstance(row, Mapping) else {})}
                name = without_home(str(fields.get("name") or fields.get("id") or f"check {number}"))
                if name in questions:
                    raise InputError(f"{where}: name: '{name}' is used twice; rename one")
                questions[name] = check_question(name, to_prompt(row, where), row, fields, where, judge)
            return self._ask("checks", "check_pass_rate", list(questions.values()))

    def _judge(self, cleanup: ExitStack) -> Session:
        preset = self._references.presets.get(self._quality.judge or "")
        if preset is None or not preset.launch.url:
            raise InputError("a `judge` check needs quality.judge to name a preset with launch.url")
        connection = Connection(with_variables(preset, environ))
        cleanup.callback(connection.close)
        connection.wait_until_ready(self._deployment.resources.say)
        return connection.session
