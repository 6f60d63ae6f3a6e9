"""Server flags in one canonical form, from any spelling, and back to a command line."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError
from .known_flags import kind_of, long_form

PATH_FLAGS = (
    "tokenizer", "chat-template", "speculative-config.model", "spec-model", "lora-modules", "hf-config-path",
    "generation-config", "tool-parser-plugin", "reasoning-parser-plugin", "config",
)  # fmt: skip
_SIZES = {"max-model-len", "max-num-batched-tokens", "kv-cache-memory-bytes", "kv-cache-memory"}
_TEXT = re.compile(r"revision$|^served-model-name$|^api-key$|^hf-token$|^model$|^alias$")
# For the flags of a fork, or of a release between those that we know.
_LIKE_LISTS = re.compile(r"-(layers|sizes|params|names)$")
_LIKE_SWITCHES = re.compile(r"(no|enable|disable|skip)-")


def _kind(flag: str) -> str:
    guess = "switch" if _LIKE_SWITCHES.match(flag) else "many" if _LIKE_LISTS.search(flag) else "one"
    return kind_of(flag) or guess


def words_of(key: str) -> list[str]:
    """maxModelLen, MAX_MODEL_LEN, `max model len` and --max-model-len are one name."""
    return re.split(r"[-_\s]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", key.strip(" -")).lower())


def merge(base: Mapping[str, Any], over: Mapping[str, Any], keep_nulls: bool = False) -> dict[str, Any]:
    """Maps merge, anything else is replaced, and null removes the key."""
    merged = dict(base)
    for key, value in over.items():
        if value is None and not keep_nulls:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = merge(merged[key] if isinstance(merged.get(key), dict) else {}, value, keep_nulls)
        else:
            merged[key] = value
    return merged


def nest(path: Sequence[str], value: Any) -> Any:
    return {path[0]: nest(path[1:], value)} if path else value


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        flat |= (
            flatten(value, f"{prefix}{key}.")
            if isinstance(value, dict) and (value or not prefix)
            else {prefix + key: value}
        )
    return flat


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _value(flag: str, value: Any) -> Any:
    if isinstance(value, list) and value and not any(isinstance(item, (dict, list)) for item in value):
        items = [_value(flag, item) for item in value]
        numbers = all(isinstance(item, (int, float)) for item in items)
        return items[0] if len(items) == 1 else items if numbers else [as_text(item) for item in value]
    if not isinstance(value, str) or _TEXT.search(flag):
        return value
    text = value.strip()
    if flag in _SIZES and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        base = 1024 if size[2].isupper() else 1000
        return round(float(size[1]) * base ** ("kmgt".index(size[2].lower()) + 1))
    if text.lower() in ("true", "false") or (
        _kind(flag) in ("switch", "bare") and text.lower() in ("yes", "no", "on", "off")
    ):
        return text.lower() in ("true", "yes", "on")
    parsed = _json_or_text(text)
    if flag.endswith("-config") and text.startswith("{") and isinstance(parsed, str) and "${" not in text:
        raise InputError(f"server.{flag}: is not valid JSON; check its quotes, or write it as a YAML map")
    # A list written as JSON is one word to vLLM, and stays so.
    return parsed if isinstance(parsed, (dict, int, float)) else value


def normalise(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Dashed names, parsed JSON and sizes, nested dotted keys, and `no-x: true` as `x: false`."""
    clean: dict[str, Any] = {}
    for key, value in flags.items():
        head, *inner = str(key).split(".")
        flag = head if re.fullmatch(r"-[a-zA-Z]+", head) else "-".join(words_of(head))
        if inner:
            value = nest(inner, value)
        else:
            value = _value(flag, value)
            if flag.startswith("no-") and isinstance(value, bool):
                flag, value = flag[3:], not value
        if isinstance(value, dict) and isinstance(clean.get(flag), dict):
            value = merge(clean[flag], value, keep_nulls=True)
        elif flag in clean and clean[flag] != value:
            raise InputError(f"server.{flag}: is set twice, in two spellings; keep one")
        clean[flag] = value
    return clean


def to_argv(flags: Mapping[str, Any]) -> list[str]:
    argv: list[str] = []
    for flag, value in flags.items():
        option = flag if flag.startswith("-") else f"--{flag}"
        if value is False:
            argv += [] if kind_of(flag) == "bare" else [f"--no-{flag}"]
        elif value is True:
            argv.append(option)
        elif isinstance(value, list) and kind_of(flag) == "repeated":
            argv += [word for item in value for word in (option, as_text(item))]
        elif isinstance(value, list):
            argv += [option, *map(as_text, value)] if value else []
        elif re.match(r"-\D", text := as_text(value)):
            argv.append(f"{option}={text}")
        else:
            argv += [option, text]
    return argv


def _is_option(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def from_argv(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags and the positional words of a command line. A repeated flag's last value wins."""
    flags: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    positional: list[str] = []
    index = 0
    while index < len(argv):
        word, index = argv[index], index + 1
        if not _is_option(word):
            positional.append(word)
            continue
        name, equals, attached = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
        head, *inner = name.split(".")
        flag = (
            "-".join(words_of(head))
            if head.startswith("--")
            else long_form(head) or {"-m": "model"}.get(head, head)
        )
        values = [attached] if equals else []
        if flag == "optimization-level" and (
            inner or "".join(values or argv[index : index + 1]).startswith("{")
        ):
            flag = "compilation-config"  # which -O was, up to 0.11
        most = (
            0 if equals else 1 if inner else {"switch": 0, "bare": 0, "many": len(argv)}.get(_kind(flag), 1)
        )
        while len(values) < most and index < len(argv) and not _is_option(argv[index]):
            values.append(argv[index])
            index += 1
        if inner and inner[-1].endswith("+"):
            path = [flag, *inner[:-1], inner[-1][:-1]]
            earlier = flatten(dotted).get(".".join(path))
            added = [item for value in values for item in value.split(",")]
            dotted = merge(dotted, nest(path, [*(earlier if isinstance(earlier, list) else []), *added]))
        elif inner:
            dotted = merge(dotted, nest([flag, *inner], _json_or_text(values[0]) if values else True))
        else:
            earlier = flags.get(flag, []) if kind_of(flag) == "repeated" else []
            flags |= normalise(
                {flag: [*(earlier if isinstance(earlier, list) else [earlier]), *values] or True}
            )
    return flags | dotted, positional  # as in vLLM, dotted flags replace a whole object
