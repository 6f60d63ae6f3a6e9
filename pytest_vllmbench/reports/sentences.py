"""What every report says of a run in words."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import TOLD_BEFORE
from ..gate.attempts import COMES_WITH_USE
from ..gate.baseline import ENOUGH_BOOTS
from ..records import catalog
from ..records.findings import Code, Level
from ..records.identity import may_be_a_cause
from ..records.results import OWN, PresetResult, Ruling
from ..records.verdicts import Cause, Check, Status
from .coverage import uncovered
from .tables import short
from .timing import time_went

MOST_NAMED = 6
ROUNDING = 1e-6  # a KL under this is no price
_ALLOWANCES = {
    "luck": "put down to luck in the new text",
    "history": "decided by the drift that earlier runs showed",
}
SEES = "a loss of that size fails 95 of 100 runs like this one, and a smaller one may fail too"


def named(keys: Iterable[str]) -> str:
    return _some(list(dict.fromkeys(map(short, keys))))


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + (
        f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
    )


def skips(result: PresetResult) -> list[str]:
    """By reason. One that the baseline has is among the doubts."""
    told = {ruling.test for ruling in result.decision.that_are(Status.UNCHECKED)}
    reasons = defaultdict[str, list[str]](list)
    for case in result.cases:
        if case.outcome == "skipped" and not case.unused and case.key not in told:
            reasons[case.message.partition("\n")[0]].append(case.key)
    return [f"skipped: {named(tests)}: {reason}" for reason, tests in reasons.items()]


def marks(result: PresetResult, folded: bool) -> list[str]:
    """On numbers that count all the same. `folded` gives each kind once."""
    found = defaultdict[object, list[tuple[str, str]]](list)
    for measurement in result.measurements():
        key = measurement.key
        for finding in (finding for finding in measurement.findings if finding.level is Level.MARK):
            found[finding.code if folded else (key, finding)].append((key, str(finding)))
        if unstable := sum(bool(output.unstable) for output in measurement.outputs.values()):
            found[key].append(
                (key, f"{unstable} of {len(measurement.outputs)} prompts are not stable within this boot")
            )
    lines = []
    for (key, text), *others in found.values():
        where = f" (also in {named(other for other, _ in others)})" if others else ""
        more = f" (and {len(others)} more)" if others and all(other == key for other, _ in others) else where
        lines.append(f"mark: {short(key)}: {text}{more}")
    return lines


def remarks(result: PresetResult, folded: bool = False) -> list[str]:
    return [*marks(result, folded), *(f"note: {note}" for note in result.notes)]


def changes(result: PresetResult) -> list[str]:
    """Once a change is accepted, the entries that it left alone are still those of the setup before it."""
    compared = [case for case in result.cases if any(not found.uncompared for found in case.measurements)]
    counts = Counter(change for case in compared for change in case.changes)
    return [
        change
        + (f" (for {counts[change]} of {len(compared)} tests)" if 0 < counts[change] < len(compared) else "")
        for change in result.changes
    ]


def likely_cause(result: PresetResult, ruling: Ruling) -> str:
    """Of a number that got worse."""
    own = [found for found in result.measurements() if found.key == ruling.key]
    is_timing = catalog.is_timing(ruling.metric)
    busy = [f.message for found in own for f in found.findings if f.code is Code.BUSY_HOST and is_timing]
    differing = [change for case in result.cases if case.key == ruling.test for change in case.changes]
    if not any(case.changes for case in result.cases):  # an older result has them for the whole run alone
        differing = result.changes
    differing = list(filter(may_be_a_cause, differing)) or differing
    if len(differing) == 1:
        setup = f"the one change to the setup, {differing[0]}"
    elif differing:
        setup = "one of the changes to the setup"
    elif is_timing and not (ruling.comparison and ruling.comparison.note == COMES_WITH_USE):
        setup = "the machine, since the setup is the baseline's"
        setup += " as far as it could be compared" if result.unseen else ""
    else:
        setup = "a change that the setup does not show"
    note = ruling.comparison.note if ruling.comparison else ""
    moved = f" ({note})" if note else ""
    if is_timing and (went := time_went(result, ruling, with_steps=not note)):
        moved += f"; {went}"
    return f"likely cause: {setup}{moved}" + (f"; or other work on the host: {busy[0]}" if busy else "")


def trade(result: PresetResult) -> list[str]:
    """Each clear gain, with what it cost."""
    price = result.decision.price
    gains = []
    for ruling in result.decision.gains:
        assert ruling.comparison
        parts = f" ({ruling.comparison.note})" if ruling.comparison.note else ""
        gains.append(
            (ruling.metric, f"{ruling.comparison.change:+.0%} {ruling.metric} in {short(ruling.key)}{parts}")
        )
    if not gains or result.decision.wrong_answers:
        return [f"price: {price}"] if price and price.kl > ROUNDING else []
    wholes = [gain for metric, gain in gains if metric not in catalog.PARTS]
    listed = ", ".join((wholes or [gain for _, gain in gains])[:MOST_NAMED])
    return [f"gain: {listed} {f'for {price}' if price else 'at a price that no drift() measured'}"]


def inconclusive(result: PresetResult) -> list[str]:
    return [f"inconclusive: {ruling}" for ruling in result.decision.doubts if ruling.reason]


def allowances(result: PresetResult) -> list[str]:
    """Says where luck or the history, and not the number alone, gave the verdict on a number."""
    decided = defaultdict[str, list[str]](list)
    for ruling in result.rulings:
        if (found := ruling.comparison) and found.decided_by and not ruling.is_uncleared:
            decided[found.decided_by].append(f"{ruling.metric} in {short(ruling.key)} ({found.change:+.0%})")
    return [f"{_ALLOWANCES[which]}: {_some(numbers)}" for which, numbers in decided.items()]


def _assumed_directions(result: PresetResult) -> list[str]:
    return [
        f"warning: {name} has no `better`, so higher is taken to be better; say which way in record()"
        for found in result.measurements()
        if found.kind == OWN and found.params.get("better") == "assumed"
        for name in found.metrics
        if name not in found.directions
    ]


def caveats(result: PresetResult) -> list[str]:
    """What was not checked, or only warns."""
    decision = result.decision
    unchecked = [
        ruling for ruling in decision.that_are(Status.UNCHECKED) if ruling.check is not Check.BASELINE
    ]
    lines = [f"warning: {ruling.reason}" for ruling in decision.that_are(Status.HELD) if ruling.reason]
    lines += [*_assumed_directions(result), *allowances(result)]
    lines += [f"not checked: {ruling}" for ruling in unchecked if ruling.check is not Check.BUDGET]
    if late := [ruling for ruling in unchecked if ruling.check is Check.BUDGET]:
        lines.append(f"not checked: {', '.join(short(ruling.key) for ruling in late)}: {late[0].reason}")
    lines += skips(result)
    if result.unseen:
        lines.append(f"not compared: {'; '.join(result.unseen)}")
    if gaps := list(uncovered(result)):
        lines.append(f"not covered: speed {'; '.join(gaps)}")
    if new := [r.key for r in decision.that_are(Status.UNCHECKED) if r.check is Check.BASELINE]:
        lines.append(f"not checked: no baseline for {len(new)} measurement(s): {named(new)}")
    if result.selection:
        lines.append(
            f"scope: only the tests that you selected ({result.selection}); the rest was not checked"
        )
    return lines


def doubts(result: PresetResult) -> list[str]:
    return [*inconclusive(result), *caveats(result)]


def _gist(ruling: Ruling) -> str:
    """A lost server is told in full to its first test, and in one line to the others."""
    is_lost = ruling.cause is Cause.UNSTABLE
    return ruling.reason.partition("\n")[0].removesuffix(TOLD_BEFORE) if is_lost else ruling.reason


class Failure(NamedTuple):
    """One line of a summary: a broken ruling, which stands for all that have its reason."""

    ruling: Ruling
    also: str  # names the other tests that failed for the same reason


def failures(result: PresetResult) -> list[Failure]:
    """The broken rulings, worst first. A reason that several tests share is given once."""
    first, keys = dict[str, Ruling](), defaultdict[str, list[str]](list)
    for ruling in result.decision.failures:
        if ruling.status is Status.BROKEN:
            first.setdefault(_gist(ruling), ruling)
    for ruling in result.rulings:
        keys[_gist(ruling)].append(ruling.key)
    found = []
    for gist, ruling in first.items():
        others = [key for key in keys[gist] if key not in ("", ruling.key)]
        found.append(Failure(ruling, f" (also {named(others)})" if others else ""))
    return found


def slowdowns(result: PresetResult) -> list[Ruling]:
    """The failures that a table of numbers shows, worst first."""
    return [ruling for ruling in result.decision.failures if is_tabled(ruling)]


def is_tabled(ruling: Ruling) -> bool:
    return ruling.is_slowdown and ruling.comparison is not None


def coverage(result: PresetResult) -> str:
    decision, skipped = (
        result.decision,
        sum(case.outcome == "skipped" and not case.unused for case in result.cases),
    )
    made = sum(
        {
            (r.key, r.metric if r.check is Check.METRIC else ""): r.compared
            for r in result.rulings
            if r.compared
        }.values()
    )
    unsure, unchecked = (len(decision.that_are(status)) for status in (Status.UNSURE, Status.UNCHECKED))
    line = f"comparisons: {made} made, {unsure} inconclusive, {unchecked} absent or void"
    line += f"; {skipped} test(s) skipped" if skipped else ""
    if result.baseline_boots:
        line += f"; the baseline has {result.baseline_boots} boot(s)"
        line += ", so it is provisional" if result.baseline_boots < ENOUGH_BOOTS else ""
    return line
