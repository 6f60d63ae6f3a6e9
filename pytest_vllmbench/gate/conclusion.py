"""Deciding on a stored result, and writing the decision into a copy of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from ..presets.expectations import parse_expectations
from ..presets.schema import Preset
from ..records import catalog
from ..records.findings import Code
from ..records.identity import Identity, identity_changes, is_another_setup
from ..records.results import OWN, Case, Decision, Measurement, PresetResult, Ruling
from ..records.verdicts import Check, Status, Verdict
from .accepting import obstacles
from .advice import Circumstances, Recording, advise
from .baseline import Entry
from .comparison import Pairing
from .decision import Counts, Policy, decide
from .evidence import Evidence, Scope
from .metrics import is_gated
from .obligations import Obligation, obligations
from .obligations.of_preset import ThresholdHolds
from .obligations.of_reference import Compared, KeepsFeatures
from .reference import Reference
from .restoring import restoring

Applies = Callable[[Obligation], bool]


def always(obligation: Obligation) -> bool:
    return True


def while_recording(obligation: Obligation) -> bool:
    """A recording needs no baseline."""
    return obligation.check is not Check.BASELINE


def while_measuring(obligation: Obligation) -> bool:
    """An experiment's boot needs no baseline either, and its speed is held against the other arm's."""
    if isinstance(obligation, ThresholdHolds):
        return catalog.about_answers(obligation.wanted.metric)
    return while_recording(obligation)


def decision_on(
    result: PresetResult,
    preset: Preset,
    reference: Reference | None,
    policy: Policy,
    applies: Applies = always,
    whole: bool = True,
    counts: Counts | None = None,
) -> Decision:
    due = obligations(preset, reference, Scope.of(result, preset))
    return decide(list(filter(applies, due)), Evidence.of(result, whole), policy, counts)


def against_entries(result: PresetResult, preset: Preset, reference: Reference) -> Decision:
    """Decides, as under CI, only whether what a boot measured is as good as the reference."""

    def compares(obligation: Obligation) -> bool:
        return isinstance(obligation, (Compared, KeepsFeatures))

    return decision_on(result, preset, reference, Policy(unchecked_fails=True), compares)


def _annotated(
    measurement: Measurement, rulings: Sequence[Ruling], preset: Preset, reference: Reference | None
) -> Measurement:
    """With what the rulings found, and with the metrics that are not gated compared too."""
    entry = reference.entry_for(measurement) if reference and not measurement.void else None
    comparisons = {}
    if reference and entry:
        pairing = Pairing(entry, Entry.of(measurement), reference, preset.gate)
        judged = {ruling.metric for ruling in rulings if ruling.comparison}
        for metric in (name for name in measurement.metrics if name in entry.metrics and name not in judged):
            comparisons[metric] = replace(pairing.compare(metric), verdict=Verdict.REPORTED)
    reasons = [r.reason.removeprefix("not compared: ") for r in rulings if r.check is Check.BASELINE]
    return replace(
        measurement,
        comparisons=comparisons | {r.metric: r.comparison for r in rulings if r.comparison},
        output_changes=[change for ruling in rulings for change in ruling.changes],
        compared_cases=max(
            (r.compared for r in rulings if r.check not in (Check.METRIC, Check.CACHE)), default=0
        ),
        uncompared=next(iter(reasons), "void" if measurement.void else ""),
        directions={name: way for name, way in preset.gate.directions.items() if measurement.summary(name)},
    )


def _notes(result: PresetResult, preset: Preset, scope: Scope, decision: Decision) -> Iterator[str]:
    """What the user might take for checked, and was no obligation."""
    ruled = {ruling.metric for ruling in decision.rulings if ruling.check is Check.THRESHOLD}
    unmeasured = [wanted.name for wanted in parse_expectations(preset.expect) if wanted.metric not in ruled]
    if scope.narrowed and unmeasured:
        yield f"no selected test checks the threshold on {' or '.join(unmeasured)}"
    measured = {metric for found in result.measurements() for metric in found.metrics}
    for name in [*(preset.gate.metrics or ()), *preset.gate.tolerances] if measured else ():
        if name in catalog.METRICS and name not in measured and not scope.narrowed:
            yield f"gate: no test measures {name} on this server"
    for case in result.cases:
        for own in (found for found in case.measurements if found.kind == OWN and not found.grades):
            for name in (
                name for name in own.metrics if not is_gated(name, OWN, scope.presets[case.key].gate)
            ):
                yield f"{name} is only reported, since gate.metrics leaves it out"


def _thin_entries(result: PresetResult, reference: Reference) -> Iterator[str]:
    entries, usual = reference.baseline.entries, reference.baseline.boots
    for key in (found.key for found in result.measurements() if found.key in entries):
        if entries[key].boots < usual:
            yield f"the entry of {key} has only {entries[key].boots} boot(s)"


def _usual(result: PresetResult, reference: Reference) -> Iterator[str]:
    """Gives the skipped tests and the notes that the baseline had too."""
    baseline = reference.baseline
    for case in result.cases:
        was_checked = case.key in reference.by_test or case.key in baseline.passed
        # An older baseline kept no reasons, but has a cost for each test that it began.
        older_reason = case.skip_reason if case.key in baseline.costs else ""
        recorded_reason = baseline.skipped.get(case.key, older_reason)
        if case.skip_reason and case.skip_reason == recorded_reason and not was_checked:
            yield case.key
    for found in result.measurements():
        if entry := reference.entry_for(found):
            gists = (finding.gist for finding in found.findings if finding.code is not Code.BUSY_HOST)
            yield from (f"{found.key}: {gist}" for gist in gists if gist in entry.notes)


def _changes_asked_for(recorded: Identity, settings: Identity) -> list[str]:
    """Compares what a failed boot was asked for with a recorded setup, which also has what a launcher added."""
    own_flags = () if {"command", "image"} & recorded.keys() else ("server.",)
    stated = {key: value for key, value in recorded.items() if key in settings or key.startswith(own_flags)}
    return identity_changes(stated, settings)


def _changes_of(case: Case, result: PresetResult, reference: Reference) -> list[str]:
    """Says how a test's server differs from its entries', or for a failure with none, from the nearest setup."""
    has_entries = case.key in reference.by_test
    if case.measurements and has_entries:
        return reference.setup_changes(case.key, result.identity_of(case))
    boots = [boot for boot in result.servers if boot.variant == case.variant]
    if case.outcome != "failed" or not boots:
        return []
    own = [reference.setup_of(entry) for entry in reference.by_test.get(case.key, {}).values()]
    setups = own or reference.baseline.stacks.values()
    if boots[-1].identity or not boots[-1].settings:
        seen = result.identity_of(case)
        options = [identity_changes(setup, seen) for setup in setups if seen]
    else:
        options = [_changes_asked_for(setup, boots[-1].settings) for setup in setups]
    return min(options, key=len, default=[])


def _is_of_acceptance(ruling: Ruling, decision: Decision) -> bool:
    """Tells whether the steps of a test held, while its tokens per step fell or are the less certain part."""
    if catalog.about_drafts(ruling.metric):
        return True
    own = {other.metric: other.comparison for other in decision.rulings if other.key == ruling.key}
    steps, drafts = own.get("step_ms"), own.get("tokens_per_step")
    if not (catalog.follows_the_text(ruling.metric) and drafts and steps and steps.verdict is Verdict.PASS):
        return False
    is_noisier = drafts.high - drafts.low > steps.high - steps.low
    return drafts.verdict is not Verdict.PASS or (ruling.status is Status.UNSURE and is_noisier)


def _circumstances(
    result: PresetResult, decision: Decision, preset: Preset, reference: Reference | None, ruling: Ruling
) -> Circumstances:
    case = next((case for case in result.cases if case.key == ruling.test), None)
    findings = (finding for found in (case.measurements if case else ()) for finding in found.findings)
    busy = any(finding.code is Code.BUSY_HOST for finding in findings)
    if not (case and reference and (entry := reference.baseline.entries.get(ruling.key))):
        return Circumstances(reference is not None, busy_host=busy)
    recorded, now = reference.setup_of(entry), result.identity_of(case)
    return Circumstances(
        True,
        not is_another_setup(recorded, now),
        restoring(recorded, now, preset),
        busy,
        not obstacles(decision) and not result.interrupted,
        _is_of_acceptance(ruling, decision),
    )


def concluded(
    result: PresetResult, decision: Decision, preset: Preset, reference: Reference | None, commands: Recording
) -> PresetResult:
    scope, by_key = Scope.of(result, preset), defaultdict[str, list[Ruling]](list)
    for ruling in decision.rulings:
        by_key[ruling.key].append(ruling)

    def annotated(case: Case) -> Case:
        own = scope.presets.get(case.key, preset)
        found = [_annotated(one, by_key[one.key], own, reference) for one in case.measurements]
        changes = _changes_of(case, result, reference) if reference else []
        return replace(case, measurements=found, changes=changes)

    notes, cases = (
        [*result.notes, *_notes(result, preset, scope, decision)],
        list(map(annotated, result.cases)),
    )
    if reference:
        notes += _thin_entries(result, reference)
    measured = [case for case in cases if case.measurements] if reference else []
    gaps = [
        gap for case in measured if reference for gap in reference.unseen(case.key, result.identity_of(case))
    ]
    changes = list(dict.fromkeys(change for case in cases for change in case.changes))
    return replace(
        result,
        verdict=decision.verdict,
        advice=advise(
            decision, commands, partial(_circumstances, result, decision, preset, reference), changes
        ),
        rulings=decision.rulings,
        cases=cases,
        changes=changes,
        unseen=list(dict.fromkeys(gaps)),
        usual=list(_usual(result, reference)) if reference else [],
        notes=list(dict.fromkeys(notes)),
        baseline_boots=reference.baseline.boots if reference else 0,
        unmatched=sum(ruling.check is Check.ENTRY for ruling in decision.that_are(Status.UNCHECKED)),
    )
