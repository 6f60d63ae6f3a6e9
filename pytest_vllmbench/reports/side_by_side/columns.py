"""A baseline, or one preset of a run, in the one shape that the table reads."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import mode

from msgspec.structs import replace

from ...gate.baseline import Baseline, Entry
from ...records.findings import Code, Level
from ...records.identity import Identity
from ...records.results import Machine, Measurement, PresetResult, RunResult
from ...records.verdicts import Cause, Check, Status, Verdict
from ...redact import scrub_data
from ..tables import short

DISCARDED = "discarded"
# The notes of a measurement that change how its numbers should be read.
_CAVEATS = {
    Code.BUSY_HOST: "Other work kept the host busy.",
    Code.QUEUED: "Some requests waited for others, so fewer ran at once than the test asks for.",
    Code.PREEMPTION: "The KV cache was too small for this load.",
    Code.CACHE_MISS: "Nothing came from the prefix cache.",
    Code.BURST: "Tokens came in bursts, so decode speed was not measured.",
    Code.MODEL_JUDGED: "A model graded some of the answers.",
}


@dataclass(frozen=True)
class Measured:
    """One measurement, over the boots that made it."""

    entry: Entry
    identity: Identity
    discarded: str = ""  # why none of its numbers may be shown
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Column:
    """What one preset measured on one machine."""

    name: str
    run: str  # an id; empty for a baseline
    boots: int
    machine: Machine
    identity: Identity
    measured: dict[str, Measured]
    discarded: str = ""  # why none of its speeds may be shown
    notes: list[str] = field(default_factory=list)


def of_baseline(baseline: Baseline) -> Column:
    stacks = scrub_data(baseline.stacks)
    measured = {}
    for key, entry in baseline.entries.items():
        as_measured = replace(entry, offsets={})  # those move the gate's bar, and nobody measured that
        measured[key] = Measured(as_measured, stacks.get(entry.stack, {}))
    usual = mode([entry.stack for entry in baseline.entries.values()] or [""])
    return Column(
        name=baseline.preset,
        run="",
        boots=baseline.boots,
        machine=baseline.machine,
        identity=stacks.get(usual, {}),
        measured=measured,
    )


def _in_words(codes: Iterable[Code]) -> str:
    return ", ".join(dict.fromkeys(code.value.replace("_", " ") for code in codes))


def _of_measurement(measurement: Measurement, identity: Identity, wrong_answers: str) -> Measured:
    entry = Entry(measurement.kind, 0, "", measurement.workload)
    entry.add_boot(measurement)
    if measurement.void:
        flaws = _in_words(found.code for found in measurement.findings if found.level is not Level.MARK)
        return Measured(entry, identity, f"Discarded, because the measurement was not valid: {flaws}.")
    if wrong_answers and not measurement.quality:
        return Measured(entry, identity, wrong_answers)
    notes = []
    for finding in measurement.findings:
        if finding.code in _CAVEATS:
            notes.append(_CAVEATS[finding.code])
        elif finding.code.level is not Level.MARK:
            notes.append(f"The preset keeps this number despite a flaw: {_in_words([finding.code])}.")
    return Measured(entry, identity, notes=notes)


def _wrong_answers(result: PresetResult) -> str:
    """Says why no speed of the run counts, or nothing."""
    if not result.decision.wrong_answers:
        return ""
    tests = []
    for ruling in result.decision.that_are(Status.BROKEN):
        if ruling.cause is Cause.QUALITY:
            tests.append(short(ruling.test) or "the run")
    where = ", ".join(list(dict.fromkeys(tests))[:3])
    return f"Discarded, because the server's answers were wrong (in {where})."


def has_settings(run: RunResult, result: PresetResult) -> bool:
    """Tells whether the command line changed the preset for this run."""
    if result.invocation:
        return bool(result.invocation.settings)
    return "--vllmbench-set" in run.command


def _notes_on_run(run: RunResult, result: PresetResult) -> list[str]:
    notes = []
    if has_settings(run, result):
        notes.append("This run changed the preset on the command line.")
    if result.interrupted or run.interrupted:
        notes.append("This run did not finish.")
    elif result.selection or result.sharded:
        notes.append("This run had only some of the tests.")
    if result.verdict.fails and result.verdict not in (Verdict.INTERRUPTED, Verdict.UNDECIDED):
        notes.append(f"This run did not pass: its verdict is {result.verdict}.")
    if result.kept:
        notes.append("The server was kept from earlier runs, and was not fresh.")
    if run.mode == "import":
        notes.append("Another tool measured this, by its own formulas.")
    return notes


def of_run(run: RunResult, result: PresetResult) -> Column:
    wrong_answers = _wrong_answers(result)
    failed_itself = set()
    for ruling in result.decision.that_are(Status.BROKEN):
        if ruling.cause is Cause.QUALITY or (ruling.check is Check.TEST and ruling.cause is Cause.OTHER):
            failed_itself.add(ruling.test)
    measured = {}
    for case in result.cases:
        identity = scrub_data(result.identity_of(case))
        for measurement in case.measurements:
            one = _of_measurement(measurement, identity, wrong_answers)
            if case.key in failed_itself:
                one.notes.append("This test failed.")
            measured[measurement.key] = one
    return Column(
        name=result.name,
        run=run.id,
        boots=1,  # a test that ran again on another boot keeps only that boot's numbers
        machine=result.machine,
        identity=scrub_data(result.identity),
        measured=measured,
        discarded=wrong_answers,
        notes=_notes_on_run(run, result),
    )
