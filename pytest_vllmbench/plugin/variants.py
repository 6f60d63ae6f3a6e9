"""The preset of one test: the run's, with the test's `vllm_set` and `vllm_gate` markers applied."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import pytest

from ..errors import InputError
from ..presets.changes import boot_settings, why_undelivered, with_settings
from ..presets.flags import as_text, merge
from ..presets.layer import validate
from ..presets.schema import Gate, Preset
from ..presets.secrets import remember_secrets
from ..redact import scrub_data

_OF_THE_RUN = ("name", "extends", "host", "launch.url", "gate.reference")


@dataclass(frozen=True)
class Variant:
    """A preset with one test's own settings."""

    preset: Preset
    label: str = ""  # how its server differs from the preset's; equal labels share a boot
    error: str = ""  # the marker cannot be used
    impossible: str = ""  # this preset's server cannot be given those settings


def _settings(item: pytest.Item) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    # pytest lists a function's own markers before those of its parameter, which is the closer.
    for node in item.listchain():
        for marker in (mark for mark in node.own_markers if mark.name == "vllm_set"):
            if marker.kwargs or len(marker.args) != 1 or not isinstance(marker.args[0], Mapping):
                raise InputError('vllm_set takes one dict, such as {"server.max-num-seqs": 4}')
            settings |= {str(key): value for key, value in marker.args[0].items()}
    return settings


def variant_of(item: pytest.Item, base: Preset) -> Variant:
    try:
        if not (settings := _settings(item)):
            return Variant(base)
        preset = with_settings(base, settings, "vllm_set")
        for key in (key for key in _OF_THE_RUN if attrgetter(key)(preset) != attrgetter(key)(base)):
            raise InputError(f"vllm_set: {key} belongs to the whole run; use another preset for that")
    except InputError as error:
        return Variant(base, error=f"{item.name}: {error}")
    remember_secrets(preset)
    if why := why_undelivered(base, preset):
        return Variant(base, impossible=f"vllm_set: {why}")
    old, new = boot_settings(base), boot_settings(preset)
    changed = {key: new.get(key) for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key)}
    return Variant(preset, " ".join(f"{key}={as_text(value)}" for key, value in scrub_data(changed).items()))


def with_gate_markers(item: pytest.Item, preset: Preset) -> Preset:
    if not (markers := list(item.iter_markers("vllm_gate"))):
        return preset
    settings = preset.gate.model_dump()
    for marker in reversed(markers):
        settings = merge(settings, marker.kwargs)
    return preset.model_copy(update={"gate": validate(Gate, settings, f"{item.name}: vllm_gate")})
