"""Sending the requests that try a feature, and reading what comes back, whole or streamed."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from ...client.control import REFUSALS, Refused
from ...client.session import Session
from ...client.stream import error_message, ratings_in
from ...errors import ServerError
from ...records.raw import Batch, Message, Prompt, Rating, Reply, Request, ToolCall

SALT = "features-"
MOST_AT_ONCE = 16
TOKENS_PER_STALL = 64  # a whole answer shows no progress, so a longer one may take longer
THOUGHTS = 320  # tokens that a model may think for
# A router may turn a refusal into a 500.
_REFUSAL = re.compile(r"not yet supported|not a multimodal model|400 Bad Request")
_REFUSED = (*REFUSALS, 404, 405)
# A drafter gets the rest of this right, so that a step has several tokens.
REPEATING = "The ferry leaves the harbour at nine, and the bells ring over the old town. " * 2 + "The ferry"
STORY = "Once upon a time, there was"
T = TypeVar("T")
R = TypeVar("R")


class Broken(Exception):
    """The server accepted a request, and did not do as it asked."""


class NotOffered(Exception):
    """The server refused the request."""


class Untold(Exception):
    """The answers do not show whether the feature works."""


@dataclass
class Answer:
    """One choice of a response."""

    text: str = ""
    reasoning: str = ""
    ids: list[int] = field(default_factory=list)
    ratings: list[Rating] = field(default_factory=list)
    listed: list[int] = field(default_factory=list)  # for each token of a chat, how many others were rated
    calls: dict[int, ToolCall] = field(default_factory=dict)
    has_call_id: bool = False
    finish: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def is_cut(self) -> bool:
        return self.finish == "length"

    def add(self, choice: dict[str, Any]) -> None:
        """Takes in a whole choice, or a chunk of one."""
        message = choice.get("message") or choice.get("delta") or {}
        self.text += choice.get("text") or message.get("content") or ""
        self.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
        self.ids += choice.get("token_ids") or []
        self.finish = choice.get("finish_reason") or self.finish
        logprobs = choice.get("logprobs") or {}
        self.ratings += ratings_in(logprobs)
        tops = [token["top_logprobs"] for token in logprobs.get("content") or []]
        self.listed += map(len, tops)
        self.ratings += ratings_in(
            {"top_logprobs": [{one["token"]: one["logprob"] for one in top} for top in tops]}
        )
        for place, part in enumerate(message.get("tool_calls") or []):
            call = self.calls.setdefault(part.get("index", place), ToolCall())
            self.has_call_id |= bool(part.get("id"))
            function = part.get("function") or {}
            call.name += function.get("name") or ""
            call.arguments += function.get("arguments") or ""


def _failure(status: object, message: str) -> Exception:
    if status in _REFUSED or _REFUSAL.search(message):
        return NotOffered(message)
    return Broken(f"a request fails: {message}")


@contextmanager
def well_formed() -> Iterator[None]:
    """Goes around code that reads a response."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Broken(f"a response is not in the API's form ({type(error).__name__}: {error})") from None


def _answers(events: Iterable[dict[str, Any]]) -> list[Answer]:
    answers: dict[int, Answer] = {}
    usage: dict[str, Any] = {}
    for event in events:
        if error := event.get("error"):
            raise _failure(error.get("code") if isinstance(error, dict) else None, error_message(error))
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            answers.setdefault(choice["index"], Answer()).add(choice)
    if not answers:
        raise Broken("a response has no choices")
    for answer in answers.values():
        answer.usage = usage
    return list(answers.values())


def new_salt() -> str:
    return SALT + secrets.token_hex(8)


def together(send: Callable[[T], R], given: Iterable[T]) -> list[R]:
    """Sends these at once, so that they can share a batch."""
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        return list(pool.map(send, given))


class Asker:
    """Sends greedy requests with neutral sampling, and whatever fields a check adds."""

    def __init__(
        self, session: Session, can_sample_drafts: bool, show: Callable[[Batch], None] = lambda _: None
    ) -> None:
        """`show` gets each request that was answered or that failed."""
        self.show = show
        self.session, self.description = session, session.description
        self.can_sample_drafts = can_sample_drafts
        self.found: dict[str, Any] = {}  # by one check, for another

    def post(self, route: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        """Gives the JSON of a response, or of each event of a stream."""
        control = self.session.control
        tokens = body.get("max_tokens") or body.get("max_output_tokens", 0)
        seconds = self.session.endpoint.stall * (1 + tokens // TOKENS_PER_STALL)
        try:
            data = control.fetch(f"{control.api}/{route}", body, seconds)
        except Refused as refusal:
            if refusal.status in (401, 403, 429):
                raise
            raise _failure(refusal.status, f"HTTP {refusal.status}: {refusal.detail}") from None
        with well_formed():
            if not body.get("stream"):
                return [json.loads(data)]
            lines = (line[5:].strip() for line in data.splitlines() if line.startswith(b"data:"))
            return [json.loads(line) for line in lines if line != b"[DONE]"]

    def body(self, tokens: int, fields: dict[str, Any]) -> dict[str, Any]:
        body = {"model": self.session.model, "max_tokens": tokens, "temperature": 0, "top_p": 1}
        body |= self.session.neutral() | {"cache_salt": new_salt(), "return_token_ids": True}
        if fields.get("stream"):
            body["stream_options"] = {"include_usage": True}
        return body | fields

    def _ask(self, route: str, tokens: int, fields: dict[str, Any]) -> list[Answer]:
        request = Request(route, self.body(tokens, fields), Prompt([]))
        try:
            events = self.post(route, request.body)
            with well_formed():
                answers = _answers(events)
        except (Broken, ServerError) as error:
            self.show(Batch([request], [Reply(0, 0, error=str(error))], 0))
            raise
        first = answers[0]
        reply = Reply(0, 0, text=first.text, reasoning=first.reasoning, tool_calls=list(first.calls.values()))
        self.show(Batch([request], [reply], 0))
        return answers

    def require_chat(self) -> None:
        if not self.description.chat:
            raise NotOffered("the model has no chat template")

    def choices(self, prompt: str, tokens: int, **fields: Any) -> list[Answer]:
        """Continues a text for so many tokens, past its natural end."""
        own = {"prompt": prompt, "ignore_eos": True, "return_tokens_as_token_ids": True}
        return self._ask("completions", tokens, own | fields)

    def complete(self, prompt: str, tokens: int, **fields: Any) -> Answer:
        return self.choices(prompt, tokens, **fields)[0]

    def with_ids(self, prompt: str, tokens: int, **fields: Any) -> Answer:
        answer = self.complete(prompt, tokens, **fields)
        if not answer.ids:
            raise Untold("the server returns no token ids")
        return answer

    def rated(self, prompt: str, tokens: int, **fields: Any) -> Answer:
        if not self.description.logprobs:
            raise Untold("the server gives no logprobs")
        answer = self.with_ids(prompt, tokens, logprobs=self.description.logprobs, **fields)
        if len(answer.ratings) != len(answer.ids):
            raise Broken(f"{len(answer.ids)} tokens came with {len(answer.ratings)} logprobs")
        return answer

    @cached_property
    def usual(self) -> Answer:
        """The repeating text as it goes on when nothing is asked of it."""
        return self.complete(REPEATING, 20)

    def switch(self, thinking: bool) -> dict[str, Any]:
        """Gives the field that turns thinking on or off."""
        options = self.session.with_thinking(thinking).template_options()
        return {"chat_template_kwargs": options} if options else {}

    def room(self, tokens: int, thinking: bool = False) -> int:
        """Gives the tokens for an answer, with those for the thoughts before it."""
        thinks = self.description.thinks == "always" or (thinking and self.description.thinks != "never")
        return min(tokens + THOUGHTS * thinks, (self.session.context_limit or 1 << 20) // 2)

    def chat(self, asked: str | list[Message], tokens: int, thinking: bool = False, **fields: Any) -> Answer:
        self.require_chat()
        messages = Prompt.of(asked).messages if isinstance(asked, str) else asked
        own = {"messages": messages, **self.switch(thinking)}
        return self._ask("chat/completions", self.room(tokens, thinking), own | fields)[0]


class ChatAsker(Asker):
    """Sends each text as a chat, whose front end has its own code for every field."""

    def choices(self, prompt: str, tokens: int, **fields: Any) -> list[Answer]:
        self.require_chat()
        if self.description.thinks == "always" or not self.description.forces_chat:
            raise Untold("its parser changes the text")
        if count := fields.pop("logprobs", None):
            fields |= {"logprobs": True, "top_logprobs": count}
        own = {"messages": Prompt.of(prompt).messages, "ignore_eos": True, "return_tokens_as_token_ids": True}
        return self._ask("chat/completions", tokens, own | self.switch(False) | fields)
