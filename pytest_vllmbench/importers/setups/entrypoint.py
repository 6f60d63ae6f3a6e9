"""A container whose command is a script: `bash -c "patch something; vllm serve ..."`."""

import os
import re
import shlex
from collections.abc import Sequence

from .. import marks
from ..shell.commands import SHELLS, inline_script, unwrapped
from ..shell.exploring import explore
from ..shell.journey import Journey, Start
from ..shell.scope import Scope
from ..shell.syntax import parse
from .draft import Draft
from .program import set_launcher, take_arguments, take_program
from .serve import split_program
from .ways import note_others, take_ways

_USES_ARGUMENTS = re.compile(r"\$\{?[1-9@*#]|\bshift\b")


def _with_our_flags(script: str, starts: Sequence[Start]) -> str | None:
    """The script with "$@" for each server's arguments. None if it needs its own arguments elsewhere."""
    root = parse(script)
    source = b" " * root.start_byte + (root.text or b"")
    places = {start.place: (split_program(start.words) or ([], []))[0] for start in starts}
    rest = source
    for place in sorted(places, key=lambda place: place or (0, 0), reverse=True):
        if place is None:
            return None
        begin, end = place
        own = b"exec " if source[begin:].startswith(b"exec ") or not source[end:].strip() else b""
        source = source[:begin] + own + f'{shlex.join(places[place])} "$@"'.encode() + source[end:]
        rest = rest[:begin] + rest[end:]
    # A server's line that was never reached has no effect either.
    rest = re.sub(rb"(vllm serve|api_server)(\\\n|.)*", b"", rest)
    return None if _USES_ARGUMENTS.search(rest.decode()) else source.decode().strip()


def _journeys(draft: Draft, argv: Sequence[str], index: int) -> list[Journey]:
    env = {
        name: re.sub(r"\$\{(\w+)(:-)?\}", lambda found: marks.reference(found[1], bool(found[2])), str(value))
        for name, value in draft.section("env").items()
    }
    scope = Scope(
        {}, ".", next(iter(argv[index + 1 :]), "bash"), list(argv[index + 2 :]), dict(env), set(env)
    )
    return explore(argv[index], scope, lambda words: split_program(words) is not None)


def take_wrapper(draft: Draft, words: Sequence[str]) -> bool:
    """Takes a mounted script that hands a model and flags on to `vllm serve`. False for any other."""
    at = 0
    if words and os.path.basename(words[0]) in SHELLS:
        at = next((index for index, word in enumerate(words) if index and not word.startswith("-")), 0)
    launcher = list(words[: at + 1])
    given = list(words[at + 1 :])
    text = draft.read(words[at]) if given else None
    if text is None or given[0].startswith("-") or not (at or re.match(r"#!.*sh\b", text)):
        return False
    journeys = _journeys(draft, [text, words[at], *given], 0)
    starts = [start for journey in journeys for start in journey.starts]
    if not starts or any(_arguments_of(start)[: len(given)] != given for start in starts):
        return False

    def take(own: Draft, start: Start) -> None:
        arguments = _arguments_of(start)
        take_arguments(own, arguments)
        if added := shlex.join(arguments[len(given) :]):
            own.note(f"{words[at]} adds `{added[:80]}` itself, so the preset cannot change that")

    take_ways(draft, journeys, take)
    draft.section("launch")["entrypoint"] = launcher
    return True


def _arguments_of(start: Start) -> list[str]:
    found = split_program(start.words)
    return found[1] if found else []


def take_entrypoint(draft: Draft, words: Sequence[str]) -> bool:
    """Whether a server is seen in it. A script that does more than start it stays, and gets our flags."""
    argv = unwrapped(words, draft.section("env"))
    if (index := inline_script(argv)) is None:
        if (program := take_program(draft, argv)) is not None:
            set_launcher(draft, "entrypoint", program)
        return program is not None
    if not (journeys := _journeys(draft, argv, index)):
        return False
    starts, given = [start for journey in journeys for start in journey.starts], set(draft.section("env"))
    is_login = any(re.fullmatch(r"-\w*[il]\w*|--login", option) for option in argv[1:index])
    does_more = (
        is_login
        or any(way.others or way.puzzles or way.questions for way in journeys)
        or any(
            start.folder != "."
            or start.files
            or any(map(marks.ANY.search, (start.env[n] for n in start.env.keys() - given)))
            for start in starts
        )
    )
    script = _with_our_flags(argv[index], starts) if does_more else None

    def take(own: Draft, start: Start) -> None:
        own.files |= start.files
        for name in {name for word in start.words for name in marks.references(word)} - set(
            marks.references(" ".join([*argv, *map(str, own.section("env").values())]))
        ):
            own.note(f"the container has no variable {name}, unless its image sets it")
        program = take_program(own, start.words) or []
        if script is None:
            own.section("env").update(
                {
                    name: value
                    for name, value in start.env.items()
                    if name not in given or not marks.ANY.search(value)
                }
            )
            set_launcher(own, "entrypoint", program)

    take_ways(draft, journeys, take)
    if script is not None:
        draft.section("launch")["entrypoint"] = [*argv[:index], script, "--"]
        draft.section("env").update({name: marks.reference(name) for name in marks.references(script)})
    elif does_more and any(way.others for way in journeys):
        note_others(draft, [command for way in journeys for command in way.others])
        draft.cannot_know(
            "the container's script does more than start the server, and could not be kept; set launch.entrypoint"
        )
    return True
