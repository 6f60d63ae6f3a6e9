"""Where each of an engine's steps begins in a trace, and what it is made of."""

import re
from collections.abc import Iterable, Sequence

from .events import Event

_BY_PHASE = re.compile(r"context_(\d+)\((?:sq)?(\d+).*?\)_generation_(\d+)\((?:sq)?(\d+)")
_BY_AGE = re.compile(r"execute_new_(\d+)_cached_(\d+)")
_FRAME = re.compile(r"(model_runner|worker)\.py\(\d+\): execute_model$")


def _outermost(events: Iterable[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in sorted(events, key=lambda event: (event.ts, -event.dur)):
        if not kept or event.ts >= kept[-1].end:
            kept.append(event)
    return kept


def marks_in(events: Sequence[Event]) -> list[Event]:
    """Gives an event for each step. A release that writes no marks has its stack frames."""
    notes = [event for event in events if event.cat == "user_annotation"]
    for start in ("execute_", "step["):
        if marks := _outermost(note for note in notes if note.name.startswith(start)):
            return marks
    return _outermost(e for e in events if e.cat == "python_function" and _FRAME.search(e.name))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def kind_of(mark: Event, kernels: int) -> str:
    """Words a step's make-up. It is empty for a step with no request."""
    if by_phase := _BY_PHASE.search(mark.name):
        _, prefilled, decoding, decoded = map(int, by_phase.groups())
        prefill = f"prefill of {_counted(prefilled, 'token')}" if prefilled else ""
        decode = f"decode of {_counted(decoding, 'request')}" if decoding else ""
        if decoded > decoding:
            decode += f" with {_counted(decoded - decoding, 'draft token')}"
        return " and ".join(filter(None, (prefill, decode)))
    if by_age := _BY_AGE.search(mark.name):
        new, decoding = map(int, by_age.groups())
        prefill = f"prefill of {_counted(new, 'request')}" if new else ""
        decode = f"decode of {_counted(decoding, 'request')}" if decoding else ""
        return " and ".join(filter(None, (prefill, decode)))
    if mark.cat == "user_annotation":
        return mark.name
    return f"step of about {float(f'{kernels:.2g}'):g} kernels"
