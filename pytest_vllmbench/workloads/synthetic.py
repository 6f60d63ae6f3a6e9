"""Prompts of an exact length, the same from run to run."""

import random
import re
from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from ..client.session import Session
from ..client.sizing import fit
from ..errors import NotApplicable
from ..records.raw import Prompt
from . import prose

QUESTION = "\n\nRetell these events in your own words, at length."
SIZED_APART = 8
BLOCK = 512  # the tokens behind each of the `hash_ids` in Mooncake's traces


class Outline(Struct, frozen=True):
    """A request of a trace that keeps no text. Those that begin with the same `blocks` share that much."""

    tokens: int
    output_tokens: int | None
    blocks: tuple[str, ...] = ()
    at: float | None = None
    block_tokens: int = BLOCK


def _sized(session: Session, tokens: int, api: str, seed: str, source: str, question: str) -> str:
    def count(text: str) -> int:
        return len(session.tokenize(Prompt.of(text).messages if api == "chat" else text))

    words = prose.words(seed, tokens, source)
    try:
        return fit(words, tokens, lambda chosen: " ".join(chosen) + question, count)
    except NotApplicable:
        return fit(words, tokens, " ".join, count)


def sized_prompts(
    session: Session, tokens: int, count: int, api: str, seed: int, source: str = "", shuffle: bool = True
) -> list[Prompt]:
    """Distinct prompts. Without `shuffle`, a longer prompt starts with the shorter one of its seed."""
    question = QUESTION if api == "chat" else ""
    originals = min(count, SIZED_APART) if shuffle else count
    texts = [_sized(session, tokens, api, f"{seed}:{index}", source, question) for index in range(originals)]
    rng = random.Random(seed)
    for index in range(originals, count):
        # Reordering whole sentences keeps the token count, and saves a search on the server.
        parts = re.split(r"(?<=\.)(?= [A-Z])", texts[index % originals])
        middle = rng.sample(parts[1:-1], len(parts[1:-1]))
        texts.append("".join([*parts[:1], *middle, *parts[1:][-1:]]))
    return [Prompt(Prompt.of(text).messages, tokens=tokens) for text in texts]


def filled_in(session: Session, outlines: Sequence[Outline], api: str) -> list[Prompt]:
    """A text for each. One that is shorter than the chat template gets a single word."""

    def count(text: str) -> int:
        return len(session.tokenize(Prompt.of(text).messages if api == "chat" else text))

    @cache
    def block(name: str, size: int) -> list[str]:
        return fit(
            prose.words(f"block {name}", size, ""),
            size,
            list,
            lambda words: len(session.tokenize(" ".join(words))),
        )

    prompts = []
    for number, outline in enumerate(outlines):
        size = outline.block_tokens
        words = [word for name in outline.blocks for word in block(name, size)]
        words += prose.words(f"row {number}", max(16, outline.tokens - size * (len(outline.blocks) - 1)), "")
        try:
            text, tokens = fit(words, outline.tokens, " ".join, count), outline.tokens
        except NotApplicable:
            text, tokens = "", None
        messages = Prompt.of(text or words[0]).messages
        prompts.append(
            Prompt(
                messages, tokens=tokens if text else None, output_tokens=outline.output_tokens, at=outline.at
            )
        )
    return prompts
