"""What a command does to a shell, for those few whose effect can be told without running them."""

import os
import re
from collections.abc import Callable, Sequence

from .. import marks
from .conditions import Status
from .journey import Leave
from .scope import Scope

# These change neither the shell nor a server that starts after them.
_HARMLESS = """
: [ true false test echo printf cat tee date sleep wait trap mkdir touch rm chmod chown ls head tail wc sort uniq cut tr
awk grep egrep jq seq id whoami hostname uname nproc free df du stat ps pgrep pkill kill killall fuser lsof ss netstat nc
curl which type hash clear tput logger printenv dirname basename realpath readlink pwd mktemp disown sync umask shopt hf
huggingface-cli find xargs getent bc
"""
HARMLESS = frozenset(_HARMLESS.split())
_LOOKING = {"docker", "podman", "nvidia-smi", "systemctl", "command"}
_CHANGING = {"build", "run", "exec", "compose", "cp", "-pl", "--power-limit", "-lgc", "-c"}
Outcome = tuple[Status, str]  # with what it prints


def is_harmless(words: Sequence[str]) -> bool:
    name = os.path.basename(words[0])
    return name in HARMLESS or (name in _LOOKING and _CHANGING.isdisjoint(words[1:3]))


def _operands(words: Sequence[str]) -> list[str]:
    return [word for word in words if not word.startswith("-") or word == "-"]


def _cd(scope: Scope, words: list[str], stdin: str) -> Outcome:
    target = next(iter(_operands(words)), marks.reference("HOME"))
    scope.folder = marks.unknown("the folder before") if target == "-" else scope.path(target)
    return True, ""


def _echo(scope: Scope, words: list[str], stdin: str) -> Outcome:
    options = words[0] if words and re.fullmatch("-[neE]+", words[0]) else ""
    text = " ".join(words[bool(options) :])
    return True, marks.unknown("echo -e") if "e" in options and "\\" in text else text + "\n" * (
        "n" not in options
    )


def _printf(scope: Scope, words: list[str], stdin: str) -> Outcome:
    if words[:1] == ["-v"] and words[1:]:
        scope.set(words[1], _printf(scope, words[2:], stdin)[1])
        return True, ""
    form, *values = words or [""]
    if re.search(r"%[^s]|\\[^n]", form) or form.count("%") not in (len(values), 1):
        return True, marks.unknown("printf")
    form = form.replace("\\n", "\n")
    return True, form % tuple(values) if form.count("%") == len(values) else "".join(
        form % v for v in values or [""]
    )


def _cat(scope: Scope, words: list[str], stdin: str) -> Outcome:
    texts = [stdin if name == "-" else scope.read(name) for name in words or ["-"]]
    return None if None in texts else True, "".join(
        marks.unknown("a file") if text is None else text for text in texts
    )


def _tee(scope: Scope, words: list[str], stdin: str) -> Outcome:
    for name in _operands(words):
        write(scope, name, stdin, append="-a" in words)
    return True, stdin


def _set(scope: Scope, words: list[str], stdin: str) -> Outcome:
    while words and words[0][:1] in ("-", "+"):
        option = words.pop(0)
        if option == "--":
            scope.arguments = words
            return True, ""
        named = words.pop(0) if option.endswith("o") and words else ""
        if "a" in option or named == "allexport":
            scope.exports_all = option[0] == "-"
    scope.arguments = words or scope.arguments
    return True, ""


def _shift(scope: Scope, words: list[str], stdin: str) -> Outcome:
    count = scope.known(next(iter(words), "1")) or ""
    if not count.isdecimal():
        scope.arguments = [marks.unknown("the arguments after `shift`")]
    elif int(count) > len(scope.arguments):
        return False, ""
    else:
        scope.arguments = scope.arguments[int(count) :]
    return True, ""


def _read(scope: Scope, words: list[str], stdin: str) -> Outcome:
    names = (re.split(r"[^\w]", word)[0] for word in words)
    for name in [*filter(str.isidentifier, names), "REPLY", "OPTARG", "OPTIND"]:
        scope.set(name, marks.unknown("what the script reads"))
    return None, ""


def _getopts(scope: Scope, words: list[str], stdin: str) -> Outcome:
    if any(argument.startswith("-") for argument in scope.arguments[:1]) or words[2:]:
        return _read(scope, words[1:], stdin)
    scope.set("OPTIND", "1")
    return False, ""


def _of_a_path(change: Callable[[Scope, str], str]) -> Callable[[Scope, list[str], str], Outcome]:
    def run(scope: Scope, words: list[str], stdin: str) -> Outcome:
        operands = _operands(words)
        is_plain = len(operands) == 1 and (
            not marks.ANY.search(operands[0]) or operands[0].startswith(marks.reference("HOME") + "/")
        )
        return True, f"{change(scope, operands[0])}\n" if is_plain else marks.unknown("a path")

    return run


def _leaving(kind: str) -> Callable[[Scope, list[str], str], Outcome]:
    def run(scope: Scope, words: list[str], stdin: str) -> Outcome:
        code = scope.known(words[0]) if words else None
        raise Leave(kind, None if code is None else code == "0")

    return run


def write(scope: Scope, name: str, text: str, append: bool) -> None:
    scope.files[scope.path(name)] = (scope.read(name) or "") + text if append else text


KNOWN: dict[str, Callable[[Scope, list[str], str], Outcome]] = {
    ":": lambda *_: (True, ""),
    "true": lambda *_: (True, ""),
    "false": lambda *_: (False, ""),
    "pwd": lambda scope, *_: (True, scope.folder),
    "popd": lambda scope, *_: _cd(scope, ["-"], ""),
    "cd": _cd,
    "pushd": _cd,
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "tee": _tee,
    "set": _set,
    "shift": _shift,
    "getopts": _getopts,
    **dict.fromkeys(["read", "mapfile", "readarray", "let"], _read),
    "dirname": _of_a_path(
        lambda _, path: os.path.dirname(path.rstrip("/")) or ("/" if path[:1] == "/" else ".")
    ),
    "basename": _of_a_path(lambda _, path: os.path.basename(path.rstrip("/"))),
    **dict.fromkeys(["realpath", "readlink"], _of_a_path(Scope.path)),
    **{kind: _leaving(kind) for kind in ("exit", "return", "break", "continue")},
}
