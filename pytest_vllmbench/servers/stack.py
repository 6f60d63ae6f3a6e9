"""What a preset runs on, as far as that can be told without a boot."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..errors import VllmbenchError
from ..host.allocation import Choice, likely_machine
from ..presets.schema import Preset
from ..records.results import Identity
from ..redact import scrub_data
from .checkout import installed_version, source_identity
from .identity import model_revision


def _image_id(image: str) -> str | None:
    from .container_engine import connect, engine_errors

    with suppress(VllmbenchError), engine_errors("inspect"):
        return str(connect().api.inspect_image(image)["Id"])
    return None


def stack_of(preset: Preset, root: Path) -> Identity:
    """vLLM, driver, model and machine, as far as they can be told without a boot."""
    launch, gpus, machine = preset.launch, [], preset.host
    with suppress(VllmbenchError):
        if not launch.url:
            gpus = [sensor.gpu for sensor in Choice.of(preset).candidates]
            machine = machine or likely_machine(preset, os.environ.get("VLLMBENCH_MACHINE")).name
    stack = {
        "model": preset.model,
        "model.revision": model_revision(preset.model, preset.server.get("revision"), root)
        if preset.model
        else None,
        "launch": launch.url or launch.image or " ".join(launch.requirements or preset.program),
        "image.id": _image_id(launch.image) if launch.image else None,
        "driver": next((gpu.driver for gpu in gpus), None),
        "machine": None if launch.url else machine,
    }
    if launch.kind == "command" and (program := shutil.which(preset.program[0])):
        env = os.environ | preset.env
        stack |= {"version": installed_version(Path(program), env), **source_identity(Path(program), env)}
    return dict(scrub_data({key: value for key, value in stack.items() if value}))
