"""Prompts of an exact length, the same from run to run."""

import random
import re

from ..client.session import Session
from ..client.sizing import fit
from ..errors import NotApplicable
from ..records.raw import Prompt
from . import prose

QUESTION = "\n\nRetell these events in your own words, at length."
SIZED_APART = 8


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
