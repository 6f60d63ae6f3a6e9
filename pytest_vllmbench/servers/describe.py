"""Learning what a server is, in a few cheap requests. A request that it refuses is an answer too."""

import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace as with_changes
from typing import Any

from msgspec.structs import replace

from ..client.control import REFUSALS
from ..client.session import Session
from ..errors import NotApplicable, ServerError
from ..records.description import Task
from ..records.findings import Code, Flawed
from ..records.raw import Prompt, Reply, Request, digest
from ..workloads.divergence import TOP
from ..workloads.toolbox import CASES, PARALLEL, TOOLS
from .topology import learn_topology

HELLO = Prompt.of("Say hello.")
SALT = "describe-"
OPENING_TOKENS, CALL_TOKENS, THINKING_TOKENS = 8, 96, 384
_NO_SUCH_ROUTE = (404, 405, 501)
# A refusal that has these words is about that field.
_DROPPABLE = {"chat_template_kwargs": "chat_template"} | {
    name: name for name in ("skip_special_tokens", "return_token_ids", "continuous_usage_stats", "min_p")
}
_OPENS_THOUGHTS = re.compile(r"(<(\w+:)?think>|\[THINK\]|◁think▷)(?!\s*(</|\[/|◁/))")
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = re.compile(
    rf"(?:[A-Z][a-z]+day,? )?(?:\d{{4}}-\d\d-\d\d|\d\d? {_MONTH},? \d{{4}}|{_MONTH} +\d\d?,? \d{{4}})(?:[ T]\d\d:[\d:]+)?"
)


def greeting(session: Session, api: str) -> Request:
    """The least request that shows a server at work."""
    if session.description.task is Task.GENERATE:
        return session.request(HELLO, 2, api=api)
    return session.pooling(HELLO)


def _learn(session: Session, **found: Any) -> None:
    session.description = replace(session.description, **found)


def _drops_a_field(session: Session, error: Flawed) -> bool:
    fields = session.description.fields
    named = {name for name, word in _DROPPABLE.items() if name in fields and word in error.detail}
    _learn(session, fields=fields - named)
    return bool(named) and error.status in REFUSALS


def find_task(session: Session, api: str) -> None:
    """Ends with one request served. Only the server's own word that it cannot chat makes us try anything else."""
    while True:
        try:
            session.ask([greeting(session, api if not session.description.side_routes else "chat")])
            return
        except Flawed as error:
            if not _drops_a_field(session, error):
                refusal = error
                break
    lacks_route = (
        refusal.status in _NO_SUCH_ROUTE or "does not support Chat" in refusal.detail
    )  # as 0.11 says it
    tasks = list(Task) if lacks_route else []
    if not (lacks_route or refusal.timed_out) and (api == "completions" or "chat template" in refusal.detail):
        tasks = [Task.GENERATE]
    for task in tasks:
        _learn(session, task=task, chat=False, tools=False, parallel_calls=False)
        with suppress(Flawed):
            session.ask([greeting(session, api)])
            return
    if lacks_route:
        raise Flawed(Code.FAILED_REQUEST, f"it does not generate, embed or rerank: {refusal.detail}")
    raise refusal


def _answer(session: Session, prompt: Prompt, tokens: int, **more: Any) -> Reply | None:
    """None where it refuses, or breaks off twice. A hang is raised, and a death shows in the next request."""
    tries = 2
    while tries:
        try:
            return session.ask([session.request(prompt, tokens, salt=SALT + secrets.token_hex(8), **more)])[0]
        except Flawed as error:
            if error.timed_out:
                raise
            if not _drops_a_field(session, error):
                tries = 0 if error.status in REFUSALS else tries - 1
    return None


def _rendered(session: Session, thinking: bool) -> list[int]:
    with suppress(NotApplicable, ServerError):
        return session.with_thinking(thinking).tokenize(HELLO.messages)
    return []


def _learn_thinking(session: Session) -> None:
    """By what it writes when it is told not to think. A parser alone proves nothing: it may not fit the model."""
    off, on = _rendered(session, False), _rendered(session, True)
    reply = _answer(session, HELLO, OPENING_TOKENS, ids=True) or Reply(0, 0)
    ids = reply.prompt_token_ids or off
    prompt = session.detokenize(ids) if ids else ""
    opened = _OPENS_THOUGHTS.search(prompt.rpartition(HELLO.text)[2] + reply.text)
    _learn(
        session,
        thinks="always" if reply.reasoning or opened else "on request" if off != on else "never",
        template=digest(_DATE.sub("", prompt)) if ids else "",
        date=", ".join(_DATE.findall(prompt)),
        token_ids=bool(reply.token_ids),
    )


def _learn_forcing(session: Session, usual: Session) -> None:
    """gpt-oss's parser fails on what follows the end of its answer, so a thinker is taken past that end."""
    always = session.description.thinks == "always"
    asked = with_changes(session, thinking=usual.thinking, extra_body=usual.extra_body)
    natural = _answer(asked, HELLO, CALL_TOKENS if always else OPENING_TOKENS) or Reply(0, 0)
    ended = always and natural.finish_reason == "stop"
    forced = _answer(
        session, HELLO, (natural.output_tokens or 0) + OPENING_TOKENS if ended else 2, force=True
    )
    _learn(
        session,
        holds_tokens=asked.thinks or natural.chunk_tokens[:1] > [1],
        forces_chat=forced is not None,
        cached_tokens=natural.cached_tokens is not None,
    )


def _learn_tools(session: Session, has_parser: bool) -> None:
    """gpt-oss and Mistral take tools with no parser, and then answer in text; a weak model does so with one."""
    tokens = THINKING_TOKENS if session.description.thinks == "always" else CALL_TOKENS
    tokens = min(tokens, (session.context_limit or 4 * tokens) // 4)
    reply = _answer(session, Prompt.of(CASES[PARALLEL][0]), tokens, tools=TOOLS, tool_choice="auto")
    calls = len(reply.tool_calls) if reply else 0
    if reply and reply.finish_reason == "length" and session.description.thinks == "always":
        _learn(
            session,
            tools=bool(calls) or has_parser or None,
            made_a_call=bool(calls) or None,
            parallel_calls=calls > 1 or None,
        )
    else:
        _learn(session, tools=bool(calls) or has_parser, made_a_call=bool(calls), parallel_calls=calls > 1)


def _learn_logprobs(session: Session) -> None:
    with suppress(NotApplicable, ServerError):
        ids = session.tokenize(" ".join([HELLO.text] * 3))  # so that a lookup drafts, too
        for count in (20, TOP):
            try:
                (reply,) = session.ask(
                    [session.probe(ids, 4, salt=SALT + secrets.token_hex(8), logprobs=count)]
                )
            except Flawed as error:
                if error.timed_out:
                    raise
                continue
            if reply.ratings:
                _learn(session, logprobs=count)
                return


def describe(session: Session, flags: Mapping[str, Any]) -> None:
    """Fills in the description of a session whose task is known. A hosted endpoint bills, and is asked nothing."""
    if not session.description.side_routes:
        return
    plain = with_changes(session, sampling={"temperature": 0}).with_thinking(False)
    if plain.description.chat:
        _learn_thinking(plain)
        _learn_forcing(plain, session)
        _learn_tools(plain, bool(flags.get("enable-auto-tool-choice")))
    elif plain.description.task is Task.GENERATE and (
        reply := _answer(plain, HELLO, 2, force=True, ids=True)
    ):
        _learn(plain, token_ids=bool(reply.token_ids), cached_tokens=reply.cached_tokens is not None)
    if plain.description.task is Task.GENERATE and plain.description.takes("prompt_logprobs"):
        _learn_logprobs(plain)
    scrape, cards = session.scrape(), session.control.models()
    size, cached = scrape.cache_config.get("block_size", ""), scrape.cache_config.get("enable_prefix_caching")
    block = int(size) if size.isdigit() else 16
    _learn(
        plain,
        block=None if cached == "False" or not session.salted else block,
        ranks=max(1, scrape.engines),
        lora=bool(flags.get("enable-lora"))
        or "lora" in scrape.gauges
        or any(card.get("parent") for card in cards),
        counters=bool(scrape.counters),
        # vLLM 0.11 leaves a count of 0 out.
        cached_tokens=plain.description.cached_tokens
        or (None if flags.get("enable-prompt-tokens-details") else False),
    )
    if plain.description.task is Task.GENERATE and plain.description.side_routes == "vllm":
        learn_topology(plain, "kv-transfer-config" in flags, SALT)
    session.description = plain.description
