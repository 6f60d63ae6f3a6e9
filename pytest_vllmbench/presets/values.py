"""Whether a flag's value is of the type that vLLM's parser takes."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InputError
from .flags import as_text
from .known_flags import kind_of, type_of
from .schema import UNKNOWN, Preset
from .variables import map_strings, substitute

_WANTED = {
    "boolean": "true or false",
    "integer": "a whole number",
    "size": "a whole number, or a size such as 8k",
    "length": "a whole number, a size such as 32k, or auto",
    "number": "a number",
    "json": "a map, or JSON",
    "text": "text",
}
_NUMERIC = ("integer", "size", "length", "number")
_SIZE = re.compile(r"\d+(\.\d+)?[kmgtKMGT]")


def _parses(word: str, value_type: str) -> bool:
    if value_type == "text" or word in ("", "None"):  # vLLM reads these two as no value
        return True
    if value_type == "length" and word.lower() == "auto":
        return True
    if value_type in ("size", "length") and _SIZE.fullmatch(word):
        return True
    try:
        if value_type == "json":
            # vLLM's JSON may hold sizes, and some flags once took NAME=VALUE.
            if not re.search("[{=]", word):
                json.loads(word)
        elif value_type == "number":
            float(word)
        else:
            int(word)
    except (ValueError, RecursionError):
        return False
    return True


def wanted_instead(flag: str, value: Any) -> str | None:
    """Says what a value must be, if vLLM would refuse it. A flag that is not vLLM's takes anything."""
    value_type = type_of(flag)
    if value_type == "any" or value is None:
        return None
    if value_type == "boolean" or isinstance(value, bool):
        fits = value_type == "boolean" and isinstance(value, bool)
    elif isinstance(value, list) and (kind_of(flag) != "one" or value_type not in _NUMERIC):
        fits = all(_parses(as_text(item).strip(), value_type) for item in value)
    else:
        fits = _parses(as_text(value).strip(), value_type)
    return None if fits else _WANTED[value_type]


def _filled(value: Any, variables: Mapping[str, str]) -> Any:
    def unset(name: str) -> str:
        raise InputError(f"rests on a variable that is not set; export {name}, or write ${{{name}:-default}}")

    return map_strings(value, lambda text: substitute(text, variables, unset, bare=False))


def wrong_values(preset: Preset, variables: Mapping[str, str]) -> Iterator[str]:
    """Names each flag whose value vLLM would refuse, once these variables are filled in."""
    if preset.engine not in (None, "vllm"):
        return
    for flag, written in preset.server.items():
        try:
            value = _filled(written, variables)
        except InputError as error:
            if type_of(flag) in _NUMERIC:
                yield f"server.{flag}: {error}"
            continue
        wanted = wanted_instead(flag, value)
        if wanted and UNKNOWN not in as_text(value):
            yield f"server.{flag}: must be {wanted}, and is {as_text(written)[:40]}; correct or remove it"
