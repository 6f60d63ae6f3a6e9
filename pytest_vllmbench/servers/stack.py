"""What a preset runs on, as far as that can be told without a boot."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..errors import VllmbenchError
from ..host.allocation import Choice, likely_machine
from ..presets.patches import patch_identity, read_patches
from ..presets.schema import Preset
from ..records.identity import Identity
from ..redact import scrub_data
from .checkout import installed_version, package_folder, source_identity
from .identity import model_revision
from .resolution import local_contents


def _image_id(image: str) -> str | None:
    from .container_engine import connect, engine_errors

    with suppress(VllmbenchError), engine_errors("inspect"):
        return str(connect().api.inspect_image(image)["Id"])
    return None


def stack_builds(preset: Preset, root: Path) -> str:
    """Digests the requirements that are files or folders, since a rebuilt one keeps its name."""
    launch = preset.launch
    with suppress(VllmbenchError):
        return " ".join(
            local_contents([*launch.requirements, *launch.overrides], root) if launch.requirements else ()
        )
    return ""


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
        stack |= {
            "version": installed_version(Path(program), env),
            **source_identity(package_folder(Path(program), env)),
        }
    with suppress(VllmbenchError):  # a boot says what is wrong with them
        stack |= dict.fromkeys(patch_identity(read_patches(preset, root)), "applied")
    stack["builds"] = stack_builds(preset, root)
    stack["overrides"] = " ".join(launch.overrides)
    return dict(scrub_data({key: value for key, value in stack.items() if value}))
