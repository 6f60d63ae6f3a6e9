"""Questions with checkable answers: asking them, grading them, and the pass rate."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..client.session import Session
from ..errors import NotApplicable
from ..presets.schema import Collapse
from ..records.findings import Code, Level
from ..records.raw import Prompt, Reply, Request
from ..records.results import Measurement, Summary
from ..records.verdicts import Grade
from ..redact import scrub
from .collapse import worst_sign
from .runaway import Sign

_THINKING = re.compile(r"(?s)<think>.*?(</think>|$)|^.*?</think>")
_BROKEN = re.compile(r"!{4}|\ufffd{3}")  # what NaN logits give, and no base model by nature
_PLAIN = str.maketrans("‘’“”–—‑", "''\"\"---")


@dataclass(frozen=True)
class Question:
    """A prompt, and a way to tell a right answer."""

    name: str
    prompt: Prompt
    accepts: Callable[[str], object]
    wanted: str  # the right answer, in words
    fields: Mapping[str, Any] = field(default_factory=dict)  # more of the request's body
    model_judged: bool = False


@dataclass(frozen=True)
class Graded:
    """A reply with its grade, and the story to tell if it is wrong."""

    grade: Grade
    reply: Reply
    story: str = ""


def normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN).split())


def answer_of(reply: Reply) -> str:
    """The answer alone, also where no reasoning parser took the thinking out."""
    return _THINKING.sub("", reply.text).strip()


def json_in(answer: str) -> Any:
    """The JSON that an answer is, or else the first object or list in it; None if there is none."""
    starts = [match.start() for match in re.finditer(r"[{\[]", answer)][:20]
    for start in [0, *starts]:
        try:
            value, end = json.JSONDecoder().raw_decode(answer, start)
        except (ValueError, RecursionError):
            continue
        if start in starts or end == len(answer):
            return value
    return None


def matches_schema(value: Any, schema: Mapping[str, Any]) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    # An empty registry: a $ref to a URL must never be fetched.
    return bool(Draft202012Validator(dict(schema), registry=Registry()).is_valid(value))


def sign_in(request: Request, reply: Reply, settings: Collapse) -> Sign | None:
    text = reply.generated + "".join(call.name + call.arguments for call in reply.tool_calls)
    may_be_empty = (reply.output_tokens or 0) < 4 or "tools" in request.body
    if not text.strip() and reply.finish_reason == "length" and may_be_empty:
        return None  # a few tokens may well be white space, and a parser keeps a call that was cut
    sign = worst_sign(text, request.prompt.text, request.forced_tokens is not None, settings)
    return replace(sign, is_proof=False) if sign and request.may_loop and not _BROKEN.search(text) else sign


def _ran_out(request: Request, reply: Reply) -> bool:
    """Whether the budget ended before the answer could be told."""
    if reply.finish_reason != "length" or reply.tool_calls:
        return False
    answer = answer_of(reply)
    unclosed = (
        "response_format" in request.body and reply.text[-16:].isspace()
    )  # a grammar allows any white space
    return not answer or unclosed or request.may_think or answer != reply.generated.strip()


def _has_no_answer_yet(request: Request, reply: Reply) -> bool:
    """With no reasoning parser, and a template that opens the thoughts, all text before their end is thoughts."""
    if reply.finish_reason != "length" or reply.tool_calls:
        return False
    return not answer_of(reply) or (
        request.may_think and not reply.reasoning and "</think>" not in reply.text
    )


def story_of(request: Request, reply: Reply) -> str:
    """Quotes an answer, and what was asked."""
    said = (
        " ".join(f"{call.name}({call.arguments})" for call in reply.tool_calls)
        or reply.text
        or reply.reasoning
    )
    asked = request.prompt.text
    return f"{said[:200]!r}, asked {'…' * (len(asked) > 160) + asked[-160:]!r}"


def grade(
    request: Request, reply: Reply, settings: Collapse, wanted: str, is_right: Callable[[], object]
) -> Graded:
    story = f"{story_of(request, reply)}, wanted {wanted[:200]}"
    if (sign := sign_in(request, reply, settings)) and sign.is_proof:
        return Graded(Grade.COLLAPSED, reply, story)
    if not _has_no_answer_yet(request, reply) and is_right():
        return Graded(Grade.OK, reply, story)
    if _ran_out(request, reply):
        return Graded(
            Grade.OUT_OF_BUDGET, reply, f"{story}; it used every token, so raise sampling.max_tokens"
        )
    if reply.reasoning and not (reply.text.strip() or reply.tool_calls):
        fix = "check that sampling.thinking is false, and that reasoning-parser fits this model"
        story = f"all of its answer came as reasoning, so {fix}: {story}"
    return Graded(Grade.MISSED, reply, story)


def tally(measurement: Measurement, metric: str, graded: Mapping[str, Graded], floor: float = 0.0) -> None:
    """Fills in each item's grade, and the pass rate of those that did not run out of tokens.

    If those leave it open whether the user's `floor` is reached, the rate is void.
    """
    measurement.grades.update({name: found.grade for name, found in graded.items()})
    wrong = {name: scrub(found.story) for name, found in graded.items() if found.grade is not Grade.OK}
    measurement.details.update(wrong)
    cut = [name for name in wrong if graded[name].grade is Grade.OUT_OF_BUDGET]
    right, told = len(graded) - len(wrong), len(graded) - len(cut)
    if not (told or floor):
        raise NotApplicable("every answer ran out of tokens; raise sampling.max_tokens")
    if cut:
        why = f"{len(cut)} of {len(graded)} answers ran out of tokens, and count neither way; raise sampling.max_tokens"
        measurement.note(Code.OUT_OF_BUDGET, why, Level.VOID if right < floor * len(graded) else Level.MARK)
    if told:
        measurement.metrics[metric] = Summary.of(right / told)


def ask(
    session: Session,
    questions: Sequence[Question],
    budget: int,
    settings: Collapse,
    others: Sequence[Request] = (),
    concurrency: int = 1,
) -> dict[str, Graded]:
    """So many at a time; or all at once, beside the `others`. Questions that share a prompt share its answer."""
    distinct = {id(question.prompt): question for question in questions}.values()
    requests = [session.request(question.prompt, budget, **question.fields) for question in distinct]
    replies = session.ask([*others, *requests], len(others) + len(requests) if others else concurrency)
    sent = {
        id(request.prompt): (request, reply)
        for request, reply in zip(requests, replies[len(others) :], strict=True)
    }
    graded = {}
    for question in questions:
        request, reply = sent[id(question.prompt)]
        is_right = partial(question.accepts, answer_of(reply))
        graded[question.name] = grade(request, reply, settings, question.wanted, is_right)
    return graded
