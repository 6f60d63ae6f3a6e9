"""Small questions that any working model gets right, and structured output."""

import json
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from ..records.raw import Prompt
from ..workloads.toolbox import object_schema
from .cases import Question, json_in, matches_schema, normal

_PHRASES = [
    "the red fox ran over the old bridge",
    "seven boats left the harbour at dawn",
    "amber lamps line the quiet road",
]
_SUMS = [("2 + 2", 4), ("7 * 8", 56), ("9 * 6 - 4", 50)]
_FACTS = [
    ("The city of Oslo is in Norway.", {"city": "Oslo", "country": "Norway"}),
    ("The colour of the kite is green.", {"item": "kite", "colour": "green"}),
]


_SCHEMAS = {
    "object": (
        "Describe a river as JSON.",
        object_schema(name={"type": "string", "maxLength": 24}, navigable={"type": "boolean"}),
    ),
    "enum": (
        "Is 'I loved this film' positive or negative? Answer as JSON.",
        object_schema(sentiment={"enum": ["positive", "negative"]}),
    ),
    "list": (
        "Name two primary colours as JSON.",
        object_schema(
            colours={
                "type": "array",
                "items": {"enum": ["red", "blue", "yellow"]},
                "minItems": 2,
                "maxItems": 2,
            }
        ),
    ),
}


def _copies(phrase: str, answer: str) -> bool:
    return phrase in normal(answer).lower()


def _ends_on(number: int, answer: str) -> bool:
    return re.findall(r"-?\d+", normal(answer))[-1:] == [str(number)]


def _has_fields(fields: Mapping[str, str], answer: str) -> bool:
    found = json_in(answer)
    return isinstance(found, dict) and all(
        str(found.get(key)).lower() == value.lower() for key, value in fields.items()
    )


def _is_only(schema: Mapping[str, Any], answer: str) -> bool:
    try:
        return matches_schema(json.loads(answer), schema)
    except ValueError:
        return False


def canary_questions(kinds: Collection[str]) -> list[Question]:
    asked = {
        "copy": [
            (f"Repeat exactly: {phrase}", partial(_copies, phrase), repr(phrase)) for phrase in _PHRASES
        ],
        "arithmetic": [
            (f"What is {sum_}? Answer with the number only.", partial(_ends_on, n), str(n))
            for sum_, n in _SUMS
        ],
        "json": [
            (
                f"{fact} Reply with only a JSON object with the keys {' and '.join(fields)}.",
                partial(_has_fields, fields),
                json.dumps(fields),
            )
            for fact, fields in _FACTS
        ],
    }
    return [
        Question(f"{kind} {number}", Prompt.of(text), accepts, wanted)
        for kind, cases in asked.items()
        if kind in kinds
        for number, (text, accepts, wanted) in enumerate(cases, 1)
    ]


def structured_questions() -> list[Question]:
    return [
        Question(
            name,
            Prompt.of(text),
            partial(_is_only, schema),
            f"JSON of the schema {json.dumps(schema)}",
            {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}},
        )
        for name, (text, schema) in _SCHEMAS.items()
    ]
