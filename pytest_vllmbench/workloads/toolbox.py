"""Two small tools, and requests that ask for them."""

from collections.abc import Mapping, Sequence
from typing import Any

PARALLEL = "two calls"


def object_schema(**properties: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = {
    "get_weather": object_schema(city={"type": "string"}),
    "set_timer": object_schema(minutes={"type": "integer"}, label={"type": "string"}),
}
_PURPOSES = {"get_weather": "Get the current weather in one city.", "set_timer": "Start a timer."}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": _PURPOSES[name], "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
Wanted = Sequence[tuple[str, Mapping[str, Any]]]
CASES: dict[str, tuple[str, Wanted]] = {
    "one call": ("What is the weather in Lisbon right now?", [("get_weather", {"city": "Lisbon"})]),
    "typed arguments": ("Set a timer for 12 minutes with the label tea.", [("set_timer", {"minutes": 12})]),
    PARALLEL: (
        "Get the weather in Oslo and in Cairo. Make both calls now.",
        [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Cairo"})],
    ),
}
