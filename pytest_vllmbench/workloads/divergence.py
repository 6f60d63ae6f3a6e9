"""How far two ratings of the same tokens are apart, and whether tokens were drawn as their ratings say."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import exp, log, sqrt
from statistics import fmean

import msgspec

from ..records.raw import Rating
from ..records.results import Price, RatedText
from .formulas import percentile

TOP = 5
_LEAST = 1e-6  # float32 cannot tell a smaller rest from none
_SAME = 1e-4


def best(rating: Rating) -> int:
    return max(rating, key=rating.__getitem__)


def top(rating: Rating, count: int = TOP) -> Rating:
    return dict(sorted(rating.items(), key=lambda pair: -pair[1])[:count])


def normalised(rating: Rating, temperature: float = 1.0) -> Rating:
    """As logprobs among these tokens alone."""
    peak = max(rating.values())
    total = log(sum(exp((value - peak) / temperature) for value in rating.values()))
    return {token: (value - peak) / temperature - total for token, value in rating.items()}


def _probabilities(rating: Rating) -> dict[int, float]:
    """With `logprobs-mode`, a server gives logits in place of logprobs."""
    rating = top(rating)
    peak = max(rating.values())
    logits = not -15 < peak <= _SAME or sum(map(exp, rating.values())) > 1.01
    return {token: exp(value) for token, value in (normalised(rating) if logits else rating).items()}


def kl(seen: Rating, reference: Rating) -> float:
    """KL(seen, reference) in nats, over the top tokens and one bucket for the rest. The true one is no smaller."""
    ours, theirs = _probabilities(seen), _probabilities(reference)
    # A token outside their top is at most as likely as the last one in it. Without this, two tops
    # with no token in common would have a divergence of 0.
    most = min(theirs.values())
    pairs = [(p, theirs.get(token, most)) for token, p in ours.items() if token in theirs or p > most]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(0.0, sum(p * log(max(p, _LEAST) / max(q, _LEAST)) for p, q in pairs if p > 0))


def spread(rating: Rating, temperature: float) -> float:
    """The variance of a drawn token's logprob. The larger it is, the fewer draws show a wrong temperature."""
    logprobs = normalised(rating, temperature).values()
    mean = sum(exp(value) * value for value in logprobs)
    return sum(exp(value) * (value - mean) ** 2 for value in logprobs)


def margin(token: int, rating: Rating) -> float:
    """How far a token is under the best one, or at least is if it is not listed."""
    return max(rating.values()) - rating.get(token, min(rating.values()))


def tail(values: Sequence[float]) -> float:
    return percentile(sorted(values), 0.99)


def _price(where: str, pairs: Sequence[tuple[Rating, Rating]]) -> Price:
    divergences = [kl(*pair) for pair in pairs]
    # In bfloat16 two tokens often tie, and then either is the best.
    agreement = fmean(margin(best(a), b) < _SAME or margin(best(b), a) < _SAME for a, b in pairs)
    change = fmean(abs(a[best(a)] - b.get(best(a), min(b.values()))) for a, b in pairs)
    return Price(where, fmean(divergences), tail(divergences), agreement, change)


def price_between(old: Sequence[RatedText], new: Sequence[RatedText]) -> Price | None:
    """Over the places that both rated in the same text: in the short ones or at depth, whichever is worse."""
    return _price_of(msgspec.msgpack.encode((old, new))) if old and new else None


@lru_cache(maxsize=16)  # each decision asks for the same few prices again
def _price_of(packed: bytes) -> Price | None:
    old, new = msgspec.msgpack.decode(packed, type=tuple[list[RatedText], list[RatedText]])
    theirs, groups = (
        {text.digest: text.ratings for text in new},
        defaultdict[str, list[tuple[Rating, Rating]]](list),
    )
    for text in old:
        for place, rating in text.ratings.items():
            if place in theirs.get(text.digest, ()):
                groups[text.name].append((rating, theirs[text.digest][place]))
    return max((_price(*group) for group in groups.items()), key=lambda price: price.kl, default=None)


@dataclass(frozen=True)
class Draws:
    """Sampled tokens, each with the raw logprobs that it was drawn from."""

    tokens: Sequence[tuple[int, Rating]]
    top_k: int

    def _allowed(self, rating: Rating) -> Rating:
        last = min(top(rating, self.top_k).values())
        return {token: value for token, value in rating.items() if value >= last - _SAME}

    def outsiders(self) -> list[int]:
        """The places of tokens that top-k rules out."""
        return [at for at, (token, rating) in enumerate(self.tokens) if token not in self._allowed(rating)]

    def surprise(self, temperature: float) -> float:
        """By how many deviations the tokens are likelier than that temperature would make them."""
        excess = variance = 0.0
        for token, rating in self.tokens:
            if token in (allowed := self._allowed(rating)):
                chances = {other: exp(value) for other, value in normalised(allowed, temperature).items()}
                mean = sum(chance * allowed[other] for other, chance in chances.items())
                excess += allowed[token] - mean
                variance += sum(chance * (allowed[other] - mean) ** 2 for other, chance in chances.items())
        return excess / sqrt(variance + 1)  # with little variance, one rare token is no evidence

    def temperature(self) -> float:
        """The likeliest one, from 0.05 to 20."""
        low, high = 0.05, 20.0
        for _ in range(12):
            middle = sqrt(low * high)
            low, high = (low, middle) if self.surprise(middle) > 0 else (middle, high)
        return sqrt(low * high)
