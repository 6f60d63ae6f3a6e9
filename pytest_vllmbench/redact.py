"""Keeping secrets, home paths and terminal codes out of what is stored or shown.

Free text is scrubbed where it enters a record. Keys and statuses never are: they must match from run to run.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MASK = "[redacted]"
SHORTEST_SECRET = 6  # masking "1" everywhere would ruin the text and protect nothing

_SECRET_NAME = re.compile(
    r"(^|[-_.])(api[-_]?key|token|secret|(pg)?password|passwd|passphrase|credentials?|authorization|cookie"
    r"|(access|secret|private|account|subscription|license|master|encryption)[-_]key"
    r"|connection[-_]string|(github|gh)[-_]pat|otlp(_\w+)?_headers"
    # One of several, or its id. A name that says where it is kept is no secret.
    r"|(hf[-_]token|(api|access|secret)[-_]?key)[-_](?!path|file|dir|env|header|name)\w+)$",
    re.IGNORECASE,
)
# These count only where a preset or a request has them, since the shell's own are often harmless.
_CREDENTIAL = re.compile(r"(?i)(^|[-_.])((?<!cache.)key|auth|signature|pass|pat)$")
_PATTERNS = [
    (
        re.compile(
            r"""((?:api[-_]key|hf[-_]token)['"]?\s?[:=]\s?)(\[['"][^\]]{0,999}\]|'[^'$]*'|"[^"$]*")"""
        ),
        rf"\1'{MASK}'",
    ),
    (re.compile(r"((?:--api-key|--hf-token)[= ]|Bearer |(?:API_KEY|_TOKEN)=)[\w.~+/-]{6,}"), rf"\1{MASK}"),
    (re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{20,})"), MASK),
    (re.compile(r"\bA[KS]IA[A-Z0-9]{16}\b"), MASK),
    (re.compile(r"([?&][\w-]{0,30}(?:key|token)=)[^&\s'\"$]+"), rf"\1{MASK}"),
    (re.compile(r"(://)[^/\s:@]{0,99}:[^/\s@]{1,999}@"), rf"\1{MASK}@"),
]
_SIGNS = ("key", "token", "Bearer ", "sk-", "_", "://", "AKIA", "ASIA")  # each pattern above needs one
_HOMES = re.compile(r"(?<![\w.])/(?:home|Users)/[\w.-]+")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_secrets: set[str] = set()
_public: set[str] = set()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def remember(values: Iterable[str]) -> None:
    """Mask these values wherever they turn up later in this process."""
    _secrets.update(v for v in values if len(v) >= SHORTEST_SECRET and not v.startswith("${"))


def remember_named(settings: Mapping[str, str]) -> None:
    remember(value for name, value in settings.items() if is_secret_name(name))


def remember_within(data: Any, is_secret: bool = False) -> None:
    """The texts of JSON-like data that stand right under a name for a secret, at any depth."""
    if isinstance(data, Mapping):
        for name, value in data.items():
            # Not inherited: a JSON schema may well describe a property that is called "key".
            remember_within(value, is_secret_name(str(name)) or bool(_CREDENTIAL.search(str(name))))
    elif isinstance(data, (list, tuple)):
        for item in data:
            remember_within(item, is_secret)
    elif is_secret and isinstance(data, str):
        remember([data])


def publish(name: str) -> None:
    """A value that is part of this name is no secret: OPENAI_API_KEY=ollama, beside a preset ollama-box."""
    _public.add(name)


def known_secrets() -> list[str]:
    hidden = (secret for secret in _secrets if not any(secret in name for name in _public))
    return sorted(hidden, key=len, reverse=True)


def scrub(text: str, homes: bool = True) -> str:
    for secret in known_secrets():
        text = text.replace(secret, MASK)
    # Searching for plain text is far quicker, and most of a model's output has none of these.
    for pattern, replacement in _PATTERNS if any(map(text.__contains__, _SIGNS)) else ():
        text = pattern.sub(replacement, text)
    if not homes or "/" not in text:
        return text
    return without_home(_HOMES.sub("~", text))


def scrub_shortened(text: str) -> str:
    """pytest shortens a long value to its two ends, which are then parts of a secret."""
    text = scrub(text, homes=False)
    for secret in known_secrets() if "..." in text else ():
        for length in range(len(secret) - 1, SHORTEST_SECRET - 1, -1):
            text = text.replace(f"{secret[:length]}...", f"{MASK}...").replace(
                f"...{secret[-length:]}", f"...{MASK}"
            )
    return text


def without_home(text: str, stand_in: str = "~") -> str:
    home = os.path.expanduser("~")
    if len(home) > 1 and home in text:
        return re.sub(rf"(?<![\w.]){re.escape(home)}(?![\w.-])", stand_in, text)
    return text


def pastable(words: Sequence[str]) -> str:
    """A command for the shell, with no secret and no home path in it."""

    def quoted(word: str) -> str:
        text = shlex.quote(scrub(word, homes=False))
        return without_home(text, """'"$HOME"'""" if text.startswith("'") else '"$HOME"')

    return " ".join(map(quoted, words))


def scrub_data(data: Any, homes: bool = True) -> Any:
    """`scrub` for every string in JSON-like data; the value of a secret name goes whole."""
    if isinstance(data, str):
        return scrub(data, homes)
    if isinstance(data, dict):
        return {
            key: MASK if _is_secret(key, value) else scrub_data(value, homes) for key, value in data.items()
        }
    if isinstance(data, (list, tuple)):
        return [scrub_data(item, homes) for item in data]
    return data


def _is_secret(name: object, value: object) -> bool:
    if not isinstance(value, str) or not is_secret_name(str(name)):
        return False
    return value not in ("", "0", "1", "true", "false") and "${" not in value


def strip_colours(text: str) -> str:
    return _ESCAPES.sub("", text)


def printable(text: str) -> str:
    """Text that cannot drive a terminal, nor start a GitHub workflow command."""
    text = _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", text).replace("##[", "## [")
