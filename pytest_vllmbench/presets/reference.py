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

`vllmbench schema keys` writes this page from [the schema](preset.schema.json), from which an editor shows the same texts.
[Presets](presets.md) explains how the keys are layered. A key may be written with dashes or with underscores."""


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


def _sections(title: str, prefix: str, about: str, section: dict[str, Any]) -> Iterator[str]:
    keys = section["properties"]
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, key in ((name, key) for name, key in keys.items() if "$ref" not in key):
        default = "" if key.get("default") in (None, "", [], {}) else f"`{json.dumps(key['default'])}`"
        choices = ", ".join(f"`{choice}`" for choice in _choices(key))
        listed = f" The choices are {choices}." if choices else ""
        rows.append(f"| `{prefix}{name}` | {default.replace(chr(34), '')} | {key['description']}{listed} |")
    yield from filter(None, [f"## {title}", about, "\n".join(rows)])
    for name, key in ((name, key) for name, key in keys.items() if "$ref" in key):
        inner = described_schema()["$defs"][key["$ref"].rpartition("/")[2]]
        yield from _sections(prefix + name, f"{prefix}{name}.", key["description"], inner)


def key_reference() -> str:
    return "\n\n".join([_HEAD, *_sections("At the top", "", "", described_schema())]) + "\n"
