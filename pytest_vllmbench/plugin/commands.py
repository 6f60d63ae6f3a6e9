"""The command that would record what this run measured. It must work when pasted."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace

import pytest

from ..gate.advice import Recording
from ..presets.layer import key_path
from ..presets.schema import Preset
from ..records.catalog import PARTS
from ..records.identity import is_observed
from ..records.results import Invocation
from ..redact import MASK, pastable, scrub, without_home

# Ours, and those that only change how pytest reports or repeats.
_DROPPED = (
    "--preset --vllmbench-preset --vllmbench-set --vllmbench-json --vllmbench-measure --vllmbench-against "
    "--vllmbench-errand --vllmbench-budget --vllmbench-plan --vllmbench-times --vllmbench-base --vllmbench-base-commit --junitxml --junit-xml --benchmark-json --basetemp --tb --color --durations --maxfail --reruns -r -n"
)
_DROPPED_SWITCHES = (
    "--vllmbench-update --vllmbench-extend --vllmbench-prune --vllmbench-strict --vllmbench-only-baselines "
    "--vllmbench-keep-sizes --lf --last-failed --ff --sw --stepwise --pdb --verbose --quiet -v -q -x -s -l"
)
_OF_THE_TESTS = ("workload", "quality", "sampling", "gate", "confirm", "expect", "log", "client.extra")
_DEFAULT_FOLDERS = ("vllmbench_baselines=baselines", "vllmbench_results=.vllmbench")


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
    # An older action points the baselines at a scratch copy, where a new one would be lost.
    scratch = os.environ.get("RUNNER_TEMP") or "\0"
    rest += [
        f"--override-ini={setting}"
        for setting in known.override_ini
        if setting not in _DEFAULT_FOLDERS and not setting.startswith(f"vllmbench_baselines={scratch}")
    ]
    here = config.invocation_params.dir
    paths = [word for word in rest if word in config.getoption("file_or_dir")]
    if not paths and (config.getini("testpaths") or not any((config.rootpath / suites).glob("test_*.py"))):
        paths = [
            os.path.relpath(config.rootpath / path, here) for path in config.getini("testpaths") or [here]
        ]
        rest = [*paths, *rest]  # `record` would look in the suites' folder alone
    only_suites = len(paths) == 1 and (here / paths[0]).resolve() == (config.rootpath / suites).resolve()
    return [word for word in rest if not (only_suites and word in paths)]


def _root_argument(config: pytest.Config) -> list[str]:
    is_inside = config.invocation_params.dir.resolve().is_relative_to(config.rootpath.resolve())
    return [] if is_inside else [f"--rootdir={config.rootpath}"]


def project_places(config: pytest.Config) -> list[str]:
    """Gives the arguments without which a command would not find this run's project and folders."""
    arguments = _pytest_arguments(config, "suites")
    folders = [word for word in arguments if word.startswith("--override-ini=vllmbench_")]
    return [*folders, *_root_argument(config)]


def _is_temporary(setting: str, changed: Sequence[str]) -> bool:
    """Tells whether a setting changes the tests, or has made the server another one than the baseline's."""
    key = ".".join(key_path(setting.partition("=")[0]))
    if key.startswith(_OF_THE_TESTS):
        return True
    if key.startswith(("vllm", "launch")):
        return any(not name.startswith(("server.", "env.")) and not is_observed(name) for name in changed)
    own = key.replace("_", "-")
    return any(f"{name.replace('_', '-')}.".startswith(f"{own}.") for name in changed)


def recording(
    config: pytest.Config,
    given_name: str,
    preset: Preset,
    suites: str,
    run_id: str,
    several: bool,
    settings: Sequence[str] | None = None,
) -> Recording:
    """Gives the commands for one preset, of `several` in the run. They carry its `settings`, by default all."""
    name, borrowed = preset.name, preset.gate.reference
    if settings is None:
        settings = [] if borrowed else config.getoption("vllmbench_set") or []
    head = ["vllmbench", "record", borrowed or given_name, "--boots", "5"]
    head += [word for setting in settings for word in ("--set", setting)]
    tail = ["--", *arguments] if (arguments := _pytest_arguments(config, suites)) else []
    places = project_places(config)
    if root := _root_argument(config):
        tail = [*(tail or ["--"]), *root]
    accept = [
        "vllmbench",
        "accept",
        run_id,
        *(["--preset", name] if several else []),
        *(["--", *places] if places else []),
    ]

    def ab(restoring: Sequence[str], metric: str) -> str:
        arms = [
            *(("--set-a", setting) for setting in [*settings, *restoring]),
            *(("--set", s) for s in settings),
        ]
        goal = [] if metric in ("decode_tps", *PARTS) else ["--metric", metric]
        return pastable(
            ["vllmbench", "ab", given_name, *(word for pair in arms for word in pair), *goal, *tail]
        )

    def lasting(changed: Sequence[str]) -> Recording:
        kept = [setting for setting in settings if not _is_temporary(setting, changed)]
        return replace(recording(config, given_name, preset, suites, run_id, several, kept), accept=None)

    return Recording(
        pastable([*head, *tail]),
        pastable([*head, "--prune", *tail]),
        bool(borrowed),
        None if borrowed else ab,
        # A job's results go with it, and a secret among the settings was not kept.
        None
        if borrowed or os.environ.get("GITHUB_ACTIONS") or MASK in pastable(settings)
        else pastable(accept),
        bool(settings),
        lasting,
        pastable(["pytest", *map(str, config.invocation_params.args)]),
    )


def invocation(config: pytest.Config, given_name: str, suites: str) -> Invocation:
    def stored(words: Sequence[str]) -> list[str]:
        return [without_home(scrub(word, homes=False), "$HOME") for word in words]

    return Invocation(
        stored([given_name])[0],
        stored(config.getoption("vllmbench_set") or []),
        stored(_pytest_arguments(config, suites)),
    )
