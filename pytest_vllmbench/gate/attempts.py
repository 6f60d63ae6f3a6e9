"""Joining the attempts at one test. Only a boot under the same load can clear a loss."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..records.results import Case, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from .evidence import Evidence
from .obligations import Obligation

ONE_BOOT_ONLY = "a loss on one boot, and not on another under the same load"
COMES_WITH_USE = "the loss comes with use: a fresh boot had it only after it had served the earlier tests"
MAY_COME_WITH_USE = (
    "a fresh boot did not show it, but could not be given the same load, so it may come with use"
)
Place = tuple[Check, str, str]


def _place(ruling: Ruling) -> Place:
    return ruling.check, ruling.key, ruling.metric


def _remarked(ruling: Ruling, remark: str) -> Ruling:
    comparison = ruling.comparison and replace(ruling.comparison, note=remark)
    return replace(ruling, reason=f"{ruling.reason}; {remark}", comparison=comparison)


def _clears(other: Ruling, suspect: Ruling) -> bool:
    """Tells whether one boot clears another. If it leaves a doubt itself, the mean of the two must be small."""
    if other.is_suspect or not (other.comparison and suspect.comparison):
        return False
    return other.status is Status.HELD or other.comparison.of_limit + suspect.comparison.of_limit <= 2


def _cleared(other: Ruling, suspect: Ruling) -> Ruling:
    assert other.comparison and suspect.comparison
    changes = f"{suspect.comparison.change:+.1%} and {other.comparison.change:+.1%}"
    return replace(
        other,
        status=Status.UNSURE,
        cause=Cause.INVALID,
        reason=f"{other.metric}: {ONE_BOOT_ONLY} ({changes})",
        comparison=replace(other.comparison, verdict=Verdict.INCONCLUSIVE, note=ONE_BOOT_ONLY, gain=False),
    )


def _of_both(first: Ruling, last: Ruling, rested: Ruling | None, same_load: bool) -> Ruling:
    """Gives the ruling on one number of two boots. `rested` is the second boot's before it had the load."""
    if not (first.is_suspect or last.is_suspect):
        return last
    if last.is_suspect and _clears(first, last):
        return _cleared(first, last)
    if _clears(last, first):
        return _cleared(last, first) if same_load else _remarked(first, MAY_COME_WITH_USE)
    worst = max(last, first, key=lambda ruling: (ruling.is_slowdown, ruling.is_suspect))
    return _remarked(worst, COMES_WITH_USE) if rested and _clears(rested, worst) else worst


def _rulings_on(attempt: Case, obligations: Sequence[Obligation], evidence: Evidence) -> Iterator[Ruling]:
    alone = Evidence((attempt,), whole=False, beside=evidence if evidence.whole else None)
    for obligation in obligations:
        yield from (ruling for ruling in obligation.rule(alone) if ruling.test == attempt.key)


def with_earlier_attempts(
    rulings: Sequence[Ruling], case: Case, obligations: Sequence[Obligation], evidence: Evidence
) -> list[Ruling]:
    """Adds what a test's earlier attempts found. Running it again undoes nothing that the server did."""
    lasting: list[Ruling] = []
    first: dict[Place, Ruling] = {}
    rested: dict[Place, Ruling] = {}
    for attempt in case.earlier:
        for ruling in _rulings_on(attempt, obligations, evidence):
            may_be_cleared = ruling.is_suspect or ruling.status is not Status.BROKEN
            if not (case.confirming and ruling.comparison and may_be_cleared):
                if ruling.is_uncleared or (
                    ruling.status is Status.BROKEN and ruling.cause is not Cause.OTHER
                ):
                    lasting.append(ruling)
            elif attempt.rested:
                rested[_place(ruling)] = ruling
            elif not (_place(ruling) in first and first[_place(ruling)].is_suspect):
                first[_place(ruling)] = ruling
    joined = []
    for ruling in rulings:
        place = _place(ruling)
        if ruling.comparison and place in first and (ruling.is_suspect or ruling.status is not Status.BROKEN):
            ruling = _of_both(first.pop(place), ruling, rested.get(place), same_load=not case.rested)
        joined.append(ruling)
    uncontested = [
        ruling for ruling in first.values() if ruling.is_suspect
    ]  # the last boot has no such number
    return [*joined, *uncontested, *lasting]
