"""Tool calls, streamed and not: the right names, and arguments that fit the schema."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..client.session import Session
from ..presets.schema import Collapse
from ..records.raw import Prompt, ToolCall
from .canaries import object_schema
from .cases import Graded, grade, matches_schema

_SCHEMAS = {
    "get_weather": object_schema(city={"type": "string"}),
    "set_timer": object_schema(minutes={"type": "integer"}, label={"type": "string"}),
}
_PURPOSES = {"get_weather": "Get the current weather in one city.", "set_timer": "Start a timer."}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": _PURPOSES[name], "parameters": schema}}
    for name, schema in _SCHEMAS.items()
]
Wanted = Sequence[tuple[str, Mapping[str, Any]]]
CASES: dict[str, tuple[str, Wanted]] = {
    "one call": ("What is the weather in Lisbon right now?", [("get_weather", {"city": "Lisbon"})]),
    "typed arguments": ("Set a timer for 12 minutes with the label tea.", [("set_timer", {"minutes": 12})]),
    "two calls": (
        "Get the weather in Oslo and in Cairo. Make both calls now.",
        [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Cairo"})],
    ),
}


def _fits(call: ToolCall, name: str, values: Mapping[str, Any]) -> bool:
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        return False
    if call.name != name or not matches_schema(arguments, _SCHEMAS[name]):
        return False
    # "Lisbon, Portugal" is Lisbon.
    return all(
        str(arguments[key]).lower().split(",")[0] == str(value).lower() for key, value in values.items()
    )


def calls_are_right(calls: Sequence[ToolCall], wanted: Wanted) -> bool:
    return len(calls) == len(wanted) and all(any(_fits(call, *one) for call in calls) for one in wanted)


def grade_tools(session: Session, budget: int, settings: Collapse) -> dict[str, Graded]:
    graded = {}
    for name, (text, wanted) in CASES.items():
        whole, streamed = (
            session.request(Prompt.of(text), budget, tools=TOOLS, tool_choice="auto") for _ in range(2)
        )
        words = " and ".join(f"{tool}({json.dumps(values)})" for tool, values in wanted)
        for case, reply in {
            name: session.ask_whole(whole),
            f"{name}, streamed": session.ask([streamed])[0],
        }.items():
            graded[case] = grade(
                whole, reply, settings, words, partial(calls_are_right, reply.tool_calls, wanted)
            )
    return graded
