"""`vllmbench profile`."""

import os
from pathlib import Path

import msgspec

from ..errors import InputError
from ..experiments.profile import profile_arm
from ..experiments.project import Arm
from ..experiments.sweep import settings
from ..files import write_atomically
from ..importers.profiles.traces import read_profile
from ..records.profile import Profile
from ..records.store import new_id
from ..records.verdicts import Verdict
from ..reports import html, profiles
from ..reports.tables import aligned
from .common import (
    Arguments,
    Commands,
    add_patch,
    add_set,
    command,
    emit,
    find_project,
    patch_settings,
    say,
    warn,
)


def tables_text(before: Profile | None, after: Profile) -> str:
    tables = profiles.tables(before, after).items()
    parts = [
        "\n".join([title, *(f"  {row}" for row in aligned(rows, right=(1, 2, 3)))]) for title, rows in tables
    ]
    return "\n\n".join([*parts, profiles.scope(after)])


def _booted(arguments: Arguments, folder: Path) -> list[Profile]:
    project = find_project()
    changes = (*settings(arguments.set), *patch_settings(project, arguments.patch))
    arms = [Arm(arguments.name), *([Arm(arguments.name, changes)] if changes else [])]
    if arguments.concurrency < 1:
        raise InputError("--concurrency: must be at least 1")
    for arm in arms:
        arm.preset(project)
    project.store.hide_from_git()
    return [
        profile_arm(project, arm, folder / name, arguments.concurrency, warn)
        for arm, name in zip(arms, "AB", strict=False)
    ]


def _as_json(before: Profile | None, after: Profile) -> str:
    data = msgspec.to_builtins(after)
    if before:
        culprit = profiles.culprit_of(before, after)
        data |= {"before": msgspec.to_builtins(before), "culprit": culprit.name if culprit else None}
    return msgspec.json.format(msgspec.json.encode(data)).decode() + "\n"


def profile(arguments: Arguments) -> None:
    """Show where the time of a step goes, or how that differs between two setups.

    With --set or --patch, A is the preset as it is, and B has the change.
    """
    traces = arguments.traces or []
    if (
        bool(arguments.name) == bool(traces)
        or len(traces) > 2
        or (traces and (arguments.set or arguments.patch))
    ):
        raise InputError("name a preset, or give one or two traces with --traces; one of the two")
    folder = None if traces else find_project().store.folder / "experiments" / new_id()
    *earlier, after = _booted(arguments, folder) if folder else map(read_profile, traces)
    before = earlier[0] if earlier else None
    finding = (profiles.place(before, after) or profiles.no_place(before, after)) if before else ""
    if page_path := arguments.output or (folder and folder / html.EXPERIMENT_FILE):
        tables, charts = profiles.tables(before, after), profiles.charts(before, after)
        page = html.ExperimentPage(
            "Profile",
            Verdict.MEASURED,
            finding,
            [profiles.scope(after)],
            tables,
            charts,
            [],
            arguments.command_line,
        )
        write_atomically(page_path, html.render_experiment(page))
        warn(f"report: {os.path.relpath(page_path)}")
    if arguments.json:
        emit(_as_json(before, after), None)
    else:
        say("\n".join(filter(None, [tables_text(before, after), finding])))


def register(commands: Commands) -> None:
    parser = command(commands, "profile", profile)
    parser.add_argument("name", metavar="NAME", nargs="?")
    add_set(parser, "change a key in B")
    add_patch(parser, "apply a patch to B's vLLM")
    parser.add_argument(
        "--concurrency", type=int, default=1, metavar="N", help="requests at once (default: 1)"
    )
    parser.add_argument(
        "--traces", nargs="+", type=Path, metavar="A", help="read A, or A and B: files, or folders of ranks"
    )
    parser.add_argument(
        "--json", action="store_true", help="print B's steps as JSON, with A's under `before`"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="PATH", help="write the page with the charts here"
    )
