"""The files and folders of this host that a preset names, and that shape its server."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..files import MIB
from ..presets.schema import Preset
from ..records.identity import FILE
from ..records.raw import digest
from ..redact import scrub
from .contents import CODE, digest_of_code, digest_of_file

LARGEST = 64 * MIB
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".env")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def named_paths(preset: Preset, env: Mapping[str, str], root: Path) -> dict[str, Path]:
    """Gives the launcher, and whatever the flags, the mounts or PYTHONPATH name, each by its word."""
    words = [*preset.program, *(preset.launch.args or ()), preset.model or "", *_texts(preset.server)]
    mounts = (volume.split(":") for volume in preset.launch.volumes)
    words += [
        mount[0] for mount in mounts if "cache" not in "".join(mount[1:2])
    ]  # the server writes to those
    words += [*env.get("PYTHONPATH", "").split(":"), *env.get("LD_PRELOAD", "").split(":")]
    names = filter(None, (word.rpartition("=")[2] for word in words))
    paths = {name: Path(os.path.normpath(root / os.path.expanduser(name))) for name in names}
    program = preset.program[0]
    if "/" not in program:  # a folder of that name is not the program
        on_path = None if preset.launch.image else shutil.which(program, path=env.get("PATH"))
        paths[program] = Path(on_path or os.devnull)
    return {name: path for name, path in paths.items() if os.path.isfile(path) or os.path.isdir(path)}


def _digest(path: Path) -> str | None:
    """Digests code and settings. A log is neither, and nor is the shell or the Python that runs a launcher."""
    if path.is_dir():
        return digest_of_code(path)
    if path.stat().st_size > LARGEST:
        return None
    with path.open("rb") as file:
        if file.read(2) == b"#!":
            return digest(file.read().partition(b"\n")[2])  # its first line has the environment's path
    return digest_of_file(path) if path.name.endswith((*CODE, *_SETTINGS)) or ".so." in path.name else None


def file_identity(preset: Preset, env: Mapping[str, str], root: Path) -> dict[str, str]:
    identity = {}
    for name, path in named_paths(preset, env, root).items():
        with suppress(OSError):
            if not (preset.launch.requirements and name == preset.program[0]) and (found := _digest(path)):
                identity[FILE + scrub(name)] = found
    return identity
