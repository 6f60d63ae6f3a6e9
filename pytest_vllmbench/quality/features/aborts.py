"""Leaving a stream before its end, as a client that is stopped does."""

import time

from ...client.scrape import Scrape
from ...errors import ServerError
from ...workloads import prose
from ...workloads.divergence import margin
from .asker import REPEATING, STORY, Asker, Broken, Untold

LONG_ANSWER = 1024  # tokens
LONG_PROMPT = 400  # words
PATIENCE = 30.0  # seconds
POLL = 0.2
SPARE_BLOCKS = 1e-6  # of the KV cache, for rounding
SAME_ANSWER = 1.0  # nats


def _nudge(asker: Asker) -> Scrape:
    """Makes the engine take a step, since only that refreshes its gauges."""
    asker.complete("The", 1)
    time.sleep(POLL)
    return asker.session.scrape()


def _left_behind(before: Scrape, now: Scrape) -> str:
    if now.in_flight:
        return f"{now.in_flight:g} request(s) still run"
    held = now.gauges.get("kv_usage", 0) - before.gauges.get("kv_usage", 0)
    return f"{held:.2%} of the KV cache is still held" if held > SPARE_BLOCKS else ""


def _await_idle(asker: Asker, before: Scrape, when: str) -> None:
    aborted = asker.session.scrape()
    patience = min(PATIENCE, asker.session.endpoint.stall)
    deadline, nudges = time.monotonic() + patience, 1
    while problem := _left_behind(before, now := _nudge(asker)):
        if time.monotonic() > deadline:
            raise Broken(f"{patience:g} s after an abort {when}, {problem}")
        nudges += 1
    made = now.since(aborted).get("generation_tokens", 0) - nudges
    if made > _answer_tokens(asker) / 2:
        raise Broken(f"after an abort {when}, it made {made:g} more tokens")


def _answer_tokens(asker: Asker) -> int:
    return min(LONG_ANSWER, (asker.session.context_limit or 2 * LONG_ANSWER) // 2)


def abort(asker: Asker) -> None:
    session, tokens = asker.session, _answer_tokens(asker)
    first = asker.rated(REPEATING, 1) if asker.description.logprobs else None
    before = _nudge(asker)
    if before.in_flight:
        raise Untold("other clients use the server")
    long_prompt = " ".join(prose.words("abort", min(LONG_PROMPT, tokens // 3)))
    for when, prompt, events in (("in prefill", long_prompt, 0), ("in decode", STORY, 3)):
        body = asker.body(tokens, {"prompt": prompt, "ignore_eos": True, "stream": True})
        try:
            session.control.abandon(f"{session.control.api}/completions", body, events)
            _await_idle(asker, before, when)
        except ServerError as error:
            raise ServerError(f"after an abort {when}, {error}") from None
    if first and margin((again := asker.rated(REPEATING, 1)).ids[0], first.ratings[0]) > SAME_ANSWER:
        raise Broken(f"after the aborts it answers {again.text!r} where it had answered {first.text!r}")
    if before.in_flight is None:
        raise Untold("it still answers, and has no gauges to show that it went idle")
