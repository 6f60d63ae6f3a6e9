"""vLLM's own flags, from the data that tools/vllm_flags.py makes with its parser."""

import json
import re
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

Release = tuple[int, ...]


@cache
def _data() -> Any:
    return json.loads(Path(__file__).with_name("vllm_flags.json").read_text("utf-8"))


def release_of(text: str) -> Release | None:
    """Finds a release of vLLM in a version, an image's tag or a requirement."""
    found = re.search(r"(?<![\d.])0\.(\d+)", text)
    return (0, int(found[1])) if found else None


def predates(release: Release | None, first: Release) -> bool:
    """Tells whether a release is known to be older. A build from source may call itself 0.0 or 0.1."""
    return release is not None and (0, 2) < release < first


def kind_of(flag: str) -> str | None:
    """`switch`; `bare`, a switch with no --no-NAME; `one` word; `many`; or `repeated`, with one word each time."""
    return str(_data()["flags"][flag][0]) if is_known(flag) else None


def type_of(flag: str) -> str:
    """Names the type of a flag's value, such as `integer`. It is `any` where that is not known."""
    return str(_data()["flags"][flag][3]) if is_known(flag) else "any"


def is_known(flag: str) -> bool:
    return flag in _data()["flags"]


def long_form(short: str) -> str | None:
    found: str | None = _data()["short"].get(short)
    return found


def near_miss(flag: str) -> str | None:
    """The flag that was likely meant. One that is like none of vLLM's is taken for a fork's own."""
    return None if is_known(flag) else next(iter(get_close_matches(flag, _data()["flags"], 1, 0.9)), None)


def _numbers(name: str) -> Release:
    return tuple(map(int, name.split(".")))


def absence(flag: str, release: Release | None) -> str | None:
    """Says that a flag was removed, or that it came after this release."""
    if not is_known(flag):
        return None
    names = _data()["releases"]
    _, first, last, _ = _data()["flags"][flag]
    if last != names[-1]:
        gone = names[names.index(last) + 1]
        when = f"in {gone}" if _numbers(gone)[1] == _numbers(last)[1] + 1 else f"between {last} and {gone}"
        is_refused = release and release >= _numbers(gone)
        return f"was removed {when}; {'remove it' if is_refused else 'remove it before you upgrade'}"
    lacking = names[: names.index(first)]
    if release and lacking and release <= _numbers(lacking[-1]):
        return f"came after {lacking[-1]}, so this preset's release lacks it; remove it, or upgrade"
    return None
