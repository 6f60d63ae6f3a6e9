"""The config that vLLM's engine has resolved, from the line in which it logs it."""

import re
from collections.abc import Iterator

from ..records.raw import digest
from ..redact import strip_colours

LONGEST_VALUE = 60
DEEPEST = 4
_LINE = re.compile(r"Initializing a V\d LLM engine \(.*?\) with config: (.{1,50000})")
_PAIR = re.compile(r"""["']?([A-Za-z_][\w.]*)["']?\s*[=:]\s*(.*)""")
_NESTED = re.compile(r"\w+\((.*)\)|\{(.*)\}")
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|.""")
# These differ from boot to boot, or stand in the identity already.
_LEFT_OUT = re.compile(r"(.*_)?(dir|path|port|ip|addr|id|revision)|model|tokenizer|served_model_name")


def _items(text: str) -> list[str]:
    """Splits at the commas that stand in no bracket or quote."""
    items = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def _plain(value: str) -> str:
    value = re.sub(r"<\w+\.(\w+): [^<>]*>", r"\1", value)
    value = re.sub(r" at 0x[0-9a-f]+", "", value).strip("'\"")
    if value.startswith("{") and value.endswith("}"):  # a set has no order
        value = "{" + ", ".join(sorted(_items(value[1:-1]))) + "}"
    return value if len(value) <= LONGEST_VALUE else f"{value[: LONGEST_VALUE - 12]}... ({digest(value, 6)})"


def _pairs(text: str, prefix: str) -> Iterator[tuple[str, str]]:
    for pair in filter(None, map(_PAIR.fullmatch, _items(text))):
        key, value = pair.groups()
        if _LEFT_OUT.fullmatch(key):
            continue
        nested = _NESTED.fullmatch(value) if prefix.count(".") < DEEPEST else None
        inner = dict(_pairs(nested[1] or nested[2] or "", f"{prefix}{key}.")) if nested else {}
        yield prefix + key, "set" if inner else _plain(value)
        yield from inner.items()


def read(log: str) -> dict[str, str]:
    """Gives it by dotted key. It is empty if the log has no such line."""
    line = _LINE.search(log)
    return dict(_pairs(strip_colours(line[1]), "")) if line else {}
