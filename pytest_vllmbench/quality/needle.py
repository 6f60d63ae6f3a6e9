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
CONTROL_LENGTH = 1024
DOORS = [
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


def _hidden(
    session: Session,
    length: int,
    words: list[str],
    planted: Sequence[tuple[float, str, str]],
    asked: Sequence[str],
) -> Prompt:
    """Each code is planted at a depth, under a name. The question is for the `asked` names."""
    sentences = [(at, f"The secret code{name} is {code}.") for at, name, code in planted]
    build = partial(
        _haystack, planted=sentences, question="What is the secret code" + ", and".join(asked) + "?"
    )
    return fit(words, length, build, lambda built: len(session.tokenize(built.messages)))


def _named_codes(rng: random.Random, count: int) -> tuple[list[str], list[str]]:
    codes = [str(code) for code in rng.sample(range(10_000, 100_000), count)]
    return [f" for the {door} door" for door in rng.sample(DOORS, count)] if count > 1 else [""], codes


def _cell(length: int, depth: float) -> str:
    return f"{length} tokens at {depth:.0%}"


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
    names, codes = _named_codes(rng, needles + decoys)
    depths = [depth or 0.0, *(rng.random() for _ in codes[1:])]
    words = prose.words(f"needle:{seed}:{length}:{depth}", length)
    planted = [] if depth is None else list(zip(depths, names, codes, strict=True))
    accepts = partial(finds, codes=codes[:needles], decoys=codes[needles:], filler=" ".join(words))
    return Question(
        CONTROL if depth is None else _cell(length, depth),
        _hidden(session, length, words, planted, names[:needles]),
        accepts,
        " and ".join(codes[:needles]),
    )


def shared_questions(
    session: Session, lengths: Sequence[int], depths: Sequence[float], needles: int, decoys: int, seed: int
) -> list[Question]:
    """One prompt for each length, graded once for each depth; then a short control, which hides nothing."""
    questions, count = [], needles * len(depths)
    for length in lengths:
        rng, words = random.Random(f"{seed}:{length}"), prose.words(f"needle:{seed}:{length}", length)
        names, codes = _named_codes(rng, count + decoys)
        places = [
            *(depth for depth in depths for _ in range(needles)),
            *(rng.random() for _ in range(decoys)),
        ]
        prompt = _hidden(session, length, words, list(zip(places, names, codes, strict=True)), names[:count])
        for at, depth in enumerate(depths):
            own = codes[at * needles : (at + 1) * needles]
            accepts = partial(finds, codes=own, decoys=codes[count:], filler=" ".join(words))
            questions.append(Question(_cell(length, depth), prompt, accepts, " and ".join(own)))
    length, words = min(CONTROL_LENGTH, *lengths), prose.words(f"control:{seed}", CONTROL_LENGTH)
    control = _hidden(session, length, words, [], names[:count])
    return [
        *questions,
        Question(CONTROL, control, lambda answer: any(code in answer for code in codes), "no code"),
    ]
