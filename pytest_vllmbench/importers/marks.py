"""Parts of a text that are not known yet. Each is spelled so that a shell takes it for plain letters."""

import re
from collections.abc import Mapping

_UNKNOWN = re.compile("\ue000([0-9a-f]*)\ue001")
_REFERENCE = re.compile("\ue002(\\w+?)(\ue004?)\ue003")
_WRITTEN_UNKNOWN = re.compile(r"\$\{\?([0-9a-f]*)\}")
ANY = re.compile("[\ue000-\ue004]")


def unknown(reason: str) -> str:
    return f"\ue000{' '.join(shown(reason).split())[:80].encode().hex()}\ue001"


def reference(name: str, optional: bool = False) -> str:
    """To a variable that is filled in at launch."""
    return f"\ue002{name}{chr(0xE004) * optional}\ue003"


def references(text: str) -> list[str]:
    return [found[1] for found in _REFERENCE.finditer(text)]


def resolved(text: str, variables: Mapping[str, str], unset: str | None) -> str | None:
    """With each reference filled in, by `unset` where there is no such variable. None if that is not all."""
    if _UNKNOWN.search(text) or (unset is None and not variables.keys() >= set(references(text))):
        return None
    return _REFERENCE.sub(lambda found: variables.get(found[1], unset or ""), text)


def written(text: str) -> str:
    """As a preset has it. An unknown looks like a variable, until `reasons` has been asked."""
    text = _REFERENCE.sub(lambda found: f"${{{found[1]}{':-' * bool(found[2])}}}", text)
    return _UNKNOWN.sub(lambda found: f"${{?{found[1]}}}", text)


def reasons(text: str) -> list[str]:
    return [bytes.fromhex(code).decode() for code in dict.fromkeys(_WRITTEN_UNKNOWN.findall(written(text)))]


def shown(text: str) -> str:
    """For a message."""
    return _WRITTEN_UNKNOWN.sub("...", written(text))
