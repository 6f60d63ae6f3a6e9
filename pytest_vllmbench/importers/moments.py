"""The time of a row, and the unit that a trace's bare `timestamp` is in."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from math import isfinite
from typing import Any

from ..errors import InputError

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
EPOCH = (1e9, 4e9)  # seconds since 1970, for any day that a trace may be from
SLOWEST_IN_SECONDS = 60  # a mean gap between requests; in milliseconds, it is a busy server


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


def unit_of(rows: Sequence[Mapping[str, Any]], path: str) -> str:
    """By the format that the rows are in, or by the size of their numbers."""
    given = [str(row["timestamp"]).strip() for row in rows if row.get("timestamp") is not None]
    numbers = [float(text) for text in given if re.fullmatch(r"\d+(\.\d*)?(e\+?\d\d?)?", text)]
    if not numbers:
        return "s"
    for unit, scale in UNITS.items():
        if EPOCH[0] <= min(numbers) * scale <= EPOCH[1]:
            return unit
    if "request_tokens" in rows[0]:  # BurstGPT
        return "s"
    if "input_length" in rows[0]:  # Mooncake
        return "ms"
    if (max(numbers) - min(numbers)) <= SLOWEST_IN_SECONDS * max(1, len(numbers) - 1):
        return "s"  # the documented meaning of our own `timestamp`
    if "text" in rows[0]:  # aiperf
        return "ms"
    raise InputError(
        f"{path}: timestamp: may be in seconds or in milliseconds; name the key `at` or `timestamp_ms`, "
        'or pass unit="s" or unit="ms"'
    )
