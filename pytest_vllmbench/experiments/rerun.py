"""Running a stored run's preset again, with the settings and the arguments that it had."""

import os
from collections.abc import Sequence

from ..errors import InputError, suggest
from ..presets.patches import patch_identity, read_patches
from ..presets.schema import Preset
from ..records.identity import PATCH
from ..records.raw import digest
from ..records.results import PresetResult, RunResult
from ..redact import MASK
from .project import Arm, Project


def _at_home(words: Sequence[str]) -> list[str]:
    return [word.replace("$HOME", os.path.expanduser("~")) for word in words]


def pytest_args_of(result: PresetResult) -> list[str]:
    return _at_home(result.invocation.pytest_args if result.invocation else ())


def named_run(project: Project, name: str | None, preset: str | None) -> tuple[RunResult, list[PresetResult]]:
    """Gives a run, by default the gate's last one, with all its presets or the one that is named."""
    gate_runs = [entry.run for entry in project.store.recent_history() if entry.is_gate_run]
    run = project.store.load(name or next(reversed(gate_runs), "latest"))
    names = [result.name for result in run.presets]
    if preset not in (None, *names):
        raise InputError(f"--preset: that run has no '{preset}'; {suggest(preset or '', names)}")
    return run, [result for result in run.presets if preset in (None, result.name)]


def same_arm(project: Project, result: PresetResult, settings: Sequence[str]) -> tuple[Arm, Preset]:
    """Raises if the preset has changed since. `settings` are those that held a secret, which was not kept."""
    if (invocation := result.invocation) is None:
        raise InputError(
            f"this run did not keep its settings; run it again, or use `vllmbench record {result.name}`"
        )
    own = [setting for setting in _at_home(invocation.settings) if MASK not in setting]
    arm = Arm(_at_home([invocation.preset])[0], (*own, *settings))
    preset = arm.preset(project)
    if digest(preset.settings) != result.settings:
        fix = (
            "run the tests again"
            if own == _at_home(invocation.settings)
            else "give its secret again with --set"
        )
        raise InputError(f"preset {result.name}: is no longer as it was in that run; {fix}")
    patched = {key for key in result.identity if key.startswith(PATCH)}
    if patched and patched != patch_identity(read_patches(preset, project.root)).keys():
        raise InputError(
            f"preset {result.name}: its patches are no longer those of that run; run the tests again"
        )
    return arm, preset
