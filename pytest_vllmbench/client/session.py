"""One model on one server: builds the requests that it takes, and sends them between two scrapes."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from msgspec import structs

from ..errors import NotApplicable, ServerError, Unused
from ..records.description import Description, Task
from ..records.findings import Code, Flawed
from ..records.raw import (
    PROBE,
    Batch,
    Endpoint,
    Message,
    Prompt,
    Reply,
    Request,
    ToolCall,
    cache_hits,
    digest,
)
from .control import RETRIES, Control, Refused, retry_wait
from .images import has_images, with_images
from .processes import send_spread
from .scrape import Scrape

IDLE_POLLS = 3
SETTLE_LIMIT = 3.0
STREAMS_PER_PROCESS = 1024
BUSY_SHARE = 0.7
# Stated outright, so that the model's generation_config.json cannot fill them in.
NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "skip_special_tokens": True}
NO_PENALTIES = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}  # part of the API, so any engine takes them
SWITCHES = ("enable_thinking", "thinking")  # templates know one or the other
QUERY = "What happened at the harbour?"  # a reranker scores each text against this


def _as_field(options: dict[str, Any]) -> dict[str, Any]:
    """Mistral's tokenizer refuses even an empty one."""
    return {"chat_template_kwargs": options} if options else {}


@dataclass
class Session:
    """Talks to one model on one server."""

    endpoint: Endpoint
    control: Control
    model: str
    description: Description
    context_limit: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    thinking: bool | None = False
    extra_body: dict[str, Any] = field(default_factory=dict)
    processes: int | None = None  # None grows with the load
    on_batch: Callable[[Batch], None] = lambda batch: None
    _grown: int = 1
    _ranks: dict[str, int] = field(default_factory=dict)  # by salt

    @property
    def greedy(self) -> bool:
        return not self.sampling.get("temperature")

    @property
    def salted(self) -> bool:
        """Whether a new salt, or a nonce that is made of it, hides what earlier requests left in the cache."""
        return self.description.takes("cache_salt")

    def nonce(self, salt: str | None = None) -> str:
        """Gives a start for a prompt that keeps others' cache from it, or nothing where the salt does so."""
        description = self.description
        if description.obeys_salt is not False and description.fields & {"cache_salt", "cache_prompt"}:
            return ""
        # Nine digits are always the same number of tokens.
        return f"[{int(digest(salt or secrets.token_hex(12)), 16) % 10**9:09d}] "

    @cached_property
    def nonce_tokens(self) -> int:
        if not (self.description.side_routes and self.nonce()):
            return 0
        return len(self.tokenize(f"{self.nonce()}The")) - len(self.tokenize("The"))

    @cached_property
    def template_tokens(self) -> int:
        """The length of a chat with hardly any text in it."""
        has_template = self.description.side_routes and self.description.chat
        return len(self.tokenize(Prompt.of("The").messages)) if has_template else 0

    @property
    def thinks(self) -> bool:
        """Whether its answers may begin with thoughts, as it is asked here."""
        options = self.template_options()
        switch = next((options[name] for name in SWITCHES if name in options), None)
        by_default = switch is None and self.description.thinks == "on request"
        return self.description.thinks == "always" or by_default or bool(switch)

    def with_thinking(self, thinking: bool) -> "Session":
        """The same, switched on or off whatever the preset and its `extra_body` say."""
        options = dict(self.extra_body.get("chat_template_kwargs") or {})
        options |= {name: thinking for name in SWITCHES if name in options}
        extra_body = self.extra_body | _as_field(options)
        return replace(self, thinking=thinking, extra_body=extra_body)

    def require_task(self, *tasks: Task) -> None:
        if (task := self.description.task) not in tasks:
            raise Unused(f"the server's task is to {task}")

    def require_chat(self) -> None:
        self.require_task(Task.GENERATE)
        if not self.description.chat:
            raise NotApplicable("the model has no chat template")

    def api_for(self, wanted: str, force: bool = False) -> str:
        """Plain completions stand in where the server cannot serve such a chat."""
        can_chat = self.description.chat and (self.description.forces_chat or not force)
        return wanted if can_chat else "completions"

    def template_options(self) -> dict[str, Any]:
        options = self.extra_body.get("chat_template_kwargs") or {}
        # Told that a model does not think, a parser would hand over its thoughts as the answer.
        switches = self.description.takes("chat_template_kwargs") and self.description.thinks != "always"
        if switches and self.thinking is not None:
            options = dict.fromkeys(SWITCHES, self.thinking) | options
        return options

    def _taken(self, **optional: Any) -> dict[str, Any]:
        return {name: value for name, value in optional.items() if self.description.takes(name)}

    def neutral(self) -> dict[str, Any]:
        """Gives the fields that leave no part of sampling to the server's defaults."""
        return self._taken(**NEUTRAL) | (NO_PENALTIES if self.description.side_routes else {})

    def _caching(self, salt: str | None) -> dict[str, Any]:
        return self._taken(cache_salt=salt or secrets.token_hex(12), cache_prompt=salt is not None)

    def _routing(self, salt: str | None) -> dict[str, str]:
        """Requests that share a salt go to the one engine whose cache has their prefix."""
        if salt is None or self.description.ranks == 1:
            return {}
        rank = self._ranks.setdefault(salt, len(self._ranks) % self.description.ranks)
        return {"x-data-parallel-rank": str(rank)}

    def request(
        self,
        prompt: Prompt,
        output_tokens: int,
        *,
        api: str = "chat",
        force: bool = False,
        salt: str | None = None,
        ids: bool = False,
        **fields: Any,
    ) -> Request:
        """A streamed request. It is cold unless it shares a `salt` with an earlier one."""
        self.require_task(Task.GENERATE)
        length, force = prompt.output_tokens or output_tokens, force and self.description.takes("ignore_eos")
        body: dict[str, Any] = {"model": self.model, "max_tokens": length, "stream": True}
        body["stream_options"] = {"include_usage": True, **self._taken(continuous_usage_stats=True)}
        body |= self.neutral() | self._caching(salt)
        if ids or self.description.holds_tokens or "tools" in prompt.fields:
            body |= self._taken(
                return_token_ids=True
            )  # then each step has its chunk, whatever a parser holds
        if force:  # special tokens show where the model wanted to stop
            body |= self._taken(ignore_eos=True, skip_special_tokens=False)
        body |= self.sampling | self.extra_body | prompt.fields
        if is_chat := self.api_for(api, force) == "chat":
            body |= _as_field(self.template_options() | prompt.fields.get("chat_template_kwargs", {}))
            body["messages"] = with_images(prompt.messages, body.get("cache_salt"))
        elif "tools" in body or has_images(prompt.messages):
            raise NotApplicable("a prompt with tools or images needs the chat API")
        else:
            body["prompt"] = prompt.text
        return Request(
            "chat/completions" if is_chat else "completions",
            body | fields,
            prompt,
            length if force else None,
            self._routing(salt),
            may_think=is_chat and self.thinks,
            may_loop=not self.description.chat,
        )

    def probe(
        self,
        ids: list[int],
        tokens: int,
        *,
        salt: str | None = None,
        at: float | None = None,
        together: bool = False,
        **fields: Any,
    ) -> Request:
        """Exactly `tokens` more tokens after these ids. It is greedy, and nothing of the preset's shapes them.

        Those that are sent `together` go to one data-parallel engine, and so can share a batch.
        """
        body = {"model": self.model, "prompt": ids, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body |= {"temperature": 0, "top_p": 1, **self.neutral(), **self._caching(salt)}
        body |= {"stream_options": {"include_usage": True}}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        headers = self._routing(salt or ("together" if together else None))
        return Request("completions", body | fields, Prompt([], PROBE, at=at), headers=headers)

    def pooling(self, prompt: Prompt, start: str = "") -> Request:
        """One text to embed, or to score against a query. The first message of two is that query."""
        self.require_task(Task.EMBED, Task.RERANK)
        body = {"model": self.model, **self._caching(None), **self.extra_body, **prompt.fields}
        if self.description.task is Task.EMBED:
            return Request("embeddings", body | {"input": start + prompt.text}, prompt)
        query, text = Prompt(prompt.messages[:-1]).text or QUERY, Prompt(prompt.messages[-1:]).text
        return Request("rerank", body | {"query": start + query, "documents": [text]}, prompt)

    def detokenize(self, ids: list[int]) -> str:
        found = self.control.optional("detokenize", {"model": self.model, "tokens": ids}).get("prompt")
        return found if isinstance(found, str) else "".join(f"<{token}>" for token in ids)

    def wait_until_idle(self, limit: float, interval: float) -> bool:
        """False when the server has no gauges to tell by."""
        deadline, quiet = time.monotonic() + limit, 0
        while (in_flight := self.scrape().in_flight) is not None:
            quiet = 0 if in_flight else quiet + 1
            if quiet == IDLE_POLLS:
                return True
            if in_flight and time.monotonic() > deadline:
                raise Flawed(
                    Code.BUSY_SERVER,
                    f"{in_flight:g} other requests were still running or waiting after "
                    f"{limit:g} s; stop the other client, or raise timeouts.idle",
                )
            time.sleep(interval)
        return False

    def scrape(self) -> Scrape:
        found = self.control.scrape() if self.description.side_routes else Scrape()
        return Scrape(cache_config=found.cache_config) if self.description.partial_metrics else found

    def _counted(self, before: Scrape, after: Scrape, replies: Sequence[Reply]) -> dict[str, float]:
        """Gives the counters' growth, as one server that did all the work would show it."""
        counters = after.since(before)
        if self.description.hands_over and "external_cache_hits" in counters:
            handed_over = sum(reply.prompt_tokens or 0 for reply in replies)
            counters["external_cache_hits"] = max(0, counters["external_cache_hits"] - handed_over)
        if self.description.counts_twice:  # the prefilling server ends each request after one token
            for name in counters.keys() & {"finished", "generation_tokens"}:
                counters[name] -= len(replies)
        return counters

    def cache_hits(self, replies: Sequence[Reply], before: Scrape) -> float | None:
        """Counts the prompt tokens of these replies that came from a cache."""
        if (reported := cache_hits(replies, {})) is not None:
            return reported
        return cache_hits([], self._counted(before, self.scrape(), replies))

    def _send(self, requests: list[Request], concurrency: int | None, processes: int) -> Batch:
        batch = send_spread(self.endpoint, requests, concurrency, processes)
        if self.description.hands_over and self.description.cached_tokens is False:
            batch.replies = [structs.replace(reply, cached_tokens=None) for reply in batch.replies]
        return batch

    def measure(
        self, requests: list[Request], concurrency: int | None, label: str = "", cold: bool = True
    ) -> Batch:
        before = self.scrape()
        batch = self._send(requests, concurrency, self._process_count(concurrency))
        if batch.client.cpu_share > BUSY_SHARE and batch.duration > 1:
            self._grown = 2 * batch.client.processes
        after = self._settled(before, batch)
        batch.label, batch.cold = label, cold
        batch.counters = self._counted(before, after, batch.replies)
        batch.restarted = after.restarted_since(before)
        batch.left_running = after.in_flight
        self.on_batch(batch)
        return batch

    def _process_count(self, concurrency: int | None) -> int:
        wanted = max(self._grown, -(-(concurrency or 1) // STREAMS_PER_PROCESS))
        return self.processes or max(1, min(wanted, (os.cpu_count() or 1) // 2))

    def _settled(self, before: Scrape, batch: Batch) -> Scrape:
        """The counters trail the last chunk by an engine step."""
        deadline = time.monotonic() + SETTLE_LIMIT
        while True:
            after = self.scrape()
            sent = len(batch.replies)
            counted = self._counted(before, after, batch.replies).get("finished", sent) >= sent
            broken = after.restarted_since(before) or any(reply.error for reply in batch.replies)
            if (counted and not after.in_flight) or broken or time.monotonic() > deadline:
                return after
            time.sleep(0.02)

    def ask(self, requests: list[Request], concurrency: int = 1) -> list[Reply]:
        """Untimed requests. A 429 is retried; any other failure is raised."""
        replies: dict[int, Reply] = {}
        pending = list(range(len(requests)))
        for attempt in range(RETRIES + 1):
            batch = self._send([requests[index] for index in pending], concurrency, 1)
            batch.concurrency = concurrency
            self.on_batch(batch)
            replies.update(zip(pending, batch.replies, strict=True))
            pending = [index for index in pending if replies[index].status == 429]
            if not pending or attempt == RETRIES:
                break
            time.sleep(max(retry_wait(replies[index].retry_after, attempt) for index in pending))
        for reply in replies.values():
            if reply.error:
                raise Flawed(Code.FAILED_REQUEST, reply.error, reply.timed_out, reply.status)
        return list(replies.values())

    def ask_whole(self, request: Request) -> Reply:
        """An untimed request that is not streamed."""
        body = {name: value for name, value in request.body.items() if not name.startswith("stream")}
        sent = time.perf_counter()
        url = f"{self.control.api}/{request.route}"
        choices = self.control.call(url, body, headers=request.headers).get("choices")
        if not choices:
            raise Flawed(Code.FAILED_REQUEST, "the response has no choices")
        message = choices[0].get("message") or {}
        functions = [call.get("function") or {} for call in message.get("tool_calls") or []]
        reply = Reply(
            sent,
            time.perf_counter(),
            text=message.get("content") or "",
            reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
            tool_calls=[ToolCall(f.get("name") or "", f.get("arguments") or "") for f in functions],
            finish_reason=choices[0].get("finish_reason"),
        )
        self.on_batch(Batch([request], [reply], sent))
        return reply

    def tokenize(self, prompt: list[Message] | str) -> list[int]:
        """The token ids that the model would see: messages go through the chat template."""
        url = f"{self.control.root}/tokenize"
        if not self.description.side_routes:
            raise NotApplicable(
                "a hosted endpoint has no /tokenize, so prompts cannot be sized; pass prompts="
            )
        body: dict[str, Any] = {"model": self.model, "prompt": prompt}
        if not isinstance(prompt, str):
            body = {"model": self.model, "messages": prompt, **_as_field(self.template_options())}
        try:
            if self.description.side_routes == "llama.cpp":
                if "messages" in body:
                    body = self.control.call(f"{self.control.root}/apply-template", body, self.endpoint.stall)
                body = {"content": body.get("prompt"), "add_special": True}
            tokens = self.control.call(url, body, self.endpoint.stall).get("tokens")
        except Refused as refusal:
            if refusal.status == 404:
                raise NotApplicable(f"{url} is not served, so prompts cannot be sized") from None
            raise
        if not isinstance(tokens, list):
            raise NotApplicable(f"{url} answers with no `tokens`, so prompts cannot be sized")
        return tokens

    def require_room(self, tokens: int) -> None:
        tokens += self.nonce_tokens
        if self.context_limit is not None and tokens > self.context_limit:
            raise NotApplicable(
                f"needs {tokens} tokens of context, and the server's limit is {self.context_limit}"
            )

    @cached_property
    def tokenizer_digest(self) -> str:
        try:
            return digest(self.tokenize("A tokenizer's fingerprint: 12,345 naïve 語 x_y = [0.5]"))
        except (NotApplicable, ServerError):
            return "unknown"
