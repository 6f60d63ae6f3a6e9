"""Digests of files and folders, which tell when the same path holds something else."""

import hashlib
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..files import MIB
from ..records.raw import digest

CODE = (".py", ".so", ".sh", ".jinja", ".cu", ".cuh")
MOST_FILES = 10_000
_BUILD_PRODUCTS = ("build", "dist", "__pycache__")


def digest_of_file(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(MIB):
            hashed.update(piece)
    return hashed.hexdigest()[:12]


def files_under(folder: Path | str) -> Iterator[Path]:
    """Gives a folder's files in a fixed order, without hidden folders, bytecode and the user's tests."""
    for place, inner, names in os.walk(folder):
        inner[:] = sorted(name for name in inner if name[0] != "." and name != "__pycache__")
        yield from (Path(place, name) for name in sorted(names) if not name.startswith(("test_", "conftest")))


def _digest_of_all(files: list[Path], folder: Path) -> str:
    return digest([[str(file.relative_to(folder)), digest_of_file(file)] for file in files if file.is_file()])


def digest_of_code(folder: Path) -> str | None:
    """Digests the code in a folder. Gives None if it has none, or more files than a boot should wait for."""
    files = list(islice(files_under(folder), MOST_FILES + 1))
    code = [file for file in files if file.name.endswith(CODE)]
    return _digest_of_all(code, folder) if code and len(files) <= MOST_FILES else None


def _known_to_git(folder: Path) -> list[Path]:
    command = ["git", "-C", str(folder), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    with suppress(OSError, subprocess.CalledProcessError):
        names = subprocess.run(command, capture_output=True, check=True).stdout.split(b"\0")
        return sorted(folder / os.fsdecode(name) for name in names if name)
    return []


def digest_of_project(folder: Path) -> str:
    """Digests the sources of a Python project, without what building it leaves behind."""

    def is_source(file: Path) -> bool:
        folders = file.relative_to(folder).parts[:-1]
        if folders[:1] and (folders[0] in _BUILD_PRODUCTS or folders[0].startswith(".")):
            return False
        return not any(name.endswith((".egg-info", "__pycache__")) for name in folders)

    return _digest_of_all(list(filter(is_source, _known_to_git(folder) or files_under(folder))), folder)
