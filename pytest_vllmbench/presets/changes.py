"""Changing a loaded preset, and refusing a change that would never reach its server."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InputError
from .flags import flatten, merge, nest
from .layer import canonical, key_path, override_layer, validate
from .releases import with_release, without_vllm
from .schema import LAUNCH_KINDS, Launch, Preset

_SERVER_SECTIONS = ("model", "server", "env", "launch")


def stack(layers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for layer in layers:
        if any((layer.get("launch") or {}).get(kind) for kind in LAUNCH_KINDS):
            data = merge(data, {"launch": dict.fromkeys(LAUNCH_KINDS)})  # a later kind replaces an earlier
        data = merge(data, layer)
    return data


def layer_of(setting: str, below: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a `--set` as a layer. `vllm=`, `launch.patches+=` and `launch.patches-=` change what is `below` them."""
    key, _, value = setting.partition("=")
    launch = validate(Launch, below.get("launch") or {}, "launch")
    if key == "vllm" and value:
        if launch.kind in ("image", "url"):
            fix = "set image= to that release's image" if launch.image else "use a preset that launches it"
            raise InputError(
                f"{setting}: vllm= installs with pip, and this preset has launch.{launch.kind}; {fix}"
            )
        python_path = (below.get("env") or {}).get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        for place in filter(None, str(python_path).split(os.pathsep)):
            if os.path.exists(os.path.join(place, "vllm", "__init__.py")):
                raise InputError(
                    f"{setting}: the vLLM in {place} would run in its place; take that off PYTHONPATH first"
                )
        requirements = with_release(launch.requirements or (), value.strip())
        return {"launch": {"requirements": requirements, "overrides": without_vllm(launch.overrides)}}
    if key in ("launch.patches+", "launch.patches-") and value:
        others = [name for name in launch.patches if name != value]
        return {"launch": {"patches": [*others, value] if key.endswith("+") else others}}
    return override_layer(setting)


def with_overrides(layers: Iterable[dict[str, Any]], settings: Iterable[str]) -> list[dict[str, Any]]:
    """Gives the layers, and then one for each `--set`."""
    every = list(layers)
    for setting in settings:
        every.append(layer_of(setting, stack(every)))
    return every


def plain(value: Any) -> Any:
    """What Python code gave, as a YAML file would have it."""
    return json.loads(json.dumps(value, default=str))


def with_settings(preset: Preset, settings: Mapping[str, Any], where: str) -> Preset:
    """The preset with dotted keys set, as `--set` sets them."""
    layers = [
        canonical(nest(key_path(key), plain(value)), f"{where}: {key}") for key, value in settings.items()
    ]
    return validate(Preset, stack([preset.stated, *layers]), where)


def boot_settings(preset: Preset) -> dict[str, Any]:
    """Two presets can share a boot if these are equal."""
    per_test = ("workload", "quality", "gate", "expect")
    return {key: value for key, value in preset.settings.items() if key.partition(".")[0] not in per_test}


def _delivered(preset: Preset) -> object:
    """All of a preset that its server can tell."""
    launch = preset.launch
    if launch.url:
        return launch.url, preset.model, preset.env.get("VLLM_API_KEY"), launch.metrics_urls, launch.nodes
    built = (
        (launch.requirements, launch.python, launch.exclude, launch.extra_index, launch.overrides)
        if launch.requirements
        else ()
    )
    container = (
        launch.model_dump(exclude={"args", "python", "exclude", "extra_index", "overrides"})
        if launch.image
        else {}
    )
    return (
        preset.command_line("", 0),
        preset.env,
        built,
        container,
        launch.patches,
        launch.metrics_urls,
        launch.nodes,
    )


def why_undelivered(before: Preset, after: Preset) -> str | None:
    """For two presets whose servers differ on paper alone."""
    old, new = (flatten(side.model_dump(include=set(_SERVER_SECTIONS))) for side in (before, after))
    changed = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    changed = [key for key in changed if key not in _SERVER_SECTIONS or key == "model"]
    if not changed or _delivered(before) != _delivered(after) or before.before != after.before:
        return None
    if after.launch.url:
        why = "an attached server is never reconfigured; use a preset that launches it"
    elif after.launch.pass_flags or changed[0].startswith("launch."):
        why = f"it has no effect with launch.{after.launch.kind}"
    else:
        why = "launch.pass_flags is false; change launch.args or env, whichever the launcher reads"
    return f"{', '.join(changed[:3])} would never reach the server: {why}"


def require_delivery(before: Preset, after: Preset) -> None:
    if why := why_undelivered(before, after):
        raise InputError(f"preset {after.name}: {why}")
