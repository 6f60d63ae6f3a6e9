"""Learning what stands behind a URL: one engine, replicas, prefill apart from decode, or a cache of its own."""

import re
import secrets
import time
from itertools import pairwise

from msgspec.structs import replace

from ..client.session import Session
from ..errors import ServerError
from ..records.raw import Batch, Prompt
from ..workloads import prose

WORDS = 320  # more than one chunk of LMCache, which is 256 tokens
TOKENS = 2
NEARLY_ALL = 0.9
COUNTERS_TRAIL = 0.2  # seconds
IDLE_SCRAPES = 4


def _send(session: Session, prompt: Prompt, salt: str) -> Batch:
    request = session.request(prompt, TOKENS, force=True, salt=salt + secrets.token_hex(8))
    return session.measure([request], 1)


def _learn(session: Session, **found: object) -> None:
    session.description = replace(session.description, **found)


def _workers(session: Session) -> list[str]:
    """Lists the servers behind a vllm-router, which may name each rank of one as URL@RANK."""
    urls = session.control.optional("list_workers").get("urls")
    listed = urls if isinstance(urls, list) else []
    return list(dict.fromkeys(re.sub(r"@\d+$", "", str(url)) for url in listed))


def _require_all_named(session: Session, batches: list[Batch]) -> None:
    """Raises unless launch.metrics_urls are the very servers that answer us."""
    named, workers = len(session.endpoint.metrics_urls), _workers(session)
    if workers and len(workers) != named:
        raise ServerError(
            f"launch.metrics_urls: names {named} server(s), and the router has {len(workers)}: "
            f"{', '.join(workers)}; name exactly those, or bring back the one that it has lost"
        )
    if any(batch.counters.get("finished") == 0 and not batch.replies[0].error for batch in batches):
        raise ServerError(
            "launch.metrics_urls: none of these servers counted a request that we sent; "
            "name each server that stands behind launch.url"
        )


def _learn_replicas(session: Session, batch: Batch) -> None:
    """A router passes /metrics on to one replica, whose counters miss requests or seem to fall."""
    scrapes = [session.scrape() for _ in range(IDLE_SCRAPES)]
    jumps = any(later.restarted_since(earlier) for earlier, later in pairwise(scrapes))
    is_partial = jumps or batch.restarted or batch.counters.get("finished") == 0
    if is_partial or not scrapes[0].counters:
        replicas = max(len(_workers(session)), 2 if is_partial else 1)
        _learn(session, replicas=replicas, partial_metrics=is_partial, counters=None if is_partial else False)


def learn_topology(session: Session, has_connector: bool, salt: str) -> None:
    """Sends one new prompt under several salts, and sees what the counters and the cache make of it."""
    description, urls = session.description, session.endpoint.metrics_urls
    words = max(WORDS, 2 * (description.block or 0) * has_connector)
    words = min(words, (session.context_limit or 3 * words) // 3)
    prompt = Prompt.of(f"{secrets.randbelow(10**9)} {' '.join(prose.words('salt', words))}")
    before = session.scrape()
    first = _send(session, prompt, salt)
    if first.replies[0].error:  # the first real test will say why
        return
    if urls:
        time.sleep(COUNTERS_TRAIL)
        counted = session.scrape().since(before)
        twice = (counted.get("finished"), counted.get("generation_tokens")) == (2, TOKENS + 1)
        _learn(session, replicas=len(urls), counts_twice=twice)
    else:
        _learn_replicas(session, first)
    whole = NEARLY_ALL * (first.replies[0].prompt_tokens or 0)
    if (first.replies[0].cached_tokens or 0) > whole:
        _learn(session, hands_over=True, cached_tokens=False)
    elif first.counters.get("external_cache_hits", 0) > whole:
        _learn(session, hands_over=True)
    again = [_send(session, prompt, salt) for _ in range(session.description.replicas)]
    if urls:
        _require_all_named(session, [first, *again])
    hits = [batch.cache_hits for batch in again if batch.cache_hits is not None]
    if hits and description.takes("cache_salt"):
        _learn(session, obeys_salt=not any(hits))


def unseen_counters(session: Session) -> str:
    """Says what is missing where replicas stand behind a router, and the preset does not name them."""
    description = session.description
    if description.replicas == 1 or session.endpoint.metrics_urls:
        return ""
    seen = "its /metrics shows one replica at a time" if description.partial_metrics else "it has no /metrics"
    urls = ", ".join(f"{url}/metrics" for url in _workers(session)) or "the /metrics of each replica"
    return (
        f"the server is a router, and {seen}, so acceptance, restarts and other clients are not seen; "
        f"set launch.metrics_urls: [{urls}]"
    )
