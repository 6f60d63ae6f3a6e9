"""What a server is and can do, as a few requests showed when it became ready."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from .raw import Engine
from .verdicts import Word

FEATURE = "feature."  # starts each of its keys in an identity
LOOKUP_METHODS = ("ngram", "suffix")  # these draft from the text, and may rightly find nothing
_LOSSES = {
    "chat": "its chat template",
    "thinking_switch": "the switch that turns its thinking on and off",
    "tools": "its tool calls",
    "parallel_calls": "its parallel tool calls",
    "logprobs": "its logprobs",
    "token_ids": "the token ids in its replies",
    "cached_tokens": "the cached tokens in its usage (enable-prompt-tokens-details)",
    "counters": "the counters in its /metrics",
    "obeys_salt": "its obedience to cache_salt, so one client's prompts now hit another's cache",
}
_VLLM_FIELDS = (
    "cache_salt chat_template_kwargs continuous_usage_stats ignore_eos min_p prompt_logprobs "
    "repetition_penalty return_token_ids skip_special_tokens top_k"
)
_FIELDS = {"vllm": _VLLM_FIELDS, "llama.cpp": "cache_prompt chat_template_kwargs ignore_eos", "openai": ""}


class Task(Word):
    """What a server gives back for a text."""

    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


class Description(Struct, frozen=True):
    """All that the checks may know about a server. Only the first guess comes from the name of its engine."""

    fields: frozenset[str]  # the optional fields of a request that it takes
    side_routes: Literal["vllm", "llama.cpp", ""]  # whose /tokenize and /metrics it has beside its API
    task: Task = Task.GENERATE
    chat: bool = True
    thinks: Literal["never", "on request", "always"] = "never"
    holds_tokens: bool = False  # a parser keeps the first ones back, unless token ids are asked for
    forces_chat: bool = True  # a chat can be forced past its end
    tools: bool | None = True  # None, here and below, is "it did not show"
    made_a_call: bool | None = True  # a weak model has a parser, and never uses it
    parallel_calls: bool | None = True
    logprobs: int = 0  # how many it lists for a decoded token
    token_ids: bool = False
    block: int | None = None  # of its prefix cache; None where that is off
    ranks: int = 1  # data-parallel engines, each with a cache of its own
    lora: bool = False
    cached_tokens: bool | None = False
    counters: bool | None = False
    obeys_salt: bool | None = None
    replicas: int = 1  # servers behind a router
    partial_metrics: bool = False  # its /metrics shows only one of them
    counts_twice: bool = False  # one server prefills and another decodes, and both count the request
    hands_over: bool = False  # the decoding server takes each prompt for a hit in an outside cache
    template: str = ""  # a digest of one rendered prompt, without any date in it
    date: str = ""  # as it stands in that prompt

    @classmethod
    def assumed(cls, engine: Engine) -> "Description":
        return cls(frozenset(_FIELDS[engine].split()), "" if engine == "openai" else engine)

    def takes(self, name: str) -> bool:
        return name in self.fields

    def as_identity(self) -> dict[str, str]:
        if not self.side_routes:  # a hosted endpoint is not questioned, so nothing is known
            return {}
        has = {name: getattr(self, name, self.thinks == "on request") for name in _LOSSES}
        facts = {
            "task": self.task,
            **{name: "yes" if found else "no" for name, found in has.items() if found is not None},
            "thinks": self.thinks,
            "fields": " ".join(sorted(self.fields)),
            "block": self.block or "none",
            "ranks": self.ranks,
            "template": self.template,
            "date": self.date,
        }
        return {FEATURE + name: str(value) for name, value in facts.items() if value}

    def _phrases(self) -> Iterator[str]:
        if self.task is not Task.GENERATE:
            yield f"{self.task}s"
        elif not self.chat:
            yield "has no chat template"
        else:
            yield (
                f"chats, thinks {self.thinks}"
                if self.thinks == "on request"
                else f"chats, {self.thinks} thinks"
            )
            calls = "calls tools in parallel" if self.parallel_calls else "calls tools"
            calls = calls if self.made_a_call else "has a tool parser"
            yield "may call tools" if self.tools is None else calls if self.tools else "calls no tools"
        if self.task is Task.GENERATE:
            yield f"gives {self.logprobs or 'no'} logprobs"
        if refused := Description.assumed(self.side_routes or "openai").fields - self.fields:
            yield f"refuses {' and '.join(sorted(refused))}"
        if self.date:
            yield "has a date in its prompts"
        if self.block:
            yield f"caches blocks of {self.block} tokens"
        if self.lora:
            yield "takes LoRAs"
        if self.ranks > 1:
            yield f"has {self.ranks} data-parallel ranks"
        if self.replicas > 1:
            yield (
                "prefills apart from decoding"
                if self.counts_twice
                else f"has {self.replicas} servers behind it"
            )
        if self.obeys_salt is False:
            yield "ignores cache_salt"
        reports = ["counters"] * bool(self.counters) + ["cached tokens"] * bool(self.cached_tokens)
        yield f"reports {' and '.join(reports) or 'no counters'}"

    def __str__(self) -> str:
        return f"it {', '.join(self._phrases())}" if self.side_routes else "it is a hosted endpoint"


def losses(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    """From two identities. One from a release that kept no description has lost nothing."""
    before, now = (side.get(f"{FEATURE}task") for side in (old, new))
    if before and now and before != now:
        yield f"its task, which went from {before} to {now}"
        return
    for name, words in _LOSSES.items():
        if (old.get(FEATURE + name), new.get(FEATURE + name)) == ("yes", "no"):
            yield words


def differs_by_date(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    """Whether the day alone can explain that two servers render one prompt differently."""
    template, date = f"{FEATURE}template", f"{FEATURE}date"
    return old.get(template) == new.get(template) and old.get(date) != new.get(date)
