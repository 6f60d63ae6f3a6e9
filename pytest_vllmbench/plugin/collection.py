"""A test for each preset and cell, their order, and their keys in a baseline."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pytest

from ..errors import suggest
from ..presets.flags import flatten
from ..presets.schema import Preset


def tag(preset: str) -> str:
    """Braces, because xdist's scheduler sees only node ids, and must find the preset among other parameters."""
    return f"{{{preset}}}"


def preset_in(nodeid: str, presets: Collection[str]) -> str | None:
    return next((name for name in presets if tag(name).encode("unicode_escape").decode() in nodeid), None)


def preset_of(item: pytest.Item | None) -> str | None:
    name = getattr(getattr(item, "callspec", None), "params", {}).get("vllm_preset")
    return name if isinstance(name, str) else None


def _values(preset: Preset, key: str) -> list[Any]:
    settings = flatten(preset.model_dump())
    if key not in settings:
        pytest.fail(f"vllm_cells: unknown preset key '{key}'; {suggest(key, settings)}", pytrace=False)
    value = settings[key]
    return list(dict.fromkeys(value)) if isinstance(value, list) else [] if value is None else [value]


def parametrise(metafunc: pytest.Metafunc, presets: Sequence[Preset]) -> None:
    keys = {
        name: key
        for mark in metafunc.definition.iter_markers("vllm_cells")
        for name, key in mark.kwargs.items()
    }
    rows = []
    for preset in presets:
        axes = {name: _values(preset, key) for name, key in keys.items()}
        for cell in product(*axes.values()):
            labels = [f"{name}={value}" for name, value in zip(keys, cell, strict=True)]
            rows.append(pytest.param(preset.name, *cell, id="-".join([tag(preset.name), *labels])))
        if empty := [keys[name] for name, values in axes.items() if not values]:
            skip = pytest.mark.skip(reason=f"the preset sets no {empty[0]}")
            rows.append(pytest.param(preset.name, *[None] * len(keys), id=tag(preset.name), marks=skip))
    metafunc.parametrize(["vllm_preset", *keys], rows, indirect=["vllm_preset"], scope="session")


def order(items: list[pytest.Item], presets: list[str], written: dict[pytest.Item, int]) -> None:
    """By preset, so that each boots once; quality first, so that a broken model is found early."""

    def place(item: pytest.Item) -> tuple[int, bool, int]:
        name = preset_of(item)
        if name is None or name not in presets:
            return -1, False, 0
        return presets.index(name), item.get_closest_marker("vllm_quality") is None, written.get(item, 0)

    items.sort(key=place)


def key_of(item: pytest.Item, preset: str, suites: Path) -> str:
    """The node id without the preset, and from the suites' folder: it must not move with the rootdir."""
    base = suites if item.path.is_relative_to(suites) else item.config.rootpath
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    own = re.escape(tag(preset).encode("unicode_escape").decode())
    name = re.sub(rf"\[{own}\]|{own}-|-{own}", "", item.name, count=1)
    return "::".join([Path(os.path.relpath(item.path, base)).as_posix(), *classes, name])


def is_partial(config: pytest.Config) -> bool:
    """Whether single tests were picked, so that the files which ran did not run whole."""
    picked = any(
        config.getoption(name, None) for name in ("keyword", "markexpr", "deselect", "lf", "stepwise")
    )
    return picked or any("::" in argument for argument in config.args)


def leaves_files_out(config: pytest.Config) -> bool:
    named = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
    siblings = {other for path in named if path.is_file() for other in path.parent.glob("test_*.py")}
    return bool(siblings - named or config.getoption("ignore") or config.getoption("ignore_glob"))
