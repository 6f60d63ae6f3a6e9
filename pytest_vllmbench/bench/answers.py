"""The quality checks that a test can ask for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from os import environ
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace
from typing_extensions import Unpack

from ..client.control import Refused
from ..client.session import Session
from ..errors import InputError, InvalidMeasurement, NotApplicable, Unused
from ..gate.baseline import LARGE_SET
from ..importers.prompts import to_prompt
from ..importers.rows import read_rows, spelled
from ..presets.expectations import parse_expectations
from ..presets.library import with_variables
from ..quality import canaries, cases, needle
from ..quality.cases import Graded, Question
from ..quality.checks import CHECK_KEYS, check_question
from ..quality.tools import grade_tools, parser_flaws
from ..records.description import Task
from ..records.findings import Code, Flaw, Flawed
from ..records.raw import Prompt
from ..records.results import Measurement
from ..records.verdicts import Grade
from ..redact import without_home
from ..servers.connection import Connection
from ..workloads.plans import repeated
from ..workloads.realistic import class_prompts
from ..workloads.toolbox import CASES, PARALLEL
from .base import BenchBase, Overrides, measuring
from .run import Run
from .speed import at_least

NEEDLE_BUDGET, TOKENS_PER_CODE = 64, 32
ANSWER_BUDGET = 256
THINKING_ROOM = 4096
_FLOOR_OF = {"recall": "min_recall"} | dict.fromkeys(
    ("canary_pass_rate", "tool_pass_rate", "agent_pass_rate"), "min_pass_rate"
)
Length = int | Literal["max"]


class QualityBench(BenchBase):
    """The checks on answers. What is left as None comes from the preset's `quality`."""

    def _budget(self, default: int) -> int:
        return self._preset.sampling.max_tokens or default

    def _with_thoughts(self, budget: int, prompt_tokens: int | None = None) -> int:
        """The answer's budget, and room to think before it unless the user has set the whole."""
        if self._preset.sampling.max_tokens or not self._session.thinks:
            return budget
        limit = self._session.context_limit or 1 << 20
        room = limit // 3 if prompt_tokens is None else limit - prompt_tokens
        return max(budget, min(budget + THINKING_ROOM, room))

    @contextmanager
    def _needing_tools(self) -> Iterator[None]:
        if self._quality.tools is False:
            raise Unused("quality.tools is off")
        try:
            if self._session.description.tools is not False:
                yield
                return
        except (Refused, Flawed) as refusal:  # a gateway is not described, and may have a vLLM behind it
            if "enable-auto-tool-choice" not in str(refusal):
                raise
        flags = "it needs --enable-auto-tool-choice, and a --tool-call-parser that fits its model"
        if self._quality.tools:
            raise InvalidMeasurement(f"quality.tools is true, and the server makes no tool call; {flags}")
        self._session.require_chat()
        raise NotApplicable(f"the server makes no tool call; {flags}")

    def _demanded(self, metric: str) -> float:
        """The pass rate that the user asked for, or 0."""
        quality, expected = self._quality, parse_expectations(self._preset.expect)
        floors = {"recall": quality.required_recall, "check_pass_rate": quality.min_pass_rate}
        limits = [wanted.limit() for wanted in expected if wanted.metric == metric and ">" in wanted.operator]
        return max([floors.get(metric, quality.required_pass_rate), *limits])

    def _tally(
        self, measurement: Measurement, metric: str, graded: Mapping[str, Graded], flaws: Iterable[Flaw] = ()
    ) -> Run:
        collapsed = [
            (Code.COLLAPSED, f"{n}: {g.story}") for n, g in graded.items() if g.grade is Grade.COLLAPSED
        ]
        cases.tally(measurement, metric, graded, self._demanded(metric))
        self._notebook.report(measurement, [*collapsed, *flaws])
        missed = [name for name, found in graded.items() if found.grade is Grade.MISSED]
        floor = _FLOOR_OF.get(metric)
        if missed and floor and not self._quality.states(floor) and not self._entry(measurement):
            measurement.note(
                Code.MISSES,
                f"{len(missed)} of {len(graded)} were missed, which may be all that this model can do; "
                f"quality.{floor} would make that fail. In {missed[0]}: {graded[missed[0]].story}",
            )
        return Run(measurement, [found.reply for found in graded.values()])

    def _ask(self, kind: str, metric: str, questions: Sequence[Question], concurrency: int) -> Run:
        at_least(1, concurrency=concurrency)
        budget, prompts = self._budget(ANSWER_BUDGET), [question.prompt for question in questions]
        measurement = self._open(kind, prompts, {}, quality=True, budget=budget)
        if judged := sum(question.model_judged for question in questions):
            measurement.note(Code.MODEL_JUDGED, f"{judged} answer(s) were graded by {self._quality.judge}")
        budget, collapse = self._with_thoughts(budget), self._quality.collapse
        graded = cases.ask(self._session, questions, budget, collapse, concurrency=concurrency)
        # In a small set each item counts, and a batch can tip a near tie.
        missed = [question for question in questions if graded[question.name].grade is Grade.MISSED]
        if missed and concurrency > 1 and len(questions) < LARGE_SET:
            graded |= cases.ask(self._session, missed, budget, collapse)
        return self._tally(measurement, metric, graded)

    @measuring
    def needle(
        self,
        length: Length | Sequence[Length],
        depths: Sequence[float] | None = None,
        *,
        needles: int | None = None,
        decoys: int | None = None,
        load: int | None = None,
        together: bool = False,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Hides codes in prompts of `length` tokens, or "max". With a `load`, that many requests run beside.

        Each depth has a prompt of its own, unless they are hidden `together`.
        """
        quality, session = self._quality, self._session
        session.require_chat()
        depths = list(quality.needle_depths if depths is None else depths)
        needles, decoys = needles or quality.needles, quality.decoys if decoys is None else decoys
        load = quality.needle_load if load is None else load
        if not depths or not all(0 <= depth <= 1 for depth in depths) or needles + decoys > 12:
            raise InputError("needle: depths run from 0 to 1, and needles and decoys are 12 at most together")
        together = together and needles * len(depths) + decoys <= len(needle.DOORS)
        budget = self._budget(max(NEEDLE_BUDGET, TOKENS_PER_CODE * needles * len(depths) * together))
        asked = [length] if isinstance(length, (int, str)) else list(length)
        if "max" in asked and session.context_limit is None:
            raise NotApplicable("the server does not report its context limit")
        longest = (session.context_limit or 0) - self._with_thoughts(budget)
        lengths = [longest if size == "max" else int(size) for size in asked]
        session.require_room(max(lengths) + budget)
        seed = self._preset.workload.seed
        params = {"lengths": lengths, "depths": depths, "needles": needles, "decoys": decoys, "load": load}
        if together:
            params["together"] = True
            questions = needle.shared_questions(session, lengths, depths, needles, decoys, seed)
        else:
            questions = [
                needle.needle_question(session, n, at, needles, decoys, seed)
                for n in lengths
                for at in depths
            ]
            questions.append(
                needle.needle_question(session, min(lengths), None, needles, decoys, seed, depths[0])
            )
        prompts = [question.prompt for question in questions]
        measurement = self._open("needle", prompts, params, quality=True, budget=budget)
        beside = [
            session.request(prompt, 4 * budget, force=True) for prompt in repeated(class_prompts(2), load)
        ]
        graded = cases.ask(
            session, questions, self._with_thoughts(budget, max(lengths)), quality.collapse, beside
        )
        if graded.pop(needle.CONTROL).grade is Grade.OK:
            measurement.note(
                Code.LEAK, "the control gave a code that its prompt does not hold, so recall proves nothing"
            )
        return self._tally(measurement, "recall", graded)

    @measuring
    def canaries(
        self, kinds: Sequence[str] | None = None, *, concurrency: int = 1, **overrides: Unpack[Overrides]
    ) -> Run:
        """Copy a phrase, do arithmetic, fill JSON fields. Gives `canary_pass_rate`."""
        if not (questions := canaries.canary_questions(self._quality.canaries if kinds is None else kinds)):
            raise Unused("no canaries are chosen; the kinds are copy, arithmetic and json")
        self._session.require_chat()
        return self._ask("canaries", "canary_pass_rate", questions, concurrency)

    @measuring
    def structured_output(self, *, concurrency: int = 1, **overrides: Unpack[Overrides]) -> Run:
        """Answers under a JSON Schema. Gives `structured_pass_rate`."""
        if not self._quality.structured:
            raise Unused("quality.structured is off")
        self._session.require_chat()
        return self._ask("structured", "structured_pass_rate", canaries.structured_questions(), concurrency)

    @measuring
    def tool_calls(self, **overrides: Unpack[Overrides]) -> Run:
        """Gives `tool_pass_rate`. Skips where the server has no tool parser, unless `quality.tools` is true."""
        budget, prompts = self._budget(ANSWER_BUDGET), [Prompt.of(text) for text, _ in CASES.values()]
        with self._needing_tools():
            measurement = self._open("tools", prompts, {}, quality=True, budget=budget)
            entry = self._entry(measurement)
            parallel = PARALLEL in entry.grades if entry else bool(self._session.description.parallel_calls)
            graded = grade_tools(self._session, self._with_thoughts(budget), self._quality.collapse, parallel)
        return self._tally(measurement, "tool_pass_rate", graded, parser_flaws(graded, self._session.greedy))

    @measuring
    def checks(
        self,
        given: str | Path | Sequence[Mapping[str, Any]],
        check: Callable[..., object] | None = None,
        *,
        concurrency: int = 1,
        **overrides: Unpack[Overrides],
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
        self._session.require_task(Task.GENERATE)
        folder = self._path(given).parent if isinstance(given, (str, Path)) else self._path(".")
        prompts = self._servable([to_prompt(row, where, folder, CHECK_KEYS) for where, row in rows])
        with ExitStack() as cleanup:
            judge, questions = cache(lambda: self._judge(cleanup)), {}
            for number, ((where, row), prompt) in enumerate(zip(rows, prompts, strict=True), 1):
                fields = {"check": check, **(spelled(row) if isinstance(row, Mapping) else {})}
                name = without_home(str(fields.get("name") or fields.get("id") or f"check {number}"))
                if name in questions:
                    raise InputError(f"{where}: name: '{name}' is used twice; rename one")
                prompt = replace(prompt, unused=()) if fields["check"] else prompt  # it may read any key
                questions[name] = check_question(name, prompt, row, fields, where, judge)
            return self._ask("checks", "check_pass_rate", list(questions.values()), concurrency)

    def _judge(self, cleanup: ExitStack) -> Session:
        preset = self._references.presets.get(self._quality.judge or "")
        if preset is None or not preset.launch.url:
            raise InputError("a `judge` check needs quality.judge to name a preset with launch.url")
        connection = Connection(with_variables(preset, environ))
        cleanup.callback(connection.close)
        connection.wait_until_ready(self._deployment.resources.say)
        connection.describe({}, lambda line: None)
        return connection.session
