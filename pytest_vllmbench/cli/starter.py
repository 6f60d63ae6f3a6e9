"""Getting started: the suites, presets and workflows that a repository starts from, and its pytest."""

import os
import sys
from pathlib import Path

from ..files import read_text, write_atomically
from ..presets import shipped
from ..redact import pastable
from .common import Arguments, Commands, command, pytest_settings, say

_GITHUB = {
    "action.yml": ".github/actions/vllmbench/action.yml",
    "examples/workflows/gate.yml": ".github/workflows/vllmbench.yml",
    "examples/workflows/nightly.yml": ".github/workflows/vllmbench-nightly.yml",
    "examples/workflows/record.yml": ".github/workflows/vllmbench-record.yml",
}


def _add_tests(suites: Path) -> None:
    missing, path = shipped.missing_tests(suites), suites / shipped.ADDED
    if not missing:
        say(f"{suites} lacks no shipped test, or is no copy of the shipped suites")
        return
    start = read_text(path, shipped.SUITE_LIMIT) if path.exists() else shipped.HEAD
    write_atomically(path, "\n\n".join([start, *missing.values()]).encode())
    say(f"added {', '.join(missing)} to {path}; record again to give them a baseline")


def init(arguments: Arguments) -> None:
    """Write suites, presets and conftest.py into a repository.

    A file that is already there is never replaced.
    """
    folder: Path = arguments.folder
    if arguments.add_tests:
        _add_tests(folder / "suites")
        return
    suites = sorted(
        path for path in (shipped.SOURCE / "suites").rglob("*") if path.suffix in (".py", ".yaml")
    )
    names = {
        name: name
        for name in ["conftest.py", *(path.relative_to(shipped.SOURCE).as_posix() for path in suites)]
    }
    contents = {
        target: (shipped.SOURCE / source).read_bytes()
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
    parser.add_argument(
        "--add-tests",
        action="store_true",
        help=f"only add the shipped tests that your suites lack, to {shipped.ADDED}",
    )
    command(commands, "pytest", pytest)
