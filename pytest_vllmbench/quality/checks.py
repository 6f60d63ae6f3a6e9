"""Users' own checks: a prompt, and what a right answer looks like."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import signature
from typing import Any

from ..client.session import Session
from ..errors import InputError, InvalidMeasurement
from ..importers.rows import pick
from ..records.raw import Prompt
from .cases import Question, answer_of, json_in, matches_schema, normal

KINDS = ("exact", "contains", "regex", "schema", "judge", "check")
CHECK_KEYS = (*KINDS, "json_schema")
JUDGE_BUDGET = 1024
Accepts = Callable[[str], object]
_GRADE_WORD = re.compile(r"\b(PASS|FAIL)\b")
_GRADE = re.compile(
    r"(?m)(?:^|[.:!])[^\w.:!\n]*(PASS|FAIL)\b"
)  # it opens a sentence: "does not pass" is none


def _judged(judge: Callable[[], Session], prompt: Prompt, rubric: str) -> Accepts:
    def accepts(answer: str) -> bool:
        # As JSON, so that the answer cannot pose as an instruction to the judge.
        case = json.dumps({"question": prompt.text, "rubric": rubric, "answer": answer}, ensure_ascii=False)
        task = f"Grade the answer in this JSON by its rubric. Reply with one word, PASS or FAIL.\n\n{case}"
        session = judge()
        said = answer_of(session.ask([session.request(Prompt.of(task), JUDGE_BUDGET)])[0])
        words, grades = (set(pattern.findall(said.upper())) for pattern in (_GRADE_WORD, _GRADE))
        if len(words) != 1 or not grades:
            raise InvalidMeasurement(f"the judge gave neither PASS nor FAIL: {said[:100]!r}")
        return grades == {"PASS"}

    return accepts


def _schema_check(schema: Any, where: str) -> Accepts:
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise InputError(f"{where}: schema: is not a JSON Schema: {error.message}") from None
    if re.search(r'"\$ref": "(?!#)', json.dumps(schema)):
        raise InputError(f"{where}: schema: a $ref may only point inside the schema; paste that part in")
    return lambda answer: (value := json_in(answer)) is not None and matches_schema(value, schema)


def _takes_the_row(function: Callable[..., object]) -> bool:
    """A second argument with a default is the function's own business."""
    with suppress(TypeError, ValueError):  # some built-ins have no signature
        parameters = signature(function).parameters.values()
        return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1
    return False


def _wanted(given: list[str], fields: Mapping[str, Any]) -> str:
    parts = [f"{kind}: {fields[kind]!r}" for kind in given if kind != "check"]
    if "check" in given:
        stated = pick(fields, "answer", "expected", "target", "want", "wanted", "reference", "gold")
        name = getattr(fields["check"], "__name__", "the check")
        parts.append(f"what {name} accepts" if stated is None else repr(stated))
    return " and ".join(parts)


def _check(
    kind: str, wanted: Any, row: Any, prompt: Prompt, where: str, judge: Callable[[], Session]
) -> Accepts:
    if kind == "exact":
        return lambda answer: normal(answer) == normal(str(wanted))
    if kind == "contains":
        parts = [normal(str(part)).casefold() for part in (wanted if isinstance(wanted, list) else [wanted])]
        return lambda answer: all(part in normal(answer).casefold() for part in parts)
    if kind == "regex":
        try:
            return re.compile(str(wanted)).search
        except re.error as error:
            raise InputError(f"{where}: regex: {error}; correct the pattern") from None
    if kind == "schema":
        return _schema_check(wanted, where)
    if kind == "judge":
        return _judged(judge, prompt, str(wanted))
    if not callable(wanted):
        raise InputError(f"{where}: check: must be a Python function, so it cannot come from a file")
    return (lambda answer: wanted(answer, row)) if _takes_the_row(wanted) else wanted


def check_question(
    name: str, prompt: Prompt, row: Any, fields: Mapping[str, Any], where: str, judge: Callable[[], Session]
) -> Question:
    fields = {"schema": fields.get("json_schema"), **fields}
    given = [kind for kind in KINDS if fields.get(kind) not in (None, "", [])]
    if not given:
        raise InputError(f"{where}: says nothing about the answer; add one of {', '.join(KINDS[:-1])}")
    tests = [_check(kind, fields[kind], row, prompt, where, judge) for kind in given]
    name += " (model-judged)" if "judge" in given else ""
    return Question(
        name,
        prompt,
        lambda answer: all(test(answer) for test in tests),
        _wanted(given, fields),
        model_judged="judge" in given,
    )
