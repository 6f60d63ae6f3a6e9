"""One layer of a preset: put into canonical spelling, and checked with errors that name the fix."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ..errors import InputError, suggest
from ..redact import MASK, pastable
from .flags import as_text, merge, nest, normalise, words_of
from .foreign import foreign_format
from .schema import Preset, Section
from .yamlfile import parse_yaml, read_env, read_mapping

S = TypeVar("S", bound=Section)
SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
_BY_METRIC = re.compile(r"gate\.(tolerances|directions)\.")  # a metric's name may have dots
_SHARED_WITH_VLLM = {"model", "host"}


def _subsection(section: type[Section], key: str) -> type[Section] | None:
    found = section.model_fields[key].annotation if key in section.model_fields else None
    return found if isinstance(found, type) and issubclass(found, Section) else None


def _respell(data: dict[str, Any], section: type[Section]) -> dict[str, Any]:
    clean: dict[str, Any] = {}
    for written, value in data.items():
        key = "_".join(words_of(written))
        if key in clean:
            raise InputError(f"'{key}' is set twice, in two spellings; keep one")
        inner = _subsection(section, key)
        clean[key] = _respell(value, inner) if inner and isinstance(value, dict) else value
    return clean


def is_native(data: dict[str, Any]) -> bool:
    """Whether this is a `vllm serve --config` file. A misspelt section must not pass for a flag."""
    keys = {"_".join(words_of(key)) for key in data} - _SHARED_WITH_VLLM
    sections = Preset.model_fields.keys() - _SHARED_WITH_VLLM
    return bool(keys) and not any(get_close_matches(key, sections, cutoff=0.75) for key in keys)


def canonical(data: dict[str, Any], where: str) -> dict[str, Any]:
    try:
        layer = _respell(data, Preset)
        if "confirm" in layer:
            layer["gate"] = merge(layer.get("gate") or {}, {"confirm": layer.pop("confirm")})
        if isinstance(layer.get("env"), list) and all("=" in str(item) for item in layer["env"]):
            layer["env"] = dict(str(item).split("=", 1) for item in layer["env"])
        if isinstance(layer.get("server"), dict):
            server = layer["server"] = normalise(layer["server"])
            for flag in ("host", "port"):  # we choose these at each boot
                server.pop(flag, None)
            if model := server.pop("model", None):
                layer.setdefault("model", model)
            for flag, variable in SECRET_FLAGS.items():  # on a command line, anyone could read them
                if isinstance(secret := server.get(flag), (str, list, int)) and not isinstance(secret, bool):
                    first = as_text(secret[0] if isinstance(secret, list) and secret else secret)
                    layer["env"] = {**(layer.get("env") or {}), variable: first}
                    del server[flag]
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except (TypeError, ValueError):
        raise InputError(f"{where}: `env` and `gate` must hold `key: value` lines") from None
    validate(Preset, merge({}, layer), where)
    return layer


def sidecar(path: Path, native: bool) -> Path | None:
    names = [f"{path.stem}.env"]
    if native:
        names += [f"{path.stem.removesuffix('.config')}.env", f"{path.resolve().parent.name}.env", ".env"]
    return next((path.parent / name for name in names if (path.parent / name).is_file()), None)


def read_layer(path: Path) -> dict[str, Any]:
    data = read_mapping(path)
    if name := foreign_format(data) if is_native(data) else None:
        raise InputError(
            f"{path}: is {name}, and no preset; try `{pastable(['vllmbench', 'preset', 'import', str(path)])}`"
        )
    native = is_native(data)
    layer = canonical({"server": data} if native else data, str(path))
    if env_file := sidecar(path, native):
        layer["env"] = read_env(env_file) | (layer.get("env") or {})
    return layer


def key_path(key: str) -> list[str]:
    return key.strip().split(
        ".", 1 if key.startswith(("env.", "expect.")) else 2 if _BY_METRIC.match(key) else -1
    )


def override_layer(setting: str) -> dict[str, Any]:
    """KEY=VALUE as a layer. The key is dotted, and the value is YAML."""
    key, equals, text = setting.partition("=")
    where = f"--set {key}"
    if not equals or not key:
        raise InputError(f"--set {setting}: write it as KEY=VALUE, such as server.max-num-seqs=8")
    if MASK in text:  # as in a command that we printed
        raise InputError(f"{where}: write the secret itself in place of {MASK}")
    path = key_path(key)
    verbatim = (path[0] in ("env", "expect") and len(path) > 1) or path[-1].endswith(("revision", "python"))
    value = text if verbatim and text != "null" else parse_yaml(text, where)
    return canonical(nest(path, value), where)


def validate(section: type[S], data: object, where: str) -> S:
    try:
        return section.model_validate(data)
    except ValidationError as failure:
        error = failure.errors()[0]
    path = [str(part) for part in error["loc"] if "[" not in str(part)]
    if error["type"] == "extra_forbidden":
        parent: type[Section] = section
        for part in path[:-1]:
            parent = _subsection(parent, part) or parent
        fix = suggest(path[-1], parent.model_fields)
        if parent is Preset and not fix.startswith("did"):
            fix = "vLLM's own flags go under `server`"
        raise InputError(f"{where}: unknown key '{'.'.join(path)}'; {fix}")
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    raise InputError(f"{where}: {'.'.join(path)}: {message}")
