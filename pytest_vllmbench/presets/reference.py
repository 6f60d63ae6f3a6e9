"""The meaning of each preset key, for the schema and as a page of the manual."""

import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from .schema import Preset

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_HEAD = """# The keys of a preset

Each key of a [preset](presets.md) is shown with its default, if it has one. `vllmbench schema keys` writes this page,
and [the schema](preset.schema.json) gives an editor the same texts."""


@cache
def described_schema() -> dict[str, Any]:
    schema = Preset.model_json_schema()
    meanings = tomllib.loads(Path(__file__).with_name("meanings.toml").read_text("utf-8"))
    for name, section in {"Preset": schema, **schema["$defs"]}.items():
        for key, described in section["properties"].items():
            described["description"] = meanings[name][key]
    return schema


def _choices(key: dict[str, Any]) -> Iterator[str]:
    for option in key.get("anyOf", [key]):
        yield from option.get("items", option).get("enum", ())


def _row(name: str, key: dict[str, Any]) -> str:
    """Gives a key as it is written with its default, and its meaning."""
    if key.get("default") not in (None, "", [], {}):
        name += ": " + json.dumps(key["default"]).replace('"', "")
    row = f"`{name}` | {key['description']}"
    if choices := ", ".join(f"`{choice}`" for choice in _choices(key)):
        row += f" Choices: {choices}."
    return row


def _sections(title: str, prefix: str, about: str, section: dict[str, Any]) -> Iterator[str]:
    keys = section["properties"]
    rows = ["Key | Meaning", "---|---"]
    rows += [_row(prefix + name, key) for name, key in keys.items() if "$ref" not in key]
    yield from filter(None, [f"## {title}", about, "\n".join(rows)])
    for name, key in ((name, key) for name, key in keys.items() if "$ref" in key):
        inner = described_schema()["$defs"][key["$ref"].rpartition("/")[2]]
        yield from _sections(prefix + name, f"{prefix}{name}.", key["description"], inner)


def key_reference() -> str:
    return "\n\n".join([_HEAD, *_sections("At the top", "", "", described_schema())]) + "\n"
