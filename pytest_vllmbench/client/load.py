"""Sending a batch from one process, in a closed loop or on a schedule."""

import asyncio
import gc
import marshal
import resource
import ssl
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter, process_time
from typing import IO, Any
from urllib.parse import urlsplit

import uvloop

from ..errors import InvalidMeasurement
from ..files import MIB
from ..records.raw import Batch, ClientLoad, Endpoint, Reply, Request
from .stream import parse
from .wire import Exchange, Wire, encode

IDLE_LIMIT = 2.5  # uvicorn closes an idle socket after 5 s
TICK = 0.02
KEPT_IN_MEMORY = 2 * MIB  # of a round's responses; the rest waits in a temporary file
PLAIN = 2  # the last version of marshal that does not look for shared objects
LARGE_ROUND = 1000  # requests
SPARE_FILES = 256
BYTES_PER_STALL = 64_000  # each 16,000 tokens or so of prompt add one `stall` to the wait for a first token


def raise_file_limit(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + SPARE_FILES
    if 0 <= soft < wanted:
        if 0 <= hard < wanted:
            raise InvalidMeasurement(
                f"{connections} streams need {wanted} open files, and the hard limit is {hard}; "
                "have root raise `nofile` in /etc/security/limits.conf, or set client.processes"
            )
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Load:
    """Sends one batch, and watches its deadlines and its own lag."""

    def __init__(
        self, endpoint: Endpoint, requests: list[Request], concurrency: int | None, shelf: IO[bytes]
    ) -> None:
        self.endpoint, self.requests, self.concurrency = endpoint, requests, concurrency
        self.payloads = [encode(endpoint, request) for request in requests]
        self.longest = max(map(len, self.payloads))
        self.shelf = shelf
        parts = urlsplit(endpoint.url)
        self.tls = ssl.create_default_context(cafile=endpoint.ca_file) if parts.scheme == "https" else None
        self.host, self.port = parts.hostname or "", parts.port or (443 if self.tls else 80)
        self.connections: set[Wire] = set()
        self.idle: list[Wire] = []
        self.ended: list[tuple[int, Exchange, int]] = []  # each with its request, and its bytes on the shelf
        self.lags: list[float] = []
        self.retries = 0
        self.answered = 0.0
        self.gave_up: str | None = None
        self.main: asyncio.Task[Any] | None = None
        self.swallowed: BaseException | None = None

    async def connect(self) -> Wire:
        opening = asyncio.get_running_loop().create_connection(Wire, self.host, self.port, ssl=self.tls)
        _, connection = await asyncio.wait_for(opening, self.endpoint.stall)
        self.connections.add(connection)
        return connection

    async def open_ahead(self, count: int) -> None:
        # In waves, to stay inside the server's accept queue. A failure shows up again on sending.
        for done in range(0, count, 128):
            wave = [self.connect() for _ in range(min(128, count - done))]
            opened = await asyncio.gather(*wave, return_exceptions=True)
            self.idle += [found for found in opened if isinstance(found, Wire)]
            for found in opened:
                if isinstance(found, BaseException) and not isinstance(found, Exception):
                    raise found
        for connection in self.idle:
            connection.idle_since = perf_counter()

    def reuse(self) -> Wire | None:
        while self.idle:
            connection = self.idle.pop()
            if connection.open and perf_counter() - connection.idle_since < IDLE_LIMIT:
                return connection
            connection.abort()
            self.connections.discard(connection)
        return None

    async def send(self, index: int, scheduled: float | None) -> None:
        exchange = Exchange(scheduled)
        if self.gave_up:
            exchange.error = f"not sent: {self.gave_up}"
        else:
            connection = self.reuse()
            if connection is not None:
                await connection.send(self.payloads[index], exchange)
                if not exchange.size and not exchange.timed_out:  # closed under us while idle
                    self.retries += 1
                    connection, exchange = None, Exchange(scheduled)
            try:
                if connection is None:
                    connection = await self.connect()
                    await connection.send(self.payloads[index], exchange)
                self.idle.append(connection)
            except (OSError, asyncio.TimeoutError) as error:
                exchange.error = f"cannot connect to {self.host}:{self.port}: {error or 'timed out'}"
        self.answered = self.answered if exchange.error else exchange.ended
        self.payloads[index] = b""
        try:
            self.ended.append((index, exchange, self.shelf.write(marshal.dumps(exchange.tape, PLAIN))))
        except OSError as error:
            raise InvalidMeasurement(f"the responses cannot be kept: {error.strerror}; set TMPDIR") from None
        exchange.tape.clear()

    def replies(self) -> list[Reply]:
        """Parses all responses. While any request is timed, they are only put away."""
        self.shelf.seek(0)
        found = {}
        for index, exchange, size in self.ended:
            exchange.tape = marshal.loads(self.shelf.read(size))
            exchange.unwind()
            reply = parse(exchange)
            found[index] = reply.compact() if len(self.requests) > LARGE_ROUND else reply
            exchange.stamps.clear()
            exchange.pieces.clear()
        return [found[index] for index in range(len(self.requests))]

    async def keep_one_in_flight(self, indices: Iterator[int]) -> None:
        for index in indices:
            await self.send(index, None)

    async def follow_schedule(self, started: float) -> None:
        slots = asyncio.Semaphore(self.concurrency or len(self.requests))

        async def arrive(index: int, scheduled: float) -> None:
            async with slots:
                await self.send(index, scheduled)

        tasks = []
        for index, request in enumerate(self.requests):
            scheduled = started + (request.prompt.at or 0.0)
            while (wait := scheduled - perf_counter()) > 0 and not self.gave_up:
                await asyncio.sleep(min(wait, 1.0))
            tasks.append(asyncio.create_task(arrive(index, scheduled)))
        await asyncio.gather(*tasks)

    async def watch(self) -> None:
        while True:
            due = perf_counter() + TICK
            await asyncio.sleep(TICK)
            now = perf_counter()
            self.lags.append(max(0.0, now - due))
            if len(self.lags) % 10 == 0:
                self.enforce_deadlines(now)

    def enforce_deadlines(self, now: float) -> None:
        stall, busy = self.endpoint.stall, [connection for connection in self.connections if connection.busy]
        late = [c for c in busy if now - c.exchange.sent >= min(stall, self.endpoint.deadline)]
        if not late:
            return
        prefill = stall * (self.longest // BYTES_PER_STALL)
        deadline, progress = self.endpoint.deadline + prefill, {c: c.last_progress() for c in busy}
        # A request that waits for its first token may be in the queue behind one that gets on.
        moved = max(self.answered, *(time or 0.0 for time in progress.values()))
        is_prefilling = None in progress.values()
        for connection in late:
            exchange, last = connection.exchange, progress[connection]
            if last is None and now - max(exchange.sent, moved) > stall + prefill:
                reason = f"no first token came within {stall + prefill:g} s (timeouts.stall)"
            elif last is not None and now - last > stall + prefill * is_prefilling:
                reason = f"the stream stalled for {stall:g} s (timeouts.stall)"
            elif now - exchange.sent > deadline:
                reason = f"the request ran past its deadline of {deadline:g} s (timeouts.request)"
            else:
                continue
            exchange.timed_out, self.gave_up = True, "an earlier request timed out"
            connection.abort(reason)

    def pass_on(self, error: BaseException | None) -> None:
        """The loop would only log what a signal handler raises, such as pytest-timeout's failure."""
        if error and self.main and not self.swallowed:
            self.swallowed = error
            self.main.cancel()

    def on_loop_error(self, loop: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if "transport" not in context or not isinstance(error, Exception):  # else its request has failed
            self.pass_on(error)

    async def run(self, wait_for_start: Callable[[], float]) -> tuple[float, ClientLoad]:
        self.main = asyncio.current_task()
        asyncio.get_running_loop().set_exception_handler(self.on_loop_error)
        scheduled = self.requests[0].prompt.at is not None
        streams = min(self.concurrency or 64, len(self.requests))
        await self.open_ahead(streams)
        started, cpu = wait_for_start(), process_time()
        watcher = asyncio.create_task(self.watch())
        watcher.add_done_callback(lambda task: None if task.cancelled() else self.pass_on(task.exception()))
        try:
            if scheduled:
                await self.follow_schedule(started)
            else:
                indices = iter(range(len(self.requests)))
                await asyncio.gather(*(self.keep_one_in_flight(indices) for _ in range(streams)))
        finally:
            watcher.cancel()
            for connection in self.connections:
                connection.abort("interrupted")
        share = (process_time() - cpu) / max(perf_counter() - started, TICK)
        lag = sorted(self.lags)[int(0.99 * (len(self.lags) - 1))] if self.lags else 0.0
        return started, ClientLoad(share, lag * 1000, self.retries)


def send_batch(
    endpoint: Endpoint,
    requests: list[Request],
    concurrency: int | None,
    wait_for_start: Callable[[], float] = perf_counter,
) -> Batch:
    """Prompts with an `at` arrive then, and `concurrency` only caps them."""
    if asyncio._get_running_loop():  # an async test's loop cannot be nested
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(send_batch, endpoint, requests, concurrency).result()
    raise_file_limit(min(concurrency or 4096, len(requests)))
    shelf = tempfile.SpooledTemporaryFile(KEPT_IN_MEMORY, buffering=MIB)  # noqa: SIM115  closed below
    load = _Load(endpoint, requests, concurrency, shelf)
    collecting = gc.isenabled()
    gc.disable()  # a full collection in a pytest process pauses the loop for tens of ms
    try:
        started, client = uvloop.run(load.run(wait_for_start))
        replies = load.replies()
    finally:
        with suppress(OSError):  # a full disk has been reported
            shelf.close()
        if collecting:
            gc.enable()
        if load.swallowed:
            raise load.swallowed from None
    return Batch(requests, replies, started, concurrency, client=client)
