"""Following one simple command, once its words are known."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from .. import marks
from . import programs
from .conditions import Status, Test
from .expansion import Expander
from .journey import Journey, Leave, Start
from .scope import Scope

SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# Each wrapper, with those of its options that take a value.
_WRAPPERS = {
    "exec": ("-a",), "env": ("-u", "-C"), "sudo": ("-u", "-g"), "nohup": (), "setsid": (), "time": (), "builtin": (),
    "stdbuf": ("-o", "-e", "-i"), "$": (),
}  # fmt: skip
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Shell(Protocol):
    """What a command needs of the shell that runs it."""

    scope: Scope
    journey: Journey
    stdin: str
    output: list[str]

    @property
    def expander(self) -> Expander: ...
    def call(self, function: str, arguments: list[str]) -> Status: ...
    def run_text(self, text: str, scope: Scope | None = None) -> Status: ...


def assignment(word: str) -> tuple[str, str] | None:
    match = _ASSIGNMENT.fullmatch(word)
    return (match[1], match[2]) if match else None


def unwrapped(words: Sequence[str], env: dict[str, str]) -> list[str]:
    """The command itself. `env` takes the variables that stand in front of it."""
    rest = list(words)
    while rest and (wrapper := os.path.basename(rest[0])) in _WRAPPERS:
        rest.pop(0)
        while rest and (rest[0].startswith("-") or assignment(rest[0])):
            option = rest.pop(0)
            value = rest.pop(0) if option in _WRAPPERS[wrapper] and rest else ""
            if pair := assignment(option):
                env[pair[0]] = pair[1]
            elif wrapper == "env" and option == "-u":
                env.pop(value, None)
            elif wrapper == "env" and option == "-i":
                env.clear()
        if wrapper == "sudo" and "-E" not in words:  # it passes on only what follows it
            for name in env.keys() - {word.partition("=")[0] for word in words}:
                del env[name]
    return rest


def inline_script(argv: Sequence[str]) -> int | None:
    """The index of the script in `bash -lc SCRIPT ...`."""
    if not argv or os.path.basename(argv[0]) not in SHELLS:
        return None
    words = (
        at
        for at, word in enumerate(argv)
        if at and not word.startswith("-") and not re.fullmatch(r"-\w*o", argv[at - 1])
    )
    index = next(words, None)
    return index if index and any(re.fullmatch(r"-\w*c\w*", option) for option in argv[1:index]) else None


def _source(shell: Shell, words: list[str]) -> Status:
    scope, name = shell.scope, next(iter(words), "")
    if name.endswith("/bin/activate"):
        scope.variables["PATH"] = (
            f"{os.path.dirname(scope.path(name))}:{scope.get('PATH') or marks.reference('PATH')}"
        )
        scope.exported.add("PATH")
        return True
    if name.endswith(("conda.sh", ".bashrc", "setvars.sh", "set_env.sh", "/profile")):
        shell.journey.others.append(f"source {name}")
        return True
    if (text := scope.read(name)) is None or marks.reasons(text):
        shell.journey.puzzled(f"the script reads its variables from {name}, which cannot be read from here")
        scope.clouded_by = os.path.basename(name)
        return None
    before, arguments = scope.variables.get("BASH_SOURCE", scope.script), scope.arguments
    scope.variables["BASH_SOURCE"], scope.arguments = scope.path(name), words[1:] or arguments
    try:
        return shell.run_text(text)
    except Leave as leave:
        if leave.kind != "return":
            raise
        return leave.status
    finally:
        scope.variables["BASH_SOURCE"], scope.arguments = before, arguments if words[1:] else scope.arguments


def _other_script(scope: Scope, words: list[str]) -> tuple[str, str, list[str]] | None:
    """The text, the name and the arguments of a script that the command runs."""
    if (index := inline_script(words)) is not None:
        return words[index], next(iter(words[index + 1 :]), "bash"), words[index + 2 :]
    by_shell = os.path.basename(words[0]) in SHELLS
    name, *arguments = (words[1:] or ["-"]) if by_shell else words
    text = scope.read(name) if by_shell or "/" in name else None
    is_script = text is not None and (by_shell or re.match(r"#!.*\b(ba|da|z)?sh\b", text))
    return (text, scope.path(name), arguments) if text and is_script else None


def _external(shell: Shell, words: list[str], env: dict[str, str], place: tuple[int, int] | None) -> Status:
    scope, journey = shell.scope, shell.journey
    if script := _other_script(scope, words):
        text, name, arguments = script
        child = replace(
            scope,
            script=name,
            arguments=arguments,
            variables=dict(env),
            exported=set(env),
            functions={},
            exports_all=False,
        )
        return shell.run_text(text, child)
    if not programs.is_harmless(words) and journey.is_server(words):
        journey.starts.append(Start(words, env, scope.folder, dict(scope.files), place))
        return True
    if words[0].startswith("--"):
        journey.puzzles.append(
            f"the line with {words[0]} is no part of the command above it; is a backslash missing?"
        )
    elif not programs.is_harmless(words) and not journey.starts:
        journey.others.append(shlex.join(words))
        for word in (word for word in words[1:] if word.endswith((".yaml", ".yml", ".env", ".json"))):
            programs.write(scope, word, marks.unknown(f"what `{words[0]}` does to it"), append=False)
    named = words[-1] if words[0] == "which" or words[:2] == ["command", "-v"] else None
    shell.output.append(named or marks.unknown(words[0]))
    return None


def follow(shell: Shell, given: list[str], own: dict[str, str], place: tuple[int, int] | None) -> Status:
    """`own` are the variables in front of the command."""
    scope, env = shell.scope, shell.scope.environment | own
    if not (words := unwrapped(given, env)):
        return True
    name, *rest = words
    if name in scope.functions and words == given:
        return _with(scope, own, lambda: shell.call(name, rest))
    if name in ("source", "."):
        return _with(scope, own, lambda: _source(shell, rest))
    if name == "eval":
        for reason in marks.reasons(text := " ".join(rest)):
            if not re.search("conda|pyenv|mamba", reason):
                shell.journey.puzzled(f"the script runs `eval` on {reason}")
        return _with(scope, own, lambda: shell.run_text(text))
    if name == "shopt" and "nocasematch" in rest:
        shell.journey.puzzled("the script has `shopt nocasematch`, which is not followed")
    if name in ("test", "["):
        return Test(scope, shell.expander, rest[: -1 if name == "[" else None]).outcome()
    if name in programs.KNOWN:
        if name in ("break", "continue") and rest not in ([], ["1"]):
            shell.journey.puzzled(f"the script has `{name} {rest[0]}`")
        status, printed = programs.KNOWN[name](scope, rest, shell.stdin)
        shell.output.append(printed)
        return status
    status = _external(shell, words, env, place)
    if given[0] == "exec":
        raise Leave("exit", status)
    return status


def _with(scope: Scope, own: dict[str, str], run: Callable[[], Status]) -> Status:
    """Variables in front of a function last as long as it runs."""
    before, exported = (
        {name: scope.variables[name] for name in own if name in scope.variables},
        own.keys() - scope.exported,
    )
    scope.variables |= own
    scope.exported |= exported
    try:
        return run()
    finally:
        scope.variables = {name: value for name, value in scope.variables.items() if name not in own} | before
        scope.exported -= exported
