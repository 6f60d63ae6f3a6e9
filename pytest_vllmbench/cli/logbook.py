"""The commands that read the evidence of earlier boots: log and promote."""

from collections.abc import Sequence
from datetime import date

import msgspec

from ..errors import InputError
from ..experiments import log as logbook
from ..experiments import promote as promotion
from ..experiments.ab import EXIT_CODES
from ..experiments.project import Arm, Project
from ..experiments.sweep import settings
from ..records.results import Experiment
from ..reports import markdown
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
    warn_all,
)

_ADDING = 'vllmbench log add PRESET --set KEY=VALUE --verdict VERDICT --note "what was seen"'


def _entry_text(entry: Experiment) -> str:
    lines = [
        f"{entry.time[:10]}  {entry.verdict}  {entry.preset}: {markdown.change_of(entry)}",
        entry.reason,
        entry.note,
    ]
    evidence = f"; evidence: {entry.evidence}" if entry.evidence else ""
    lines.append(f"{entry.kind} {entry.id} on {markdown.stack_of(entry)}{evidence}")
    return "\n    ".join(filter(None, lines))


def point_out_dead_ends(project: Project, base: Arm, others: Sequence[Arm]) -> None:
    control = base.preset(project)
    failures = logbook.dead_ends(project, control)
    for arm in others:
        change = logbook.change_between(control, arm.preset(project), project.root)
        found = [
            (entry, same_stack)
            for entry, same_stack in failures
            if logbook.is_same_change(entry.change, change)
        ]
        if same := [entry for entry, same_stack in found if same_stack]:
            say(f"This change already failed on this stack:\n  {_entry_text(same[-1])}")
        elif found:
            say(
                f"This change was {found[-1][0].verdict} on another stack, so it is open again: {markdown.change_of(found[-1][0])}"
            )


def _add(arguments: Arguments) -> None:
    names = [*arguments.words[1:], *filter(None, [arguments.preset])]
    if arguments.words[:1] != ["add"] or len(names) != 1 or not (arguments.verdict and arguments.note):
        raise InputError(f"write an entry as: {_ADDING}")
    project = find_project(arguments.pytest_args)
    a, b = (
        Arm(names[0]).preset(project),
        Arm(names[0], (*settings(arguments.set), *patch_settings(project, arguments.patch))).preset(project),
    )
    if (arguments.set or arguments.patch) and not logbook.change_between(a, b, project.root):
        raise InputError(
            f"--set: {a.name} has those values already; name the preset that the change was tried on"
        )
    entry = logbook.entry_by_hand(
        project, a, b, arguments.verdict, arguments.note, arguments.date, arguments.vllm
    )
    logbook.append(project, entry, warn)
    say(_entry_text(entry))
    if not (arguments.set or arguments.patch):
        warn("warning: with no --set, this entry can be found, but will warn of nothing")


def log(arguments: Arguments) -> None:
    """Search the log of experiments, or with `log add` write an entry by hand."""
    if arguments.set or arguments.patch or arguments.note or arguments.date or arguments.vllm:
        _add(arguments)
        return
    problems: list[str] = []
    entries = [
        entry
        for entry in logbook.read_log(find_project(arguments.pytest_args), problems)
        if arguments.verdict in (None, entry.verdict)
        and arguments.preset in (None, entry.preset)
        and all(word.lower() in msgspec.json.encode(entry).decode().lower() for word in arguments.words)
    ]
    warn_all(problems)
    if arguments.markdown:
        emit(markdown.table(markdown.experiment_rows(entries)) + "\n", None)
    else:
        say("\n".join(map(_entry_text, entries)) or "no experiment matches")
    if arguments.words[:1] == ["add"] and not entries:
        warn(f"to write an entry, give it a note: {_ADDING}")


def promote(arguments: Arguments) -> int:
    """Move a preset up one tier, if the evidence is there."""
    project = find_project(arguments.pytest_args)
    preset = project.library.load(arguments.name)
    tier = promotion.next_tier(preset)
    if missing := promotion.missing_evidence(project, preset, tier):
        say("\n  - ".join([f"{preset.name} stays {preset.tier}. For {tier} it lacks:", *missing]))
        return 1
    promotion.set_tier(project, arguments.name, tier)
    say(f"{preset.name} is now {tier}")
    return 0


def register(commands: Commands) -> None:
    parser = command(commands, "log", log, epilog=f"To add an entry: {_ADDING}")
    parser.add_argument("words", nargs="*", metavar="WORD", help="show the entries that hold every word")
    parser.add_argument("--verdict", choices=list(EXIT_CODES))
    parser.add_argument("--preset", metavar="NAME")
    parser.add_argument("--markdown", action="store_true", help="as a Markdown table")
    add_set(parser, "with add: the change that was tried")
    add_patch(parser, "with add: the patch that was tried")
    parser.add_argument("--note", help="with add: what was seen")
    parser.add_argument(
        "--date", type=date.fromisoformat, metavar="YYYY-MM-DD", help="with add: when (default: today)"
    )
    parser.add_argument(
        "--vllm", default="", metavar="VERSION", help="with add: the release that it was tried on"
    )
    command(commands, "promote", promote).add_argument("name", metavar="NAME")
