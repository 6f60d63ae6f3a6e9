"""The time of a row, and the unit that a trace's bare `timestamp` is in."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from math import isfinite
from typing import Any

from ..errors import InputError

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86_400.0}
EPOCH = (1e9, 4e9)  # seconds since 1970, for any day that a trace may be from
SLOWEST_IN_SECONDS = 60  # a mean gap between requests; in milliseconds, it is a busy server
FASTEST_IN_MS = 10  # a smaller mean gap is as likely to be in seconds
SERIAL_DATES = (36_526, 73_050)  # the years 2000 to 2099, as a spreadsheet counts days
SLOWEST_IN_DAYS = 0.1


def seconds_of(fields: Mapping[str, Any], where: str, unit: str = "s") -> float | None:
    for key, scale in (("timestamp", UNITS[unit]), ("at", 1.0), ("timestamp_ms", 1e-3)):
        if (value := fields.get(key)) is None:
            continue
        try:
            seconds = float(value) * scale
        except (TypeError, ValueError):
            # Python 3.10 takes only three or six decimals.
            text = re.sub(r"(?<=:\d\d\.)\d+", lambda found: found[0][:6].ljust(6, "0"), str(value).strip())
            try:
                seconds = datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
            except ValueError:
                seconds = float("nan")
        if not isfinite(seconds):
            raise InputError(f"{where}: {key}: {value!r} is not a time; give seconds, or an ISO 8601 date")
        return seconds
    return None


def _mean_gap(numbers: Sequence[float]) -> float:
    return (max(numbers) - min(numbers)) / max(1, len(numbers) - 1)


def _is_as_mooncakes(numbers: Sequence[float]) -> bool:
    """Tells whether times look like Mooncake's milliseconds. Other traces have its columns, and seconds."""
    gap = _mean_gap(list(set(numbers)))
    if all(number.is_integer() for number in numbers):
        return gap >= FASTEST_IN_MS
    return gap > SLOWEST_IN_SECONDS


def unit_of(rows: Sequence[Mapping[str, Any]], path: str, has_small_blocks: bool = False) -> str:
    """Tells the unit by the format that the rows are in, or by the size of their numbers."""
    given = [str(row["timestamp"]).strip() for row in rows if row.get("timestamp") is not None]
    numbers = [float(text) for text in given if re.fullmatch(r"\d+(\.\d*)?([eE][+-]?\d\d?)?", text)]
    if len(set(numbers)) < 2:
        return "s"
    if SERIAL_DATES[0] <= min(numbers) and max(numbers) <= SERIAL_DATES[1]:
        if "context_tokens" in rows[0]:  # Azure's times are dates
            return "days"
        if _mean_gap(numbers) < SLOWEST_IN_DAYS and not all(number.is_integer() for number in numbers):
            raise InputError(
                f"{path}: timestamp: {given[0]} and the rest may be a spreadsheet's serial dates; "
                'pass unit="days" if they are, or else unit="s"'
            )
    for unit in ("s", "ms", "us", "ns"):
        if EPOCH[0] <= min(numbers) * UNITS[unit] <= EPOCH[1]:
            return unit
    if "request_tokens" in rows[0] or "parent_chat_id" in rows[0]:  # BurstGPT, and Qwen's Bailian traces
        return "s"
    if "input_length" in rows[0]:
        if not has_small_blocks and _is_as_mooncakes(numbers):
            return "ms"
    elif _mean_gap(numbers) <= SLOWEST_IN_SECONDS:
        return "s"  # the documented meaning of our own `timestamp`
    elif "text" in rows[0]:  # aiperf
        return "ms"
    raise InputError(
        f"{path}: timestamp: may be in seconds or in milliseconds; name the key `at` or `timestamp_ms`, "
        'or pass unit="s" or unit="ms"'
    )
