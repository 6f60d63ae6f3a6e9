"""The commands that read the evidence of earlier boots: log and promote."""

from collections.abc import Sequence

import msgspec

from ..experiments import log as logbook
from ..experiments import promote as promotion
from ..experiments.ab import EXIT_CODES
from ..experiments.project import Arm, Project
from ..records.results import Experiment
from ..reports import markdown
from .common import Arguments, Commands, command, emit, find_project, say, warn_all


def _entry_text(entry: Experiment) -> str:
    lines = [
        f"{entry.time[:10]}  {entry.verdict}  {entry.preset}: {markdown.change_of(entry)}",
        entry.reason,
        entry.note,
    ]
    lines.append(f"{entry.kind} {entry.id} on {markdown.stack_of(entry)}; evidence: {entry.evidence}")
    return "\n    ".join(filter(None, lines))


def point_out_dead_ends(project: Project, base: Arm, others: Sequence[Arm]) -> None:
    control = base.preset(project)
    failures = logbook.dead_ends(project, control)
    for arm in others:
        change = logbook.change_between(control, arm.preset(project))
        found = [(entry, same_stack) for entry, same_stack in failures if entry.change == change]
        if same := [entry for entry, same_stack in found if same_stack]:
            say(f"This change already failed on this stack:\n  {_entry_text(same[-1])}")
        elif found:
            say(
                f"This change was {found[-1][0].verdict} on another stack, so it is open again: {markdown.change_of(found[-1][0])}"
            )


def log(arguments: Arguments) -> None:
    """Search the log of experiments."""
    problems: list[str] = []
    entries = [
        entry
        for entry in logbook.read_log(find_project(), problems)
        if arguments.verdict in (None, entry.verdict)
        and arguments.preset in (None, entry.preset)
        and all(word.lower() in msgspec.json.encode(entry).decode().lower() for word in arguments.words)
    ]
    warn_all(problems)
    if arguments.markdown:
        emit(markdown.table(markdown.experiment_rows(entries)) + "\n", None)
    else:
        say("\n".join(map(_entry_text, entries)) or "no experiment matches")


def promote(arguments: Arguments) -> int:
    """Move a preset up one tier, if the evidence is there."""
    project = find_project()
    preset = project.library.load(arguments.name)
    tier = promotion.next_tier(preset)
    if missing := promotion.missing_evidence(project, preset, tier):
        say("\n  - ".join([f"{preset.name} stays {preset.tier}. For {tier} it lacks:", *missing]))
        return 1
    promotion.set_tier(project, arguments.name, tier)
    say(f"{preset.name} is now {tier}")
    return 0


def register(commands: Commands) -> None:
    parser = command(commands, "log", log)
    parser.add_argument("words", nargs="*", metavar="WORD", help="show the entries that hold every word")
    parser.add_argument("--verdict", choices=list(EXIT_CODES))
    parser.add_argument("--preset", metavar="NAME")
    parser.add_argument("--markdown", action="store_true", help="as a Markdown table")
    command(commands, "promote", promote).add_argument("name", metavar="NAME")
