"""Comparing output hashes, and showing where two texts part."""

import json
from collections.abc import Mapping

from msgspec.structs import replace

from ..records.raw import first_difference
from ..records.results import Output, OutputChange, Parting

CONTEXT = 40
LONGEST_WORD = 12


def describe(old: Output, new: Output) -> str:
    shared = first_difference(old.text + "\0", new.text + "\1") or 0  # one text may be the other's start
    space = old.text.rfind(" ", max(0, shared - LONGEST_WORD), shared)  # show whole words
    start = space if space >= 0 else 0 if shared <= LONGEST_WORD else shared
    token = first_difference(old.token_ids, new.token_ids)
    place = f"character {shared + 1}"
    if token is not None:
        place = f"token {token + 1} (id {old.token_ids[token]} -> {new.token_ids[token]})"

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    return (
        f"first differs at {place}, after {quoted(old.text[max(0, start - CONTEXT) : start])}\n"
        f"  - {quoted(old.text[start : shared + CONTEXT])}\n"
        f"  + {quoted(new.text[start : shared + CONTEXT])}"
    )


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
    parting = "the rendered prompt changed" if prompt_changed(old, new) else partings.get(pair(old, new.hash))
    return OutputChange(
        new.prompt, old.text, new.text, describe(old, new) + (f"\n  {parting}" if parting else "")
    )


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
