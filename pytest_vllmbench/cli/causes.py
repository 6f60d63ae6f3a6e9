"""How `vllmbench why` ends: its cures and its cause, its report, and the folder for upstream."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..experiments import log as logbook
from ..experiments.ab import EXIT_CODES
from ..experiments.failure import Failure
from ..experiments.outcome import Outcome
from ..experiments.project import Arm, Project
from ..experiments.trials import Trials
from ..experiments.why import Cure, Finding, Inquest
from ..files import write_atomically
from ..presets.patches import read_patches
from ..records.profile import Profile
from ..records.verdicts import Verdict
from ..redact import pastable, scrub
from ..reports import html, profiles, upstream
from ..reports.timing import time_went
from ..reports.words import count
from .profiling import tables_text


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
        if len(values) < 2 or not failure.ruling.comparison:
            return "its speed is not known"
        return f"{metric} goes from {values[0]:.4g} to {values[1]:.4g}; the baseline has {failure.ruling.comparison.baseline:.4g}"
    before, after = inquest.decode_tps_as_it_failed(), cure.boot.inquiry.decode_tps
    if not (before and after):
        return "its cost in speed is not known"
    return f"decode_tps {after / before - 1:+.0%}, roughly, from one boot of each with one stream"


def _cure_lines(finding: Finding, failure: Failure, inquest: Inquest) -> Iterator[str]:
    for cure in finding.cures:
        yield f"cure: {pastable(cure.boot.settings)} ({_cost(cure, failure, inquest)})"
    if finding.was_in_the_baseline:
        yield "the baseline's setup shows the fault too, so what has changed is none of your settings"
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
    sent = count(reproducer.requests, "request")
    if reproducer.shrunk_from > reproducer.requests:
        sent += f" of the test's {reproducer.shrunk_from}"
    line = f"repro.py sends {sent}, and exits with 1 on the fault"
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
    preset = arm.plus(*(bad.settings if bad else ()), *inquest.pinned).preset(project)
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
    for number, patch in enumerate(read_patches(preset, project.root), 1):
        write_atomically(report_folder / f"{number}-{Path(patch.name).name}", scrub(patch.text))


def conclude(
    trials: Trials, arm: Arm, failure: Failure, inquest: Inquest, finding: Finding, note: str, command: str
) -> str:
    """Writes the evidence and the log, and gives what to print. Its last line has the cause."""
    project = trials.project
    before, after = _profiles(inquest)
    went = time_went(failure.run, failure.ruling) if failure.is_slowdown else ""
    place = profiles.place(before, after) if before and after else ""
    cause = f"cause: {finding.cause}" if finding.cause else f"not found: {finding.why_not}"
    if not finding.cause and inquest.pinned:
        cause += f"; the test itself sets these, so they were not tried: {', '.join(inquest.pinned)}"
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
        "Why",
        failure.run.verdict,
        cause,
        [str(failure.ruling), *cures, script],
        tables,
        charts,
        [failure.run],
        command,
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
