"""vLLM's own flags, from the data that tools/vllm_flags.py makes with its parser."""

import json
import re
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

Release = tuple[int, int]


@cache
def _releases() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_name("vllm_flags.json").read_text("utf-8")))


@cache
def _table(name: str) -> dict[str, str]:
    """Where the releases differ, the newest counts."""
    return {key: value for release in _releases().values() for key, value in release.get(name, {}).items()}


def release_of(text: str) -> Release | None:
    """Finds a release of vLLM in a version, an image's tag or a requirement."""
    found = re.search(r"(?<![\d.])(0)\.(\d+)\.\d", text)
    return (int(found[1]), int(found[2])) if found else None


def kind_of(flag: str) -> str | None:
    """`switch`; `bare`, a switch with no --no-NAME; `one` word; `many`; or `repeated`, with one word each time."""
    return _table("flags").get(flag)


def is_known(flag: str) -> bool:
    return flag in _table("flags")


def long_form(short: str) -> str | None:
    return _table("short").get(short)


def near_miss(flag: str) -> str | None:
    """The flag that was likely meant. One that is like none of vLLM's is taken for a fork's own."""
    return None if is_known(flag) else next(iter(get_close_matches(flag, _table("flags"), 1, 0.9)), None)
