"""How the bars of one baseline differ from those of the one before it."""

from collections.abc import Collection, Iterator

from ..presets.schema import Gate
from ..records.results import Comparison
from ..records.verdicts import Grade
from . import outputs
from .baseline import Baseline, Entry
from .comparison import Pairing
from .metrics import gated_in, tolerance_of
from .reference import Reference

MOST_ITEMS = 10
NOTED_LOSS = 0.03  # even where the tolerance is wider
BLUNTED = 1.5  # times the loss that could be seen before


def _shared(old: Entry, new: Entry, gate: Gate) -> list[str]:
    if old.workload != new.workload or old.grades:
        return []
    return [metric for metric in gated_in(new, gate) if old.values(metric)]


def moves(old: Entry, new: Entry, reference: Reference, gate: Gate) -> dict[str, Comparison]:
    """Compares each gated metric that the two entries share."""
    pairing = Pairing(old, new, reference, gate)
    return {metric: pairing.compare(metric) for metric in _shared(old, new, gate)}


def hold(old: Entry, new: Entry, reference: Reference, gate: Gate, moving: Collection[str]) -> None:
    """Keeps each bar of the new entry where the old one had it, except those that are `moving`."""
    new.offsets = {}
    pairing = Pairing(old, new, reference, gate)
    losses = {metric: round(pairing.firm_loss(metric), 4) for metric in _shared(old, new, gate)}
    new.offsets = {metric: loss for metric, loss in losses.items() if loss and metric not in moving}


def past_tolerance(old: Entry, new: Entry, reference: Reference, gate: Gate, most: float = 1.0) -> list[str]:
    """Lists the metrics in which the new entry has lost more than their tolerance, or than `most`."""
    pairing = Pairing(old, new, reference, gate)
    return [
        metric
        for metric in _shared(old, new, gate)
        if pairing.effect(metric).net.loss > min(most, tolerance_of(metric, gate))
    ]


def lost_items(old: Entry, new: Entry) -> list[str]:
    return [
        item
        for item, grade in new.grades.items()
        if grade is not Grade.OK and old.grades.get(item) is Grade.OK
    ]


def no_longer_guarded(old: Baseline, new: Baseline) -> Iterator[str]:
    """Says what an old baseline guarded, and a new one has no word on."""
    for test in sorted(set(old.passed) - set(new.passed)):
        yield f"this drops the test {test}"
    for key, before in old.entries.items():
        after = new.entries.get(key)
        if after is None:
            yield f"this drops the entry of {key}"
        elif after.workload != before.workload:
            yield f"this changes the workload of {key}"
        elif gone := _guarded(before) - _guarded(after):
            yield f"this no longer guards {len(gone)} part(s) of {key}: {', '.join(sorted(gone)[:MOST_ITEMS])}"


def _guarded(entry: Entry) -> set[str]:
    names = {*entry.metrics, *entry.grades}
    names |= {repr(output.prompt[:30]) for output in entry.outputs.values() if not output.unstable}
    return names | {name for name in ("scored", "rated", "vectors") if getattr(entry, name)}


def blunted(old: Baseline, new: Baseline, gate: Gate) -> Iterator[str]:
    """Says where the boots of a new baseline differ so much more that it sees only far larger losses."""
    of_old, of_new = Reference(old), Reference(new)
    for key, before in old.entries.items():
        after = new.entries.get(key)
        if after is None or before == after:
            continue
        now = moves(after, after, of_new, gate)
        for metric, earlier in moves(before, before, of_old, gate).items():
            saw = earlier.detectable
            if metric in now and (sees := now[metric].detectable) > BLUNTED * saw:
                yield f"this blunts the baseline: {key} {metric} catches a loss of {sees:.0%}, and caught one of {saw:.0%}"


def given_up(old: Baseline, new: Baseline, gate: Gate, noted: float = NOTED_LOSS) -> Iterator[str]:
    """Says what the entries of a new baseline give up of those that they replace."""
    reference = Reference(old)
    for key, after in new.entries.items():
        before = old.entries.get(key)
        if before is None or before == after:
            continue
        moved = moves(before, after, reference, gate)
        for metric in past_tolerance(before, after, reference, gate, noted):
            found = moved[metric]
            now = found.baseline * (1 + found.change) if found.baseline else after.values(metric)[0][0]
            yield f"this lowers the baseline: {key} {metric} goes from {found.baseline:.4g} to {now:.4g}"
        if lost := lost_items(before, after):
            yield f"this lowers the baseline: {key} no longer passes {', '.join(lost[:MOST_ITEMS])}"
        if changed := outputs.changed(before.outputs, after.outputs):
            yield f"this accepts {len(changed)} changed output(s) in {key}"
