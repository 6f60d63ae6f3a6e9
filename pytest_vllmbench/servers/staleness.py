"""Whether a server that was started earlier is still the one that its preset would start now."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..presets.flags import as_text
from ..presets.schema import VISIBILITY_NAMES, Preset
from ..records.raw import digest
from .checkout import package_folder
from .live import tuning_env
from .stack import stack_of

_OF_THE_SERVER = ("model", "engine", "server", "env", "launch", "before", "after", "hardware")
_CODE = (".py", ".so", ".sh", ".jinja")


def setup_of(preset: Preset, root: Path) -> dict[str, str]:
    """A digest of each thing that shapes the server, since a value may be a secret."""
    settings = {
        key: value for key, value in preset.settings.items() if key.partition(".")[0] in _OF_THE_SERVER
    }
    inherited = tuning_env(os.environ, [*VISIBILITY_NAMES, "PYTHONPATH"])
    parts = stack_of(preset, root) | {f"${name}": value for name, value in inherited.items()} | settings
    parts.pop("machine", None)
    return {key: digest(as_text(value)) for key, value in parts.items()}


def watched_paths(preset: Preset, env: Mapping[str, str], root: Path) -> list[str]:
    """The launcher, vLLM's own code, and whatever the command, the mounts or PYTHONPATH name."""
    words = [
        *preset.program,
        *preset.arguments,
        *(volume.partition(":")[0] for volume in preset.launch.volumes),
    ]
    words += [*env.get("PYTHONPATH", "").split(":"), *env.get("LD_PRELOAD", "").split(":")]
    paths = [os.path.join(root, os.path.expanduser(word.rpartition("=")[2])) for word in words if word]
    if not preset.launch.image and (program := shutil.which(preset.program[0], path=env.get("PATH"))):
        paths += [program, *map(str, filter(None, [package_folder(Path(program), env)]))]
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def _files(path: str) -> Iterator[str]:
    """The server writes to its caches, and the user may edit tests."""
    if os.path.isfile(path):
        yield path
    for folder, inner, names in os.walk(path) if "cache" not in os.path.basename(path) else ():
        inner[:] = [name for name in inner if name[0] != "." and "cache" not in name]
        code = (name for name in names if name.endswith(_CODE) and not name.startswith(("test_", "conftest")))
        yield from (os.path.join(folder, name) for name in code)


def edited_since(paths: Sequence[str], started: float) -> str | None:
    for path in paths:
        if not os.path.exists(path):
            return path
        for file in _files(path):
            with suppress(OSError):
                if os.stat(file).st_ctime > started:  # a copy can keep its old mtime
                    return file
    return None
