"""Generating text to compare: one request at a time and cold, so that test order changes nothing."""

import hashlib
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from ..client.session import Session
from ..records.raw import Prompt, Reply, Request, digest
from ..records.results import Output
from ..redact import scrub
from ..workloads import prose

PROMPTS = [
    "Name three rivers and the seas that they flow into.",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
    "Give two tips for keeping houseplants healthy.",
]
CACHED_SENTENCES = 40
CACHED_BLOCKS = 3  # speculation drops the last one of a hit


def prompt_id(prompt: Prompt) -> str:
    return digest([prompt.messages, prompt.fields] if prompt.fields else prompt.messages, 8)


def requests_for(session: Session, prompts: Sequence[Prompt], tokens: int, api: str) -> list[Request]:
    return [session.request(prompt, tokens, api=api, ids=True) for prompt in prompts]


def to_output(prompt: Prompt, replies: Sequence[Reply]) -> Output:
    """From the replies to repeats of one prompt."""
    texts = [r.generated + "".join(call.name + call.arguments for call in r.tool_calls) for r in replies]
    hashes = list(dict.fromkeys(hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts))
    shown = scrub(texts[0])
    token_ids = replies[0].token_ids if shown == texts[0] else []  # ids would spell out what was masked
    return Output(
        scrub(prompt.text)[:200],
        shown,
        hashes[0],
        token_ids,
        "within a boot" if hashes[1:] else "",
        hashes[1:],
        digest(replies[0].prompt_token_ids) if replies[0].prompt_token_ids else "",
    )


def cold_and_cached(
    session: Session, prompts: Sequence[Prompt], tokens: int, api: str, block: int, together: bool
) -> tuple[list[Reply], list[Reply], float | None]:
    """The first answers, the second ones, and the cached tokens if the server tells."""
    room = ((session.context_limit or 1 << 20) - tokens) // 24
    sentences = max(CACHED_SENTENCES, min(room, CACHED_BLOCKS * block // 12))  # one has 12 to 24 tokens
    starts = [session.nonce() + " ".join(prose.sentences(prompt.text, sentences)) for prompt in prompts]
    longer = [
        replace(prompt, messages=Prompt.of(f"{start}\n\n{prompt.text}").messages)
        for start, prompt in zip(starts, prompts, strict=True)
    ]
    requests = [
        session.request(prompt, tokens, api=api, ids=True, salt=secrets.token_hex(12)) for prompt in longer
    ]
    before = session.scrape()
    if together:
        cold, cached = (session.ask(requests, len(requests)) for _ in range(2))
    else:
        replies = session.ask([request for request in requests for _ in range(2)])
        cold, cached = replies[::2], replies[1::2]
    hits = session.cache_hits(cached, before)
    if hits == 0 and session.description.replicas > 1:  # each went to a replica that had not seen it
        times = session.description.replicas
        cached = session.ask([request for request in requests for _ in range(times + 1)])[times :: times + 1]
        hits = session.cache_hits(cached, before)
    return cold, cached, hits
