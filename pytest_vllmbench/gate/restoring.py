"""The settings that would give a preset the setup of its baseline again, for an A/B against that."""

import json

from ..presets.schema import Preset
from ..records.results import Identity, configured
from ..redact import MASK

_LAUNCHERS = ("requirements", "image", "command")
# What follows from a setting, and the settings that it may follow from.
_FOLLOWS = {
    "version": _LAUNCHERS,
    "image.digest": ("image",),
    "model.revision": ("model", "server.revision"),
    "context_limit": ("model", "server.max-model-len"),
}


def _setting(key: str, value: str | None) -> str:
    if key == "requirements":
        return f"launch.requirements={json.dumps(value.split() if value else None)}"
    return f"{'launch.' * (key in _LAUNCHERS)}{key}={'null' if value is None else value}"


def restoring(recorded: Identity, now: Identity, preset: Preset) -> list[str] | None:
    """None if something differs that no setting brings back: a driver, a checkout, or the shell's own variables."""
    old, new = configured(recorded), configured(now)
    changed = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    settable = [key for key in changed if not set(_FOLLOWS.get(key, ())) & set(changed)]
    for key in settable:
        ours = key.startswith(("server.", "env.")) or key in ("model", *_LAUNCHERS)
        inherited = key.startswith("env.") and key not in old and key not in preset.settings
        if not ours or inherited or preset.launch.url or MASK in old.get(key, ""):
            return None
    # A map that the baseline lacks goes as a whole; an empty one would not boot.
    maps = {".".join(key.split(".")[:2]) for key in settable if key.startswith("server.") and key not in old}
    gone = {name for name in maps if not any(key.startswith(f"{name}.") for key in old)}
    kept = [key for key in settable if ".".join(key.split(".")[:2]) not in gone]
    return [*(_setting(name, None) for name in sorted(gone)), *(_setting(key, old.get(key)) for key in kept)]
