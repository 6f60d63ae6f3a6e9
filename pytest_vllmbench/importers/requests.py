"""The parts of a prompt's row that go into its request as they are: tools, sampling, a model and a format."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import InputError
from ..presets.layer import validate
from ..presets.schema import Sampling

_SAMPLING = tuple(Sampling.model_fields.keys() - {"max_tokens", "thinking"})
_TYPES: dict[str, tuple[type, ...]] = {
    "model": (str,),
    "tools": (list,),
    "tool_choice": (str, dict),
    "parallel_tool_calls": (bool,),
    "response_format": (dict,),
    "reasoning_effort": (str,),
    "chat_template_kwargs": (dict,),
    "stop": (str, list),
    "sampling": (dict,),
    "extra_body": (dict,),
}
REQUEST_KEYS = (*_SAMPLING, *_TYPES)
_WORDS = {str: "text", list: "a list", dict: "an object", bool: "true or false"}
_OURS = {"messages", "prompt", "stream", "stream_options", "n", "max_tokens"}


def _typed(name: str, value: Any, where: str) -> Any:
    if isinstance(value, str) and str not in _TYPES[name]:
        with suppress(ValueError, RecursionError):
            value = json.loads(value)  # datasets often keep a list of tools as JSON text
    if not isinstance(value, _TYPES[name]):
        raise InputError(f"{where}: {name}: must be {' or '.join(_WORDS[kind] for kind in _TYPES[name])}")
    return value


def request_fields(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    given = {name: value for name, value in row.items() if value not in (None, "", "[]", [], {})}
    fields = {name: _typed(name, given[name], where) for name in _TYPES if name in given}
    if sampling := {name: given[name] for name in _SAMPLING if name in given} | fields.pop("sampling", {}):
        checked = validate(Sampling, sampling, where)
        for name in sampling.keys() - set(_SAMPLING):
            raise InputError(
                f"{where}: sampling.{name}: cannot be set here; use max_tokens or chat_template_kwargs"
            )
        fields |= {name: getattr(checked, name) for name in sorted(sampling)}
    if "tools" in fields:
        if not all(isinstance(tool, dict) for tool in fields["tools"]):
            raise InputError(f"{where}: tools: each must be an object with a name and parameters")
        bare = [{name: value for name, value in tool.items() if name != "type"} for tool in fields["tools"]]
        fields["tools"] = [{"type": "function", "function": tool.get("function", tool)} for tool in bare]
    else:  # vLLM refuses a choice among no tools
        fields = {
            name: value
            for name, value in fields.items()
            if name not in ("tool_choice", "parallel_tool_calls")
        }
    extra = {n: _typed(n, v, where) if n in _TYPES else v for n, v in fields.pop("extra_body", {}).items()}
    for name in extra.keys() & _OURS:
        raise InputError(f"{where}: extra_body.{name}: is set by the test; remove it")
    return {**fields, **extra}
