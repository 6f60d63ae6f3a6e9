"""Comparing output hashes, and showing where two texts part."""

import json
from collections.abc import Mapping

from msgspec.structs import replace

from ..records.raw import first_difference
from ..records.results import Output, OutputChange, Parting

CONTEXT = 36


def describe(old: Output, new: Output, remark: str = "") -> str:
    """Shows both texts around the place where they part."""
    shared = first_difference(old.text + "\0", new.text + "\1") or 0  # one text may be the other's start
    start = 0
    if shared > CONTEXT:  # from a whole word on, if there is one
        start = max(shared - CONTEXT, old.text.find(" ", shared - CONTEXT, shared) + 1)
    token = first_difference(old.token_ids, new.token_ids)
    place = f"character {shared + 1}" if token is None else f"token {token + 1}"

    def quoted(text: str) -> str:
        end = shared + CONTEXT
        return json.dumps(
            f"{'...' * bool(start)}{text[start:end]}{'...' * bool(text[end:])}", ensure_ascii=False
        )

    return f"differs at {place}{remark}\n    was: {quoted(old.text)}\n    now: {quoted(new.text)}"


def gated(old: dict[str, Output], new: dict[str, Output]) -> list[str]:
    """Prompts that were always stable. One that now wavers, and still gives the old text, is left out."""
    known = [name for name in new if name in old and not old[name].unstable]
    return [name for name in known if not (new[name].unstable and old[name].hash in hashes(new[name]))]


def hashes(output: Output) -> set[str]:
    return {output.hash, *output.other_hashes}


def changed(old: dict[str, Output], new: dict[str, Output]) -> list[str]:
    return [name for name in gated(old, new) if old[name].hash != new[name].hash]


def prompt_changed(old: Output, new: Output) -> bool:
    """Whether the chat template made other tokens of the same messages."""
    return bool(old.rendered and new.rendered) and old.rendered != new.rendered


def pair(old: Output, new_hash: str) -> str:
    return f"{old.hash} {new_hash}"


def parts_at_ties(old: Output, new: Output, partings: Mapping[str, Parting], gap: float = 0.0) -> bool | None:
    """Whether each new text leaves the old one at a near tie, or within `gap`. None if that is not known."""
    found = [partings.get(pair(old, other)) for other in hashes(new) - {old.hash}]
    if any(parting and not parting.is_tie and parting.gap > gap for parting in found):
        return False
    return True if all(found) else None


def change(old: Output, new: Output, partings: Mapping[str, Parting]) -> OutputChange:
    remark = ""
    if prompt_changed(old, new):
        remark = " (the rendered prompt changed)"
    elif parting := partings.get(pair(old, new.hash)):
        remark = " (a near tie)" if parting.is_tie else " (a real change)"
    return OutputChange(new.prompt, old.text, new.text, describe(old, new, remark))


def never_stable(count: int) -> str:
    return (
        f"none of the {count} prompts has stable output, so no hash is gated; "
        "set `gate.outputs: auto`, so that the audit and the drift score stand in"
    )


def pooled(old: dict[str, Output], new: dict[str, Output]) -> dict[str, Output]:
    """The outputs of two boots of one setup: a prompt that differs between them is never gated."""
    merged = dict(old)
    for name, output in new.items():
        first = old.get(name, output)
        others = sorted((hashes(first) | hashes(output)) - {first.hash})
        unstable = first.unstable or output.unstable or ("across boots" if others else "")
        merged[name] = replace(first, unstable=unstable, other_hashes=others)
    return merged
