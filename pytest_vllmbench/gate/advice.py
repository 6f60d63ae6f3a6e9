"""One sentence on what to do after a decision."""

from dataclasses import dataclass

from ..records.results import Decision, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict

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
_UNSURE = "No loss was shown, and not all were ruled out: quiet the machine, or run an A/B."


@dataclass(frozen=True)
class Recording:
    """The commands that would record the baseline of a run, with that run's own settings."""

    record: str
    prune: str
    borrowed: bool = False  # the baseline is another preset's, so recording it accepts nothing


def _after(ruling: Ruling, commands: Recording, has_baseline: bool) -> str:
    if ruling.cause is Cause.QUALITY and not has_baseline:  # so we know of no change to undo
        return f"Answers are wrong in {ruling.key}, so no speed here counts: fix the cause named above."
    if ruling.status is Status.UNSURE:
        return _UNSURE
    if ruling.status is Status.UNCHECKED and ruling.check is Check.ENTRY:
        return f"{ruling.key} was not checked: bring it back, or drop its entry with `{commands.prune}`."
    record = commands.prune if ruling.check is Check.ENTRY else commands.record
    accept = "in the preset that gate.reference names" if commands.borrowed else f"with `{record}`"
    text = _AFTER.get(
        ruling.cause, "See the failure of {test} above." if ruling.key else "Fix the cause above."
    )
    return text.format(test=ruling.key or "the run", accept=accept, record=commands.record)


def advise(decision: Decision, commands: Recording, has_baseline: bool) -> str:
    if decision.verdict in _FINE:
        return _FINE[decision.verdict].format(record=commands.record)
    doubts = [*decision.failures, *decision.that_are(Status.UNCHECKED), *decision.that_are(Status.UNSURE)]
    return _after(doubts[0], commands, has_baseline)
