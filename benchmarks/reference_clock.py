"""A pytest plugin that times requests as the reference server of gate_time.py would, and adds the seconds up.

It replaces the same two functions of the client in the first release and in this one.
"""

import os
import re
from typing import Any

from msgspec.structs import replace

from pytest_vllmbench.client import load, processes

SLOTS, TOKENS_PER_SECOND = 8, 30
SHORTEST_ANSWER = 25  # tokens; the scripted server answers a question in fewer than a model does
_TIMES = ("ended", "first_response", "first_token", "first_answer", "last_token")
_client: Any = load
_spread: Any = processes
_parse, _send_batch = _client.parse, _spread.send_batch


def parse(exchange: Any) -> Any:
    """Each event says when it was due, from the start of its request's prefill."""
    due, exchange.sent = 0.0, 0.0
    for at, piece in enumerate(exchange.pieces):
        due = float(found[1]) if (found := re.search(rb'"due":([\d.e-]+)}', piece)) else due
        exchange.stamps[at] = exchange.ended = due
    return _parse(exchange)


def send_batch(endpoint: Any, requests: Any, concurrency: int | None) -> Any:
    """Prompts are prefilled one after the other, and no more streams decode than there are slots."""
    batch, prefilled = _send_batch(endpoint, requests, concurrency), 1.0
    clients, slots = [1.0] * (concurrency or len(requests)), [1.0] * SLOTS
    for at, reply in enumerate(batch.replies):
        client, slot = clients.index(min(clients)), slots.index(min(slots))
        start = max(clients[client], slots[slot], prefilled)
        times = {name: start + time for name in _TIMES if (time := getattr(reply, name)) is not None}
        chunks = [start + time for time in reply.chunk_times]
        batch.replies[at] = replace(reply, sent=clients[client], scheduled=None, chunk_times=chunks, **times)
        unsaid = max(0, SHORTEST_ANSWER - (reply.output_tokens or 0)) * (reply.finish_reason != "length")
        prefilled = times.get("first_token", start)
        clients[client] = slots[slot] = times["ended"] + unsaid / TOKENS_PER_SECOND
    batch.started, batch.client = 1.0, type(batch.client)()
    with open(os.environ["REFERENCE_LEDGER"], "a") as ledger:
        print(max(clients) - 1, file=ledger)
    return batch


def pytest_configure() -> None:
    _client.parse, _spread.send_batch = parse, send_batch
