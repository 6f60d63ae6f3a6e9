"""The requests that the report lists for each test."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from .tables import short

MOST_REQUESTS = 200  # of one test
SHOWN_TEXT = 2000
Request = dict[str, Any]
Ranked = tuple[bool, float, int, Request]


def _request(line: dict[str, Any], phase: str, start: float) -> Request:
    reply = line["reply"]
    times = {
        name: round(reply.get(name, reply["ended"]) - start, 4) for name in ("sent", "first_token", "ended")
    }
    counts = {name: reply.get(name) for name in ("prompt_tokens", "output_tokens", "finish_reason")}
    text = reply.get("error") or reply.get("reasoning", "") + reply.get("text", "")
    if len(text) > SHOWN_TEXT:
        text = f"{text[:SHOWN_TEXT]} [... {len(text) - SHOWN_TEXT:,} more characters]"
    return (
        times
        | counts
        | {"phase": phase, "text": text, "prompt": line.get("prompt", ""), "failed": bool(reply.get("error"))}
    )


def timelines(lines: Iterable[dict[str, Any]], first: str = "") -> dict[str, dict[str, Any]]:
    """Those of every round, in seconds from the test's start. Of too many, the failed and the slowest are kept."""
    kept = defaultdict[str, list[Ranked]](list)
    counts, starts, key, phase = Counter[str](), dict[str, float](), "", ""
    for line in lines:
        if "key" in line:
            key, phase = line["key"], line["phase"]
            starts.setdefault(key, line["started"])
            continue
        counts[key] += 1
        request: Request = _request(line, phase, starts[key]) | {"number": counts[key]}
        ranked: Ranked = (request["failed"], request["ended"] - request["sent"], counts[key], request)
        heapq.heappush(kept[key], ranked)
        if len(kept[key]) > MOST_REQUESTS:
            heapq.heappop(kept[key])
    return {
        short(key): {
            "requests": sorted((request for *_, request in kept[key]), key=lambda request: request["number"]),
            "count": counts[key],
            "slowest": max(kept[key], key=lambda one: (one[0], one[3]["phase"] != "warm-up", one[1]))[2],
        }
        for key in sorted(kept, key=lambda key: key != first)
    }
