"""Texts that the server decoded, and the places in them that its prefill has rated."""

from dataclasses import dataclass
from functools import cached_property

from ..records.raw import Rating, Reply, first_difference
from ..workloads.divergence import kl, margin
from .scorer import Ratings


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

    @cached_property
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
