"""`vllmbench accept`."""

from ..errors import InputError
from ..experiments.accept import Adoption
from ..experiments.project import Project
from ..experiments.rerun import named_run
from ..records.results import PresetResult, RunResult
from ..reports import terminal
from .common import Arguments, Commands, add_set, command, find_project, say, warn


def _accept_preset(project: Project, run: RunResult, result: PresetResult, arguments: Arguments) -> None:
    adoption = Adoption(project, run, result, arguments.set)
    if not (adoption.keys or adoption.setups):
        say(f"{result.name}: run {run.id} has nothing that differs clearly from the baseline")
        if arguments.note:
            warn("warning: so the note was not logged; `vllmbench log add` keeps one")
        return
    count = adoption.new_boots if arguments.boots is None or not adoption.keys else arguments.boots
    taken = [*adoption.keys, *(["its setup"] if adoption.setups else [])]
    say(f"{result.name}: from run {run.id}, with {count} new boot(s): {', '.join(taken)}")
    if not arguments.dry_run:
        summaries = terminal.BootSummaries()
        done = adoption.carry_out(
            count, arguments.pytest_args, arguments.note, warn, lambda boot: say(summaries.text(boot))
        )
        say("\n".join(done))


def accept(arguments: Arguments) -> int:
    """Take a run's new setup, text, loss or gain into the baseline.

    Only the entries that changed are replaced. Their tests run again with that run's settings, on as few boots as they need.
    """
    if arguments.boots is not None and arguments.boots < 0:
        raise InputError("--boots: must be 0 or more")
    project = find_project(arguments.pytest_args)
    run, results = named_run(project, arguments.run_name, arguments.preset)
    status = 0
    for result in results:
        try:
            _accept_preset(project, run, result, arguments)
        except InputError as error:  # one preset that an upgrade breaks must not hold back the others
            warn(f"error: {error}")
            status = 2
    return status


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
