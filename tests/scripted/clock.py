"""A pytest plugin that times each chunk by when the scripted server says it was due.

Verdicts on differences of a percent or two can then be tested on a busy machine.
"""

import re

from msgspec.structs import replace

from pytest_vllmbench.client import load, processes
from pytest_vllmbench.records.raw import ClientLoad

_TIMES = ("sent", "ended", "first_response", "first_token", "first_answer", "last_token")
_parse, _send_batch = load.parse, processes.send_batch


def parse(exchange):
    due, exchange.sent = 0.0, 0.0
    for at, piece in enumerate(exchange.pieces):
        due = float(found[1]) if (found := re.search(rb'"due":([\d.e-]+)}', piece)) else due
        exchange.stamps[at] = exchange.ended = due
    return _parse(exchange)


def send_batch(endpoint, requests, concurrency):
    batch, free = _send_batch(endpoint, requests, concurrency), [1.0] * (concurrency or len(requests))
    for at, reply in enumerate(batch.replies):
        scheduled = None if requests[at].prompt.at is None else 1 + requests[at].prompt.at
        lane = free.index(min(free))
        start = max(free[lane], scheduled or 0)
        times = {name: start + time for name in _TIMES if (time := getattr(reply, name)) is not None}
        chunks = [start + time for time in reply.chunk_times]
        batch.replies[at] = replace(reply, scheduled=scheduled, chunk_times=chunks, **times)
        free[lane] = times["ended"]
    batch.started, batch.client = 1.0, ClientLoad()
    return batch


def pytest_configure():
    load.parse, processes.send_batch = parse, send_batch
