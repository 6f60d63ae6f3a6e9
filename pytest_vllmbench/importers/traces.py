"""Traces: prompts with their times, or only their lengths, as Mooncake, Azure and BurstGPT give."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import InputError, suggest
from ..records.raw import Prompt
from ..workloads.synthetic import Outline
from .moments import UNITS, seconds_of, unit_of
from .prompts import has_text, to_prompt
from .rows import pick, read_rows, spelled

_INPUT_KEYS = ("input_length", "context_tokens", "request_tokens", "prompt_tokens", "input_tokens")
_OUTPUT_KEYS = (
    "output_length",
    "generated_tokens",
    "response_tokens",
    "output_tokens",
    "completion_tokens",
    "max_tokens",
)


def _count(fields: Mapping[str, Any], keys: tuple[str, ...], where: str) -> int | None:
    if (given := pick(fields, *keys)) is None:
        return None
    if not str(given).strip().removesuffix(".0").isdecimal():
        raise InputError(f"{where}: {given!r} is no count of tokens; give a whole number")
    return int(float(given))


def _outline(fields: Mapping[str, Any], where: str) -> Outline | None:
    """None for a request that failed, of which a trace keeps only the time."""
    tokens, output = _count(fields, _INPUT_KEYS, where), _count(fields, _OUTPUT_KEYS, where)
    if tokens is None:
        raise InputError(
            f"{where}: has no prompt; give it `prompt`, `messages`, or a length such as `input_length`"
        )
    if not isinstance(blocks := fields.get("hash_ids") or [], list):
        raise InputError(f"{where}: hash_ids: must be a list")
    return Outline(tokens, output, tuple(map(str, blocks))) if tokens and output != 0 else None


def read_trace(path: Path, speed: float = 1.0, unit: str | None = None) -> list[Prompt] | list[Outline]:
    """In order of time, with the first arriving at 0."""
    if unit not in (None, *UNITS):
        raise InputError(f"unit: is '{unit}'; {suggest(str(unit), UNITS)}")
    rows = [(where, row, spelled(row) if isinstance(row, dict) else {}) for where, row in read_rows(path)]
    unit, of_lengths = unit or unit_of([fields for *_, fields in rows], str(path)), not has_text(rows[0][2])
    timed: list[tuple[float, Any]] = []
    for where, row, fields in rows:
        request = _outline(fields, where) if of_lengths and fields else to_prompt(row, where, path.parent)
        if (at := seconds_of(fields, where, unit)) is None:
            raise InputError(f"{where}: has no time; give it `timestamp` in seconds, or `timestamp_ms`")
        timed += [(at, request)] if request else []
    if not timed:
        raise InputError(f"{path}: every request in it failed; use a part of the trace with answers")
    timed.sort(key=lambda pair: pair[0])
    return [replace(request, at=(at - timed[0][0]) / speed) for at, request in timed]
