"""Comparing what the server decoded with what its prefill says of the same tokens.

The noise of healthy GPUs is known only from other people's measurements. One healthy 4-bit mixture of
experts differs from itself by a KL of 0.036, which is why a limit follows the server's own floor.

With a lossy KV cache, prefill uses exact values and decoding reads the compressed ones. The gap that this
explains is measured by rating single tokens once through the prefix cache and once cold.
"""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

from ..client.session import Session
from ..records.results import BadToken, PathTry
from ..redact import scrub
from ..workloads.divergence import Draws, best, margin, tail
from . import rows
from .decoded import Decoded, Place, covered
from .scorer import Scorer, disagreement

MOST_SCORINGS = 8  # of one path
ODD_ROWS = 3  # that are scored besides
FLOOR_SCORINGS = 3
NOT_ITS_TOP = 0.01  # nats; tokens that tie have equal logprobs
CLEARLY_BAD = 0.5
CONTEXT = 16
MOST_MARKED = 256


def rate_all(scorer: Scorer, texts: Sequence[Decoded], careful: bool) -> tuple[list[Place], float]:
    """Rates the texts in a few scorings, since streams of one prompt mostly agree. The oddest ones get their own.

    A `careful` rating also gives the server's own noise on these very texts.
    """
    found: list[list[Place]] = [[] for _ in texts]
    waiting = set(range(len(texts)))
    floors: list[float] = []

    def score(row: int) -> None:
        chosen = texts[row]
        ratings = scorer.rate(chosen.prompt, chosen.reply.token_ids, careful)
        if careful and len(floors) < FLOOR_SCORINGS:
            in_company = scorer.rate_in_company(chosen.prompt, chosen.reply.token_ids)
            floors.append(disagreement(ratings, in_company))
        for at in [at for at in waiting if texts[at].prompt == chosen.prompt]:
            found[at] = max(found[at], covered(texts[at], chosen, ratings), key=len)
            if texts[at].ids == chosen.ids or len(found[at]) == len(texts[at].reply.token_ids):
                waiting.remove(at)

    for _ in range(MOST_SCORINGS):
        if waiting:
            score(min(waiting, key=lambda at: (len(found[at]), -len(texts[at].ids), at)))
    odd = [row for row in rows.oddest_first(texts) if row in waiting] if waiting else []
    for row in odd[:ODD_ROWS]:
        if row in waiting:
            score(row)
    return [place for places in found for place in places], fmean(floors or [0.0])


def _in_context(session: Session, place: Place) -> BadToken:
    ids, at = place.text.ids, len(place.text.prompt) + place.at
    parts = (
        ids[max(0, at - CONTEXT) : at],
        [place.token],
        ids[at + 1 : at + 1 + CONTEXT // 2],
        [best(place.reference)],
    )
    return BadToken(place.at + 1, *(scrub(session.detokenize(part)) if part else "" for part in parts))


def _marked(session: Session, text: Decoded, bad: Sequence[Place]) -> list[tuple[str, bool]]:
    places = {place.at for place in bad if place.text is text}
    runs = groupby(enumerate(text.reply.token_ids[:MOST_MARKED]), lambda pair: pair[0] in places)
    return [(scrub(session.detokenize([token for _, token in run])), is_bad) for is_bad, run in runs]


def _own_places(texts: Sequence[Decoded]) -> list[Place]:
    return [Place(text, at, rating) for text in texts for at, rating in enumerate(text.reply.ratings)]


def summed_up(
    session: Session,
    label: str,
    texts: Sequence[Decoded],
    places: Sequence[Place],
    floor: float,
    sampling: tuple[float, int] | None = None,
    by_row: bool = False,
) -> PathTry:
    """`sampling` is the temperature and top-k that the logprobs should be drawn by; without it they are greedy."""
    own, divergences = _own_places(texts), [place.divergence for place in places]
    surprise, temperature = 0.0, None
    if sampling:
        draws = Draws([(place.token, place.reference) for place in own], sampling[1])
        forbidden = [own[at] for at in draws.outsiders()]
        surprise, temperature = draws.surprise(sampling[0]), (sampling[0], round(draws.temperature(), 3))
    else:
        forbidden = [place for place in own if margin(place.token, place.reference) > NOT_ITS_TOP]
    row = rows.worst_row(texts, places) if by_row else None
    shown = [place for place in places if row is None or place.text is texts[row.number - 1]]
    worst = min(CLEARLY_BAD, max((place.divergence for place in shown), default=0.0))
    suspects = forbidden or [place for place in shown if place.divergence >= worst > 1e-3]
    first = min(suspects, key=lambda place: place.at, default=None)
    return PathTry(
        label,
        len(places) or len(own),
        fmean(divergences) if divergences else None,
        tail(divergences) if divergences else 0.0,
        floor,
        len(forbidden),
        round(surprise, 2),
        temperature,
        _in_context(session, first) if first else None,
        _marked(session, first.text, suspects) if first else [],
        worst_row=row,
        agreement=fmean([margin(place.token, place.reference) <= NOT_ITS_TOP for place in places] or [1.0]),
    )
