"""The command that would record what this run measured. It must work when pasted."""

import argparse
import os
import shlex
from collections.abc import Sequence

import pytest

from ..gate.advice import Recording
from ..redact import scrub, without_home

# Ours, and those that only change how pytest reports or repeats.
_DROPPED = (
    "--preset --vllmbench-preset --vllmbench-set --vllmbench-json --vllmbench-measure --vllmbench-against "
    "--vllmbench-budget --vllmbench-plan --junitxml --junit-xml --benchmark-json --basetemp --tb --color --durations --maxfail --reruns -r -n"
)
_DROPPED_SWITCHES = (
    "--vllmbench-update --vllmbench-extend --vllmbench-prune --vllmbench-strict "
    "--lf --last-failed --ff --sw --stepwise --pdb --verbose --quiet -v -q -x -s -l"
)


def pastable(words: Sequence[str]) -> str:
    """With no secret and no home path in it."""

    def quoted(word: str) -> str:
        text = shlex.quote(scrub(word, homes=False))
        return without_home(text, """'"$HOME"'""" if text.startswith("'") else '"$HOME"')

    return " ".join(map(quoted, words))


def _pytest_arguments(config: pytest.Config, suites: str) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for option in _DROPPED.split():
        parser.add_argument(option, nargs="?")
    for switch in _DROPPED_SWITCHES.split():
        parser.add_argument(switch, action="store_true")
    parser.add_argument("-o", "--override-ini", action="append", default=[])
    words = [str(argument) for argument in config.invocation_params.args]
    try:
        known, rest = parser.parse_known_args(words)
    except argparse.ArgumentError:  # a cluster of short options, such as -xk
        return []
    # The action points these at a scratch copy, where a baseline would be lost.
    scratch = "vllmbench_" if os.environ.get("GITHUB_ACTIONS") else "\0"
    rest += [f"--override-ini={setting}" for setting in known.override_ini if not setting.startswith(scratch)]
    here = config.invocation_params.dir
    paths = [
        word for word in rest if not word.startswith("-") and os.path.exists(here / word.partition("::")[0])
    ]
    if not paths and (config.getini("testpaths") or not any((config.rootpath / suites).glob("test_*.py"))):
        paths = [
            os.path.relpath(config.rootpath / path, here) for path in config.getini("testpaths") or [here]
        ]
        rest = [*paths, *rest]  # `record` would look in the suites' folder alone
    only_suites = len(paths) == 1 and (here / paths[0]).resolve() == (config.rootpath / suites).resolve()
    return [word for word in rest if not (only_suites and word in paths)]


def recording(config: pytest.Config, given_name: str, borrowed: str | None, suites: str) -> Recording:
    settings = [] if borrowed else config.getoption("vllmbench_set") or []
    head = ["vllmbench", "record", borrowed or given_name, "--boots", "5"]
    head += [word for setting in settings for word in ("--set", setting)]
    tail = ["--", *arguments] if (arguments := _pytest_arguments(config, suites)) else []
    if not config.invocation_params.dir.resolve().is_relative_to(config.rootpath.resolve()):
        tail = [*(tail or ["--"]), f"--rootdir={config.rootpath}"]

    def ab(restoring: Sequence[str]) -> str:
        arms = [
            *(("--set-a", setting) for setting in [*settings, *restoring]),
            *(("--set", s) for s in settings),
        ]
        return pastable(["vllmbench", "ab", given_name, *(word for pair in arms for word in pair), *tail])

    return Recording(
        pastable([*head, *tail]),
        pastable([*head, "--prune", *tail]),
        bool(borrowed),
        None if borrowed else ab,
    )
