"""Users' own prompts: JSONL, JSON, ShareGPT, OpenAI messages, CSV and plain text."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..client.images import image_part, showing
from ..errors import InputError
from ..records.raw import Message, Prompt
from .moments import seconds_of
from .requests import REQUEST_KEYS, request_fields
from .rows import pick, read_rows, spelled

_TEXT_KEYS = ("prompt", "text", "question", "instruction", "input", "content", "turns")
_TURN_KEYS = ("messages", "conversations", "conversation")
_LENGTH_KEYS = ("output_tokens", "max_tokens", "max_completion_tokens", "output_length")
_LABEL_KEYS = ("class", "category", "label")
_KNOWN_KEYS = {
    *_TEXT_KEYS, *_TURN_KEYS, *_LENGTH_KEYS, *_LABEL_KEYS, *REQUEST_KEYS,
    "system", "image", "images", "timestamp", "timestamp_ms", "at",
    "id", "name", "custom_id", "body", "method", "url", "stream", "stream_options",  # no part of a workload
}  # fmt: skip
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    "human": "user",
}


def _messages(turns: Sequence[Any], where: str) -> list[Message]:
    messages = []
    for turn in turns:
        fields = spelled(turn) if isinstance(turn, dict) else {}
        role, content = pick(fields, "role", "from"), pick(fields, "content", "value")
        if not isinstance(role, str) or not (isinstance(content, (str, list)) or fields.get("tool_calls")):
            raise InputError(f"{where}: each message needs `role` and `content`, or `from` and `value`")
        if (known := _ROLES.get(role.strip().lower())) is None:  # a chat template may drop it silently
            raise InputError(f"{where}: role: {role!r} is not known; use system, user, assistant or tool")
        extra = {key: fields[key] for key in ("name", "tool_calls", "tool_call_id") if fields.get(key)}
        messages.append({"role": known, "content": content, **extra})
    while messages and messages[-1]["role"] == "assistant":  # that answer is ours to generate
        messages.pop()
    return messages


def _system_text(system: Any, where: str) -> str:
    """A text, or a list of blocks of text."""
    if not isinstance(system, (str, list)):
        raise InputError(f"{where}: system: must be text")
    blocks = [system] if isinstance(system, str) else system
    return "\n".join(str(block.get("text", "") if isinstance(block, dict) else block) for block in blocks)


def _image_parts(fields: Mapping[str, Any], folder: Path, where: str) -> list[dict[str, Any]]:
    given = pick(fields, "images", "image") or []
    return [
        image_part(image, folder, f"{where}: images")
        for image in (given if isinstance(given, list) else [given])
    ]


def has_text(fields: Mapping[str, Any]) -> bool:
    return pick(fields, *_TURN_KEYS, *_TEXT_KEYS, "body") is not None


def to_prompt(row: Any, where: str, folder: Path = Path(), also_known: Collection[str] = ()) -> Prompt:
    """Its images are relative to `folder`."""
    if isinstance(row, Prompt):
        return row
    fields = (
        spelled(row) if isinstance(row, dict) else {"messages" if isinstance(row, list) else "prompt": row}
    )
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch file
        fields |= spelled(fields["body"])
    turns, text = pick(fields, *_TURN_KEYS), pick(fields, *_TEXT_KEYS)
    if isinstance(text, list) and text:
        turns, text = (turns, text[0]) if isinstance(text[0], str) else (turns or text, None)
    if isinstance(text, str) and fields.get("instruction") == text and fields.get("input"):
        text = f"{text}\n\n{fields['input']}"
    if isinstance(turns, list):
        messages = _messages(turns, where)
    else:
        messages = Prompt.of(text).messages if isinstance(text, str) and text.strip() else []
    if not messages:
        raise InputError(f"{where}: has no prompt; give it `prompt`, `messages` or `conversations`")
    unused = [name for name in fields if name not in _KNOWN_KEYS and name not in also_known]
    if fields.get("system") is not None:
        system = _system_text(fields["system"], where)
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system and system != messages[0]["content"]:
            unused.append("system, where the messages have their own")
    if parts := _image_parts(fields, folder, where):
        messages = showing(messages, parts)
    length = pick(fields, *_LENGTH_KEYS)
    if length is not None and not (str(length).strip().removesuffix(".0").isdecimal() and float(length) > 0):
        raise InputError(f"{where}: output_tokens: {length!r} must be a whole number above 0")
    label = str(pick(fields, *_LABEL_KEYS) or "").strip()
    if re.search(
        r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", label
    ):  # it names a metric, and XML cannot hold these
        raise InputError(f"{where}: class: {label!r} holds a control character; remove it")
    return Prompt(
        messages,
        label,
        output_tokens=length and int(float(length)),
        at=seconds_of(fields, where),
        fields=request_fields(fields, where),
        unused=tuple(unused),
    )


def names_a_file(text: str, folder: Path) -> bool:
    """Tells the name of a file of prompts from a prompt. One word counts even if no such file exists."""
    if not re.search(r"(?i)\.(jsonl?|ndjson|[ct]sv|txt|xlsx|ya?ml|parquet)(\.(gz|bz2|xz|zst|zip))?\Z", text):
        return False
    return len(text.split()) == 1 or os.path.isfile(folder / os.path.expanduser(text))


def read_prompts(path: Path) -> list[Prompt]:
    return [to_prompt(row, where, path.parent) for where, row in read_rows(path)]
