"""The time of each step in a trace, by kernel. On a CPU, operators stand in for kernels."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean, median

from ...records.profile import IDLE, UNKNOWN, Step
from .events import Event
from .kernels import named
from .marks import kind_of

ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
TOP_KERNELS = 25
_ALWAYS = ("gemm", "moe", "attention", IDLE)
_HOLD_THEIR_PARTS = ("attention", "moe", "mamba", "communication")
Spent = dict[tuple[str, str], float]  # microseconds, by the name and the class of a kernel


@dataclass(frozen=True)
class Timed:
    """One step. Its time is in microseconds."""

    kind: str
    time: float
    spent: Spent


def _shared(kernels: Sequence[Event]) -> Spent:
    """Splits each moment among the kernels that run in it, since streams overlap."""
    spent: Spent = defaultdict(float)
    edges = sorted(
        (time, at) for at, kernel in enumerate(kernels) if kernel.dur > 0 for time in (kernel.ts, kernel.end)
    )
    running: dict[int, float] = {}  # what `share` was when each began
    share = 0.0  # the time that a kernel would have got, had it always run
    last = 0.0
    for time, at in edges:
        if running:
            share += (time - last) / len(running)
        last = time
        if at in running:
            spent[named(kernels[at].name)] += share - running.pop(at)
        else:
            running[at] = share
    return spent


def gpu_steps(events: Sequence[Event], marks: Sequence[Event]) -> Iterator[Timed]:
    """Gives each kernel to the step that launched it. A step lasts until the next one's first kernel.

    So only the device's clock measures, which may be far off the host's.
    """
    launched = {
        e.correlation: e.ts for e in events if e.cat.endswith(("_runtime", "_driver")) and e.correlation
    }
    starts = [mark.ts for mark in marks]
    by_step = defaultdict[int, list[Event]](list)
    for kernel in (event for event in events if event.cat in ON_THE_DEVICE):
        # One whose launch the trace lacks is of a step before the profile began.
        time = launched.get(kernel.correlation or 0, -inf) if launched else kernel.ts
        by_step[bisect_right(starts, time) - 1].append(kernel)
    first = {at: min(kernel.ts for kernel in kernels) for at, kernels in by_step.items()}
    for at in (at for at in range(len(marks)) if at in first):
        kernels = by_step[at]
        spent = _shared(kernels)
        end = first.get(at + 1) or max(kernel.end for kernel in kernels)
        yield Timed(kind_of(marks[at], len(kernels)), max(end - first[at], sum(spent.values())), spent)


def _self_times(operators: Sequence[Event]) -> Spent:
    """Gives each operator its time without that of those that it calls."""
    spent: Spent = defaultdict(float)
    callers: list[tuple[float, tuple[str, str]]] = []
    for operator in operators:
        while callers and callers[-1][0] <= operator.ts:
            callers.pop()
        name, kind = named(operator.name)
        time = operator.dur
        if callers:
            end, caller = callers[-1]
            time = min(time, end - operator.ts)
            spent[caller] -= time
            if kind != "kv cache" and (caller[1] in _HOLD_THEIR_PARTS or kind == UNKNOWN):
                kind = caller[1]
        spent[name, kind] += time
        callers.append((operator.ts + time, (name, kind)))
    return spent


def cpu_steps(events: Sequence[Event], marks: Sequence[Event]) -> Iterator[Timed]:
    """A step lasts until the next mark. Whatever is in no operator, such as Python or a sleep, is idle."""
    own = (event for event in events if event.cat == "cpu_op" and event.tid == marks[0].tid)
    operators = sorted(own, key=lambda event: (event.ts, -event.dur))
    starts = [mark.ts for mark in marks]
    by_step = defaultdict[int, list[Event]](list)
    for operator in operators:
        by_step[bisect_right(starts, operator.ts) - 1].append(operator)
    for at in (at for at in range(len(marks)) if at in by_step):
        spent = _self_times(by_step[at])
        end = starts[at + 1] if at + 1 < len(starts) else max(operator.end for operator in by_step[at])
        yield Timed(kind_of(marks[at], len(by_step[at])), max(end - starts[at], sum(spent.values())), spent)


def _largest_first(times: dict[str, float]) -> dict[str, float]:
    return {name: round(ms, 5) for name, ms in sorted(times.items(), key=lambda pair: -pair[1])}


def _median_step(kind: str, steps: Sequence[Timed]) -> Step:
    """Takes the median time, and splits it as the middle half of the steps does."""
    ordered = sorted(steps, key=lambda step: step.time)
    outer = (len(ordered) + 1) // 4
    middle = ordered[outer : len(ordered) - outer]
    ms = median(step.time for step in steps) / 1000
    scale = ms / (fmean(step.time for step in middle) or 1) / len(middle)
    classes = defaultdict(float, dict.fromkeys(_ALWAYS, 0.0))
    kernels = defaultdict[str, float](float)
    class_of = {}
    for (name, kernel_class), time in sorted(
        (p for step in middle for p in step.spent.items()), key=lambda p: p[1]
    ):
        classes[kernel_class] += time * scale
        kernels[name] += time * scale
        class_of[name] = kernel_class
    classes[IDLE] = max(0.0, ms - sum(classes.values()))
    top = dict(list(_largest_first(kernels).items())[:TOP_KERNELS])
    return Step(
        kind, len(steps), round(ms, 5), _largest_first(classes), top, {name: class_of[name] for name in top}
    )


def by_kind(steps: Iterator[Timed]) -> list[Step]:
    kinds = defaultdict[str, list[Timed]](list)
    for step in (step for step in steps if step.kind and step.time >= 1):
        kinds[step.kind].append(step)
    medians = (_median_step(kind, alike) for kind, alike in kinds.items())
    return sorted(medians, key=lambda step: (-step.count, -step.ms))
