"""The floor for a client's cost: uvloop and httptools, with no parsing. Arguments: PORT STREAMS REQUESTS TOKENS."""

import asyncio
import json
import sys
import time
from typing import cast

import httptools
import uvloop

PORT, STREAMS, REQUESTS, TOKENS = map(int, sys.argv[1:])
OPTIONS = {"include_usage": True, "continuous_usage_stats": True}
BODY = json.dumps(
    {"prompt": "word " * 128, "max_tokens": TOKENS, "stream": True, "stream_options": OPTIONS}
).encode()
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)
ttfts: list[float] = []


class Reader(asyncio.Protocol):
    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.left, self.sent = REQUESTS // STREAMS, 0.0
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        if self.sent:
            ttfts.append(1000 * (time.perf_counter() - self.sent))
            self.sent = 0.0

    def on_message_complete(self) -> None:
        if self.left:
            self.left, self.sent = self.left - 1, time.perf_counter()
            self.transport.write(REQUEST)
        else:
            self.done.set_result(None)


async def main() -> None:
    loop = asyncio.get_running_loop()
    readers = [(await loop.create_connection(Reader, "127.0.0.1", PORT))[1] for _ in range(STREAMS)]
    started = time.perf_counter()
    for reader in readers:
        reader.on_message_complete()
    await asyncio.gather(*(reader.done for reader in readers))
    print(json.dumps({"ttfts": ttfts, "rate": REQUESTS * TOKENS / (time.perf_counter() - started)}))


uvloop.run(main())
