"""A language model in a few lines: for each context it has one ranking of a few words, in decode and in prefill."""

import functools
import math
import random
import zlib

WORDS = [
    "river",
    "stone",
    "light",
    "market",
    "garden",
    "window",
    "letter",
    "winter",
    "harbour",
    "music",
    "bread",
    "forest",
    "candle",
    "bridge",
    "meadow",
    "the",
    "of",
    "and",
    "a",
    "to",
    "in",
    "was",
    "with",
    "by.",
    "there.",
    "again,",
    "too,",
    "home.",
    "now.",
]  # a prime number of them, so that any stride visits all
TEXTS = {}  # of the ids that were given out
UNLISTED = -14.0


def id_of(piece):
    TEXTS[token := zlib.crc32(piece.strip().encode()) % 150_000] = f" {piece.strip()}"
    return token


IDS = [id_of(word) for word in WORDS]


def state_after(tokens, state=0):
    for token in tokens:
        state = zlib.crc32(b"%d " % token, state)
    return state


def _ranked(state, rank):
    return IDS[(state + rank * (1 + (state >> 8) % (len(IDS) - 1))) % len(IDS)]


def best(state):
    return _ranked(state, 0)


def _lead(state, script):
    return 0.02 if (state >> 20) % 100 < 100 * script.ties else 0.6 + (state >> 16) % 8 / 3


@functools.cache
def _by_rank(lead):
    return list(
        logprobs({rank: -lead - 0.5 * (rank - 1) if rank else 0.0 for rank in range(len(IDS))}).values()
    )


def true_rating(state, script):
    """The same as logprobs(logits()) where nothing is lossy, in a fifth of the time."""
    count, stride = len(IDS), 1 + (state >> 8) % (len(IDS) - 1)
    ranking = [IDS[at % count] for at in range(state % count, state % count + count * stride, stride)]
    return dict(zip(ranking, _by_rank(_lead(state, script)), strict=True))


def logits(state, script):
    """What both paths share."""
    lead = _lead(state, script)
    found = {_ranked(state, rank): -lead - 0.5 * (rank - 1) if rank else 0.0 for rank in range(len(IDS))}
    return shaken(found, script.lossy, random.Random(state)) if script.lossy else found


def shaken(found, deviation, rng):
    """Some places suffer far more than others, as where a mixture of experts picks another expert."""
    scale = deviation * rng.lognormvariate(0, 0.5)
    return {token: value + rng.gauss(0, scale) for token, value in found.items()}


def logprobs(found):
    total = math.log(sum(map(math.exp, found.values())))
    return {token: value - total for token, value in sorted(found.items(), key=lambda pair: -pair[1])}


def draw(rating, temperature, top_k, rng):
    tokens = list(rating)[: top_k if top_k > 0 else None]
    if not temperature:
        return tokens[0]
    return rng.choices(tokens, [math.exp(rating[token] / temperature) for token in tokens])[0]


def race(rating, temperature, rng):
    """Draws as vLLM does, with a random number for each token, so that a seed's draw outlasts slight noise."""
    return max(sorted(rating), key=lambda token: math.exp(rating[token] / temperature) / rng.expovariate(1))


def listed(rating, count, token):
    """As vLLM lists them: the token itself, and the best ones."""
    return {token: rating.get(token, UNLISTED)} | dict(list(rating.items())[:count])
