"""What is worth knowing of a run and fails nothing. What its baseline had too is set apart."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..gate.baseline import ENOUGH_BOOTS
from ..gate.obligations.base import NOT_GATED
from ..gate.price import ROUNDING, price_in_words
from ..records import catalog
from ..records.findings import Code, Finding, Level
from ..records.results import OWN, PresetResult
from ..records.verdicts import Check, Status
from .coverage import uncovered
from .overview import worse_numbers
from .tables import change_in_words, short
from .words import count, named, some

_ALLOWANCES = {
    "luck": "put down to luck in the new text",
    "history": "decided by the drift that earlier runs showed",
}
_SCALE = "For scale, 8-bit weights cost about 0.001."
_LIMITS = ("server.max-num-seqs:", "server.max-model-len:", "context_limit:")


class Remark(NamedTuple):
    """One sentence, and what it is about."""

    text: str
    is_urgent: bool = False  # the verdict may mislead without it
    is_usual: bool = False  # the baseline had it too
    subject: str = "note"
    size: int = 1  # how many subjects it has


def _trade(result: PresetResult) -> Iterator[Remark]:
    """Gives the largest clear gain, with what it cost."""
    decision = result.decision
    price = decision.price
    gains = [ruling for ruling in decision.gains if ruling.metric not in catalog.PARTS] or decision.gains
    if gains and not decision.wrong_answers:
        best = gains[0]
        assert best.comparison
        parts = f" ({best.comparison.note})" if best.comparison.note else ""
        more = f" and in {count(len(gains) - 1, 'more number')}" if gains[1:] else ""
        gain = f"{best.metric} {change_in_words(best.comparison)} in {short(best.key)}{parts}{more}"
        yield Remark(f"Gain: {gain}, {price_in_words(price)}", is_urgent=True)
    elif price and price.kl > ROUNDING and not decision.wrong_answers:
        yield Remark(f"The model's predictions moved by {price}. {_SCALE}", is_urgent=True)


def _warnings(result: PresetResult) -> Iterator[Remark]:
    for ruling in result.decision.that_are(Status.HELD):
        if ruling.reason:
            is_usual = NOT_GATED in ruling.reason
            yield Remark(f"Warning: {ruling.reason}", not is_usual, is_usual)
    own = [found for found in result.measurements() if found.kind == OWN]
    assumed = [found for found in own if found.params.get("better") == "assumed"]
    names = sorted({name for found in assumed for name in found.metrics.keys() - found.directions.keys()})
    if names:
        yield Remark(f"Warning: record() got no `better` for {some(names)}, so higher counts as better", True)


def _allowances(result: PresetResult) -> Iterator[Remark]:
    """Says where luck or the history, and not the number alone, gave the verdict on a number."""
    decided = defaultdict[str, list[str]](list)
    for ruling in result.rulings:
        if (found := ruling.comparison) and found.decided_by and not ruling.is_uncleared:
            decided[found.decided_by].append(f"{ruling.metric} in {short(ruling.key)} ({found.change:+.0%})")
    for which, numbers in decided.items():
        yield Remark(f"Warning: {_ALLOWANCES[which]}: {some(numbers)}", is_urgent=True)


def _other_doubts(result: PresetResult) -> Iterator[Remark]:
    """Names the tests with a number in doubt, where worse news has taken the table."""
    tabled = {ruling.key for ruling in worse_numbers(result)}
    doubts = [r.key for r in result.decision.doubts if r.check is Check.METRIC and r.key not in tabled]
    if doubts and not result.decision.wrong_answers:
        yield Remark(f"In doubt: {named(doubts)} may have got worse too")


def _skips(result: PresetResult) -> Iterator[Remark]:
    """Groups them by reason. One that the baseline measured is among the problems."""
    told = {ruling.test for ruling in result.decision.that_are(Status.UNCHECKED)}
    alike = defaultdict[tuple[str, bool], list[str]](list)
    for case in result.cases:
        if case.skip_reason and case.key not in told:
            alike[case.skip_reason, case.key in result.usual].append(case.key)
    for (reason, is_usual), tests in alike.items():
        names = ", ".join(map(short, tests))
        yield Remark(f"Skipped: {names}: {reason}", False, is_usual, "skipped test", len(tests))


def _notes_on_numbers(result: PresetResult) -> Iterator[Remark]:
    """Gives each kind of note once, with its tests. A busy host comes first, since it may explain a loss."""
    alike = defaultdict[tuple[str, bool], list[tuple[str, Finding]]](list)
    for measurement in sorted(result.measurements(), key=lambda found: not found.has(Code.BUSY_HOST)):
        key = measurement.key
        for finding in measurement.findings:
            if finding.level is Level.MARK:
                alike[finding.gist, f"{key}: {finding.gist}" in result.usual].append((key, finding))
    for (_, is_usual), notes in alike.items():
        first = notes[0][1]
        same = [key for key, finding in notes if finding == first]
        similar = [key for key, _ in notes if key not in same]
        others = f" (and similar in {named(similar)})" if similar else ""
        yield Remark(f"Note: {named(same)}: {first}{others}", is_usual=is_usual)


def _unstable_texts(result: PresetResult) -> Iterator[Remark]:
    for found in result.measurements():
        if unstable := sum(bool(output.unstable) for output in found.outputs.values()):
            share = f"{unstable} of {len(found.outputs)}"
            yield Remark(f"Note: {short(found.key)}: {share} prompts are not stable within this boot")


def _gaps(result: PresetResult) -> Iterator[Remark]:
    if result.unseen:
        yield Remark(f"Not compared: {'; '.join(result.unseen)}")
    if gaps := list(uncovered(result)):
        has_grown = any(change.startswith(_LIMITS) for change in result.changes)
        is_usual = bool(result.baseline_boots) and not (has_grown or result.unmatched)
        yield Remark(f"Not timed: {'; '.join(gaps)}", False, is_usual, "untimed workload", len(gaps))
    if result.selection:
        yield Remark(f"Only the selected tests ran ({result.selection}).")


def remarks(result: PresetResult) -> list[Remark]:
    """Lists them all, with those that matter most first."""
    return [
        *_trade(result),
        *_warnings(result),
        *_allowances(result),
        *_other_doubts(result),
        *(Remark(f"Note: {note}") for note in result.notes),
        *_skips(result),
        *_notes_on_numbers(result),
        *_unstable_texts(result),
        *_gaps(result),
    ]


def usual_line(found: list[Remark]) -> str:
    """Counts what the baseline had too."""
    sizes = Counter[str]()
    for remark in found:
        if remark.is_usual:
            sizes[remark.subject] += remark.size
    counts = ", ".join(count(size, subject) for subject, size in sizes.items())
    return f"Known from the baseline: {counts}." if counts else ""


def sharpness(result: PresetResult) -> str:
    """Says how large a loss could have passed. It is empty if no number was compared."""
    passed = [r for r in result.decision.that_are(Status.HELD) if r.comparison and r.check is Check.METRIC]
    timed = [ruling for ruling in passed if catalog.is_timing(ruling.metric)]
    sizes = [ruling.comparison.detectable for ruling in timed or passed if ruling.comparison]
    if not sizes or result.decision.wrong_answers:
        return ""
    line = f"A {'slowdown' if timed else 'loss'} of up to {min(sizes):.0%} can pass"
    if round(max(sizes), 2) > round(min(sizes), 2):
        line += f", or {max(sizes):.0%} in the noisiest test"
    if result.baseline_boots < ENOUGH_BOOTS:
        line += f". The baseline has only {count(result.baseline_boots, 'boot')}"
    return f"{line}."
