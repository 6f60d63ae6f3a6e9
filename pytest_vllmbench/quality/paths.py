"""The ways through a server that the audit tries. Each runs other kernels, or other state.

Each request states all of its sampling, so that no default of the model or the server has a part in the
result. One question of `alone` makes a drafter nearly right, which is where a lenient accept rule shows.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

from msgspec.structs import replace

from ..client.session import Session
from ..errors import NotApplicable
from ..records.findings import Code, Flawed
from ..records.raw import Prompt, Reply
from ..records.results import PathTry
from ..workloads import prose
from ..workloads.divergence import TOP, spread, top
from ..workloads.formulas import most_at_once
from .audit import rate_all, summed_up
from .decoded import Decoded, covered
from .known_bugs import ZERO_LOGPROBS
from .passages import NEXT_TURN, OPENINGS, QUESTIONS, RETELL
from .scorer import Scorer

TEMPERATURES = (0.6, 1.5)  # not 1, where a temperature that is ignored or applied twice would not show
TOP_P = 0.9999  # cuts nothing that could be seen; with top-k alone, vLLM's CPU build dies under speculation
FIRST_DRAWS = 192
LOAD = 128  # requests before the last path
LONGEST_CACHED = 17_000


@dataclass(frozen=True)
class Sizes:
    """How much the audit may ask of this server."""

    tokens: int
    batch: int
    depth: int
    companion: int  # a prompt that takes several steps to prefill
    block: int | None  # of its prefix cache; None where that is off


class Paths:
    """Each method is one path. With `again`, it is the second and more careful try of a suspect."""

    def __init__(self, session: Session, scorer: Scorer, sizes: Sizes) -> None:
        self._session, self._scorer, self._sizes = session, scorer, sizes
        self._sent = 0
        self._first_token = 0.05

    def _ids(self, text: str) -> list[int]:
        return self._session.tokenize(Prompt.of(text).messages if self._session.description.chat else text)

    @cached_property
    def _questions(self) -> list[list[int]]:
        return [self._ids(question) for question in QUESTIONS]

    @cached_property
    def _openings(self) -> list[list[int]]:
        return [self._session.tokenize(opening) for opening in OPENINGS]

    def _long(self, length: int, seed: str) -> list[int]:
        """Cut in the middle, so that the template and the question stay."""
        ids = self._ids(self._session.nonce() + " ".join(prose.words(seed, length)) + RETELL)
        return ids if len(ids) <= length else ids[: length // 2] + ids[len(ids) - (length - length // 2) :]

    def _decode(
        self, prompts: Sequence[list[int]], tokens: int, at_once: int = 1, **fields: Any
    ) -> list[Decoded]:
        asked: dict[str, Any] = {"logprobs": TOP} if self._scorer.top else {}
        replies = self._session.ask(
            [self._session.probe(ids, tokens, **asked | fields) for ids in prompts], at_once
        )
        self._sent += len(prompts)
        return self._texts(prompts, replies)

    def _texts(self, prompts: Sequence[list[int]], replies: Sequence[Reply]) -> list[Decoded]:
        if not all(reply.token_ids for reply in replies):
            raise NotApplicable("the server returns no token ids")
        if self._scorer.top and not all(reply.ratings for reply in replies):
            raise Flawed(Code.FAILED_REQUEST, ZERO_LOGPROBS)  # it gave them at boot
        return [Decoded(ids, reply) for ids, reply in zip(prompts, replies, strict=True)]

    def _on_each_replica(self, prompts: Sequence[list[int]], tokens: int) -> list[Decoded]:
        """Sends each prompt once for each replica, in a row, since a router may take those in turn."""
        replicas = self._session.description.replicas
        return self._decode([ids for ids in prompts for _ in range(replicas)], tokens)

    def _against_prefill(
        self, label: str, texts: Sequence[Decoded], again: bool, by_row: bool = False
    ) -> PathTry:
        places, floor = rate_all(self._scorer, texts, again)
        if self._session.description.replicas > 1:
            by_row = len(texts) > 1
            floor = 0.0  # two scorings may come from two replicas, so their gap may be the very fault
        return summed_up(self._session, label, texts, places, max(floor, self._scorer.floor), by_row=by_row)

    def alone(self, again: bool, label: str = "for a lone request") -> PathTry:
        texts = self._on_each_replica(self._questions[:2], self._sizes.tokens)
        self._first_token = (texts[0].reply.first_token or 0) - texts[0].reply.sent
        return self._against_prefill(label, texts, again)

    def short(self, again: bool) -> PathTry:
        openings = self._openings if again else self._openings[:4]  # so few tokens can be unlucky
        return self._against_prefill("after a very short prompt", self._on_each_replica(openings, 4), again)

    def batch(self, again: bool) -> PathTry:
        count = self._sizes.batch
        if count < 2:
            raise NotApplicable("it serves one request at a time")
        # Five prompts in turn: no row then has the prompt of a row that is a power of two away.
        texts = self._decode(
            list(islice(cycle(self._questions), count)),
            self._sizes.tokens // 2 + count // 4,
            count,
            together=True,
        )
        served = most_at_once([(text.reply.first_token or 0, text.reply.ended + 1e-9) for text in texts])
        return self._against_prefill(f"in a batch of {served}", texts, again, by_row=True)

    def beside(self, again: bool) -> PathTry:
        if self._sizes.batch < 2:
            raise NotApplicable("it serves one request at a time")
        session, prompts = self._session, self._questions[1 : min(3, self._sizes.batch)]
        long, asked = (
            self._long(self._sizes.companion, "beside"),
            self._scorer.top and TOP,
        )
        requests = [
            session.probe(ids, self._sizes.tokens // 2, at=0.0, together=True, logprobs=asked or None)
            for ids in prompts
        ]
        # It arrives once they have begun to decode.
        replies = session.ask(
            [*requests, session.probe(long, 1, at=self._first_token, together=True)], len(requests) + 1
        )
        texts = self._texts(prompts, replies[:-1])
        return self._against_prefill(f"beside a long prompt of {len(long)} tokens", texts, again)

    def depth(self, again: bool) -> PathTry:
        ids = self._long(self._sizes.depth, "depth")
        return self._against_prefill(
            f"at a depth of {len(ids)} tokens", self._on_each_replica([ids], self._sizes.tokens), again
        )

    def _with_hits(self, ids: list[int], tokens: int, salt: str) -> tuple[Decoded, float | None]:
        """Sends a prompt again. Behind a router, that takes until it reaches a replica which has seen it."""
        for _ in range(self._session.description.replicas):
            before = self._session.scrape()
            (text,) = self._decode([ids], tokens, salt=salt)
            if (hits := self._session.cache_hits([text.reply], before)) != 0:
                break
        return text, hits

    def cache(self, again: bool) -> PathTry:
        """A prompt cold, then the same from the cache, then a second turn whose hit reaches into the first answer."""
        block, tokens = self._sizes.block, self._sizes.tokens // 2
        if block is None:
            raise NotApplicable("its prefix cache is off")
        room = min(LONGEST_CACHED, (self._session.context_limit or LONGEST_CACHED) - 2 * tokens - 32)
        # Speculation drops the last block of a hit. The answer crosses the edge of the next one.
        length = block * max(3, -(-256 // block)) - tokens // 2
        while True:
            ids, salt = self._long(min(length, room), "cache"), secrets.token_hex(12)
            (cold,) = self._decode([ids], tokens, salt=salt)
            warm, hits = self._with_hits(ids, tokens, salt)
            if hits != 0:
                break
            if length >= room:
                raise NotApplicable(f"a prompt of {len(ids)} tokens got no hit in the prefix cache")
            length *= 4  # a hybrid model's blocks may be larger than it says
        (turn,) = self._decode([cold.ids + self._session.tokenize(NEXT_TURN)], tokens, salt=salt)
        # One rating from the first answer on covers all three.
        whole = Decoded(ids, replace(turn.reply, token_ids=turn.ids[len(ids) :]))
        ratings = self._scorer.rate(ids, whole.reply.token_ids, again)
        places = [
            *covered(warm, whole, ratings),
            *covered(turn, whole, ratings),
            *covered(cold, whole, ratings)[tokens // 2 :],
        ]
        label = (
            f"on a cache hit of {hits:g} tokens"
            if hits
            else "on a repeated prompt, with no proof of a cache hit"
        )
        return summed_up(self._session, label, [cold, warm, turn], places, self._scorer.floor)

    @property
    def _top_k(self) -> int:
        if not self._scorer.top:
            raise NotApplicable("it gives no logprobs while it decodes")
        return self._scorer.top * 3 // 5  # fewer than are listed, so that ties at the edge can be seen

    def _drawn(
        self, prompts: Sequence[list[int]], tokens: int, temperature: float
    ) -> tuple[list[Decoded], tuple[float, int], bool]:
        """Unseeded, as most requests are. Also gives what their logprobs say they were drawn by, and if those are raw."""
        top_k = self._top_k
        fields = {"temperature": temperature, "top_k": top_k, "top_p": TOP_P, "logprobs": self._scorer.top}
        texts = self._decode(prompts, tokens, min(self._sizes.batch, 16), **fields)
        # With a processed `logprobs-mode`, they have the temperature and top-k in them already.
        raw = any(min(rating.values()) > -1000 for text in texts for rating in text.reply.ratings)
        return texts, (temperature if raw else 1.0, top_k), raw

    def sampled(self, again: bool) -> PathTry:
        prompts = [self._questions[0], self._questions[0], *self._questions[1:3]] * (4 if again else 1)
        texts, sampling, raw = self._drawn(prompts, self._sizes.tokens, TEMPERATURES[1])
        places, floor = rate_all(self._scorer, texts[:4], again) if raw else ([], 0.0)
        return summed_up(
            self._session, "when sampled", texts, places, max(floor, self._scorer.floor), sampling
        )

    def sampler(self, again: bool) -> PathTry:
        """Many first tokens: they are cheap, and no draft has a part in them."""
        top_k, asked = (
            self._top_k,
            self._decode(self._openings, 1, min(self._sizes.batch, 16), logprobs=self._scorer.top),
        )
        firsts = [(text.prompt, top(text.reply.ratings[0], top_k)) for text in asked]
        temperature = max(TEMPERATURES, key=lambda t: max(spread(rating, t) for _, rating in firsts))
        telling = max(firsts, key=lambda first: spread(first[1], temperature))[0]
        flattest = min(firsts, key=lambda first: max(first[1].values()))[0]  # here a lost top-k shows most
        prompts = islice(cycle([telling, telling, telling, flattest]), FIRST_DRAWS * (4 if again else 1))
        texts, sampling, _ = self._drawn(list(prompts), 1, temperature)
        return summed_up(self._session, "in the sampler", texts, [], 0.0, sampling)

    def after(self, again: bool) -> PathTry:
        served = max(self._sent, self._session.scrape().counters.get("finished", 0))
        if served < LOAD:
            self._decode(
                list(islice(cycle(self._openings), LOAD - int(served))), 1, min(self._sizes.batch, 16)
            )
        return self.alone(again, "after the load")
