"""The raw record: what was asked, and what came back when. Times are monotonic seconds."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field, structs

Engine = Literal["vllm", "llama.cpp", "openai"]
Message = dict[str, Any]
Rating = dict[
    int, float
]  # the logprobs of the most likely tokens in one place, and of the one that stands there
PROBE = "probe"  # labels a request that tests the engine, and whose text means nothing


def digest(data: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:length]


def first_difference(old: Sequence[object], new: Sequence[object]) -> int | None:
    return next((index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)


class Endpoint(Struct, frozen=True):
    """Where requests go, and how long they may take."""

    url: str  # the API's base, as a rule ending in /v1
    headers: dict[str, str] = {}
    stall: float = 300.0
    deadline: float = 1800.0
    ca_file: str | None = None
    metrics_urls: tuple[str, ...] = ()  # in place of its own /metrics

    def __repr__(self) -> str:
        return f"Endpoint({self.url!r})"  # the headers hold the key


class Prompt(Struct, frozen=True, omit_defaults=True):
    """What is asked: chat messages, with what a workload knows about them."""

    messages: list[Message]
    label: str = ""
    tokens: int | None = None  # the length that it was cut to, template included
    output_tokens: int | None = None
    at: float | None = None  # arrival, in seconds from the start of the round
    fields: dict[str, Any] = {}  # more of the request's body, such as a row's tools
    unused: tuple[str, ...] = ()  # keys of its row that mean nothing to us

    @classmethod
    def of(cls, text: str, label: str = "") -> "Prompt":
        return cls([{"role": "user", "content": text}], label)

    @property
    def text(self) -> str:
        return "\n".join(_text_of(message.get("content")) for message in self.messages)


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


class Request(Struct, frozen=True):
    """A prompt as one server is to get it."""

    route: str
    body: dict[str, Any]
    prompt: Prompt
    forced_tokens: int | None = None  # set when ignore_eos should make the length exact
    headers: dict[str, str] = {}
    may_think: bool = False
    may_loop: bool = False  # a base model does, however healthy its server
    template_tokens: int = 0  # that stand before its nonce, and so may be cached although it is cold


class ToolCall(Struct):
    """One call in a reply. Its arguments are JSON text."""

    name: str = ""
    arguments: str = ""


class Reply(Struct, frozen=True, omit_defaults=True):
    """What came back for one request, and when."""

    sent: float
    ended: float
    scheduled: float | None = None
    first_response: float | None = None
    first_token: float | None = None
    first_answer: float | None = None
    last_token: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None  # None is "not reported", which is not zero
    chunk_times: list[float] = []
    chunk_tokens: list[int] = []  # empty when the server only counts at the end
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    ratings: list[Rating] = []  # for each token, where logprobs were asked for by id
    vector: list[float] = []  # an embedding, or a reranker's one score
    finish_reason: str | None = None
    status: int | None = None
    retry_after: str | None = None
    error: str | None = None
    timed_out: bool = False

    @property
    def arrival(self) -> float:
        """Where latency starts: a request that had to wait was late from its scheduled time."""
        return self.sent if self.scheduled is None else self.scheduled

    def compact(self) -> "Reply":
        """Keeps its chunks in arrays, which take a quarter of the memory. Users get it `expanded` again."""
        times, tokens = array("d", self.chunk_times), array("i", self.chunk_tokens)
        return structs.replace(self, chunk_times=times, chunk_tokens=tokens)

    def expanded(self) -> "Reply":
        if isinstance(self.chunk_times, list):
            return self
        return structs.replace(self, chunk_times=list(self.chunk_times), chunk_tokens=list(self.chunk_tokens))

    @property
    def generated(self) -> str:
        return self.reasoning + self.text


class ClientLoad(Struct, frozen=True):
    """How hard the client worked, to show that it did not hold the server back."""

    cpu_share: float = 0.0
    lag_ms: float = 0.0  # p99 lateness of a 20 ms timer
    retries: int = 0
    processes: int = 1


def cache_hits(replies: Iterable[Reply], counters: Mapping[str, float]) -> float | None:
    """Counts the prompt tokens that came from any cache: by usage, or else by the counters."""
    if reported := [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]:
        return sum(reported)
    counted = [counters[name] for name in ("cache_hits", "external_cache_hits") if name in counters]
    return sum(counted) if counted else None


class Batch(Struct):
    """Requests sent together, between two reads of the server's counters."""

    requests: list[Request]
    replies: list[Reply]
    started: float
    concurrency: int | None = None
    label: str = ""
    cold: bool = True
    client: ClientLoad = field(default_factory=ClientLoad)
    counters: dict[str, float] = {}
    restarted: bool = False
    left_running: float | None = None

    @property
    def cache_hits(self) -> float | None:
        return cache_hits(self.replies, self.counters)

    @property
    def duration(self) -> float:
        return max(reply.ended for reply in self.replies) - self.started
