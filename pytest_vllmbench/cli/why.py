"""`vllmbench why`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

from ..experiments import log as logbook
from ..experiments.ab import EXIT_CODES
from ..experiments.failure import Failure
from ..experiments.outcome import Outcome
from ..experiments.project import Arm, Project
from ..experiments.rerun import named_run, pytest_args_of, same_arm
from ..experiments.trials import OutOfTime, Trials
from ..experiments.why import Cure, Finding, Inquest, usual_boots
from ..files import write_atomically
from ..records.profile import Profile
from ..records.results import RunResult
from ..records.schedule import parse_duration, spoken
from ..records.store import preset_folder
from ..records.verdicts import Verdict
from ..redact import pastable
from ..reports import html, profiles, sentences, upstream
from ..reports.tables import short
from ..reports.timing import time_went
from .common import Arguments, Commands, add_boot_options, add_set, command, find_project, say, warn
from .profiling import tables_text

NOT_FOUND = EXIT_CODES[Verdict.INCONCLUSIVE]
MOST_CHANGES = 12


def _without_a_boot(failure: Failure) -> Iterator[str]:
    run = failure.run
    yield f"failed: {failure.ruling}"
    if others := {ruling.test for ruling in run.decision.failures} - {failure.case.key, ""}:
        yield f"  {len(others)} more test(s) failed; only the worst is followed"
    if failure.is_slowdown:
        yield f"time: {time_went(run, failure.ruling) or 'the server and the baseline do not both say where it went'}"
    changes = sentences.changes(run)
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


def _cost(cure: Cure, failure: Failure, inquest: Inquest) -> str:
    """Gives a cure's speed against that of the failed setup."""
    if failure.is_slowdown:
        key, metric = failure.ruling.key, failure.ruling.metric
        sides = (failure.run, cure.boot.result)
        values = [
            s.value
            for side in sides
            for m in side.measurements()
            if m.key == key and (s := m.summary(metric))
        ]
        return (
            f"{metric} goes from {values[0]:.4g} to {values[1]:.4g}"
            if len(values) == 2
            else "its speed is not known"
        )
    before, after = inquest.decode_tps_as_it_failed(), cure.boot.inquiry.decode_tps
    if not (before and after):
        return "its cost in speed is not known"
    return f"decode_tps {after / before - 1:+.0%}, roughly, from one boot of each with one stream"


def _cure_lines(finding: Finding, failure: Failure, inquest: Inquest) -> Iterator[str]:
    for cure in finding.cures:
        yield f"cure: {pastable(cure.boot.settings)} ({_cost(cure, failure, inquest)})"
    if finding.comes_and_goes:
        yield "the fault does not show on every boot"


def _profiles(inquest: Inquest) -> tuple[Profile | None, Profile | None]:
    """Picks a healthy and a slow boot whose settings are as alike as can be."""
    profiled = [boot for boot in inquest.tried if boot.inquiry.profile]
    healthy = [boot for boot in profiled if boot.is_bad is False]
    slow = [boot for boot in profiled if boot.is_bad]
    pairs = [(a, b) for a in reversed(healthy) for b in slow]
    if not pairs:
        return None, slow[0].inquiry.profile if slow else None
    a, b = min(pairs, key=lambda pair: len(set(pair[0].settings) ^ set(pair[1].settings)))
    return a.inquiry.profile, b.inquiry.profile


def _reproducer_line(inquest: Inquest, finding: Finding) -> tuple[bool, str]:
    """Tells whether the script can be offered, and says what it did."""
    bad, reproducer = inquest.smallest_bad(), inquest.reproducer
    if not (bad and reproducer and bad.inquiry.status == 1):
        return False, "there is no repro.py, since no script of plain requests has shown this fault"
    cured = {cure.boot.inquiry.status for cure in finding.cures if not cure.boot.inquiry.reproducer}
    if 1 in cured:
        return False, "there is no repro.py, since the one that was made also fails a healthy server"
    line = f"repro.py sends {reproducer.requests} of the {reproducer.shrunk_from} request(s), and exits with 1 on the fault"
    line += "; it exits with 0 on the cured server" if 0 in cured else "; it has not run on a healthy server"
    return True, line + ("; it may hold your own prompts" if reproducer.has_own_prompts else "")


def _write_for_upstream(
    project: Project,
    arm: Arm,
    failure: Failure,
    inquest: Inquest,
    report_folder: Path,
    findings: list[str],
    offer: bool,
) -> None:
    bad = inquest.smallest_bad()
    preset = arm.plus(*(bad.settings if bad else ())).preset(project)
    boot = bad.result if bad else failure.run
    before, after = _profiles(inquest)
    report = upstream.Report(
        preset,
        boot,
        failure.is_slowdown,
        failure.ruling.reason,
        findings,
        inquest.reproducer if offer else None,
        bad.inquiry.output if bad else "",
        next(
            (
                boot.inquiry.log_end
                for boot in reversed(inquest.tried)
                if boot.is_bad and boot.inquiry.log_end
            ),
            "",
        ),
        profiles.tables(before, after) if before and after else {},
    )
    write_atomically(report_folder / "issue.md", upstream.issue(report))
    write_atomically(report_folder / "serve.sh", upstream.serve_script(preset, boot) + "\n")
    write_atomically(report_folder / "versions.txt", upstream.versions(boot) + "\n")
    if report.reproducer:
        write_atomically(report_folder / "repro.py", report.reproducer.source)
    for name in preset.launch.patches:
        with suppress(OSError):
            shutil.copy(project.root / os.path.expanduser(name), report_folder)


def _conclude(
    trials: Trials, arm: Arm, failure: Failure, inquest: Inquest, finding: Finding, note: str
) -> str:
    """Writes the evidence and the log, and gives what to print. Its last line has the cause."""
    project = trials.project
    before, after = _profiles(inquest)
    went = time_went(failure.run, failure.ruling) if failure.is_slowdown else ""
    place = profiles.place(before, after) if before and after else ""
    cause = f"cause: {finding.cause}" if finding.cause else f"not found: {finding.why_not}"
    if not finding.cause and inquest.differences.fixed:
        cause += f"; these differ too, and could not be tried: {', '.join(inquest.differences.fixed)}"
    cause += "".join(f"; {part}" for part in (went, place) if part)
    cures = list(_cure_lines(finding, failure, inquest))
    problems = list(dict.fromkeys(problem for boot in inquest.tried for problem in boot.inquiry.problems))
    if failure.is_slowdown and inquest.not_profiled:
        problems.append(f"there is no profile: {inquest.not_profiled}")
    offer, script = _reproducer_line(inquest, finding)
    cured = arm.plus(*finding.cures[0].boot.settings) if finding.cures else arm
    verdict = (
        failure.run.verdict if finding.cause and failure.run.verdict in EXIT_CODES else Verdict.INCONCLUSIVE
    )
    outcome = Outcome(verdict, cause, {"boots": trials.boots}, failure.run.identity.get("version"))
    logbook.write_entry(
        trials, "why", cured.preset(project), arm.preset(project), failure.ruling.metric, outcome, note
    )
    trials.finish()
    folder = trials.evidence / "upstream"
    _write_for_upstream(project, arm, failure, inquest, folder, [cause, *cures], offer)
    tables = profiles.tables(before, after) if after else {}
    charts = profiles.charts(before, after) if after else []
    page = html.ExperimentPage(
        "Why", failure.run.verdict, cause, [str(failure.ruling), *cures, script], tables, charts, []
    )
    write_atomically(trials.evidence / html.EXPERIMENT_FILE, html.render_experiment(page))
    lines = [
        *([tables_text(before, after)] if after else []),
        *problems,
        f"report, from {trials.boots} boot(s): {os.path.relpath(trials.evidence / html.EXPERIMENT_FILE)}",
        f"for upstream, and posted nowhere: {os.path.relpath(folder / 'issue.md')}",
        script,
        *cures,
        cause,
    ]
    return "\n".join(lines)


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
    say(_conclude(trials, arm, failure, inquest, finding, arguments.note))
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
