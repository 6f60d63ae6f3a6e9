"""The `vllmbench` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__, redact
from ..errors import VllmbenchError
from . import (
    accepting,
    cleaning,
    experiments,
    logbook,
    presets,
    profiling,
    results,
    servers,
    starter,
    table,
    why,
)
from .common import drop_output, warn


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="vllmbench",
        description="Presets, experiments and reports for pytest-vllmbench. The gate itself is `pytest suites/ --preset NAME`.",
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for group in (
        starter,
        presets,
        servers,
        experiments,
        why,
        profiling,
        accepting,
        logbook,
        results,
        table,
        cleaning,
    ):
        group.register(commands)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    arguments = parser().parse_args(
        words[:split] or ["--help"], argparse.Namespace(pytest_args=words[split + 1 :])
    )
    redact.remember_named(os.environ)
    arguments.command_line = redact.pastable(["vllmbench", *words])
    try:
        return int(arguments.run(arguments) or 0)
    except VllmbenchError as error:
        warn(f"error: {error}")
        return 2
    except BrokenPipeError:
        drop_output(sys.stdout)
        return 0
    except OSError as error:
        warn(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        resumes = "; finished boots are kept, and the same command resumes"
        warn("interrupted" + resumes * hasattr(arguments, "fresh"))
        return 130
