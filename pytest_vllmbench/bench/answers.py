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
from ..quality import agent as help_desk
from ..quality import cases
from ..quality.canaries import canary_questions, structured_questions
from ..quality.cases import Graded, Question
from ..quality.checks import CHECK_KEYS, check_question
from ..quality.needle import CONTROL, DOORS, needle_question, shared_questions
from ..quality.thinking import ask as ask_with_thinking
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
from .call import Call, Overrides
from .rounds import at_least
from .run import Run

NEEDLE_BUDGET, TOKENS_PER_CODE = 64, 32
ANSWER_BUDGET = 256
THINKING_BUDGET = 1024
THINKING_ROOM = 4096
_FLOOR_OF = {"recall": "min_recall"} | dict.fromkeys(
    ("canary_pass_rate", "tool_pass_rate", "agent_pass_rate"), "min_pass_rate"
)
Length = int | Literal["max"]


def _budget_of(call: Call, default: int) -> int:
    return call.preset.sampling.max_tokens or default


def _with_thoughts(call: Call, budget: int, prompt_tokens: int | None = None) -> int:
    """The answer's budget, and room to think before it unless the user has set the whole."""
    if call.preset.sampling.max_tokens or not call.session.thinks:
        return budget
    limit = call.session.context_limit or 1 << 20
    room = limit // 3 if prompt_tokens is None else limit - prompt_tokens
    return max(budget, min(budget + THINKING_ROOM, room))


@contextmanager
def _needing_tools(call: Call) -> Iterator[None]:
    if call.quality.tools is False:
        raise Unused("quality.tools is off")
    try:
        if call.session.description.tools is not False:
            yield
            return
    except (Refused, Flawed) as refusal:  # a gateway is not described, and may have a vLLM behind it
        if "enable-auto-tool-choice" not in str(refusal):
            raise
    flags = "it needs --enable-auto-tool-choice, and a --tool-call-parser that fits its model"
    if call.quality.tools:
        raise InvalidMeasurement(f"quality.tools is true, and the server makes no tool call; {flags}")
    call.session.require_chat()
    raise NotApplicable(f"the server makes no tool call; {flags}")


def _demanded(call: Call, metric: str) -> float:
    """The pass rate that the user asked for, or 0."""
    quality, expected = call.quality, parse_expectations(call.preset.expect)
    floors = {"recall": quality.required_recall, "check_pass_rate": quality.min_pass_rate}
    limits = [wanted.limit() for wanted in expected if wanted.metric == metric and ">" in wanted.operator]
    return max([floors.get(metric, quality.required_pass_rate), *limits])


def _tally(
    call: Call,
    measurement: Measurement,
    metric: str,
    graded: Mapping[str, Graded],
    flaws: Iterable[Flaw] = (),
) -> Run:
    collapsed = [(Code.COLLAPSED, f"{n}: {g.story}") for n, g in graded.items() if g.grade is Grade.COLLAPSED]
    cases.tally(measurement, metric, graded, _demanded(call, metric))
    call.notebook.report(measurement, [*collapsed, *flaws])
    missed = [name for name, found in graded.items() if found.grade is Grade.MISSED]
    floor = _FLOOR_OF.get(metric)
    if missed and floor and not call.quality.states(floor) and not call.entry(measurement):
        measurement.note(
            Code.MISSES,
            f"{len(missed)} of {len(graded)} were missed, which may be all that this model can do; "
            f"quality.{floor} would make that fail. In {missed[0]}: {graded[missed[0]].story}",
        )
    return Run(measurement, [found.reply for found in graded.values()])


def _ask(call: Call, kind: str, metric: str, questions: Sequence[Question], concurrency: int) -> Run:
    at_least(1, concurrency=concurrency)
    budget, prompts = _budget_of(call, ANSWER_BUDGET), [question.prompt for question in questions]
    measurement = call.open(kind, prompts, {}, quality=True, budget=budget)
    if judged := sum(question.model_judged for question in questions):
        measurement.note(Code.MODEL_JUDGED, f"{judged} answer(s) were graded by {call.quality.judge}")
    budget, collapse = _with_thoughts(call, budget), call.quality.collapse
    graded = cases.ask(call.session, questions, budget, collapse, concurrency=concurrency)
    # In a small set each item counts, and a batch can tip a near tie.
    missed = [question for question in questions if graded[question.name].grade is Grade.MISSED]
    if missed and concurrency > 1 and len(questions) < LARGE_SET:
        graded |= cases.ask(call.session, missed, budget, collapse)
    return _tally(call, measurement, metric, graded)


def needle(
    call: Call,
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
    quality, session = call.quality, call.session
    session.require_chat()
    depths = list(quality.needle_depths if depths is None else depths)
    needles, decoys = needles or quality.needles, quality.decoys if decoys is None else decoys
    load = quality.needle_load if load is None else load
    if not depths or not all(0 <= depth <= 1 for depth in depths) or needles + decoys > 12:
        raise InputError("needle: depths run from 0 to 1, and needles and decoys are 12 at most together")
    together = together and needles * len(depths) + decoys <= len(DOORS)
    budget = _budget_of(call, max(NEEDLE_BUDGET, TOKENS_PER_CODE * needles * len(depths) * together))
    asked = [length] if isinstance(length, (int, str)) else list(length)
    if "max" in asked and session.context_limit is None:
        raise NotApplicable("the server does not report its context limit")
    longest = (session.context_limit or 0) - _with_thoughts(call, budget)
    lengths = [longest if size == "max" else int(size) for size in asked]
    session.require_room(max(lengths) + budget)
    seed = call.preset.workload.seed
    params = {"lengths": lengths, "depths": depths, "needles": needles, "decoys": decoys, "load": load}
    if together:
        params["together"] = True
        questions = shared_questions(session, lengths, depths, needles, decoys, seed)
    else:
        questions = [needle_question(session, n, at, needles, decoys, seed) for n in lengths for at in depths]
        questions.append(needle_question(session, min(lengths), None, needles, decoys, seed, depths[0]))
    prompts = [question.prompt for question in questions]
    measurement = call.open("needle", prompts, params, quality=True, budget=budget)
    beside = [session.request(prompt, 4 * budget, force=True) for prompt in repeated(class_prompts(2), load)]
    graded = cases.ask(
        session, questions, _with_thoughts(call, budget, max(lengths)), quality.collapse, beside
    )
    if graded.pop(CONTROL).grade is Grade.OK:
        measurement.note(
            Code.LEAK, "the control gave a code that its prompt does not hold, so recall proves nothing"
        )
    return _tally(call, measurement, "recall", graded)


def canaries(
    call: Call, kinds: Sequence[str] | None = None, *, concurrency: int = 1, **overrides: Unpack[Overrides]
) -> Run:
    """Copy a phrase, do arithmetic, fill JSON fields. Gives `canary_pass_rate`."""
    if not (questions := canary_questions(call.quality.canaries if kinds is None else kinds)):
        raise Unused("no canaries are chosen; the kinds are copy, arithmetic and json")
    call.session.require_chat()
    return _ask(call, "canaries", "canary_pass_rate", questions, concurrency)


def structured_output(call: Call, *, concurrency: int = 1, **overrides: Unpack[Overrides]) -> Run:
    """Answers under a JSON Schema. Gives `structured_pass_rate`."""
    if not call.quality.structured:
        raise Unused("quality.structured is off")
    call.session.require_chat()
    return _ask(call, "structured", "structured_pass_rate", structured_questions(), concurrency)


def tool_calls(call: Call, **overrides: Unpack[Overrides]) -> Run:
    """Gives `tool_pass_rate`. Skips where the server has no tool parser, unless `quality.tools` is true."""
    budget, prompts = _budget_of(call, ANSWER_BUDGET), [Prompt.of(text) for text, _ in CASES.values()]
    with _needing_tools(call):
        measurement = call.open("tools", prompts, {}, quality=True, budget=budget)
        entry = call.entry(measurement)
        parallel = PARALLEL in entry.grades if entry else bool(call.session.description.parallel_calls)
        graded = grade_tools(call.session, _with_thoughts(call, budget), call.quality.collapse, parallel)
    return _tally(call, measurement, "tool_pass_rate", graded, parser_flaws(graded, call.session.greedy))


def checks(
    call: Call,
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
        rows = read_rows(call.path(given))
    else:
        rows = [(f"checks[{index}]", row) for index, row in enumerate(given)]
    if not rows:
        raise InputError("checks: the list is empty")
    call.session.require_task(Task.GENERATE)
    folder = call.path(given).parent if isinstance(given, (str, Path)) else call.path(".")
    prompts = call.servable([to_prompt(row, where, folder, CHECK_KEYS) for where, row in rows])
    with ExitStack() as cleanup:
        judge, questions = cache(lambda: _judge(call, cleanup)), {}
        for number, ((where, row), prompt) in enumerate(zip(rows, prompts, strict=True), 1):
            fields = {"check": check, **(spelled(row) if isinstance(row, Mapping) else {})}
            name = without_home(str(fields.get("name") or fields.get("id") or f"check {number}"))
            if name in questions:
                raise InputError(f"{where}: name: '{name}' is used twice; rename one")
            prompt = replace(prompt, unused=()) if fields["check"] else prompt  # it may read any key
            questions[name] = check_question(name, prompt, row, fields, where, judge)
        return _ask(call, "checks", "check_pass_rate", list(questions.values()), concurrency)


def _judge(call: Call, cleanup: ExitStack) -> Session:
    preset = call.references.presets.get(call.quality.judge or "")
    if preset is None or not preset.launch.url:
        raise InputError("a `judge` check needs quality.judge to name a preset with launch.url")
    connection = Connection(with_variables(preset, environ))
    cleanup.callback(connection.close)
    connection.wait_until_ready(call.deployment.resources.say)
    connection.describe({}, lambda line: None)
    return connection.session


def agent(call: Call, **overrides: Unpack[Overrides]) -> Run:
    """A session with a dozen tools on a warm cache, then a cold canary. Gives `agent_pass_rate`."""
    if not call.quality.agent:
        raise Unused("quality.agent is off")
    budget, session = _budget_of(call, ANSWER_BUDGET), call.session
    with _needing_tools(call):
        measurement = call.open("agent", help_desk.prompts(), {}, quality=True, budget=budget)
        if session.description.made_a_call is False and not (call.quality.tools or call.entry(measurement)):
            raise NotApplicable(
                "this model made no tool call when it was asked for one; quality.tools: true insists"
            )
        graded, flaws = help_desk.play(session, _with_thoughts(call, budget), call.quality.collapse)
    return _tally(call, measurement, "agent_pass_rate", graded, flaws)


def thinking(call: Call, **overrides: Unpack[Overrides]) -> Run:
    """One request with thinking on, whose content must hold no tag. Skips where no reasoning parser is set."""
    identity = call.deployment.identity
    has_parser = any(key.replace("_", "-").endswith("reasoning-parser") for key in identity)
    if not call.quality.thinking or not (has_parser or call.preset.launch.url):
        raise Unused("no reasoning parser is set" if call.quality.thinking else "quality.thinking is off")
    budget = max(call.preset.sampling.max_tokens or 0, THINKING_BUDGET)
    measurement = call.open("thinking", [], {}, quality=True)
    reply, flaws = ask_with_thinking(call.session, budget, has_parser)
    call.notebook.report(measurement, flaws)
    return Run(measurement, [reply])
