"""The settings that would give a preset the setup of its baseline again, for an A/B against that."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..presets.schema import Preset
from ..records.identity import BUILD, FILE, LIVE, PACKAGE, PATCH, Identity, changed_keys, configured
from ..redact import MASK, scrub

_LAUNCHERS = ("requirements", "image", "command")
_LAUNCH_KEYS = (*_LAUNCHERS, "overrides")
_REQUIREMENT = re.compile(r"\S+(?: +[@=<>~!]+ +\S+)?")
_IN_A_HOME = re.compile(r"""~/[^\s:,"']*""")
# What follows from a setting, and the settings that it may follow from.
_FOLLOWS = {
    "version": _LAUNCHERS,
    "image.digest": ("image",),
    "model.revision": ("model", "server.revision"),
    "context_limit": ("model", "server.max-model-len"),
}


def _follows(key: str, changed: Sequence[str]) -> bool:
    """Tells whether another of the changes explains this one."""
    if key.startswith(LIVE):  # a launcher makes these of whatever it is given
        return any(not other.startswith(LIVE) for other in changed)
    causes = _LAUNCH_KEYS if key.startswith((PACKAGE, BUILD, FILE)) else _FOLLOWS.get(key, ())
    return any(cause in changed for cause in causes)


def _at_home(value: str) -> str:
    """Undoes the shortening of a home path, where this user has that path."""
    return _IN_A_HOME.sub(
        lambda path: full if os.path.exists(full := os.path.expanduser(path[0])) else path[0], value
    )


def _setting(key: str, value: str | None) -> str:
    value = value and _at_home(value)
    if key in ("requirements", "overrides"):
        return f"launch.{key}={json.dumps(_REQUIREMENT.findall(value) if value else None)}"
    return f"{'launch.' * (key in _LAUNCHERS)}{key}={'null' if value is None else value}"


class Differences(NamedTuple):
    """How a setup differs from its baseline's."""

    undoing: dict[str, list[str]]  # each change in words, with the settings that take it back
    fixed: list[
        str
    ]  # the keys that no setting brings back: a driver, a checkout, or the shell's own variables


def _can_be_set(key: str, old: Identity, preset: Preset) -> bool:
    is_ours = key.startswith(("server.", "env.")) or key in ("model", *_LAUNCH_KEYS)
    is_inherited = key.startswith("env.") and key not in old and key not in preset.settings
    is_lost = MASK in old.get(key, "") or "~/" in _at_home(old.get(key, ""))
    return is_ours and not (is_inherited or preset.launch.url or is_lost)


def _group_of(key: str, old: Identity, new: Identity) -> str:
    """Gives one name to keys that only boot together, such as those of a map that one side lacks."""
    if key in _LAUNCH_KEYS:
        return "launch"
    if key.endswith("revision") and old.get("model") != new.get("model"):
        return "model"
    flag = ".".join(key.split(".")[:2])
    is_on_both_sides = all(any(f"{name}.".startswith(f"{flag}.") for name in side) for side in (old, new))
    return key if is_on_both_sides or not key.startswith("server.") else flag


def _undoing(group: str, keys: Sequence[str], old: Identity, new: Identity) -> tuple[str, list[str]]:
    if group.startswith("server.") and group not in keys and not any(key in old for key in keys):
        return group, [_setting(group, None)]  # an empty map would not boot
    settings = [_setting(key, old.get(key)) for key in keys]
    if group.startswith("server.") and group not in keys:
        return f"the lack of {group}", settings
    named = next((key for key in keys if key in new), None)
    return f"{named}={new[named]}" if named else f"the lack of {keys[0]}", settings


def differences(recorded: Identity, now: Identity, preset: Preset) -> Differences:
    old, new = configured(recorded), configured(now)
    changed = changed_keys(old, new)
    patches = {key: new.get(key) or old[key] for key in changed if key.startswith(PATCH)}
    groups = defaultdict[str, list[str]](list)
    fixed: list[str] = []
    for key in (key for key in changed if key not in patches and not _follows(key, changed)):
        (groups[_group_of(key, old, new)] if _can_be_set(key, old, preset) else fixed).append(key)
    undoing = dict(_undoing(group, keys, old, new) for group, keys in groups.items())
    for key, name in patches.items():
        if key in new:
            written = next((own for own in preset.launch.patches if scrub(own) == name), name)
            undoing[f"the patch {name}"] = [f"launch.patches-={written}"]
        elif name in new.values():
            fixed.append(f"the earlier content of {name}")
        else:
            undoing[f"the lack of the patch {name}"] = [f"launch.patches+={name}"]
    return Differences(undoing, fixed)


def restoring(recorded: Identity, now: Identity, preset: Preset) -> list[str] | None:
    """Gives all the settings that bring the baseline's setup back, or None if no settings can."""
    undoing, fixed = differences(recorded, now, preset)
    return None if fixed else [setting for settings in undoing.values() for setting in settings]
