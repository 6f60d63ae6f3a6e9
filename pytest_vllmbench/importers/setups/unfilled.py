"""Values of an import that nothing filled in: a missing argument, a placeholder, or a word for a number."""

import re
from typing import Any

from ...presets.flags import as_text, normalise
from ...presets.known_flags import type_of
from ...presets.values import wanted_instead
from ...presets.variables import map_strings
from .. import marks
from .draft import Draft

MISSING_VALUE = "a missing value; give a script's arguments after --, and variables with --env"
_PLACEHOLDER = re.compile(r"\{\{ *[\w.]+ *(\|[^}]*)?\}\}")


def _placeholder(value: Any) -> str | None:
    found = _PLACEHOLDER.search(as_text(value))
    return f"the placeholder {found[0][:30]}; render the template first" if found else None


def _doubt(flag: str, value: Any) -> str | None:
    text = as_text(map_strings(value, marks.written))
    if type_of(flag) == "any" or flag == "chat-template" or "${" in text:
        return None
    if placeholder := _placeholder(value):
        return placeholder
    wanted = wanted_instead(flag, value)
    if value == "" or (wanted and value is True):
        return MISSING_VALUE
    if wanted and value is not False:
        return f"`{text[:25]}`, which is not {wanted}"
    return None


def mark_unfilled(draft: Draft) -> None:
    """Makes each such value unknown, so that the preset lists it as unsettled."""
    if reason := _placeholder(draft.data.get("model")):
        draft.data["model"] = marks.unknown(reason)
    for name in ("env", "launch"):
        section = draft.data.get(name)
        if not isinstance(section, dict):
            continue
        for key, value in section.items():
            if isinstance(value, str) and _PLACEHOLDER.fullmatch(value.rpartition(":")[2]):
                section[key] = marks.unknown(str(_placeholder(value)))
    server = draft.data.get("server")
    if not isinstance(server, dict) or draft.data.get("engine") not in (None, "vllm"):
        return
    flags = draft.data["server"] = normalise(server)
    for flag, value in flags.items():
        if reason := _doubt(flag, value):
            flags[flag] = marks.unknown(reason)
