"""One HTTP connection that does no more than stamp the time and keep the bytes.

Requests are built and connections opened before the clock starts, and the bytes are parsed when the round
has ended.
"""

import asyncio
import json
from time import perf_counter
from typing import cast
from urllib.parse import urlsplit

import httptools

from ..files import MIB
from ..records.raw import Endpoint, Request

RESPONSE_LIMIT = 128 * MIB
Tape = list[float | bytes]  # the time of each read, and then the pieces of body in it


def encode(endpoint: Endpoint, request: Request) -> bytes:
    parts = urlsplit(endpoint.url)
    body = json.dumps(request.body, separators=(",", ":")).encode()
    target = f"{parts.path.rstrip('/')}/{request.route}" + (f"?{parts.query}" if parts.query else "")
    headers = {
        "host": parts.netloc,
        "content-type": "application/json",
        "accept": "text/event-stream",
        **request.headers,
        **{name.lower(): value for name, value in endpoint.headers.items()},
        "content-length": str(len(body)),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {target} HTTP/1.1\r\n{head}\r\n".encode() + body


class Exchange:
    """A response as it came off the wire, to be parsed later."""

    __slots__ = (
        "ended",
        "error",
        "pieces",
        "retry_after",
        "scheduled",
        "sent",
        "size",
        "stamps",
        "status",
        "tape",
        "timed_out",
    )

    def __init__(self, scheduled: float | None = None) -> None:
        self.scheduled = scheduled
        self.sent = self.ended = perf_counter()
        self.stamps: list[float] = []
        self.pieces: list[bytes] = []
        self.size = 0
        self.tape: Tape = []
        self.status: int | None = None
        self.retry_after: str | None = None
        self.error: str | None = None
        self.timed_out = False

    def unwind(self) -> None:
        """Gives each piece of the tape the time of the read that brought it."""
        now, stamp, keep = self.sent, self.stamps.append, self.pieces.append
        for item in self.tape:
            if isinstance(item, float):
                now = item
            else:
                stamp(now)
                keep(item)
        self.tape = []


class Wire(asyncio.Protocol):
    """One HTTP connection, which stamps each piece of a response as it arrives."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.exchange = Exchange()
        self.open = True
        self.idle_since = perf_counter()
        self._size = 0
        self._tape: Tape = []
        self._record = self.on_body = self._tape.append  # so the parser makes no Python call
        self._done: asyncio.Future[None] | None = None
        self._parser = httptools.HttpResponseParser(self)

    @property
    def busy(self) -> bool:
        return self._done is not None

    def last_progress(self) -> float | None:
        """When its last event came, if any has. Keep-alive comments do not count: a hung engine sends them too."""
        progress = False
        for item in reversed(self._tape):
            if isinstance(item, bytes):
                progress = progress or not item.startswith(b":") or b"data:" in item
            elif progress:
                return item
        return None

    def send(self, payload: bytes, exchange: Exchange) -> "asyncio.Future[None]":
        self.exchange = exchange
        done = self._done = asyncio.get_running_loop().create_future()
        exchange.sent = perf_counter()
        self.transport.write(payload)
        return done

    def abort(self, reason: str | None = None) -> None:
        self.open = False
        self._finish(reason)
        self.transport.abort()

    def _hand_over(self) -> float:
        """Moves the tape into the exchange, and returns the time of the last read."""
        exchange = self.exchange
        last_read = next((item for item in reversed(self._tape) if isinstance(item, float)), exchange.sent)
        exchange.tape += self._tape
        exchange.size += self._size
        self._tape.clear()
        self._size = 0
        return last_read

    def _finish(self, error: str | None) -> None:
        last_read = self._hand_over()
        now = perf_counter() if error else last_read
        done, self._done = self._done, None
        if done is not None and not done.done():
            self.exchange.ended = self.idle_since = now
            self.exchange.error = error
            done.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._record(perf_counter())
        self._size += len(data)
        if self._size > RESPONSE_LIMIT:
            self.abort(f"the response is over the limit of {RESPONSE_LIMIT // MIB} MiB")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abort(f"the response is not valid HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self.open = False
        # A body may end with its connection; the stream parser tells whether it was whole.
        self._finish(None if self.exchange.status else "the server closed the connection")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self.exchange.retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.exchange.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.open = False
        self._finish(None)
