"""Spreading one batch over several client processes. Run as a module, this is one of them."""

import pickle
import subprocess
import sys
from contextlib import ExitStack
from time import perf_counter
from typing import IO, Any

from ..errors import InvalidMeasurement
from ..records.raw import Batch, ClientLoad, Endpoint, Request
from .load import send_batch


def _put(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe is not None
    pickle.dump(message, pipe)
    pipe.flush()


def _get(pipe: IO[bytes] | None) -> Any:
    assert pipe is not None
    try:
        return pickle.load(pipe)
    except EOFError:
        raise InvalidMeasurement("a client process ended before its share of the requests did") from None


def send_spread(
    endpoint: Endpoint, requests: list[Request], concurrency: int | None, processes: int
) -> Batch:
    count = min(processes, concurrency or processes, len(requests))
    if count <= 1:
        return send_batch(endpoint, requests, concurrency)
    with ExitStack() as stack:
        workers = []
        for _ in range(count):
            command = [sys.executable, "-m", __name__]
            worker = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            stack.callback(worker.kill)
            workers.append(worker)
        # Requests are dealt out by stream, so a process with more streams gets more of them.
        owner = [index % (concurrency or count) % count for index in range(len(requests))]
        for number, worker in enumerate(workers):
            share = [request for request, mine in zip(requests, owner, strict=True) if mine == number]
            _put(worker.stdin, (endpoint, share, concurrency and len(range(number, concurrency, count))))
        for worker in workers:
            _get(worker.stdout)  # its connections are open
        started = perf_counter()  # the monotonic clock is shared by all processes
        for worker in workers:
            _put(worker.stdin, started)
        parts: list[Batch] = [_get(worker.stdout) for worker in workers]
    replies = [iter(part.replies) for part in parts]
    client = ClientLoad(
        max(part.client.cpu_share for part in parts),
        max(part.client.lag_ms for part in parts),
        sum(part.client.retries for part in parts),
        count,
    )
    return Batch(requests, [next(replies[number]) for number in owner], started, concurrency, client=client)


def _work() -> None:
    def wait_for_start() -> float:
        _put(sys.stdout.buffer, "ready")
        return float(_get(sys.stdin.buffer))

    endpoint, requests, concurrency = _get(sys.stdin.buffer)
    batch = send_batch(endpoint, requests, concurrency, wait_for_start)
    batch.requests = []
    _put(sys.stdout.buffer, batch)


if __name__ == "__main__":
    _work()
