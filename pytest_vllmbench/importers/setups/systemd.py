"""A systemd unit, with its drop-ins."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...errors import InputError
from ...files import read_text
from ...presets.yamlfile import FILE_LIMIT, parse_env
from .. import marks
from ..shell.scope import Scope
from .draft import Draft
from .script import follow_script
from .ways import note_others

_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|[^\s"'\\])+""", re.DOTALL)
_QUOTED = re.compile(r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|((?:\\.|[^"'\\])+)""", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", '"': '"', "'": "'", "\\": "\\"}


def _settings(text: str, found: dict[str, list[str]]) -> None:
    """An empty value resets a list."""
    lines = "\n".join(line.rstrip() for line in text.split("\n") if not line.lstrip().startswith(("#", ";")))
    section = ""
    for line in (line.strip() for line in lines.replace("\\\n", " ").split("\n")):
        key, equals, value = map(str.strip, line.partition("="))
        if line.startswith("["):
            section = line
        elif equals and section in ("[Service]", "[Install]"):
            found[key] = [*found[key], value] if value else []


def _words(line: str) -> list[str]:
    def unquoted(word: str) -> str:
        plain = "".join("".join(parts) for parts in _QUOTED.findall(word))
        return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), plain)

    if _WORD.sub("", line).strip():
        raise InputError(f"a quote is never closed in {marks.shown(line)[:60]!r}; close it")
    return [unquoted(word) for word in _WORD.findall(line)]


def _filled(word: str, env: Mapping[str, str], missing: str) -> Iterator[str]:
    """$NAME as a word is split, ${NAME} never is, and nothing else of a shell's is known."""
    if re.fullmatch(r"\$\w+", word):
        yield from _words(env[word[1:]]) if word[1:] in env else [missing] * bool(missing)
    else:
        yield re.sub(r"\$\$|\$\{(\w+)\}", lambda found: env.get(found[1], missing) if found[1] else "$", word)


def take_unit(draft: Draft, text: str, path: Path, given: Mapping[str, str]) -> None:
    unit: dict[str, list[str]] = defaultdict(list)
    _settings(text, unit)
    for drop_in in sorted(path.with_name(f"{path.name}.d").glob("*.conf")):
        _settings(read_text(drop_in, FILE_LIMIT), unit)
    if len(unit["ExecStart"]) != 1:
        raise InputError(
            f"has {len(unit['ExecStart'])} ExecStart lines under [Service]; keep the one that starts the server"
        )
    home = marks.reference("HOME")
    is_users = "default.target" in unit["WantedBy"]

    def plain(value: str) -> str:
        known = {"%": "%", "h": home if is_users else marks.unknown("%h")}
        return re.sub("%([a-zA-Z%])", lambda found: known.get(found[1]) or marks.unknown(found[0]), value)

    env = dict(
        word.split("=", 1) for line in unit["Environment"] for word in _words(plain(line)) if "=" in word
    )
    missing = ""
    for name in (plain(line).removeprefix("-") for line in unit["EnvironmentFile"]):
        if (content := draft.read(name)) is None:
            draft.cannot_know(
                f"EnvironmentFile {name} cannot be read from here, so its variables are not listed"
            )
            missing = marks.unknown(name)
        else:
            env |= parse_env(content, name)
    env |= given
    prefix, line = re.match(r"([-@:+!]*)(.*)", plain(unit["ExecStart"][0]), re.DOTALL).groups()  # type: ignore[union-attr]
    words = _words(line)
    del words[1 : 1 + ("@" in prefix)]
    argv = (
        words
        if ":" in prefix
        else [part for word in words for part in _filled(word, {"HOME": home} | env, missing)]
    )
    folder = (
        plain(next(reversed(unit["WorkingDirectory"]), home if is_users else "/"))
        .removeprefix("-")
        .replace("~", home)
    )
    outer = {name: value for name, value in draft.variables.items() if name in ("HOME", "PATH")}
    scope = Scope(
        outer,
        folder,
        variables=dict(env),
        exported=set(env),
        home=str(path.absolute().parent),
        clouded_by="EnvironmentFile" * bool(missing),
    )
    if not follow_script(draft, shlex.join(argv), scope):
        raise InputError(
            f"ExecStart runs {marks.shown(''.join(argv[:1]))}, in which no server can be seen from here; import that script, or take a snapshot of the running server"
        )
    note_others(
        draft,
        [
            line
            for line in unit["ExecStartPre"]
            if not re.search(r"(docker|podman) (rm|stop|kill|pull)|sleep|mkdir", line)
        ],
    )
