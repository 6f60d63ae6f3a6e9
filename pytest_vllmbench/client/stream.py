"""Turning the stamped bytes of an event stream into a reply."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from ..files import MIB
from ..records.raw import Rating, Reply, ToolCall
from .pooled import pooled_reply
from .wire import Exchange

EVENT_LIMIT = 16 * MIB


class _Function(Struct, gc=False):
    """The name and arguments of a tool call, as far as they have come."""

    name: str | None = None
    arguments: str | None = None


class _ToolDelta(Struct, gc=False):
    """A piece of one tool call."""

    index: int = 0
    function: _Function | None = None


class _Delta(Struct, gc=False):
    """What a chat chunk adds."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolDelta] | None = None


class _Choice(Struct, gc=False):
    """The output in one chunk."""

    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: Any = None


class _Details(Struct, gc=False):
    """The part of usage that counts cached tokens."""

    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    """The server's token counts."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(Struct, gc=False):
    """One data line of a stream."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None
    error: Any = None


class _Broken(Exception):
    """The stream cannot be read any further."""


_decode = msgspec.json.Decoder(_Event).decode


def error_message(body: object) -> str:
    """The server's own words from an error body, whichever shape it has."""
    if isinstance(body, bytes):
        try:
            body = msgspec.json.decode(body)
        except (ValueError, msgspec.DecodeError, RecursionError):
            body = body.decode(errors="replace") if isinstance(body, bytes) else body
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return " ".join(str(body).split())[:500] or "no message"


def ratings_in(logprobs: Any) -> list[Rating]:
    """Reads a completion with return_tokens_as_token_ids. Any other shape gives none, as do mere zeros."""
    try:
        return [
            {int(name.split("token_id:")[1]): float(v) for name, v in top.items()}
            for top in logprobs["top_logprobs"]
            if any(top.values())
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        return []


def _events(exchange: Exchange) -> Iterator[tuple[float, bytes]]:
    """Each data line, with the time at which its last byte arrived."""
    # As a rule each piece is one whole event, and then no line needs to be put together.
    pieces = exchange.pieces
    whole = [piece[5:] for piece in pieces if piece.partition(b"\n")[2] == b"\n" and piece[:5] == b"data:"]
    if len(whole) == len(pieces) and len(body := b"".join(whole)) <= EVENT_LIMIT and b"\r" not in body:
        return zip(exchange.stamps, whole, strict=True)
    return _reassembled(exchange)


def _reassembled(exchange: Exchange) -> Iterator[tuple[float, bytes]]:
    pending = bytearray()
    for stamp, piece in zip(exchange.stamps, exchange.pieces, strict=True):
        lines = piece.splitlines()  # on bytes this splits at CR and LF only
        tail = lines.pop() if piece and piece[-1] not in b"\r\n" else b""
        if pending and lines:
            lines[0] = bytes(pending) + lines[0]
            pending.clear()
        if tail:
            pending += tail
        for line in lines:
            if len(line) > EVENT_LIMIT:
                raise _Broken(f"an event is over the limit of {EVENT_LIMIT // MIB} MiB")
            if line[:5] == b"data:":
                yield stamp, line[5:]
            elif line[:6] == b"error:":  # llama.cpp
                raise _Broken(f"the stream reported an error: {error_message(line[6:])}")
    if pending[:5] == b"data:" and pending[5:].strip() == b"[DONE]":
        yield exchange.ended, b"[DONE]"


class _Reader:
    """Adds up the events of one stream."""

    def __init__(self) -> None:
        self.first_response: float | None = None
        self.first_answer: float | None = None
        self.times: list[float] = []
        self.tokens: list[int] = []
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: dict[int, ToolCall] = {}
        self.token_ids: list[int] = []
        self.prompt_ids: list[int] = []
        self.ratings: list[Rating] = []
        self.usage = _Usage()
        self.finish_reason: str | None = None
        self.done = False

    def read(self, exchange: Exchange) -> None:
        counted = 0
        for stamp, data in _events(exchange):
            try:
                event = _decode(data)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                if data.strip() not in (b"[DONE]", b""):
                    raise _Broken(f"an event is not valid ({error}): {data[:80]!r}") from None
                self.done = self.done or bool(data.strip())
                continue
            if event.error:
                raise _Broken(f"the stream reported an error: {error_message(event.error)}")
            if (usage := event.usage) is not None:
                self.usage = usage
            if not event.choices:
                continue
            choice = event.choices[0]
            if self.first_response is None:
                self.first_response = stamp
                self.prompt_ids = event.prompt_token_ids or choice.prompt_token_ids or []
            if usage is None or (total := usage.completion_tokens) is None:
                new = len(choice.token_ids or ())
            else:
                new, counted = total - counted, total
            if self._take(choice, stamp) or new > 0:
                self.times.append(stamp)
                self.tokens.append(new)

    def _take(self, choice: _Choice, stamp: float) -> bool:
        """Keeps the choice's output, and says whether it had any."""
        text, thought, calls = choice.text, None, None
        if (delta := choice.delta) is not None:
            text, thought, calls = delta.content, delta.reasoning or delta.reasoning_content, delta.tool_calls
        if text:
            self.text.append(text)
        if thought:
            self.reasoning.append(thought)
        if calls:
            self._take_calls(calls)
        if choice.token_ids:
            self.token_ids += choice.token_ids
        if choice.logprobs:
            self.ratings += ratings_in(choice.logprobs)
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
        if self.first_answer is None and (text or calls):
            self.first_answer = stamp
        return bool(text or thought or calls)

    def _take_calls(self, parts: list[_ToolDelta]) -> None:
        for part in parts:
            call = self.calls.setdefault(part.index, ToolCall())
            if part.function is not None:
                call.name += part.function.name or ""
                call.arguments += part.function.arguments or ""

    def shortfall(self) -> str | None:
        if self.finish_reason is None:
            return "the stream was cut before a finish reason"
        if self.finish_reason in ("abort", "error"):
            return f"the server ended the request with '{self.finish_reason}'"
        if not self.done:
            return "the stream was cut before [DONE]"
        if self.usage.completion_tokens is None or self.usage.prompt_tokens is None:
            return "the server sent no usage, so its tokens cannot be counted"
        if self.usage.completion_tokens < 1:
            return "the server generated no token"
        return None


def parse(exchange: Exchange) -> Reply:
    exchange.unwind()
    reader, error = _Reader(), exchange.error
    if exchange.status not in (200, None):
        error = f"HTTP {exchange.status}: {error_message(b''.join(exchange.pieces)[:MIB])}"
    elif not error and exchange.pieces and exchange.pieces[0][:1] == b"{":
        body = b"".join(exchange.pieces)
        with suppress(ValueError, RecursionError):
            if pooled := pooled_reply(exchange, json.loads(body)):
                return pooled
        # This is how vLLM 0.11 refuses a task that its model lacks.
        error = f"HTTP 200 with neither a stream nor a vector: {error_message(body[:MIB])}"
    else:
        try:
            reader.read(exchange)
            error = error or reader.shortfall()
        except _Broken as broken:
            error = str(broken)
    usage, times = reader.usage, reader.times
    details = usage.prompt_tokens_details
    counted_per_chunk = sum(reader.tokens) == usage.completion_tokens and reader.tokens[:1] != [0]
    return Reply(
        sent=exchange.sent,
        ended=exchange.ended,
        scheduled=exchange.scheduled,
        first_response=reader.first_response,
        first_token=times[0] if times else None,
        first_answer=reader.first_answer,
        last_token=times[-1] if times else None,
        prompt_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        cached_tokens=details.cached_tokens if details else None,
        chunk_times=times,
        chunk_tokens=reader.tokens if counted_per_chunk else [],
        text="".join(reader.text),
        reasoning="".join(reader.reasoning),
        tool_calls=list(reader.calls.values()),
        token_ids=reader.token_ids if len(reader.token_ids) == usage.completion_tokens else [],
        prompt_token_ids=reader.prompt_ids,
        ratings=reader.ratings if len(reader.ratings) == usage.completion_tokens else [],
        finish_reason=reader.finish_reason,
        status=exchange.status,
        retry_after=exchange.retry_after,
        error=error,
        timed_out=exchange.timed_out,
    )
