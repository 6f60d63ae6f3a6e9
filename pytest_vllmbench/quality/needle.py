"""Random codes hidden in varied text of an exact length."""

import random
import re
from collections.abc import Sequence
from functools import partial

from ..client.session import Session
from ..client.sizing import fit
from ..records.raw import Prompt
from ..workloads import prose
from .cases import Question, normal

CONTROL = "control"
ECHO_WORDS = 6
_DOORS = [
    "north",
    "south",
    "east",
    "west",
    "red",
    "blue",
    "green",
    "iron",
    "glass",
    "cellar",
    "garden",
    "tower",
]


def finds(answer: str, codes: Sequence[str], decoys: Sequence[str], filler: str) -> bool:
    """Every code and no decoy, and not by copying the text up to them."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", normal(answer))
    places = [re.search(rf"(?<!\d){code}(?!\d)", text) for code in codes]
    if not all(places) or any(decoy in text for decoy in decoys):
        return False
    before = text[: max(place.start() for place in places if place)].split()
    return not any(
        " ".join(before[at : at + ECHO_WORDS]) in filler for at in range(len(before) - ECHO_WORDS + 1)
    )


def _haystack(words: list[str], planted: Sequence[tuple[float, str]], question: str) -> Prompt:
    sentences = re.split(r"(?<=\.) ", " ".join(words))
    # Never first, or an answer that copies the prompt would pass for a find.
    places = [(max(1, round(depth * (len(sentences) - 1))), sentence) for depth, sentence in planted]
    for place, sentence in sorted(places, reverse=True):
        sentences.insert(place, sentence)
    return Prompt.of(" ".join(sentences) + f"\n\n{question}")


def needle_question(
    session: Session,
    length: int,
    depth: float | None,
    needles: int,
    decoys: int,
    seed: int,
    control_of: float = 0,
) -> Question:
    """With no depth this is the control: it hides nothing, and looks for the codes of the cell `control_of`."""
    rng = random.Random(f"{seed}:{length}:{control_of if depth is None else depth}")
    codes = [str(code) for code in rng.sample(range(10_000, 100_000), needles + decoys)]
    names = [f" for the {door} door" for door in rng.sample(_DOORS, len(codes))] if len(codes) > 1 else [""]
    depths = [depth or 0.0, *(rng.random() for _ in codes[1:])]
    planted = [
        (at, f"The secret code{name} is {code}.") for at, name, code in zip(depths, names, codes, strict=True)
    ]
    question = "What is the secret code" + ", and".join(names[:needles]) + "?"
    words = prose.words(f"needle:{seed}:{length}:{depth}", length)
    build = partial(_haystack, planted=[] if depth is None else planted, question=question)
    prompt = fit(words, length, build, lambda built: len(session.tokenize(built.messages)))
    accepts = partial(finds, codes=codes[:needles], decoys=codes[needles:], filler=" ".join(words))
    name = CONTROL if depth is None else f"{length} tokens at {depth:.0%}"
    return Question(name, prompt, accepts, " and ".join(codes[:needles]))
