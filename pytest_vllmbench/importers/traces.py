"""Traces: prompts with their times, or only their lengths, as Mooncake, Azure and BurstGPT give."""

from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import InputError, suggest
from ..records.raw import Prompt
from ..workloads.synthetic import BLOCK, Outline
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
_KEYS = (*_INPUT_KEYS, *_OUTPUT_KEYS, "timestamp", "timestamp_ms", "hash_ids", "parent_chat_id")
_BY_LETTERS = {key.replace("_", ""): key for key in _KEYS}
_SMALLER_BLOCKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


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


def _fields(row: Any) -> dict[str, Any]:
    """Gives a row under our names for its columns, also where their case hides the breaks between words."""
    if not isinstance(row, dict):
        return {}
    return {_BY_LETTERS.get(key.replace("_", ""), key): value for key, value in spelled(row).items()}


def _block_size(outlines: Sequence[Outline], path: Path) -> int:
    """Gives Mooncake's size, unless a row has too many `hash_ids` for it. Then the rows must show another."""
    counts = [(row.tokens, len(row.blocks)) for row in outlines if row.blocks]
    if all(blocks <= ceil(tokens / BLOCK) for tokens, blocks in counts):
        return BLOCK
    fitting = [
        size
        for size in _SMALLER_BLOCKS
        if all(tokens // size <= blocks <= ceil(tokens / size) for tokens, blocks in counts)
    ]
    if len(fitting) != 1:
        raise InputError(
            f"{path}: hash_ids: the lengths do not show how many tokens each stands for; pass block_tokens=N"
        )
    return fitting[0]


def read_trace(
    path: Path, speed: float = 1.0, unit: str | None = None, block_tokens: int | None = None
) -> list[Prompt] | list[Outline]:
    """Reads the requests in order of time, with the first arriving at 0."""
    if unit not in (None, *UNITS):
        raise InputError(f"unit: is '{unit}'; {suggest(str(unit), UNITS)}")
    if block_tokens is not None and not (isinstance(block_tokens, int) and block_tokens > 0):
        raise InputError("block_tokens: must be a whole number above 0")
    rows = [(where, row, _fields(row)) for where, row in read_rows(path)]
    of_lengths = not has_text(rows[0][2])
    requests: list[Any] = []
    for where, row, fields in rows:
        if of_lengths and fields:
            requests.append(_outline(fields, where))
        else:
            requests.append(to_prompt(fields or row, where, path.parent))
    size = block_tokens or _block_size([one for one in requests if isinstance(one, Outline)], path)
    unit = unit or unit_of([fields for *_, fields in rows], str(path), has_small_blocks=size < BLOCK)
    timed: list[tuple[float, Any]] = []
    for (where, _, fields), request in zip(rows, requests, strict=True):
        if (at := seconds_of(fields, where, unit)) is None:
            raise InputError(f"{where}: has no time; give it `timestamp` in seconds, or `timestamp_ms`")
        if isinstance(request, Outline):
            timed.append((at, replace(request, block_tokens=size)))
        elif request:
            timed.append((at, request))
    if not timed:
        raise InputError(f"{path}: every request in it failed; use a part of the trace with answers")
    timed.sort(key=lambda pair: pair[0])
    return [replace(request, at=(at - timed[0][0]) / speed) for at, request in timed]
