"""The settings that would give a preset the setup of its baseline again, for an A/B against that."""

import json
import re
from collections.abc import Sequence

from ..presets.schema import Preset
from ..records.identity import BUILD, FILE, LIVE, PACKAGE, PATCH, Identity, changed_keys, configured
from ..redact import MASK

_LAUNCHERS = ("requirements", "image", "command")
_LAUNCH_KEYS = (*_LAUNCHERS, "overrides")
_REQUIREMENT = re.compile(r"\S+(?: +[@=<>~!]+ +\S+)?")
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


def _setting(key: str, value: str | None) -> str:
    if key in ("requirements", "overrides"):
        return f"launch.{key}={json.dumps(_REQUIREMENT.findall(value) if value else None)}"
    return f"{'launch.' * (key in _LAUNCHERS)}{key}={'null' if value is None else value}"


def restoring(recorded: Identity, now: Identity, preset: Preset) -> list[str] | None:
    """None if something differs that no setting brings back: a driver, a checkout, or the shell's own variables."""
    old, new = configured(recorded), configured(now)
    changed = changed_keys(old, new)
    patches = [f"launch.patches-={new[key]}" for key in changed if key.startswith(PATCH) and key in new]
    patches += [f"launch.patches+={old[key]}" for key in changed if key.startswith(PATCH) and key in old]
    if len({setting.partition("=")[2] for setting in patches}) < len(patches):  # its file was edited
        return None
    settable = [key for key in changed if not (key.startswith(PATCH) or _follows(key, changed))]
    for key in settable:
        ours = key.startswith(("server.", "env.")) or key in ("model", *_LAUNCH_KEYS)
        inherited = key.startswith("env.") and key not in old and key not in preset.settings
        if not ours or inherited or preset.launch.url or MASK in old.get(key, ""):
            return None
    # A map that the baseline lacks goes as a whole; an empty one would not boot.
    maps = {".".join(key.split(".")[:2]) for key in settable if key.startswith("server.") and key not in old}
    gone = {name for name in maps if not any(key.startswith(f"{name}.") for key in old)}
    kept = [key for key in settable if ".".join(key.split(".")[:2]) not in gone]
    removed = [_setting(name, None) for name in sorted(gone)]
    return [*removed, *(_setting(key, old.get(key)) for key in kept), *patches]
