"""Questions with checkable answers: asking them, grading them, and the pass rate."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..client.session import Session
from ..presets.schema import Collapse
from ..records.raw import Prompt, Reply, Request
from ..records.results import Measurement, Summary
from ..records.verdicts import Grade
from ..redact import scrub
from .collapse import worst_sign
from .runaway import Sign

_THINKING = re.compile(r"(?s)<think>.*?(</think>|$)|^.*?</think>")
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
    if not text.strip() and reply.finish_reason == "length" and (reply.output_tokens or 0) < 4:
        return None  # a few tokens may well be white space
    return worst_sign(text, request.prompt.text, request.forced_tokens is not None, settings)


def grade(
    request: Request, reply: Reply, settings: Collapse, wanted: str, is_right: Callable[[], object]
) -> Graded:
    said = (
        " ".join(f"{call.name}({call.arguments})" for call in reply.tool_calls)
        or reply.text
        or reply.reasoning
    )
    asked = request.prompt.text
    story = f"{said[:200]!r}, asked {'…' * (len(asked) > 160) + asked[-160:]!r}, wanted {wanted[:200]}"
    if (sign := sign_in(request, reply, settings)) and sign.is_proof:
        return Graded(Grade.COLLAPSED, reply, story)
    if not answer_of(reply) and not reply.tool_calls and reply.finish_reason == "length":
        return Graded(
            Grade.OUT_OF_BUDGET, reply, f"{story}; thinking used every token, so raise sampling.max_tokens"
        )
    return Graded(Grade.OK if is_right() else Grade.MISSED, reply, story)


def tally(measurement: Measurement, metric: str, graded: Mapping[str, Graded]) -> None:
    """Fills in each item's grade, and their pass rate."""
    measurement.grades.update({name: found.grade for name, found in graded.items()})
    wrong = {name: scrub(found.story) for name, found in graded.items() if found.grade is not Grade.OK}
    measurement.details.update(wrong)
    measurement.metrics[metric] = Summary.of((len(graded) - len(wrong)) / len(graded))


def ask(
    session: Session,
    questions: Sequence[Question],
    budget: int,
    settings: Collapse,
    load: Sequence[Prompt] = (),
) -> dict[str, Graded]:
    """One at a time; or with a `load`, all at once and beside it."""
    requests = [session.request(question.prompt, budget, **question.fields) for question in questions]
    others = [session.request(prompt, 4 * budget, force=True) for prompt in load]
    replies = session.ask([*others, *requests], len(others) + len(requests) if load else 1)[len(others) :]
    return {
        question.name: grade(
            request, reply, settings, question.wanted, partial(question.accepts, answer_of(reply))
        )
        for question, request, reply in zip(questions, requests, replies, strict=True)
    }
