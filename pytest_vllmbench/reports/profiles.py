"""One profile, or the difference between two, as a sentence, tables and charts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..records.profile import IDLE, UNKNOWN, Profile, Step
from .charts import Chart

MOST_KINDS = 2
MOST_KERNELS = 5
LEAST_SHARE = 0.02  # of a step, for a class or a kernel's change to get a row
CLEAR = 0.05  # of a step; two equal runs differ by less in any class
CLEAR_IN_ONE_STEP = 0.25


class Culprit(NamedTuple):
    """The class by which one kind of step has grown."""

    before: Step
    after: Step
    name: str

    @property
    def added_ms(self) -> float:
        return self.after.classes.get(self.name, 0.0) - self.before.classes.get(self.name, 0.0)


def pairs(before: Profile, after: Profile) -> list[tuple[Step, Step]]:
    """Pairs the steps of equal make-up, since no others compare."""
    earlier = {step.kind: step for step in before.steps}
    return [(earlier[step.kind], step) for step in after.steps if step.kind in earlier]


def _beyond_the_rest(culprit: Culprit) -> float:
    """Gives the time that a class has gained over what it would have, had it moved as the other kernels did."""
    before, after, name = culprit
    old, new = (
        sum(ms for other, ms in side.classes.items() if other not in (name, IDLE)) for side in (before, after)
    )
    usual = max(1.0, new / old) if old else 1.0
    return after.classes.get(name, 0.0) - before.classes.get(name, 0.0) * usual


def culprit_of(before: Profile, after: Profile) -> Culprit | None:
    """Finds the class that has cost the most time. A change in all classes alike names none."""
    suspects = [
        Culprit(old, new, name)
        for old, new in pairs(before, after)
        if new.ms > (1 + (CLEAR if min(old.count, new.count) > 1 else CLEAR_IN_ONE_STEP)) * old.ms
        for name in new.classes
    ]
    clear = [found for found in suspects if _beyond_the_rest(found) > CLEAR * found.before.ms]
    return max(clear, key=lambda found: _beyond_the_rest(found) * found.after.count, default=None)


def _grown_kernels(before: Step, after: Step) -> list[str]:
    names = after.kernels | before.kernels
    return sorted(names, key=lambda name: before.kernels.get(name, 0.0) - after.kernels.get(name, 0.0))


def _in_words(culprit: Culprit, device: str) -> str:
    before, after, name = culprit
    grown = f"{before.classes.get(name, 0.0):.3g} to {after.classes[name]:.3g} ms in a {after.kind}"
    if name == IDLE:
        where = "the GPU waits for the host" if device == "GPU" else "the host is outside any operator"
        return f"idle time, in which {where}, went from {grown}"
    kernel = next((k for k in _grown_kernels(before, after) if after.class_of.get(k) == name), None)
    subject = "kernels of no known class" if name == UNKNOWN else name
    return f"{subject} went from {grown}" + (f", most of all {kernel}" if kernel else "")


def _prefills(profile: Profile) -> list[Step]:
    return [step for step in profile.steps if step.kind.startswith("prefill of ")]


def _size(prefill: Step) -> int:
    return int(re.findall(r"\d+", prefill.kind)[0])


def place(before: Profile, after: Profile) -> str:
    """Says where the time of the second profile has gone, or nothing if no place stands out."""
    culprit = culprit_of(before, after)
    old, new = _prefills(before), _prefills(after)
    old_count, new_count = (sum(step.count for step in side) for side in (old, new))
    if old and new_count >= 2 * old_count and _size(new[0]) < max(map(_size, old)):
        added = sum(step.count * step.ms for step in new) - sum(step.count * step.ms for step in old)
        if added > (culprit.added_ms * culprit.after.count if culprit else 0.0):
            return f"prefill went from {old_count} to {new_count} steps, each a {new[0].kind}"
    return _in_words(culprit, after.device) if culprit else ""


def no_place(before: Profile, after: Profile) -> str:
    if not (alike := pairs(before, after)):
        return "no culprit: the two have no kind of step in common, so nothing compares"
    old, new = alike[0]
    return f"no culprit: a {new.kind} moved by {new.ms / old.ms - 1:+.1%}, and no class of kernel has grown more than the rest"


def _row(label: str, times: list[float | None]) -> list[str]:
    """A kernel that is not among a step's largest has no time here."""
    cells = ["" if ms is None else f"{ms:.2f}" for ms in times]
    if len(times) == 2:
        cells.append("" if times[0] is None or times[1] is None else f"{times[1] - times[0]:+.2f}")
    return [label, *cells]


def _classes(sides: list[Step]) -> list[str]:
    names = (
        name for side in reversed(sides) for name, ms in side.classes.items() if ms > LEAST_SHARE * side.ms
    )
    return list(dict.fromkeys([*names, IDLE]))


def _rows(sides: list[Step]) -> list[list[str]]:
    first, last = sides[0], sides[-1]
    least = LEAST_SHARE * last.ms
    grown = [
        k for k in _grown_kernels(first, last) if last.kernels.get(k, 0.0) - first.kernels.get(k, 0.0) > least
    ]
    class_of = first.class_of | last.class_of
    unknown = [name for name in last.kernels if class_of[name] == UNKNOWN and UNKNOWN in _classes(sides)]
    shown = dict.fromkeys([*(grown or list(last.kernels))[:MOST_KERNELS], *unknown[:1]])
    return [
        ["ms", "A", "B", "change"] if len(sides) == 2 else ["ms", ""],
        _row("whole step", [side.ms for side in sides]),
        *(_row(name, [side.classes.get(name, 0.0) for side in sides]) for name in _classes(sides)),
        *(_row(f"{name} ({class_of[name]})", [side.kernels.get(name) for side in sides]) for name in shown),
    ]


def _shown(before: Profile | None, after: Profile) -> Iterator[tuple[str, list[Step]]]:
    """Gives the kinds of step that took the most time, and the culprit's, each with its title."""
    earlier = {step.kind: step for step in before.steps} if before else {}
    longest = sorted(after.steps, key=lambda step: -step.count * step.ms)[:MOST_KINDS]
    culprit = culprit_of(before, after) if before else None
    if culprit and culprit.after not in longest:
        longest.append(culprit.after)
    for step in longest:
        if old := earlier.get(step.kind):
            yield f"{step.kind} ({old.count} and {step.count} steps)", [old, step]
        else:
            yield f"{step.kind} ({step.count} step(s){', only in B' if before else ''})", [step]


def tables(before: Profile | None, after: Profile) -> dict[str, list[list[str]]]:
    return {title: _rows(sides) for title, sides in _shown(before, after)}


def charts(before: Profile | None, after: Profile) -> list[Chart]:
    drawn = []
    for title, sides in _shown(before, after):
        names = _classes(sides)
        labels = "AB" if len(sides) == 2 else ["ms"]
        traces = [
            {"name": label, "x": names, "y": [side.classes.get(name, 0.0) for name in names]}
            for label, side in zip(labels, sides, strict=True)
        ]
        drawn.append(
            {"kind": "bars", "title": title, "x": "class", "y": "ms in a median step", "traces": traces}
        )
    return drawn


def scope(profile: Profile) -> str:
    """Says what a profile's figures are of."""
    of = "operators on the CPU" if profile.device == "CPU" else "kernels on the GPU"
    ranks = f", on the busiest of {profile.ranks} ranks" if profile.ranks > 1 else ""
    return f"These are {of} in a median step{ranks}. The profiler itself slows a step."
