"""Comparing what the server decoded with what its prefill says of the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from ..client.session import Session
from ..records.raw import Rating, Reply, first_difference
from ..records.results import BadToken, PathTry
from ..redact import scrub
from ..workloads.divergence import Draws, best, kl, margin, tail
from .scorer import Ratings, Scorer, disagreement

MOST_SCORINGS = 8  # of one path
NOT_ITS_TOP = 0.01  # nats; tokens that tie have equal logprobs
CLEARLY_BAD = 0.5
CONTEXT = 16
MOST_MARKED = 256


@dataclass(frozen=True)
class Decoded:
    """A prompt, and the tokens that the server made after it."""

    prompt: list[int]
    reply: Reply

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.reply.token_ids


@dataclass(frozen=True)
class Place:
    """One decoded token, with what the reference says in its place."""

    text: Decoded
    at: int
    reference: Rating

    @property
    def token(self) -> int:
        return self.text.reply.token_ids[self.at]

    @property
    def divergence(self) -> float:
        """Where the server gives no logprobs while it decodes, a greedy token's margin stands in."""
        ratings = self.text.reply.ratings
        return kl(ratings[self.at], self.reference) if ratings else margin(self.token, self.reference)


def covered(text: Decoded, reference: Decoded, ratings: Ratings) -> list[Place]:
    """The places of a text that have the same context in another, which was rated."""
    if (shared := first_difference(text.ids, reference.ids)) is None:
        shared = min(len(text.ids), len(reference.ids))
    offset = len(text.prompt) - len(reference.prompt)
    places = range(min(len(text.reply.token_ids), shared - len(text.prompt) + 1))
    return [Place(text, at, ratings[at + offset]) for at in places if at + offset in ratings]


def rate_all(scorer: Scorer, texts: Sequence[Decoded], careful: bool) -> tuple[list[Place], float]:
    """Streams of one prompt mostly agree, so a few scorings cover a large batch.

    A `careful` rating also gives the server's own noise on these very texts.
    """
    found: list[list[Place]] = [[] for _ in texts]
    waiting, floors = set(range(len(texts))), list[float]()
    for _ in range(MOST_SCORINGS):
        if not waiting:
            break
        chosen = texts[index := min(waiting, key=lambda at: (len(found[at]), -len(texts[at].ids), at))]
        ratings = scorer.rate(chosen.prompt, chosen.reply.token_ids, careful)
        if careful and len(floors) < 3:
            floors.append(
                disagreement(ratings, scorer.rate_in_company(chosen.prompt, chosen.reply.token_ids))
            )
        for at in list(waiting):
            found[at] = max(found[at], covered(texts[at], chosen, ratings), key=len)
            if at == index or texts[at].ids == chosen.ids or len(found[at]) == len(texts[at].reply.token_ids):
                waiting.remove(at)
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
    worst = min(CLEARLY_BAD, max(divergences, default=0.0))
    suspects = forbidden or [
        place for place, found in zip(places, divergences, strict=True) if found >= worst > 1e-3
    ]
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
    )
