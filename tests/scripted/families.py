"""How kinds of model differ. Each rule follows the place in vLLM 0.32 or 0.11 that is named beside it."""

import json
import os
import random

from . import model

NO_TEMPLATE = (  # renderers/hf.py
    "As of transformers v4.44, default chat template is no longer allowed, so you must provide a chat template "
    "if the tokenizer does not define one."
)


def is_old(script):
    return script.version.startswith(("0.10.", "0.11."))


def refusal(engine, route, body):
    """The status and message with which vLLM turns this request down, if it does."""
    script, flags = engine.script, engine.flags
    routes = {"generate": ("completions",), "embed": ("embeddings", "rerank"), "rerank": ("rerank",)}
    if route not in routes[script.task]:  # 0.11, entrypoints/openai/api_server.py, has every route
        name = "Chat Completions" if "messages" in body else route.title()
        return (200, f"The model does not support {name} API") if is_old(script) else (404, "Not Found")
    if body.get("model", engine.served_names[0]) not in engine.served_names:
        return 404, f"The model `{body['model']}` does not exist."
    if "messages" not in body:
        return None
    if script.template == "none":
        return 400, NO_TEMPLATE
    if script.template == "mistral":  # validate_request_params in tokenizers/mistral.py
        if is_old(script) and body.get("skip_special_tokens") is False:
            return 400, "skip_special_tokens=False is not supported for Mistral tokenizers."
        if not is_old(script) and body.get("chat_template_kwargs") is not None:
            return 400, "chat_template is not supported for Mistral tokenizers."
    takes_tools = script.template in ("mistral", "harmony")  # renderers/online_renderer.py
    if "tools" in body and "enable-auto-tool-choice" not in flags and not takes_tools:
        return 400, '"auto" tool choice requires --enable-auto-tool-choice'
    return None


def _switched_on(body):
    return (body.get("chat_template_kwargs") or {}).get("enable_thinking", True)


def rendered(script, body):
    """The body, with the token ids that the template puts before and after its messages."""
    pinned = script.template == "harmony" and os.environ.get("VLLM_SYSTEM_START_DATE")  # harmony_utils.py
    head = f"Current date: {pinned or script.today}" if script.today else ""
    closed = "" if _switched_on(body) else "<think> </think>"
    tail = {"opens_thoughts": "<think>", "has_switch": closed}.get(script.template, "")
    return body | {"head": model.ids(model.pieces(head)), "tail": model.ids(model.pieces(tail))}


def thoughts(script, body):
    """The tokens before the answer, and the field that they go to."""
    tokens = [f" hm{at}" for at in range(script.thinking_tokens)]
    if script.template in ("opens_thoughts", "has_switch") and "messages" in body:
        if script.template == "has_switch" and not _switched_on(body):
            return [], "content"
        if not (script.thinking and _switched_on(body)):  # parser/qwen3.py then takes all for content
            return [*tokens, " </think>"], "content"
    return (tokens, script.thinking) if script.thinking else ([], "content")


def breaks_past_its_end(script, body):
    """The harmony parser of 0.11 to 0.26 raises on the token after a finished answer."""
    return script.template == "harmony" and is_old(script) and "messages" in body


def cache_key(engine, headers, body):
    """Which engine serves it, and under which salt. Without the header they take turns."""
    script, asked = engine.script, headers.get("x-data-parallel-rank")  # entrypoints/generate/base/serving.py
    engine.turn += 1
    rank = engine.turn % engine.ranks if asked is None or is_old(script) else int(asked)
    unsalted = script.template == "harmony" and script.version.startswith("0.10.") and "messages" in body
    return rank, None if script.cache == "shared" or unsalted else body.get("cache_salt")


def pooled(engine, body):
    """The answer of /v1/embeddings or /v1/rerank, as JSON text."""
    script, text = engine.script, body.get("input") or f"{body['query']} {body['documents'][0]}"
    fault, count = script.vector_fault, len(model.pieces(text))
    seed = "" if fault == "same" else text + "!" * (fault == "batched" and engine.running > 1)
    rng, shake = random.Random(seed), random.Random(f"{text}{engine.served}")
    vector = [rng.gauss(0, 1) + shake.gauss(0, script.noise) for _ in range(8 if fault == "short" else 16)]
    length = sum(value**2 for value in vector) ** 0.5 / (3 if fault == "scaled" else 1)
    vector = [None if fault == "nan" else value / length for value in vector]
    engine.counts.update(request_success=1, prompt_tokens=count)
    if "input" in body:
        answer = {"data": [{"index": 0, "object": "embedding", "embedding": vector}]}
    else:
        answer = {"results": [{"index": 0, "document": {"text": text}, "relevance_score": vector[0]}]}
    usage = {"total_tokens": count} | ({} if is_old(script) and "query" in body else {"prompt_tokens": count})
    due = {"due": script.ttft * engine.slowness} if script.exact else {}
    return json.dumps(answer | {"usage": usage} | due, separators=(",", ":"))
