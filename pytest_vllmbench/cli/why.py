"""`vllmbench why`."""

from collections.abc import Iterator
from contextlib import suppress
from math import inf

from ..experiments.ab import EXIT_CODES
from ..experiments.failure import Failure
from ..experiments.project import Project
from ..experiments.rerun import named_run, pytest_args_of, same_arm
from ..experiments.trials import OutOfTime, Trials
from ..experiments.why import Inquest, usual_boots
from ..records.results import RunResult
from ..records.schedule import parse_duration, spoken
from ..records.store import preset_folder
from ..records.verdicts import Verdict
from ..reports import overview
from ..reports.tables import short
from ..reports.timing import time_went
from .causes import conclude
from .common import Arguments, Commands, add_boot_options, add_set, command, find_project, say, warn

NOT_FOUND = EXIT_CODES[Verdict.INCONCLUSIVE]
MOST_CHANGES = 12


def _without_a_boot(failure: Failure) -> Iterator[str]:
    run = failure.run
    yield f"failed: {failure.ruling}"
    if others := {ruling.test for ruling in run.decision.failures} - {failure.case.key, ""}:
        yield f"  {len(others)} more test(s) failed; only the worst is followed"
    if failure.is_slowdown:
        yield f"time: {time_went(run, failure.ruling) or 'the server and the baseline do not both say where it went'}"
    changes = overview.changes(run)
    if changes:
        yield "changed since the baseline:"
        yield from (f"  {change}" for change in changes[:MOST_CHANGES])
        yield from [f"  and {len(changes) - MOST_CHANGES} more"] if changes[MOST_CHANGES:] else []
    elif run.identity:
        yield (
            "no change to the setup was seen"
            if run.baseline_boots
            else "there is no baseline to compare the setup with"
        )
    if run.unseen:
        yield f"not compared: {'; '.join(run.unseen)}"


def _plan(inquest: Inquest, failure: Failure) -> Iterator[str]:
    undoing = inquest.differences.undoing
    names = list(undoing) or [switch.name for switch in inquest.switches]
    boots = usual_boots(len(names)) if names else 1
    seconds = max((boot.seconds for boot in failure.run.servers), default=0.0)
    seconds += failure.case.cost.seconds if failure.case.cost else 0.0
    what = "each change in turn" if undoing else "without the usual suspects"
    tries = f"try {what} ({', '.join(names)})" if names else "boot it again as it is"
    yield f"plan: {tries}, with only {short(failure.case.key)}"
    yield f"  that is about {boots} boot(s) and {spoken(boots * seconds)}, or more if the fault comes and goes"
    if inquest.differences.fixed:
        yield f"  no setting brings these back, so they cannot be tried: {', '.join(inquest.differences.fixed)}"


def _log_of(project: Project, run: RunResult, name: str) -> str:
    with (
        suppress(OSError),
        (project.store.run_folder(run.id) / preset_folder(name) / "server.log").open("rb") as log,
    ):
        return log.read(1 << 22).decode(errors="replace")
    return ""


def why(arguments: Arguments) -> int:
    """Find the cause of a failed run, and write a report that a maintainer can run.

    It exits with 0 if it names a cause, and with 11 if not. Nothing is posted anywhere.
    """
    project = find_project(arguments.pytest_args)
    run, results = named_run(project, arguments.run_name, arguments.preset)
    failure = next(filter(None, map(Failure.of, results)), None)
    if failure is None:
        verdicts = ", ".join(f"{result.name} is {result.verdict}" for result in results)
        say(f"not found: run {run.id} has no failure that a server's setup could explain; {verdicts}")
        return NOT_FOUND
    say("\n".join(_without_a_boot(failure)))
    arm, _ = same_arm(project, failure.run, arguments.set)
    budget = inf if arguments.budget is None else parse_duration(arguments.budget, "--budget")
    pytest_args = [*pytest_args_of(failure.run), *arguments.pytest_args]
    plan = ["why", run.id, failure.run.name]
    trials = Trials(project, pytest_args, plan, warn, arguments.fresh and not arguments.dry_run, budget)
    inquest = Inquest(trials, arm, failure, _log_of(project, run, failure.run.name))
    say("\n".join(_plan(inquest, failure)))
    if arguments.dry_run:
        return 0
    try:
        finding = trials.run(inquest.find)
    except OutOfTime as late:
        say(f"not found: {late}; the same command goes on from there")
        return NOT_FOUND
    with suppress(OutOfTime):  # the report then says what it lacks
        inquest.complete(finding)
    say(conclude(trials, arm, failure, inquest, finding, arguments.note, arguments.command_line))
    return 0 if finding.cause else NOT_FOUND


def register(commands: Commands) -> None:
    parser = command(
        commands,
        "why",
        why,
        epilog="Arguments after -- go to pytest. After an interruption, the same command resumes.",
    )
    parser.add_argument(
        "run_name",
        metavar="RUN",
        nargs="?",
        help="a run's id or its result JSON (default: the last run of the gate)",
    )
    parser.add_argument(
        "--preset", metavar="NAME", help="the preset to follow (default: the first that failed)"
    )
    parser.add_argument("--note", default="", help="a remark for the log")
    add_set(parser, "give again a setting of the run that held a secret")
    add_boot_options(parser)
