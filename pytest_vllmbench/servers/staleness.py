"""Whether a server that was started earlier is still the one that its preset would start now."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..host import visibility
from ..presets.flags import as_text
from ..presets.schema import Preset
from ..records.raw import digest
from .checkout import package_folder
from .contents import CODE, files_under
from .live import switches, tuning_env
from .named_files import named_paths
from .stack import stack_of

_OF_THE_SERVER = ("model", "engine", "server", "env", "launch", "before", "after", "hardware")
_DATA = (".json", ".yaml", ".yml", ".safetensors", ".bin", ".pt", ".pth", ".gguf", ".model", ".txt")


def setup_of(preset: Preset, root: Path) -> dict[str, str]:
    """A digest of each thing that shapes the server, since a value may be a secret."""
    settings = {
        key: value for key, value in preset.settings.items() if key.partition(".")[0] in _OF_THE_SERVER
    }
    inherited = tuning_env(os.environ, visibility.NAMES) | switches(os.environ)
    parts = stack_of(preset, root) | {f"${name}": value for name, value in inherited.items()} | settings
    parts.pop("machine", None)
    return {key: digest(as_text(value)) for key, value in parts.items()}


def watched_paths(preset: Preset, env: Mapping[str, str], root: Path) -> list[str]:
    """The launcher, vLLM's own code, and whatever the flags, the mounts or PYTHONPATH name."""
    paths = [str(path) for path in named_paths(preset, env, root).values()]
    if not preset.launch.image and (program := shutil.which(preset.program[0], path=env.get("PATH"))):
        package = package_folder(Path(program), env)
        paths += [program, *([str(package)] if package else [])]
        paths += map(str, Path(program).parent.parent.glob("lib/python*/site-packages"))
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def targets_of(paths: Sequence[str]) -> list[str]:
    """Gives where each path leads, since a link may be pointed at something older than the server."""
    return [os.path.realpath(path) for path in paths]


def _files(path: str, root: Path) -> Iterator[str]:
    """The folder of all packages stands for itself, since any install changes it. The user may edit tests and results."""
    if os.path.isfile(path) or path.endswith("site-packages"):
        yield path
        return
    suffixes = CODE if root.is_relative_to(path) else (*CODE, *_DATA)
    yield from (str(file) for file in files_under(path) if file.name.endswith(suffixes))


def edited_since(paths: Sequence[str], started: float, root: Path) -> str | None:
    for path in paths:
        if not os.path.exists(path):
            return path
        for file in _files(path, root):
            with suppress(OSError):
                if (
                    max(os.stat(file).st_ctime, os.lstat(file).st_ctime) > started
                ):  # a copy can keep its old mtime
                    return file
    return None
