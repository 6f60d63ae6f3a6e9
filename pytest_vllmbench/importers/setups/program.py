"""From the words that start a server to a model, flags and a launcher."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from ...errors import InputError
from ...presets.flags import from_argv, normalise
from ...presets.yamlfile import parse_yaml
from .. import marks
from .draft import Draft
from .serve import split_program
from .unfilled import MISSING_VALUE

_PLAIN = (["vllm", "serve"], ["llama-server"])
_ELSEWHERE = (
    "docker",
    "docker-compose",
    "podman",
    "kubectl",
    "ssh",
    "srun",
    "tmux",
    "screen",
    "timeout",
    "ray",
)
_MANY_WORDS = re.compile(r"\$\{\w*(ARGS|FLAGS|OPT|CMD|COMMAND|EXTRA)\w*(:-)?\}", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(\w+)(:-)?\}")
_LAST_WITH_OLD_O = (0, 11)  # up to here, -O3 sets the level of --compilation-config


def _from_config(draft: Draft, name: str) -> dict[str, Any]:
    text = draft.read(name)
    if text is None:
        draft.cannot_know(f"--config {name} cannot be read from here, so its flags are not listed")
        return {"config": name}
    for reason in marks.reasons(text):
        draft.cannot_know(f"--config {name} depends on {reason}")
    data = parse_yaml(
        re.sub("\ue000.*?\ue001|\ue002.*?\ue003", lambda found: marks.written(found[0]), text), name
    )
    if not isinstance(data, dict) and not marks.reasons(text):
        raise InputError(f"--config {name}: must hold `flag: value` lines")
    # vLLM's own reader drops a false.
    return normalise(
        {flag: value for flag, value in data.items() if value is not False} if isinstance(data, dict) else {}
    )


def _is_old(draft: Draft) -> bool:
    version = re.search(r":v?(\d+)\.(\d+)\.\d", draft.data.get("launch", {}).get("image") or "")
    return bool(version and (int(version[1]), int(version[2])) <= _LAST_WITH_OLD_O)


def take_arguments(draft: Draft, given: Sequence[str]) -> None:
    arguments = [marks.written(word) for word in given]
    for word in filter(_MANY_WORDS.fullmatch, arguments):
        draft.note(f"{word} is not set, so it adds no flag; give it with --env if it should")
    flags, words = from_argv([word for word in arguments if not _MANY_WORDS.fullmatch(word)])
    if isinstance(config := flags.pop("config", None), str):
        original = next((word for word in given if marks.written(word) == config), config)
        flags = _from_config(draft, original) | flags
    if "optimization-level" in flags and _is_old(draft):
        flags["compilation-config"] = {
            **flags.get("compilation-config", {}),
            "level": flags.pop("optimization-level"),
        }
    model = flags.pop("model", None) or flags.pop("hf-repo", None) or flags.pop("-hf", None)
    if words and not (model and words[0].startswith("$")):
        model = words.pop(0)
    if model is True:
        draft.data["model"] = marks.unknown(MISSING_VALUE)
    elif model:
        draft.data["model"] = str(model)
    for word in words:
        if reasons := marks.reasons(word):
            draft.cannot_know(f"more flags may come from {reasons[0]}")
        elif _VARIABLE.fullmatch(word):
            draft.note(f"{word} is not set, so it adds no flag; give it with --env if it should")
        else:
            draft.cannot_know(f"the word {shlex.quote(word)} belongs to no flag, and was left out")
    draft.section("server").update(flags)


def take_program(draft: Draft, argv: Sequence[str]) -> list[str] | None:
    """Fills in the model and flags, and returns the launcher that gets them. None if no server is seen."""
    if not (found := split_program(argv)):
        return None
    if found[0][-1].endswith("llama-server"):
        draft.data["engine"] = "llama.cpp"
    if os.path.basename(argv[0]) in _ELSEWHERE:
        draft.cannot_know(
            f"the server runs under `{argv[0]}`; make launch.command a program that serves on this host until it is stopped"
        )
    take_arguments(draft, found[1])
    return found[0]


def set_launcher(draft: Draft, key: str, program: list[str]) -> None:
    if program not in _PLAIN:
        draft.section("launch")[key] = program
