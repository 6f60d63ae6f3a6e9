"""What a reference asks of questions, needles and other items that are right or wrong."""

from collections.abc import Iterator, Sequence

from ...records.results import Measurement, Ruling
from ...records.verdicts import Cause, Check, Grade
from ...stats.counts import Flips, has_too_few_right
from ..baseline import LARGE_SET
from ..comparison import compare_flips
from ..metrics import tolerance_of
from .base import NOT_GATED
from .of_reference import TOO_FEW_RIGHT, Compared

SHOWN_ITEMS = 5


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:SHOWN_ITEMS])


def _lost(measurement: Measurement, shares: dict[str, float]) -> list[str]:
    lines = []
    for item, grade in measurement.grades.items():
        if shares.get(item) == 1 and grade is not Grade.OK:
            line = f"{item} passed in the baseline, and is now {grade}: {measurement.details.get(item, '')}"
            lines.append(line.rstrip(": "))
    return lines


class ItemsStillRight(Compared):
    """In a small set, each item that was always right still is. A large one is judged by its flips."""

    check = Check.ITEMS

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        entry, key, grades = self.entry, self.key, measurement.grades
        metric = next(iter(measurement.metrics), "")
        if unpaired := sorted(entry.grades.keys() ^ grades.keys()):
            yield self.unchecked(
                f"{len(unpaired)} item(s) are not in both runs: {_some(unpaired)}", key, metric
            )
        paired = {item: entry.share_right(item) for item in grades if item in entry.grades}
        shares = {item: share for item, share in paired.items() if grades[item] is not Grade.OUT_OF_BUDGET}
        cut = [item for item, share in paired.items() if share == 1 and item not in shares]
        if len(cut) > len(grades) // LARGE_SET:  # in a large set, a few may by luck
            reason = f"{len(cut)} item(s) that were right now run out of tokens: {_some(cut)}"
            yield self.unchecked(f"{reason}; raise sampling.max_tokens", key, metric, Cause.OTHER)
        by_flips = entry.is_judged_by_flips and len(shares) >= LARGE_SET
        came_right = sum(share < 1 and grades[item] is Grade.OK for item, share in paired.items())
        if by_flips and any(shares.values()):
            yield self._by_flips(measurement, metric, shares)
            if has_too_few_right(sum(shares.values()), len(shares)):
                yield self.guards_nothing(metric, TOO_FEW_RIGHT, came_right)
        elif 1 in paired.values():
            yield from self._one_by_one(measurement, metric, shares)
        elif paired:
            yield self.guards_nothing(metric, "no item was always right in the baseline", came_right)

    def _one_by_one(
        self, measurement: Measurement, metric: str, shares: dict[str, float]
    ) -> Iterator[Ruling]:
        if lost := _lost(measurement, shares):
            cause = Cause.QUALITY if measurement.quality else Cause.REGRESSION
            reason = "\n".join(f"regression: {line}" for line in lost)
            yield self.broken(cause, reason, self.key, metric, compared=len(shares))
            return
        ungated = [item for item, share in shares.items() if share < 1]
        came_right = sum(not shares[item] and measurement.grades[item] is Grade.OK for item in ungated)
        reason = ""
        if ungated:
            reason = f"{self.key}: {len(ungated)} item(s) {NOT_GATED}, as the baseline missed them: {_some(ungated)}"
        if guarded := len(shares) - len(ungated):
            yield self.held(self.key, metric, reason, compared=guarded, came_right=came_right)

    def _by_flips(self, measurement: Measurement, metric: str, shares: dict[str, float]) -> Ruling:
        gate = self.preset.gate
        flips = Flips.between(shares, {item: grade is Grade.OK for item, grade in measurement.grades.items()})
        found = compare_flips(
            flips, tolerance_of(metric, gate), self.reference.limits(self.entry, metric, gate)
        )
        moved = (
            f"{metric}: of {flips.total} items, {flips.lost:.3g} went wrong and {flips.gained:.3g} came right "
            f"({found.change:+.1%}; luck does that with a chance of {flips.chance:.2g})"
        )
        lines = [moved, *_lost(measurement, shares)[:SHOWN_ITEMS]]
        return self.on_comparison(found, measurement, metric, "\n  ".join(lines), compared=flips.total)
