"""One sentence on what to do after a decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..records import catalog
from ..records.identity import is_observed
from ..records.results import Decision, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from .attempts import COMES_WITH_USE, ONE_BOOT_ONLY
from .comparison import IMPLAUSIBLE_GAIN

_AFTER = {
    Cause.UNSTABLE: "Fix the cause quoted for {test}, or look for it in the server's log.",
    Cause.QUALITY: "Answers are wrong in {test}, so no speed here counts: undo the change or fix it.",
    Cause.REGRESSION: "Undo the change, or accept the loss in {test} {accept}.",
    Cause.CHANGED: "Read the diff of {test}, and if the new text is right, accept it {accept}.",
    Cause.THRESHOLD: "{test} missed a threshold: fix the setup, or change the threshold.",
    Cause.INVALID: "Remove the cause named for {test}, and run again.",
    Cause.BASELINE: "{test} could not be compared: see why above, or record a baseline with `{record}`.",
}
_FINE = {
    Verdict.PASS: "Nothing to do.",
    Verdict.INTERRUPTED: "Run again: the finished tests are kept, and nothing was recorded.",
    Verdict.SKIPPED: "No test ran, so nothing is known about this server.",
    Verdict.MEASURED: "Nothing was compared or recorded.",
    Verdict.RECORDED: "Commit the baseline.",
    Verdict.UNCOMPARED: "Nothing was compared with a baseline; record one with `{record}`.",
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


@dataclass(frozen=True)
class Circumstances:
    """What else is known about the test that the advice is for."""

    has_baseline: bool
    same_setup: bool = False
    restoring: Sequence[str] | None = None  # the settings that bring the baseline's setup back
    busy_host: str = ""
    can_accept: bool = False  # nothing else in the run stands in the way
    of_acceptance: bool = False  # fewer tokens in a step made the loss, and no slower machine
    unseen: Sequence[str] = ()  # the parts of the setup that could not be compared


def _after_a_slowdown(ruling: Ruling, accept: str, commands: Recording, known: Circumstances) -> str:
    test = ruling.key
    if known.same_setup:
        found = "Nothing that could be compared" if known.unseen else "Nothing"
        return (
            f"{found} in the setup differs from the baseline's, so the machine may have moved: "
            f"look for heat, a power limit or other load, or accept the loss in {test} {accept}."
        )
    undo = _AFTER[Cause.REGRESSION].format(test=test, accept=accept)
    if known.restoring and commands.ab:
        return f"{undo} To rule out the machine, try it against the baseline's own setup: `{commands.ab(known.restoring, ruling.metric)}`."
    return undo


def _more_evidence(ruling: Ruling, known: Circumstances) -> str:
    """Says what would settle a doubt. A quieter machine does nothing for a text or a score."""
    if ruling.comparison is None:
        return "run it again"
    if known.of_acceptance or ruling.comparison.decided_by == "luck":
        return "give it more prompts, as `acceptance(concurrency=8)` does"
    return "quiet the machine, or run an A/B" if catalog.is_timing(ruling.metric) else "give it more items"


def _after_a_doubt(ruling: Ruling, accept: str, known: Circumstances) -> str:
    found = ruling.comparison
    remedy = _more_evidence(ruling, known)
    if found is None:
        return f"{ruling.key} is in doubt: {remedy}."
    where = f"{ruling.metric} in {ruling.key}"
    if found.note == ONE_BOOT_ONLY:
        return f"{where} was worse on one boot only: run it again, and suspect the setup if that recurs."
    if ruling.is_uncleared:
        fix = "undo the change" if ruling.cause is Cause.QUALITY else f"accept the loss {accept}"
        return (
            f"{where} moved by {found.change:+.0%}, and nothing cleared that loss, so it fails under CI: "
            f"{remedy}, or {fix}."
        )
    return f"{where} moved by {found.change:+.1%}, and noise leaves it in doubt: {remedy}."


def _after(ruling: Ruling, commands: Recording, known: Circumstances) -> str:
    if ruling.check is Check.FEATURE and ruling.cause is Cause.QUALITY:
        return f"The feature '{ruling.metric}' is broken: fix it, or add that name to gate.waive if no client uses it."
    if ruling.cause is Cause.QUALITY and not known.has_baseline:  # so we know of no change to undo
        return f"Answers are wrong in {ruling.key}, so no speed here counts: fix the cause named above."
    if ruling.check is Check.BUDGET:
        return "What the budget left out was not checked: give the run more time."
    if ruling.comparison and ruling.comparison.note == IMPLAUSIBLE_GAIN and not commands.borrowed:
        return (
            f"{ruling.metric} is over twice as good in {ruling.key}: check that the server does all the work, "
            f"and if it does, record it with `{commands.record}`."
        )
    may_be_the_machine = catalog.is_timing(ruling.metric) and not known.of_acceptance
    if known.busy_host and may_be_the_machine and ruling.check in (Check.METRIC, Check.THRESHOLD):
        return f"The host was busy during {ruling.key} ({known.busy_host}): run again when it is quiet."
    if ruling.status is Status.UNCHECKED and ruling.check is Check.ENTRY:
        return f"{ruling.key} was not checked: bring it back, or drop its entry with `{commands.prune}`."
    record = commands.prune if ruling.check is Check.ENTRY else commands.record
    accept = "in the preset that gate.reference names" if commands.borrowed else f"with `{record}`"
    if commands.accept and known.can_accept:
        accept = f"with `{commands.accept}`"
    if ruling.is_erratic and ruling.status is Status.BROKEN:
        return f"Some rounds of {ruling.key} are far slower than the rest: undo the change, or look for what stalls the server."
    if ruling.status is Status.UNSURE:
        return _after_a_doubt(ruling, accept, known)
    if ruling.check is Check.GUARD and ruling.came_right:
        return f"{ruling.key} guards nothing, and has right answers now: take them in {accept}."
    if ruling.check is Check.GUARD:
        return (
            f"{ruling.key} guards nothing: mend the server or the test, or add {ruling.metric} to gate.waive."
        )
    if ruling.comparison and ruling.comparison.note == COMES_WITH_USE:
        return f"The server gets slower with use, as {ruling.key} shows: look for a leak or a cache that fills up."
    if ruling.cause is Cause.REGRESSION and ruling.check is Check.METRIC and may_be_the_machine:
        return _after_a_slowdown(ruling, accept, commands, known)
    text = _AFTER.get(
        ruling.cause, "See the failure of {test} above." if ruling.key else "Fix the cause above."
    )
    return text.format(test=ruling.key or "the run", accept=accept, record=commands.record)


def advise(
    decision: Decision,
    commands: Recording,
    circumstances: Callable[[Ruling], Circumstances],
    changes: Sequence[str] = (),
) -> str:
    """`changes` are those of the setup since the baseline."""
    moves = [ruling.reason for ruling in decision.rulings if ruling.check is Check.CAPACITY]
    if decision.verdict is Verdict.PASS and moves:
        return (
            f"Nothing failed, but {' and '.join(moves)}: find out why, or record it with `{commands.record}`."
        )
    if decision.verdict is Verdict.PASS and not commands.borrowed:
        keep = f"accept it to keep it, with `{commands.accept or commands.record}`."
        if gains := decision.gains:
            best = gains[0]
            assert best.comparison
            return f"{best.metric} is {abs(best.comparison.change):.0%} better in {best.key}: {keep}"
        for mended in (ruling for ruling in decision.rulings if ruling.came_right):
            return f"{mended.came_right} item(s) came right in {mended.key}: {keep}"
        if commands.accept and not commands.has_settings and not all(map(is_observed, changes)):
            return f"The new setup holds: make it the baseline's with `{commands.accept}`."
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
            return f"{_after(worst, lasting, known)} First try it without this run's own settings."
    return _after(worst, commands, known)
