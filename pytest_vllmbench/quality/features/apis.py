"""Two turns through OpenAI's Responses API and Anthropic's Messages API, held against the chat API."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from ...records.raw import Message
from .asker import Asker, Broken, NotOffered, Untold, new_salt, together, well_formed
from .constraints import FORCED_CALL, PAINT, SCHEMA

ASKED = [f"Use the tool to paint the {thing} green." for thing in ("door", "boat", "fence")]
GREETING = "Say hello."
RESULT = "It is painted now, and the receipt has the number 4711."
TOKENS = 48
Tool = Literal["", "auto", "forced"]


@dataclass(frozen=True)
class Turn:
    """What an API answered, and the history with which a client would go on."""

    has_text: bool
    has_call: bool
    is_cut: bool
    prompt_tokens: int
    history: list[Message]


class Api(ABC):
    """One way to hold a conversation."""

    route: str
    last_events: tuple[str, ...] = ()  # one of which ends a stream

    def __init__(self, asker: Asker) -> None:
        self._asker = asker

    @abstractmethod
    def _fields(self, history: list[Message], tokens: int, tool: Tool) -> dict[str, Any]: ...

    @abstractmethod
    def _turn(self, history: list[Message], response: dict[str, Any]) -> Turn: ...

    def _post(self, history: list[Message], tool: Tool, tokens: int, **more: bool) -> list[dict[str, Any]]:
        asker = self._asker
        body = {"model": asker.session.model, "temperature": 0, "cache_salt": new_salt(), **more}
        return asker.post(self.route, body | asker.switch(False) | self._fields(history, tokens, tool))

    def require_whole_stream(self) -> None:
        events = self._post([_user(GREETING)], "", 8, stream=True)
        with well_formed():
            if not any(event.get("type") in self.last_events for event in events):
                raise Broken(f"a stream ends without {self.last_events[0]}: {str(events[-1:])[:200]}")

    def send(self, history: list[Message], tool: Tool, tokens: int) -> Turn:
        (response,) = self._post(history, tool, tokens)
        with well_formed():
            return self._turn(history, response)

    def begin(self, asked: str, tool: Tool) -> Turn:
        return self.send([_user(asked)], tool, self._asker.room(TOKENS if tool else 8))


def _user(content: object) -> Message:
    return {"role": "user", "content": content}


class Chat(Api):
    """OpenAI's chat completions."""

    route = "chat/completions"

    def _fields(self, history: list[Message], tokens: int, tool: Tool) -> dict[str, Any]:
        fields = self._asker.body(tokens, {"messages": history})
        if tool:
            fields["tools"] = FORCED_CALL.fields["tools"]
        if tool == "forced":
            fields["tool_choice"] = FORCED_CALL.fields["tool_choice"]
        return fields

    def _turn(self, history: list[Message], response: dict[str, Any]) -> Turn:
        choice = response["choices"][0]
        text, calls = choice["message"].get("content") or "", choice["message"].get("tool_calls") or []
        said = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
        results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in calls]
        following = [*history, said, *(results or [_user(RESULT)])]
        is_cut = choice["finish_reason"] == "length"
        return Turn(bool(text), bool(calls), is_cut, response["usage"]["prompt_tokens"], following)


class Responses(Api):
    """OpenAI's Responses API. The second turn repeats the first one's items, as an agent does."""

    route = "responses"
    last_events = ("response.completed", "response.incomplete")

    def _fields(self, history: list[Message], tokens: int, tool: Tool) -> dict[str, Any]:
        fields: dict[str, Any] = {"input": history, "max_output_tokens": tokens, "store": False}
        if tool:
            fields["tools"] = [{"type": "function", **PAINT}]
        if tool == "forced":
            fields["tool_choice"] = {"type": "function", "name": "paint"}
        return fields

    def _turn(self, history: list[Message], response: dict[str, Any]) -> Turn:
        items = response["output"]
        calls = [item for item in items if item["type"] == "function_call"]
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        results = [
            {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT} for call in calls
        ]
        following = [*history, *items, *(results or [_user(RESULT)])]
        has_text, is_cut = any(part.get("text") for part in parts), response.get("status") == "incomplete"
        return Turn(has_text, bool(calls), is_cut, response["usage"]["input_tokens"], following)


class Messages(Api):
    """Anthropic's Messages API."""

    route = "messages"
    last_events = ("message_stop",)

    def _fields(self, history: list[Message], tokens: int, tool: Tool) -> dict[str, Any]:
        fields: dict[str, Any] = {"messages": history, "max_tokens": tokens}
        if tool:
            own = {
                "name": "paint",
                "description": PAINT["description"],
                "input_schema": SCHEMA,
                "strict": True,
            }
            fields["tools"] = [own]
        if tool == "forced":
            fields["tool_choice"] = {"type": "tool", "name": "paint"}
        return fields

    def _turn(self, history: list[Message], response: dict[str, Any]) -> Turn:
        blocks, usage = response["content"], response["usage"]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": RESULT} for call in calls]
        following = [*history, {"role": "assistant", "content": blocks}, _user(results or RESULT)]
        prompt_tokens = sum(count or 0 for name, count in usage.items() if name.endswith("input_tokens"))
        has_text, is_cut = (
            any(block.get("text") for block in blocks),
            response.get("stop_reason") == "max_tokens",
        )
        return Turn(has_text, bool(calls), is_cut, prompt_tokens, following)


def _go_on(api: Api, first: Turn, tool: Tool, chat: Chat, chats_first: Turn) -> None:
    """Sends the second turn. It is blamed only for what the chat API does better."""
    offered: Tool = "auto" if tool else ""
    try:
        second = api.send(first.history, offered, 2)
        problem = (
            ""
            if second.prompt_tokens > first.prompt_tokens
            else "its second prompt is no longer than the first"
        )
    except NotOffered as refusal:
        problem = f"it refuses a second turn: {refusal}"
    if problem:
        try:
            is_better = chat.send(chats_first.history, offered, 2).prompt_tokens > chats_first.prompt_tokens
        except NotOffered:
            is_better = False
        raise Broken(problem) if is_better else Untold(f"{problem}, and the chat API does no better")


def conversation(kind: type[Api], asker: Asker) -> None:
    asker.require_chat()
    api, chat = kind(asker), Chat(asker)
    first, chats = together(lambda one: one.begin(GREETING, ""), (api, chat))
    if chats.has_text and not (first.has_text or first.is_cut):
        raise Broken("it gives no text where the chat API does")
    _go_on(api, first, "", chat, chats)
    api.require_whole_stream()


def _how_chat_calls(asker: Asker) -> tuple[Tool, Turn]:
    """Finds the weakest request at which the chat API calls the tool for every question."""
    tools: tuple[Tool, ...] = ("auto", "forced") if asker.description.made_a_call else ("forced",)
    for tool in tools:
        turns = together(lambda asked, tool=tool: Chat(asker).begin(asked, tool), ASKED)  # type: ignore[misc]
        if all(turn.has_call and not turn.is_cut for turn in turns):
            return tool, turns[0]
    raise Untold("the model makes no call through the chat API either")


def conversation_with_a_tool(kind: type[Api], asker: Asker) -> None:
    if not asker.description.chat or asker.description.tools is False:
        raise NotOffered("the server has no tool parser")
    if "chat calls" not in asker.found:
        asker.found["chat calls"] = _how_chat_calls(asker)
    tool, chats = asker.found["chat calls"]
    api = kind(asker)
    turns = together(lambda asked: api.begin(asked, tool), ASKED)
    if first := next((turn for turn in turns if turn.has_call and not turn.is_cut), None):
        _go_on(api, first, tool, Chat(asker), chats)
    elif all(turn.is_cut for turn in turns):
        raise Untold("every answer ran out of tokens")
    else:
        raise Broken(f"it calls no tool for {len(ASKED)} questions, and the chat API calls one for each")
