"""Questions with checkable answers: asking them, grading them, and the pass rate."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..client.session import Session
from ..presets.schema import Collapse
from ..records.raw import Prompt, Reply, Request
from ..records.results import Measurement, Summary
from .collapse import collapse

_THINKING = re.compile(r"(?s)<think>.*?(</think>|$)|^.*?</think>")
_PLAIN = str.maketrans("‘’“”–—‑", "''\"\"---")


@dataclass(frozen=True)
class Question:
    name: str
    prompt: Prompt
    accepts: Callable[[str], object]
    fields: Mapping[str, Any] = field(default_factory=dict)  # more of the request's body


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


def collapse_of(request: Request, reply: Reply, settings: Collapse) -> str | None:
    text = reply.generated + "".join(call.name + call.arguments for call in reply.tool_calls)
    if not text.strip() and reply.finish_reason == "length" and (reply.output_tokens or 0) < 4:
        return None  # a few tokens may well be white space
    return collapse(text, request.prompt.text, forced=request.forced_tokens is not None, settings=settings)


def failure_of(request: Request, reply: Reply, settings: Collapse) -> str | None:
    """Why there is no answer to grade."""
    if collapse_of(request, reply, settings):
        return "collapsed"
    if not answer_of(reply) and not reply.tool_calls and reply.finish_reason == "length":
        return "out of budget"
    return None


def tally(measurement: Measurement, metric: str, graded: Mapping[str, tuple[str, str]]) -> None:
    """Fills in the cells and their pass rate, from each case's status and what the model said."""
    for name, (status, said) in graded.items():
        measurement.cells[name] = status
        if status != "ok":
            hint = (
                "; thinking used every token, so raise sampling.max_tokens"
                if status == "out of budget"
                else ""
            )
            measurement.details[name] = f"{said[:200]!r}{hint}"
    rate = sum(status == "ok" for status, _ in graded.values()) / len(graded)
    measurement.metrics[metric] = Summary(rate, [rate])


def ask(
    session: Session,
    questions: Sequence[Question],
    budget: int,
    settings: Collapse,
    load: Sequence[Prompt] = (),
) -> dict[str, tuple[str, str]]:
    """One at a time; or with a `load`, all at once and beside it."""
    requests = [session.request(question.prompt, budget, **question.fields) for question in questions]
    others = [session.request(prompt, 4 * budget, force=True) for prompt in load]
    replies = session.ask([*others, *requests], len(others) + len(requests) if load else 1)[len(others) :]
    graded = {}
    for question, request, reply in zip(questions, requests, replies, strict=True):
        status = failure_of(request, reply, settings) or (
            "ok" if question.accepts(answer_of(reply)) else "missed"
        )
        graded[question.name] = status, reply.text or reply.reasoning
    return graded
