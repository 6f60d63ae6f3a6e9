"""A test for each preset and cell, their order, and their keys in a baseline."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pytest

from ..errors import suggest
from ..presets.flags import flatten
from ..presets.schema import Preset
from ..redact import without_home


def tag(preset: str) -> str:
    """Braces, because xdist's scheduler sees only node ids, and must find the preset among other parameters."""
    return f"{{{preset}}}"


def preset_in(nodeid: str, presets: Collection[str]) -> str | None:
    return next((name for name in presets if tag(name).encode("unicode_escape").decode() in nodeid), None)


_UNSET = "the preset sets no"
PRESET = pytest.StashKey[str]()


def preset_of(item: pytest.Item | None) -> str | None:
    if item is not None and PRESET not in item.stash:
        name = getattr(getattr(item, "callspec", None), "params", {}).get("vllm_preset")
        item.stash[PRESET] = name if isinstance(name, str) else ""
    return item.stash[PRESET] or None if item else None


def renew_fixtures_on_change(item: pytest.Item, stamp: str) -> None:
    """pytest sets `vllm_preset` up anew when its parameter changes, and with it all that depends on the server."""
    item.callspec.params["vllm_preset"] = f"{preset_of(item)} {stamp}".strip()  # type: ignore[attr-defined]


def _values(preset: Preset, key: str) -> list[Any]:
    settings = flatten(preset.model_dump())
    if key not in settings:
        pytest.fail(f"vllm_cells: unknown preset key '{key}'; {suggest(key, settings)}", pytrace=False)
    value = settings[key]
    return list(dict.fromkeys(value)) if isinstance(value, list) else [] if value is None else [value]


def _preset_keys(item: pytest.Item) -> dict[str, str]:
    """Gives the preset's key behind each argument that `vllm_cells` fills."""
    return {name: key for mark in item.iter_markers("vllm_cells") for name, key in mark.kwargs.items()}


def soak_seconds(item: pytest.Item) -> float:
    """Gives the length that the preset states for a soak, or 0 for any other test."""
    names = [name for name, key in _preset_keys(item).items() if key == "workload.soak_seconds"]
    return float(item.callspec.params[names[0]]) if names else 0.0  # type: ignore[attr-defined]


def parametrise(metafunc: pytest.Metafunc, presets: Sequence[Preset]) -> None:
    keys = _preset_keys(metafunc.definition)
    rows = []
    for preset in presets:
        axes = {name: _values(preset, key) for name, key in keys.items()}
        for cell in product(*axes.values()):
            labels = [f"{name}={value}" for name, value in zip(keys, cell, strict=True)]
            rows.append(pytest.param(preset.name, *cell, id="-".join([tag(preset.name), *labels])))
        if empty := [keys[name] for name, values in axes.items() if not values]:
            skip = pytest.mark.skip(reason=f"{_UNSET} {empty[0]}")
            rows.append(pytest.param(preset.name, *[None] * len(keys), id=tag(preset.name), marks=skip))
    metafunc.parametrize(["vllm_preset", *keys], rows, indirect=["vllm_preset"], scope="session")


def has_no_cell(item: pytest.Item) -> bool:
    return any(str(mark.kwargs.get("reason")).startswith(_UNSET) for mark in item.iter_markers("skip"))


def order(
    items: list[pytest.Item],
    presets: list[str],
    written: dict[pytest.Item, int],
    boot_of: Callable[[pytest.Item], str],
) -> None:
    """By server, so that each boots once; quality first, so that a broken model is found early."""

    def place(item: pytest.Item) -> tuple[int, str, bool, int]:
        name = preset_of(item)
        if name is None or name not in presets:
            return -1, "", False, 0
        return (
            presets.index(name),
            boot_of(item),
            item.get_closest_marker("vllm_quality") is None,
            written.get(item, 0),
        )

    items.sort(key=place)


def key_of(item: pytest.Item, preset: str, suites: Path) -> str:
    """The node id without the preset, and from the suites' folder: it moves with neither rootdir nor user."""
    root = item.config.rootpath
    pairs = [(item.path, suites), (item.path.resolve(), suites.resolve()), (item.path, root)]
    path, base = next(
        (pair for pair in pairs if pair[0].is_relative_to(pair[1])), (item.path.resolve(), root.resolve())
    )
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    own = re.escape(tag(preset).encode("unicode_escape").decode())
    name = without_home(re.sub(rf"\[{own}\]|{own}-|-{own}", "", item.name, count=1))
    return "::".join([Path(os.path.relpath(path, base)).as_posix(), *classes, name])
