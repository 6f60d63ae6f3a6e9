"""Whether a server that was started earlier is still the one that its preset would start now."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..host import visibility
from ..presets.flags import as_text, flatten
from ..presets.schema import Preset
from ..records.raw import digest
from .checkout import package_folder
from .live import tuning_env
from .stack import stack_of

_OF_THE_SERVER = ("model", "engine", "server", "env", "launch", "before", "after", "hardware")
_CODE = (".py", ".so", ".sh", ".jinja", ".cu", ".cuh")
_DATA = (".json", ".yaml", ".safetensors")


def setup_of(preset: Preset, root: Path) -> dict[str, str]:
    """A digest of each thing that shapes the server, since a value may be a secret."""
    settings = {
        key: value for key, value in preset.settings.items() if key.partition(".")[0] in _OF_THE_SERVER
    }
    inherited = tuning_env(os.environ, [*visibility.NAMES, "PYTHONPATH"])
    parts = stack_of(preset, root) | {f"${name}": value for name, value in inherited.items()} | settings
    parts.pop("machine", None)
    return {key: digest(as_text(value)) for key, value in parts.items()}


def watched_paths(preset: Preset, env: Mapping[str, str], root: Path) -> list[str]:
    """The launcher, vLLM's own code, and whatever the flags, the mounts or PYTHONPATH name."""
    words = [*preset.program, *preset.arguments, *map(as_text, flatten(preset.server).values())]
    mounts = (volume.split(":") for volume in preset.launch.volumes)
    words += [
        mount[0] for mount in mounts if "cache" not in "".join(mount[1:2])
    ]  # the server writes to those
    words += [*env.get("PYTHONPATH", "").split(":"), *env.get("LD_PRELOAD", "").split(":")]
    paths = [os.path.normpath(root / os.path.expanduser(word.rpartition("=")[2])) for word in words if word]
    if not preset.launch.image and (program := shutil.which(preset.program[0], path=env.get("PATH"))):
        package = package_folder(Path(program), env)
        paths += [program, *([str(package)] if package else [])]
        paths += map(str, Path(program).parent.parent.glob("lib/python*/site-packages"))
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def _files(path: str, root: Path) -> Iterator[str]:
    """The folder of all packages stands for itself, since any install changes it. The user may edit tests and results."""
    if os.path.isfile(path) or path.endswith("site-packages"):
        yield path
        return
    suffixes = _CODE if root.is_relative_to(path) else (*_CODE, *_DATA)
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if name[0] != "." and name != "__pycache__"]
        own = (
            name for name in names if name.endswith(suffixes) and not name.startswith(("test_", "conftest"))
        )
        yield from (os.path.join(folder, name) for name in own)


def edited_since(paths: Sequence[str], started: float, root: Path) -> str | None:
    for path in paths:
        if not os.path.exists(path):
            return path
        for file in _files(path, root):
            with suppress(OSError):
                if os.stat(file).st_ctime > started:  # a copy can keep its old mtime
                    return file
    return None
