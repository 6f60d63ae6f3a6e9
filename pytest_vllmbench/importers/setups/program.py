"""From the words that start a server to a model, flags and a launcher."""

import os
import re
import shlex
from collections.abc import Sequence

from ...presets.flags import from_argv, normalise
from ...presets.yamlfile import read_mapping
from .draft import Draft
from .serve import split_program
from .shell import ALL_ARGUMENTS, Command, assignment, parse_script

_WRAPPERS = ("exec", "env", "nohup", "setsid", "sudo", "time", "then", "else", "do", "$", "!")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_PLAIN = (["vllm", "serve"], ["llama-server"])


def unwrap(draft: Draft, words: Sequence[str]) -> list[str]:
    """The command itself, with the variables in front of it moved into `env`."""
    for index, word in enumerate(words):
        if pair := assignment(word):
            draft.section("env")[pair[0]] = pair[1]
        elif word not in _WRAPPERS:
            return list(words[index:])
    return []


def take_arguments(draft: Draft, arguments: Sequence[str]) -> None:
    flags, positional = from_argv(arguments)
    if isinstance(config := flags.pop("config", None), str):
        if (path := draft.folder / config).is_file():
            flags = normalise(read_mapping(path)) | flags
        else:
            flags["config"] = config
            draft.cannot_know(f"--config {config} cannot be read from here, so its flags are not listed")
    # A bare unset variable may stand for any number of words.
    words = [
        word
        for word in positional
        if not re.fullmatch(r"\$\{\w*(ARGS|FLAGS|OPT|CMD|COMMAND|EXTRA)\w*\}", word)
    ]
    model = flags.pop("model", None) or flags.pop("hf-repo", None) or flags.pop("-hf", None)
    if words and not (model and words[0].startswith("$")):
        model = words.pop(0)
    if model:
        draft.data["model"] = str(model)
    if words:
        draft.cannot_know(f"these words belong to no flag, and were left out: {shlex.join(words)}")
    draft.section("server").update(flags)


def _shell_script(argv: Sequence[str]) -> int | None:
    """The index of the script in `bash -lc SCRIPT ...`."""
    if not argv or os.path.basename(argv[0]) not in _SHELLS:
        return None
    words = (
        at
        for at, word in enumerate(argv)
        if at and not word.startswith("-") and not re.fullmatch(r"-\w*o", argv[at - 1])
    )
    index = next(words, None)
    return index if index and any(re.fullmatch(r"-\w*c\w*", option) for option in argv[1:index]) else None


def _take_script(draft: Draft, argv: Sequence[str], index: int, depth: int) -> list[str] | None:
    """Keeps the script as the launcher, with the server's arguments replaced by "$@"."""
    script, passed, env = argv[index], list(argv[index + 2 :]), dict(draft.section("env"))
    raw = parse_script(script, lambda text, _: text, lambda what: None)
    starts = [command for command in raw if split_program(command.words)]
    if not starts:
        return None
    own = [(split_program(command.words) or ([], []))[1] for command in starts]
    if len(starts) > 1 and all(ALL_ARGUMENTS in words for words in own):
        added = shlex.join(dict.fromkeys(word for words in own for word in words if word != ALL_ARGUMENTS))
        draft.cannot_know(f"the launcher's script decides at run time whether to add: {added or 'nothing'}")
        take_arguments(draft, passed)
        return [*argv[: index + 1], "--"]
    if len(starts) > 1:
        draft.cannot_know("the script starts the server in several ways; the last was taken")
    start = starts[-1]
    span = (start.spans[0][0], start.spans[-1][1])
    assigned = dict(
        filter(None, (assignment(w) for c in raw if c.spans[0][0] < span[0] for w in c.words[:2]))
    )
    expanded = parse_script(
        script[span[0] : span[1]], lambda text, _: draft.expand(text, env | assigned), draft.cannot_know
    )
    words = [part for word in expanded[0].words for part in (passed if word == ALL_ARGUMENTS else [word])]
    program = take_program(draft, words, depth + 1) or []
    if len(raw) == 1 and not any(re.fullmatch(r"-\w*[il]\w*|--login", option) for option in argv[1:index]):
        return program  # the shell did nothing else
    keywords = "".join(f"{word} " for word in start.words[:1] if word in ("then", "else", "do"))
    line = f'{keywords}{"exec " if start is raw[-1] else ""}{shlex.join(program)} "$@"'
    return [*argv[:index], script[: span[0]] + line + script[span[1] :], "--"]


def take_program(draft: Draft, words: Sequence[str], depth: int = 0) -> list[str] | None:
    """Fills in the model and flags, and returns the launcher that gets them. None if no server is seen."""
    argv = unwrap(draft, words)
    if (index := _shell_script(argv)) is not None and depth < 5:
        return _take_script(draft, argv, index, depth)
    if not (found := split_program(argv)):
        return None
    if found[0][-1].endswith("llama-server"):
        draft.data["engine"] = "llama.cpp"
    take_arguments(draft, found[1])
    return found[0]


def set_launcher(draft: Draft, key: str, program: list[str]) -> None:
    if program not in _PLAIN:
        draft.section("launch")[key] = program


def exported(draft: Draft, commands: Sequence[Command]) -> list[Command]:
    """Moves `export` lines into `env`, and returns the commands that do something else."""
    others = []
    for command in commands:
        if command.words[0] == "export":
            draft.section("env").update(filter(None, map(assignment, command.words[1:])))
        elif not all(map(assignment, command.words)) and command.words[0] != "set":
            others.append(command)
    return others
