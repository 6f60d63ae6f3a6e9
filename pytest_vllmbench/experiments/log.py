"""The log of experiments: baselines/experiments.jsonl, a line for each."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..errors import VllmbenchError
from ..host.allocation import candidate_gpus
from ..host.machine import local_machine
from ..presets.flags import as_text
from ..presets.schema import Preset
from ..records.results import FORMAT, Experiment, Identity
from ..records.store import append_lines, new_id, now, read_lines
from ..redact import scrub_data
from ..servers.checkout import installed_version, source_identity
from ..servers.identity import model_revision
from .ab import Outcome
from .trials import Lab, Project

DEAD_ENDS = ("no-win", "regression", "diagnostic-only", "fast-but-invalid", "unstable")
LIVE_VERSION = "served.version"


def log_path(project: Project) -> Path:
    return project.baselines / "experiments.jsonl"


def read_log(project: Project, problems: list[str]) -> list[Experiment]:
    return read_lines(log_path(project), Experiment, problems)


def change_between(a: Preset, b: Preset) -> dict[str, list[str | None]]:
    old, new = ({key: as_text(value) for key, value in scrub_data(side.settings).items()} for side in (a, b))
    return {
        key: [old.get(key), new.get(key)]
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    }


def _image_id(image: str) -> str | None:
    from ..servers.container_engine import connect, engine_errors

    with suppress(VllmbenchError), engine_errors("inspect"):
        return str(connect().api.inspect_image(image)["Id"])
    return None


def stack_of(preset: Preset, project: Project) -> Identity:
    """vLLM, driver, model and machine, as far as they can be told without a boot."""
    launch, gpus = preset.launch, []
    with suppress(VllmbenchError):
        gpus = [] if launch.url else [sensor.gpu for sensor in candidate_gpus(preset)][: preset.gpus_needed]
    stack = {
        "model": preset.model,
        "model.revision": model_revision(preset.model, preset.server.get("revision"), project.root)
        if preset.model
        else None,
        "launch": launch.url or launch.image or " ".join(launch.requirements or preset.program),
        "image.id": _image_id(launch.image) if launch.image else None,
        "driver": next((gpu.driver for gpu in gpus), None),
        "machine": None
        if launch.url
        else preset.host or local_machine(gpus, os.environ.get("VLLMBENCH_MACHINE")).name,
    }
    if launch.kind == "command" and (program := shutil.which(preset.program[0])):
        env = os.environ | preset.env
        stack |= {"version": installed_version(Path(program), env), **source_identity(Path(program), env)}
    return dict(scrub_data({key: value for key, value in stack.items() if value}))


def dead_ends(project: Project, base: Preset) -> list[tuple[Experiment, bool]]:
    """Earlier failures of any change, each with whether it was on the very stack that `base` has now."""
    stack = stack_of(base, project)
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


def write_entry(lab: Lab, kind: str, a: Preset, b: Preset, metric: str, outcome: Outcome, note: str) -> None:
    project = lab.project
    entry = Experiment(
        FORMAT,
        id=new_id(),
        time=now(),
        kind=kind,
        preset=a.name,
        change=change_between(a, b),
        stack=stack_of(a, project) | ({LIVE_VERSION: outcome.version} if outcome.version else {}),
        verdict=outcome.verdict,
        reason=outcome.reason,
        metric=metric,
        numbers={name: float(f"{value:.5g}") for name, value in outcome.numbers.items()},
        evidence=os.path.relpath(lab.evidence, project.root),
        note=note,
    )
    if warning := append_lines(log_path(project), [entry]):
        lab.say(f"warning: {warning}")
