"""`vllmbench accept`."""

from ..errors import InputError, suggest
from ..experiments.accept import Adoption
from ..records.results import PresetResult
from ..reports import terminal
from .common import Arguments, Commands, add_set, command, find_project, say, warn


def _show(boot: PresetResult) -> None:
    say(terminal.summary_text(boot) + "\n")


def accept(arguments: Arguments) -> None:
    """Take a run's new text, loss or gain into the baseline.

    Only the entries that changed are replaced. Their tests run again with that run's settings, on as few boots as they need.
    """
    if arguments.boots is not None and arguments.boots < 0:
        raise InputError("--boots: must be 0 or more")
    project = find_project(arguments.pytest_args)
    gate_runs = [entry.run for entry in project.store.recent_history() if entry.is_gate_run]
    run = project.store.load(arguments.run_name or next(reversed(gate_runs), "latest"))
    names = [result.name for result in run.presets]
    if arguments.preset not in (None, *names):
        raise InputError(
            f"--preset: that run has no '{arguments.preset}'; {suggest(arguments.preset, names)}"
        )
    chosen = [result for result in run.presets if arguments.preset in (None, result.name)]
    for result, adoption in [(found, Adoption(project, run, found, arguments.set)) for found in chosen]:
        if not adoption.keys:
            say(f"{result.name}: run {run.id} has nothing that differs clearly from the baseline")
            continue
        count = adoption.new_boots if arguments.boots is None else arguments.boots
        say(f"{result.name}: from run {run.id}, with {count} new boot(s): {', '.join(adoption.keys)}")
        if not arguments.dry_run:
            say("\n".join(adoption.carry_out(count, arguments.pytest_args, arguments.note, warn, _show)))


def register(commands: Commands) -> None:
    parser = command(commands, "accept", accept, epilog="Arguments after -- go to pytest.")
    parser.add_argument(
        "run_name",
        metavar="RUN",
        nargs="?",
        help="a run's id or its result JSON (default: the last run of the gate)",
    )
    parser.add_argument("--preset", metavar="NAME", help="only this preset of the run")
    parser.add_argument("--boots", type=int, metavar="N", help="how many new boots; 0 takes the run as it is")
    parser.add_argument("--note", default="", help="why, for the experiment log")
    parser.add_argument("--dry-run", action="store_true", help="say what would be accepted, and boot nothing")
    add_set(parser, "give again a setting of the run that held a secret")
