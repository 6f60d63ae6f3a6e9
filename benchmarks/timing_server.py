"""An OpenAI-style server that does as little as it can, and records when it really sent each chunk.

A request's arrival is the kernel's timestamp, so a late read by this process is part of the true TTFT.
GET /truth gives a row for each stream since the last call: arrival, first token, last token, tokens.
"""

import gc
import heapq
import json
import select
import socket
import struct
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

from pytest_vllmbench.workloads import prose

TTFT, TPOT = 0.1, 0.02
TIMED_TOKENS = 64  # a reply of another length is a client's probe
SO_TIMESTAMPNS = 35
WORDS = prose.words("answer", 4096)
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunk(data: object) -> bytes:
    event = f"data: {data if isinstance(data, str) else json.dumps(data, separators=(',', ':'))}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


@cache
def chunks(prompt: int, length: int, running_usage: bool, with_ids: bool) -> list[bytes]:
    """What to send at each token's time, in vLLM's wire format."""

    def event(choices: list[dict[str, Any]], done: int) -> bytes:
        data = {
            "id": "chatcmpl-8c782e6f8dd4c8f7",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": "m",
        }
        usage = {"prompt_tokens": prompt, "total_tokens": prompt + done, "completion_tokens": done}
        return chunk(data | {"choices": choices} | ({"usage": usage} if running_usage or not choices else {}))

    found = []
    for at in range(length):
        choice = {"index": 0, "delta": {"content": f" {WORDS[at]}"}, "logprobs": None}
        choice |= {
            "finish_reason": "length" if at == length - 1 else None,
            "token_ids": [at] if with_ids else None,
        }
        found.append(event([choice], at + 1))
    found[0] = (
        event([{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}], 0)
        + found[0]
    )
    found[-1] += event([], length) + chunk("[DONE]") + b"0\r\n\r\n"
    return found


def prompt_tokens(body: dict[str, Any]) -> int:
    if isinstance(body.get("prompt"), list):  # of token ids
        return len(body["prompt"])
    contents = [message["content"] for message in body.get("messages", [])] or [body.get("prompt", "")]
    texts = [
        part["text"]
        for content in contents
        for part in ([{"text": content}] if isinstance(content, str) else content)
    ]
    return sum(len(text.split()) for text in texts)


class Server:
    def __init__(self) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=8192)
        self.listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.poll = select.epoll()
        self.poll.register(self.listener, select.EPOLLIN)
        self.clients: dict[int, tuple[socket.socket, bytearray]] = {}
        self.due: list[tuple[float, int, int, socket.socket, list[bytes], list[float]]] = []
        self.truth: list[list[float]] = []
        self.tokenizes = True

    def answer(self, path: str, body: dict[str, Any]) -> object:
        if path == "/truth":
            truth, self.truth = self.truth, []
            return truth
        if path == "/book":
            return " ".join(prose.sentences("book", 5000))
        if path == "/tokenize":
            return {"tokens": [0] * prompt_tokens(body)}
        if path.endswith("completions"):
            usage = {"prompt_tokens": prompt_tokens(body), "completion_tokens": 1}
            return {"choices": [{"message": {"content": "Paris"}}], "usage": usage}
        return {"data": [{"id": "m", "owned_by": "vllm"}]} if path == "/v1/models" else ""

    def handle(self, client: socket.socket, path: str, body: dict[str, Any], arrived: float) -> None:
        self.tokenizes &= path != "/no-tokenizer"
        if path == "/tokenize" and not self.tokenizes:
            client.sendall(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
            return
        if not body.get("stream"):
            answer = self.answer(path, body)
            data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
            kind = b"text/plain" if isinstance(answer, str) else b"application/json"
            client.sendall(
                b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\ncontent-length: %d\r\n\r\n%s"
                % (kind, len(data), data)
            )
            return
        length = body.get("max_tokens") or body.get("max_completion_tokens") or 16
        running_usage = bool((body.get("stream_options") or {}).get("continuous_usage_stats"))
        pieces = chunks(prompt_tokens(body), length, running_usage, bool(body.get("return_token_ids")))
        self.truth.append(row := [arrived, 0.0, 0.0, length])
        client.sendall(HEAD)
        heapq.heappush(self.due, (arrived + TTFT, id(row), 0, client, pieces, row))
        if length == TIMED_TOKENS and not any(earlier[3] == length for earlier in self.truth[-9:-1]):
            print("load", flush=True)

    def read(self, number: int) -> None:
        client, pending = self.clients[number]
        try:
            data, stamps, _, _ = client.recvmsg(1 << 16, 64)
        except OSError:
            data = b""
        if not data:
            self.clients.pop(number)[0].close()
            return
        pending += data
        head, found, body = bytes(pending).partition(b"\r\n\r\n")
        size = head.lower().partition(b"content-length:")[2].split(b"\r\n")[0]
        if found and len(body) >= int(size or 0):
            pending.clear()
            seconds, nanoseconds = struct.unpack("qq", stamps[0][2]) if stamps else (time.time(), 0)
            with suppress(OSError):
                self.handle(
                    client, head.split()[1].decode(), json.loads(body or b"{}"), seconds + nanoseconds / 1e9
                )

    def send_due(self) -> None:
        while self.due and self.due[0][0] <= time.time():
            due, serial, at, client, pieces, row = heapq.heappop(self.due)
            row[2] = time.time()
            row[1] = row[1] or row[2]
            with suppress(OSError):
                client.sendall(pieces[at])
                if at + 1 < len(pieces):
                    heapq.heappush(self.due, (due + TPOT, serial, at + 1, client, pieces, row))

    def run(self) -> None:
        print(self.listener.getsockname()[1], flush=True)
        self.poll.register(sys.stdin, select.EPOLLIN)
        while True:
            for number, _ in self.poll.poll(max(0.0, self.due[0][0] - time.time()) if self.due else -1):
                if number == sys.stdin.fileno():  # the benchmark has ended
                    return
                if number == self.listener.fileno():
                    client = self.listener.accept()[0]
                    self.clients[client.fileno()] = client, bytearray()
                    self.poll.register(client, select.EPOLLIN)
                else:
                    self.read(number)
                self.send_due()
            self.send_due()


if __name__ == "__main__":
    gc.disable()
    Server().run()
