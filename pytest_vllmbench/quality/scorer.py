"""The server's own prefill as a reference: how likely is each token of a given text?

Prompt logprobs rate a whole text in one request. But they take memory that vLLM has not set aside, some servers
refuse them, some corrupt them for short prompts, and with LoRA they can kill an engine that serves anything
else in the same step. So they are checked before they are believed, and where they
will not do, single places are rated by asking for the one token that follows.
"""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from math import inf
from statistics import fmean, median
from typing import Any

from ..client.control import REFUSALS, Refused
from ..client.session import Session
from ..errors import NotApplicable
from ..records.description import Task
from ..records.findings import Code, Flawed
from ..records.raw import Rating
from ..workloads import prose
from ..workloads.divergence import TOP, kl
from .passages import PROSE, QUESTIONS

PADDED = 576  # past the largest CUDA graph, up to which vLLM can corrupt prompt logprobs under MTP
GARBAGE = 0.3  # a median KL between two ways of rating that no healthy server comes near
MOST_PLACES = 24
COMPANY = 8
CACHED_PLACES = 48
Ratings = dict[int, Rating]  # by place among the rated tokens


def require_ratings(session: Session) -> None:
    session.require_task(Task.GENERATE)
    if not session.description.takes("prompt_logprobs"):
        raise NotApplicable("only vLLM rates the tokens of a text")


def _some_places(count: int, most: int) -> range:
    """From the end, where a fault has had the longest to build up."""
    return range(count - 1, -1, -max(1, -(-count // most)))


class Scorer:
    """Rates texts on one boot. `limit` is the longest one that is safe to send with prompt logprobs."""

    def __init__(self, session: Session, limit: float) -> None:
        self._session, self._limit = session, min(limit, (session.context_limit or 1 << 30) - 1)
        self.top = session.description.logprobs

    @cached_property
    def _sample(self) -> list[int]:
        require_ratings(self._session)
        return self._session.tokenize(PROSE)[:64]

    def _whole(self, ids: list[int], start: int, length: int = 0) -> Ratings | None:
        """With prompt logprobs. Padding up to `length` goes behind the text, whose context it cannot change."""
        padded = ids + (self._sample * (1 + length // len(self._sample)))[: max(0, length - len(ids))]
        if len(padded) > self._limit or (self._session.description.lora and self._session.scrape().in_flight):
            return None
        body: dict[str, Any] = {"model": self._session.model, "prompt": padded, "prompt_logprobs": TOP}
        body |= {"max_tokens": 1, "temperature": 0, "top_p": 1, "cache_salt": secrets.token_hex(12)}
        body |= self._session.neutral()
        try:
            answer = self._session.control.call(f"{self._session.control.api}/completions", body)
            places = answer["choices"][0]["prompt_logprobs"][start : len(ids)]
            ratings = [
                {int(token): float(found["logprob"]) for token, found in place.items()} for place in places
            ]
        except Refused as refusal:
            if refusal.status not in REFUSALS:
                raise
            return None
        except (LookupError, TypeError, ValueError, AttributeError):
            return None
        return dict(enumerate(ratings)) if len(ratings) == len(ids) - start and all(ratings) else None

    def _places(self, ids: list[int], start: int, most: int = MOST_PLACES) -> Ratings:
        """One request for each place. In a long text they share a cache, and are fewer where it does not help."""
        count, long = len(ids) - start, len(ids) > PADDED
        salt, allowance, found = secrets.token_hex(12) if long else None, 2 * len(ids) + 8192, {}
        for place in _some_places(count, most) if self.top else ():
            before = self._session.scrape() if long else None
            reply = self._session.ask(
                [self._session.probe(ids[: start + place], 1, salt=salt, logprobs=self.top)]
            )[0]
            if not reply.ratings:
                raise Flawed(Code.FAILED_REQUEST, "the server did not return the logprobs of a token")
            found[place] = reply.ratings[0]
            hits = self._session.cache_hits([reply], before) if before else 0
            allowance -= start + place - int(hits or 0)
            if allowance < 0:
                break
        return found

    @cached_property
    def _padding(self) -> int | None:
        """The length from which prompt logprobs agree with the other way of rating; None if they never do."""
        ids = self._sample
        other = self._places(ids, 8, 5) or self._whole(ids, 8, PADDED)
        for length in (0, PADDED):
            found = self._whole(ids, 8, length)
            if (
                found
                and other
                and median(kl(rating, found[place]) for place, rating in other.items()) < GARBAGE
            ):
                return length
        return None

    @property
    def rates_whole_texts(self) -> bool:
        return self._padding is not None

    @property
    def needs_padding(self) -> bool:
        return bool(self._padding)

    def rate(self, prompt: list[int], tokens: list[int], careful: bool = False) -> Ratings:
        """Each place if that is safe, and else some. A `careful` rating is padded whether that seems needed or not."""
        ids, found = prompt + tokens, None
        if self._padding is not None:
            # The last chunk of a long text is a short batch too, so that gets a full length of padding.
            padded = PADDED if len(ids) < PADDED else len(ids) + PADDED
            found = self._whole(ids, len(prompt), padded) if careful or self._padding else None
            found = found or (None if self._padding else self._whole(ids, len(prompt)))
        if not (found := found or self._places(ids, len(prompt))):
            raise NotApplicable("this server gives no logprobs that can be trusted")
        return found

    def rate_in_company(self, prompt: list[int], tokens: list[int]) -> Ratings:
        """The same, in a batch with other requests."""
        session, ids = self._session, prompt + tokens
        if len(ids) > PADDED:
            return self.rate(prompt, tokens)
        if self._padding is None or session.description.lora:
            places = list(_some_places(len(tokens), MOST_PLACES)) if self.top else []
            requests = [
                session.probe(ids[: len(prompt) + at], 1, together=True, logprobs=self.top) for at in places
            ]
            replies = zip(places, session.ask(requests, COMPANY) if requests else [], strict=True)
            return {at: reply.ratings[0] for at, reply in replies if reply.ratings} or self.rate(
                prompt, tokens
            )

        def later() -> Ratings | None:
            time.sleep(0.05)  # so that the others are under way
            return self._whole(ids, len(prompt), max(self._padding or 0, len(ids)) + 7)

        company = [session.probe(session.tokenize(question), 8) for question in QUESTIONS[1:3]]
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(later)
            session.ask(company, len(company))
        return found.result() or self.rate(prompt, tokens)

    @cached_property
    def floor(self) -> float:
        """The server's own noise: the KL between two ratings of one text."""
        ids = self._session.tokenize(PROSE)
        return disagreement(self.rate(ids[:4], ids[4:]), self.rate_in_company(ids[:4], ids[4:]))

    @cached_property
    def cache_gap(self) -> float | None:
        """The KL between ratings that read the KV cache and a fresh prefill. None if no prompt hits the cache."""
        session, block = self._session, self._session.description.block
        if not (block and self.top):
            return None
        passage = session.tokenize(PROSE)[1 : CACHED_PLACES + 1]
        length = 2 * block + 64  # speculation drops the last block of a hit
        context = session.tokenize(session.nonce() + " ".join(prose.words("cache", length)))[:length]
        if length + len(passage) >= (session.context_limit or inf):
            return None
        salt, cached, allowance = secrets.token_hex(12), {}, 2 * length + 8192
        for place in reversed(range(len(passage) + 1)):
            before = session.scrape()
            (reply,) = session.ask(
                [session.probe(context + passage[:place], 1, salt=salt, logprobs=self.top)]
            )
            hits = session.cache_hits([reply], before) or 0
            if hits and reply.ratings:
                cached[place] = reply.ratings[0]
            allowance -= length + place - int(hits)
            if allowance < 0:
                return None
        if len(cached) < CACHED_PLACES // 2:
            return None
        requests = [session.probe(context + passage[:place], 1, logprobs=self.top) for place in cached]
        replies = zip(cached, session.ask(requests), strict=True)
        fresh = {place: reply.ratings[0] for place, reply in replies if reply.ratings}
        return disagreement(cached, fresh)


def disagreement(one: Ratings, other: Ratings) -> float:
    return fmean([kl(one[place], other[place]) for place in one.keys() & other.keys()] or [0.0])
