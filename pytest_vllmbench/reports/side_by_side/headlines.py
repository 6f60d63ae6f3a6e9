"""Which numbers of a test the table shows, in which order, and under which names."""

import re
from collections.abc import Sequence

from ...gate.baseline import Entry
from ...records.catalog import definition
from ...records.results import OWN
from ..tables import short

_SPEED = {
    "decode_tps": "decode speed",
    "output_tps": "throughput",
    "input_tps": "input throughput",
    "goodput_rps": "goodput",
    "max_rate_rps": "highest rate",
    "ttft_ms": "first token",
    "speed_retention": "share of speed kept",
    "acceptance_length": "draft acceptance",
    "acceptance_rate": "share of drafts accepted",
    "tokens_per_joule": "energy efficiency",
}
_QUALITY = {
    "recall": "needles found",
    "canary_pass_rate": "right answers",
    "check_pass_rate": "right answers",
    "tool_pass_rate": "right tool calls",
    "agent_pass_rate": "right turns",
    "structured_pass_rate": "valid outputs",
    "consistency_rate": "equal answers",
}
_WORDS = _SPEED | _QUALITY | {"kv_tokens": "KV capacity"}


def _has_real_drafts(entry: Entry) -> bool:
    """Text that is made up, or forced past its end, is not drafted as real text is."""
    is_made_up = "prompt_tokens" in entry.workload or entry.workload.get("ignore_eos")
    return "acceptance_length" in entry.metrics and not is_made_up


def headlines(entry: Entry, beside: Sequence[Entry]) -> list[str]:
    """Gives the metrics to show of an entry. `beside` has all the entries of its column."""
    if not any(map(definition, entry.metrics)):  # a test or another tool chose them
        return list(entry.metrics)
    names = [name for name in (*_SPEED, *_QUALITY) if name in entry.metrics]
    left_out = set()
    if entry.workload.get("concurrency") == 1 and "decode_tps" in names:
        left_out.add("output_tps")
    if entry.kind != "acceptance":
        left_out.add("acceptance_rate")
    if not _has_real_drafts(entry) and any(map(_has_real_drafts, beside)):
        left_out.add("acceptance_length")
    return [name for name in names if name not in left_out]


def place_of_metric(metric: str) -> int:
    if metric in _WORDS:
        return list(_WORDS).index(metric)
    return len(_WORDS)


def place_of_test(key: str, entry: Entry) -> tuple[int, list[tuple[int, str]]]:
    """Real prompts come first, and answers last. A depth of 512 comes before one of 4096."""
    if entry.kind == "realistic":
        group = 0
    elif entry.kind == OWN:
        group = 4
    elif entry.grades:
        group = 3
    elif entry.kind == "acceptance":
        group = 2
    else:
        group = 1
    pieces = re.findall(r"([0-9]{0,18})([^0-9]*)", key)
    return group, [(int(digits or 0), rest) for digits, rest in pieces]


def unit_of(metric: str, entry: Entry) -> str:
    if entry.kind == OWN:
        return str(entry.workload.get("unit", ""))
    return str(getattr(definition(metric), "unit", ""))


def label_of_metric(metric: str, unit: str) -> str:
    words = _WORDS.get(metric, metric)
    if unit:
        return f"{words} ({unit})"
    return words


def label_of_test(key: str) -> str:
    """Turns test_speed.py::test_throughput[depth=0-c=2] into "throughput, depth=0, c=2"."""
    found = re.fullmatch(r"([^\[]*)\[(.*)\](.*)", short(key))
    if not found:
        return short(key)
    name, parameters, rest = found.groups()
    return ", ".join([name, *re.split(r"-(?=\w+=)", parameters)]) + rest
