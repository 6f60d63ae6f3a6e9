"""The log of experiments: baselines/experiments.jsonl, a line for each."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from pathlib import Path

from msgspec.structs import replace

from ..presets.flags import as_text
from ..presets.patches import PatchRefused, patch_identity, read_patches
from ..presets.schema import Preset
from ..records.identity import PATCH, changed_keys
from ..records.results import FORMAT, Experiment
from ..records.store import append_lines, new_id, now, read_lines
from ..records.verdicts import Verdict
from ..redact import scrub, scrub_data
from ..servers.stack import stack_builds, stack_of
from .ab import EXIT_CODES
from .outcome import Outcome
from .project import Project
from .trials import Trials

DEAD_ENDS = set(EXIT_CODES) - {Verdict.WIN, Verdict.INCONCLUSIVE}
BY_HAND = "by hand"
LIVE_VERSION = "served.version"
Change = dict[str, list[str | None]]


def log_path(project: Project) -> Path:
    return project.baselines / "experiments.jsonl"


def read_log(project: Project, problems: list[str]) -> list[Experiment]:
    return read_lines(log_path(project), Experiment, problems)


def _settings(preset: Preset, root: Path) -> dict[str, str]:
    """Gives the preset's settings, with each patch under its digest."""
    settings = {key: as_text(value) for key, value in scrub_data(preset.settings).items()}
    with suppress(PatchRefused):  # an entry by hand may name a file that is gone
        settings |= patch_identity(read_patches(preset, root))
        settings.pop("launch.patches", None)
    if builds := stack_builds(preset, root):
        settings["launch.requirements"] += f" (built as {builds})"
    return settings


def change_between(a: Preset, b: Preset, root: Path) -> Change:
    old, new = _settings(a, root), _settings(b, root)
    return {key: [old.get(key), new.get(key)] for key in sorted(changed_keys(old, new))}


def is_same_change(one: Change, other: Change) -> bool:
    """A patch is the same under any name."""

    def nameless(change: Change) -> Change:
        return {
            key: [name and "applied" for name in sides] if key.startswith(PATCH) else sides
            for key, sides in change.items()
        }

    return nameless(one) == nameless(other)


def dead_ends(project: Project, base: Preset) -> list[tuple[Experiment, bool]]:
    """Earlier failures of any change, each with whether it was on the very stack that `base` has now."""
    stack = stack_of(base, project.root)
    # A launcher may hide its vLLM from us until it runs; the history knows what it last served.
    served = [
        entry.identity.get("version")
        for entry in project.store.history([])
        if entry.preset == base.name and entry.identity
    ]
    found = []
    for entry in read_log(project, []):
        if entry.change and entry.verdict in DEAD_ENDS:
            recorded = dict(entry.stack)
            version = recorded.pop(LIVE_VERSION, None)
            found.append((entry, recorded == stack and (not served or version in (None, served[-1]))))
    return found


def _entry(
    project: Project, kind: str, a: Preset, b: Preset, version: str | None, verdict: str, note: str
) -> Experiment:
    """It stands on the stack that the preset has now, and on the `version` of vLLM where that is known."""
    return Experiment(
        FORMAT,
        id=new_id(),
        time=now(),
        kind=kind,
        preset=a.name,
        change=change_between(a, b, project.root),
        stack=stack_of(a, project.root) | ({LIVE_VERSION: version} if version else {}),
        verdict=verdict,
        note=scrub(note),
    )


def entry_by_hand(
    project: Project, a: Preset, b: Preset, verdict: str, note: str, day: date | None, version: str
) -> Experiment:
    entry = _entry(project, BY_HAND, a, b, version, verdict, note)
    return replace(entry, time=f"{day}T00:00:00+00:00") if day else entry


def append(project: Project, entry: Experiment, warn: Callable[[str], None]) -> None:
    if warning := append_lines(log_path(project), [entry]):
        warn(f"warning: {warning}")


def write_entry(
    trials: Trials, kind: str, a: Preset, b: Preset, metric: str, outcome: Outcome, note: str
) -> None:
    project = trials.project
    entry = replace(
        _entry(project, kind, a, b, outcome.version, outcome.verdict, note),
        reason=scrub(outcome.reason),
        metric=metric,
        numbers={name: float(f"{value:.5g}") for name, value in outcome.numbers.items()},
        evidence=scrub(os.path.relpath(trials.evidence, project.root)),
    )
    append(project, entry, trials.say)
