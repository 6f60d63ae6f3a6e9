"""What the commands share: finding the project, declaring a command, and printing safely."""

import argparse
import configparser
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from ..errors import InputError
from ..experiments.project import Project
from ..files import MIB, read_text, write_atomically
from ..presets.library import Library
from ..records.store import Store
from ..redact import printable, scrub

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Arguments = argparse.Namespace
Commands = Any  # argparse keeps the type of its subparsers private
_CONFIG_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)


def command(
    commands: Commands, name: str, run: Callable[[Arguments], int | None], **more: Any
) -> argparse.ArgumentParser:
    """The function's docstring is the command's help."""
    summary = (run.__doc__ or "").strip()
    added: argparse.ArgumentParser = commands.add_parser(
        name, help=summary.split("\n")[0], description=summary, **more
    )
    added.set_defaults(run=run)
    return added


def add_set(parser: argparse.ArgumentParser, purpose: str = "override a dotted preset key") -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help=f"{purpose}; repeatable"
    )


def add_boot_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of each command that boots several times."""
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and boot nothing")
    parser.add_argument("--budget", metavar="TIME", help="take only the boots that fit in a time such as 45m")
    parser.add_argument("--fresh", action="store_true", help="do not reuse the boots of an interrupted try")


def add_patch(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--patch", action="append", default=[], metavar="FILE", help=f"{purpose}; repeatable")


def patch_settings(project: Project, files: Sequence[str]) -> list[str]:
    """Gives a setting for each `--patch`. A preset counts its paths from the project's root."""
    paths = [Path(os.path.abspath(os.path.expanduser(file))) for file in files]
    names = [path.relative_to(project.root) if path.is_relative_to(project.root) else path for path in paths]
    return [f"launch.patches+={name}" for name in names]


def drop_output(stream: TextIO) -> None:
    """For when its reader has left, as `head` does."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _print(text: str, stream: TextIO) -> None:
    try:
        print(printable(scrub(text, homes=False)), file=stream, flush=True)
    except BrokenPipeError:  # the work goes on, and the exit code is still its verdict
        drop_output(stream)


def say(text: str = "") -> None:
    _print(text, sys.stdout)


def warn(text: str) -> None:
    _print(text, sys.stderr)


def warn_all(problems: Iterable[str]) -> None:
    for problem in problems:
        warn(f"warning: {problem}")


def emit(text: str, path: Path | None) -> None:
    """To a file, or as it is to standard output."""
    if path:
        write_atomically(path, text)
        warn(f"wrote {path}")
    else:
        sys.stdout.write(text)


def pytest_settings(folder: Path) -> dict[str, Any] | None:
    """The ini keys of the pytest configuration in a folder, or None if it has none."""
    for path in (folder / name for name in _CONFIG_FILES if (folder / name).is_file()):
        try:
            if path.suffix == ".toml":
                data = tomllib.loads(read_text(path, MIB))
                section = (
                    data.get("tool", {}).get("pytest")
                    if path.name == "pyproject.toml"
                    else data.get("pytest", {})
                )
                if section is not None:
                    return dict(section.get("ini_options", section))
            else:
                ini, name = (
                    configparser.RawConfigParser(strict=False),
                    "tool:pytest" if path.suffix == ".cfg" else "pytest",
                )
                ini.read_string(read_text(path, MIB))
                if ini.has_section(name) or "pytest" in path.name:
                    return dict(ini[name]) if ini.has_section(name) else {}
        except (configparser.Error, tomllib.TOMLDecodeError) as error:
            raise InputError(f"{path}: cannot be read: {error}") from None
    return None


def find_project(pytest_args: Sequence[str] = ()) -> Project:
    """The nearest folder with a pytest configuration or with presets; else the current one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-o", "--override-ini", action="append", default=[])
    parser.add_argument("--rootdir", type=Path, default=Path.cwd())
    given = parser.parse_known_args(pytest_args)[0]
    root, settings = Path(given.rootdir).absolute(), None
    for folder in (root, *root.parents):
        if (settings := pytest_settings(folder)) is not None or (folder / "suites" / "presets").is_dir():
            root = folder
            break
    chosen = (settings or {}) | dict(setting.partition("=")[::2] for setting in given.override_ini)

    def folder_of(name: str, default: str) -> Path:
        return root / str(chosen.get(f"vllmbench_{name}", default))

    library = Library(folder_of("presets", "suites/presets"))
    return Project(
        root, library, folder_of("baselines", "baselines"), Store(folder_of("results", ".vllmbench"))
    )
