"""The part of a preset that says what is good. A result keeps how each test's part differs from the file's."""

from typing import Any

from ..redact import scrub_data
from .flags import merge
from .layer import validate
from .schema import Preset

_RULES: Any = {
    "gate": True,
    "expect": True,
    "log": True,
    "quality": {
        "min_agreement": True,
        "max_logprob_change": True,
        "max_vector_change": True,
        "audit": {"max_kl"},
    },
}


def _difference(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The layer that turns `old` into `new`."""
    layer: dict[str, Any] = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if key not in old or old[key] != value:
            both_maps = isinstance(value, dict) and isinstance(old.get(key), dict)
            layer[key] = _difference(old[key], value) if both_maps else value
    return layer


def rules_of(preset: Preset) -> dict[str, Any]:
    return preset.model_dump(include=_RULES)


def changed_rules(written: dict[str, Any], preset: Preset) -> dict[str, Any]:
    changed = _difference(written, rules_of(preset))
    return changed | ({"log": scrub_data(changed["log"])} if "log" in changed else {})


def with_rules(preset: Preset, changed: dict[str, Any]) -> Preset:
    if not changed:
        return preset
    return validate(Preset, merge(preset.stated, changed), f"preset {preset.name}")
