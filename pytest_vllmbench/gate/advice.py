"""One sentence on what to do after a decision. If it has a command, that comes last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..records import catalog
from ..records.identity import is_observed
from ..records.results import Decision, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from .attempts import COMES_WITH_USE, ONE_BOOT_ONLY
from .comparison import IMPLAUSIBLE_GAIN

_AFTER = {
    Cause.UNSTABLE: "Fix that error, or undo the change.",
    Cause.QUALITY: "Undo the change or fix it: wrong answers cannot be accepted.",
    Cause.REGRESSION: "Undo the change, or accept the loss {accept}.",
    Cause.CHANGED: "The report has the whole answers. If they are right, accept them {accept}.",
    Cause.THRESHOLD: "Fix the setup, or change the threshold.",
    Cause.INVALID: "Remove the cause that is named, and run again.",
    Cause.BASELINE: "If that is meant, record a baseline with `{record}`.",
}
_MORE_TIME = "To check the rest, give the run more time."
_FINE = {
    Verdict.PASS: "Nothing to do.",
    Verdict.INTERRUPTED: "Run again: the finished tests are kept, and nothing was recorded.",
    Verdict.SKIPPED: "Read the reasons for the skips.",
    Verdict.MEASURED: "Nothing was compared or recorded.",
    Verdict.RECORDED: "Commit the baseline.",
    Verdict.UNCOMPARED: "Record a baseline with `{record}`.",
}


@dataclass(frozen=True)
class Recording:
    """The commands that would record the baseline of a run, with that run's own settings."""

    record: str
    prune: str
    borrowed: bool = False  # the baseline is another preset's, so recording it accepts nothing
    ab: Callable[[Sequence[str], str], str] | None = None  # by its control's further settings, and its metric
    accept: str | None = None  # takes in just what changed
    has_settings: bool = False  # the run changed its preset on the command line
    # The same commands without those settings that the baseline, from which these keys differ, does not have.
    lasting: "Callable[[Sequence[str]], Recording] | None" = None
    again: str = ""  # repeats the run


@dataclass(frozen=True)
class Circumstances:
    """What else is known about the test that the advice is for."""

    has_baseline: bool
    same_setup: bool = False
    restoring: Sequence[str] | None = None  # the settings that bring the baseline's setup back
    busy_host: bool = False
    can_accept: bool = False  # nothing else in the run stands in the way
    of_acceptance: bool = False  # fewer tokens in a step made the loss, and no slower machine


def _more_evidence(ruling: Ruling, commands: Recording, known: Circumstances) -> str:
    """Says what would settle a doubt. A quieter machine does nothing for a text or a score."""
    again = f" with `{commands.again}`" if commands.again else ""
    if ruling.comparison is None or ruling.comparison.note == ONE_BOOT_ONLY:
        return f"run it again{again}"
    if known.of_acceptance or ruling.comparison.decided_by == "luck":
        return "give it more prompts, as `acceptance(concurrency=8)` does"
    if not catalog.is_timing(ruling.metric):
        return "give it more items"
    if known.restoring and commands.ab:
        return f"test the old setup against the new with `{commands.ab(known.restoring, ruling.metric)}`"
    return f"quiet the machine, and run it again{again}"


def _after_a_doubt(ruling: Ruling, accept: str, commands: Recording, known: Circumstances) -> str:
    settle = f"To settle it, {_more_evidence(ruling, commands, known)}."
    if not ruling.is_uncleared:
        return settle
    if ruling.cause is Cause.QUALITY:
        return f"In a CI job, a doubt this large fails the run. {settle}"
    return f"In a CI job, a doubt this large fails the run until you accept it {accept}. {settle}"


def _after(ruling: Ruling, commands: Recording, known: Circumstances) -> str:
    if ruling.check is Check.FEATURE and ruling.cause is Cause.QUALITY:
        return f"Fix the feature, or add '{ruling.metric}' to gate.waive if no client uses it."
    if ruling.cause is Cause.QUALITY and not known.has_baseline:  # so we know of no change to undo
        return "No baseline shows what changed. Do not serve with this setup."
    if ruling.check is Check.BUDGET:
        return _MORE_TIME
    if ruling.comparison and ruling.comparison.note == IMPLAUSIBLE_GAIN and not commands.borrowed:
        return (
            f"{ruling.metric} is over twice as good: check that the server does all the work, "
            f"and if it does, record it with `{commands.record}`."
        )
    may_be_the_machine = catalog.is_timing(ruling.metric) and not known.of_acceptance
    if known.busy_host and may_be_the_machine and ruling.check in (Check.METRIC, Check.THRESHOLD):
        return "The host was busy: run again when it is quiet."
    if ruling.status is Status.UNCHECKED and ruling.check is Check.ENTRY:
        return f"Bring back what was not checked, or drop it from the baseline with `{commands.prune}`."
    record = commands.prune if ruling.check is Check.ENTRY else commands.record
    accept = "in the preset that gate.reference names" if commands.borrowed else f"with `{record}`"
    if commands.accept and known.can_accept:
        accept = f"with `{commands.accept}`"
    if ruling.is_erratic and ruling.status is Status.BROKEN:
        return (
            "Some rounds are far slower than the rest: undo the change, or look for what stalls the server."
        )
    if ruling.status is Status.UNSURE:
        return _after_a_doubt(ruling, accept, commands, known)
    if ruling.check is Check.GUARD and ruling.came_right:
        return f"It has right answers now: take them into the baseline {accept}."
    if ruling.check is Check.GUARD:
        return f"Mend the server or the test, or add {ruling.metric} to gate.waive."
    if ruling.comparison and ruling.comparison.note == COMES_WITH_USE:
        return "The server gets slower with use: look for a leak or a cache that fills up."
    is_slowdown = ruling.cause is Cause.REGRESSION and ruling.check is Check.METRIC
    if is_slowdown and may_be_the_machine and known.same_setup:
        return f"Run it again, look for heat or other load, or accept the loss {accept}."
    return _AFTER.get(ruling.cause, "Fix what failed.").format(accept=accept, record=commands.record)


def advise(
    decision: Decision,
    commands: Recording,
    circumstances: Callable[[Ruling], Circumstances],
    changes: Sequence[str] = (),
) -> str:
    """`changes` are those of the setup since the baseline."""
    if decision.verdict is Verdict.PASS and any(r.check is Check.CAPACITY for r in decision.rulings):
        return f"Find out what is behind the warning, or record it as usual with `{commands.record}`."
    if decision.verdict is Verdict.PASS and not commands.borrowed:
        keep = f"make it the baseline's with `{commands.accept or commands.record}`."
        if decision.gains:
            return f"To guard the gain, {keep}"
        for mended in (ruling for ruling in decision.rulings if ruling.came_right):
            return f"{mended.came_right} item(s) came right in {mended.key}. To guard that, {keep}"
        if commands.accept and not commands.has_settings and not all(map(is_observed, changes)):
            return f"To keep the new setup, {keep}"
    left_out = [ruling for ruling in decision.that_are(Status.UNCHECKED) if ruling.check is Check.BUDGET]
    if decision.verdict is Verdict.UNCOMPARED and left_out and circumstances(left_out[0]).has_baseline:
        return _MORE_TIME
    if decision.verdict in _FINE:
        return _FINE[decision.verdict].format(record=commands.record)
    worst = [*decision.failures, *decision.that_are(Status.UNCHECKED), *decision.doubts][0]
    if worst.is_erratic:  # a steady loss beside it says more
        worst = next((r for r in decision.failures if r.is_slowdown and not r.is_erratic), worst)
    known = circumstances(worst)
    if known.has_baseline and worst.status is Status.UNCHECKED and commands.lasting:
        # A setting that was only tried may be why it was not checked, and must not get into the baseline.
        lasting = commands.lasting([change.partition(":")[0] for change in changes])
        if lasting.record != commands.record:
            return f"First try it without this run's own settings. {_after(worst, lasting, known)}"
    return _after(worst, commands, known)
