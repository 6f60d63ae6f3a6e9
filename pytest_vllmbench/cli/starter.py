"""Getting started: the suites, presets and workflows that a repository starts from, and its pytest."""

import os
import sys
from pathlib import Path

from ..files import write_atomically
from ..redact import pastable
from .common import Arguments, Commands, command, pytest_settings, say

_PACKAGE = Path(__file__).parent.parent
# A wheel holds a copy of these files; a checkout has the originals.
_SOURCE = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent
_GITHUB = {
    "action.yml": ".github/actions/vllmbench/action.yml",
    "examples/workflows/gate.yml": ".github/workflows/vllmbench.yml",
    "examples/workflows/nightly.yml": ".github/workflows/vllmbench-nightly.yml",
    "examples/workflows/record.yml": ".github/workflows/vllmbench-record.yml",
}


def init(arguments: Arguments) -> None:
    """Write suites, presets and conftest.py into a repository.

    A file that is already there is never replaced.
    """
    folder: Path = arguments.folder
    suites = sorted(path for path in (_SOURCE / "suites").rglob("*") if path.suffix in (".py", ".yaml"))
    names = {
        name: name for name in ["conftest.py", *(path.relative_to(_SOURCE).as_posix() for path in suites)]
    }
    contents = {
        target: (_SOURCE / source).read_bytes()
        for source, target in (names | (_GITHUB if arguments.github else {})).items()
    }
    if pytest_settings(folder) is None:
        contents["pytest.ini"] = (
            b"[pytest]\n# This file makes this folder the rootdir, where baselines/ and .vllmbench/ go.\n"
        )
    for name, content in contents.items():
        if not (folder / name).exists():
            write_atomically(folder / name, content)
            say(f"wrote {name}")
        elif (folder / name).read_bytes() != content:
            say(f"kept your {name}")
    option = (
        "--preset" if b"vllmbench_preset" in (folder / "conftest.py").read_bytes() else "--vllmbench-preset"
    )
    there = "" if folder.resolve() == Path.cwd() else f"{pastable(['cd', str(folder)])} && "
    say(f"\nNext: {there}pytest suites/ {option} smollm2-cpu")
    if arguments.github:
        say(
            "In the workflows, set your presets, your runner's labels, and where pytest-vllmbench installs from."
        )


def pytest(arguments: Arguments) -> None:
    """Run the pytest that this program is installed with, as after pipx. Its arguments follow --."""
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments.pytest_args])


def register(commands: Commands) -> None:
    parser = command(commands, "init", init)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: the current one")
    parser.add_argument("--github", action="store_true", help="also write the GitHub action and workflows")
    command(commands, "pytest", pytest)
