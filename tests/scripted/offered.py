"""The requests of `features()`, served by the rules of vLLM's sampler and front ends, with faults on top."""

import asyncio
import base64
import json
import random
import zlib
from collections import Counter

from . import decoding, families, language, model

LAST_EVENTS = {"responses": "response.completed", "messages": "message_stop"}
ABORTED = 256  # a stream that asks for so many tokens is one that the client will leave


def is_featuring(body):
    return body.get("cache_salt", "").startswith("features-")


def refusal(engine, route, body):
    script, flags = engine.script, engine.flags
    if route in ("responses", "messages") and (route in script.refuses or families.is_old(script)):
        return 404, "Not Found"
    if refused := body.keys() & set(script.refuses.split(",")):
        return 400, f"{refused.pop()} is not supported"
    if engine.draft_length and (body.get("min_p") or body.get("logit_bias")):  # sampling_params.py
        return (
            400,
            "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding.",
        )
    if "thinking_token_budget" in body and "reasoning-parser" not in flags:  # v1/engine/input_processor.py
        return 400, "thinking_token_budget is set but reasoning_config is not configured."
    if "image_url" in str(body.get("messages")) and not script.sees:
        return 400, f"{engine.name} is not a multimodal model"
    if (
        script.feature_fault == "schemas_in_thought"
        and "response_format" in body
        and families.thoughts(script, body)[0]
    ):
        return 400, "'NoneType' object is not iterable"
    if route == "responses" and script.feature_fault == "second_turn" and len(body["input"]) > 1:
        return 400, "'NoneType' object is not iterable"
    return None


def _adjusted(rating, body, prompt_ids, said):
    """The logits as the sampler's processors leave them. The logprobs that are listed stay raw."""
    counts, logits = Counter(said), {token: value + 20 for token, value in rating.items()}
    for token in logits:
        if counts[token] or token in prompt_ids:
            logits[token] /= body.get("repetition_penalty", 1)
        logits[token] -= body.get("presence_penalty", 0) * bool(counts[token])
        logits[token] -= body.get("frequency_penalty", 0) * counts[token]
    for token, bias in body.get("logit_bias", {}).items():
        logits[int(token)] = logits.get(int(token), 0) + bias
    if allowed := body.get("allowed_token_ids"):
        logits = {token: logits.get(token, 0) for token in allowed}
    banned = model.ids(body.get("bad_words", []))
    banned += body.get("stop_token_ids", []) if len(said) < body.get("min_tokens", 0) else []
    return language.logprobs({token: value for token, value in logits.items() if token not in banned})


def _continuation(engine, body, prompt_ids, rng):
    script, ids, ratings, text = engine.script, [], [], ""
    is_lora = body.get("model") in engine.served_names[1:]
    is_lora ^= script.feature_fault == "lora_in_a_batch" and engine.featuring > 1 and is_lora
    engine.had_lora |= is_lora and script.feature_fault == "lora_stays"
    state = language.state_after(prompt_ids, 1 if is_lora else 2 * engine.had_lora)
    is_narrowed = body.get("top_p", 1) < 0.01 or body.get("min_p") == 1
    while len(ids) < body["max_tokens"]:
        rating = decoding.rating_at(state, script, engine.feature_luck)
        adjusted = _adjusted(rating, body, prompt_ids, ids)
        is_greedy = is_narrowed or not body["temperature"]
        ids.append(next(iter(adjusted)) if is_greedy else language.race(adjusted, body["temperature"], rng))
        ratings.append(adjusted if "logprobs-mode" in engine.flags else rating)
        text += language.TEXTS[ids[-1]]
        state = language.state_after(ids[-1:], state)
        for stop in (stop for stop in body.get("stop", []) if stop in text):
            kept = stop if body.get("include_stop_str_in_output") else ""
            return ids, ratings, text.partition(stop)[0] + kept, "stop"
        if ids[-1] in body.get("stop_token_ids", []):
            return ids, ratings, text, "stop"
    return ids, ratings, text, "length"


def _as_chat(choice):
    tops = choice.pop("logprobs", {}).get("top_logprobs", [])
    listed = [
        {"top_logprobs": [{"token": name, "logprob": value} for name, value in top.items()]} for top in tops
    ]
    return choice | {"message": {"content": choice.pop("text")}, "logprobs": {"content": listed}}


def _completion(engine, body, prompt_ids):
    rng, choices = random.Random(body.get("seed", engine.feature_luck.random())), []
    for index in range(body.get("n", 1)):
        ids, ratings, text, finish = _continuation(engine, body, prompt_ids, rng)
        choice = {
            "index": index,
            "text": body.get("prompt", "") * body.get("echo", 0) + text,
            "finish_reason": finish,
        }
        if count := body.get("top_logprobs") or body.get("logprobs"):
            tops = map(language.listed, ratings, [count] * len(ids), ids)
            choice["logprobs"] = {
                "top_logprobs": [{f"token_id:{t}": v for t, v in top.items()} for top in tops]
            }
        engine.made = len(ids)
        choices.append((_as_chat(choice) if "messages" in body else choice) | {"token_ids": ids})
    return choices, sum(len(choice["token_ids"]) for choice in choices)


def _colour(engine, body, part):
    png = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    pixel = zlib.decompressobj().decompress(png.partition(b"IDAT")[2])[1:4]
    seen, fault = ("Red.", "Green.", "Blue.")[pixel.index(max(pixel))], engine.script.feature_fault
    if fault == "images" or (fault == "images_in_a_batch" and engine.featuring > 1):
        return "Black."
    return engine.seen.setdefault(body["cache_salt"], seen) if fault == "image_hashes" else seen


def _says(engine, body, thinks):
    fault, content = engine.script.feature_fault, body["messages"][-1]["content"]
    if isinstance(content, list) and "image_url" in content[0]:
        return _colour(engine, body, content[0])
    if "structured_outputs" in body:
        return "red"
    if fault == "white_space" and "response_format" in body and "grass" not in content:
        return "{"
    if "response_format" not in body and not body.get("tools"):
        return "Hello there, and welcome to the harbour."
    is_exposed = {"thinking_schemas": thinks, "batched_schemas": engine.featuring > 1}.get(fault, False)
    engine.exposed += is_exposed
    return "{" * (is_exposed and engine.exposed % 3 == 0) + '{"colour": "red"}'


def _chat(engine, body):
    thoughts, channel = families.thoughts(engine.script, body)
    if thoughts and "prime" in str(body["messages"]):
        thoughts = [" hm"] * 200
    thoughts = thoughts[: body.get("thinking_token_budget")]
    if channel == "content" and body.keys() & {"structured_outputs", "response_format", "tool_choice"}:
        thoughts = []  # with no parser, a grammar holds from the first token
    whole = [*thoughts, *model.pieces(_says(engine, body, bool(thoughts)))]
    whole += [" "] * 99 * (whole[-1] == "{")
    tokens = whole[: body["max_tokens"]]
    message = {"role": "assistant", "content": "", channel: "".join(tokens[: len(thoughts)])}
    answer = "".join(tokens[len(thoughts) :])
    if body.get("tools") and tokens == whole and ("tool_choice" in body or engine.script.calls != "none"):
        function = {"name": "paint", "arguments": answer}
        message["tool_calls"] = [{"index": 0, "id": "call-0", "type": "function", "function": function}]
    else:
        message[channel if thoughts and engine.script.feature_fault == "lost_answers" else "content"] += (
            answer
        )
    engine.made = len(tokens)
    choice = {"index": 0, "message": message, "token_ids": model.ids(tokens)}
    if body.get("logprobs"):
        choice["logprobs"] = {"content": [{"top_logprobs": [{"token": "a", "logprob": -1}]} for _ in tokens]}
    return [choice | {"finish_reason": "stop" if tokens == whole else "length"}], len(tokens)


def _other_api(engine, route, body):
    """Each turns its request into a chat, as entrypoints/anthropic/serving.py does."""
    history = body.get("input") or body["messages"]
    chat = body | {"messages": [{"content": json.dumps(item)} for item in history]}
    chat["max_tokens"] = body.get("max_tokens") or body["max_output_tokens"]
    if route == "messages" and engine.script.feature_fault == "messages_tools":
        chat["tools"] = None
    (choice,), _ = _chat(engine, chat)
    text, calls = choice["message"]["content"], choice["message"].get("tool_calls", [])
    usage, is_cut = {"input_tokens": len(str(history).split())}, choice["finish_reason"] == "length"
    if route == "messages":
        blocks = [{"type": "tool_use", "id": call["id"], "name": "paint", "input": {}} for call in calls]
        reason = "max_tokens" if is_cut else "end_turn"
        return {"content": blocks or [{"type": "text", "text": text}], "usage": usage, "stop_reason": reason}
    items = [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    return {"output": items or [said], "usage": usage, "status": "incomplete" if is_cut else "completed"}


def _after_an_abort(engine):
    fault = engine.script.feature_fault
    engine.is_wedged = fault == "abort_wedges"
    engine.running += fault == "abort_runs_on"
    engine.kv_usage += 0.01 * (fault == "abort_keeps_blocks")


async def serve(engine, route, body):
    """Gives the response, or a list of the events of a stream."""
    script = engine.script
    body = {name: value for name, value in body.items() if name not in script.ignores.split(",")}
    if script.feature_fault == "chat_stop" and "messages" in body:
        body.pop("stop", None)
    engine.featuring += 1
    await asyncio.sleep(3600 if engine.is_wedged else 0.03 if "batch" in script.feature_fault else 0)
    try:
        engine.made = 0
        response = _response(engine, route, body)
        if script.feature_tps:
            seconds = engine.made / script.feature_tps + script.prefill * len(str(body).split())
            async with engine.slots:
                await asyncio.sleep(seconds)
        return response
    finally:
        await asyncio.sleep(0.01 if "batch" in script.feature_fault else 0)
        engine.featuring -= 1


def _response(engine, route, body):
    if route != "completions" and body.get("stream"):
        return [{"type": "error" if engine.script.feature_fault == "api_streams" else LAST_EVENTS[route]}]
    if route != "completions":
        return _other_api(engine, route, body)
    if body["max_tokens"] >= ABORTED and body.get("ignore_eos"):
        _after_an_abort(engine)
        body["max_tokens"] = 4
    prompt_ids = model.prompt_of(body)[1][-body.get("truncate_prompt_tokens", 0) :]
    choices, made = _completion(engine, body, prompt_ids) if body.get("ignore_eos") else _chat(engine, body)
    usage = {
        "prompt_tokens": len(prompt_ids),
        "completion_tokens": made,
        "total_tokens": len(prompt_ids) + made,
    }
    if (body.get("kv_transfer_params") or {}).get("do_remote_decode"):
        return {"choices": [], "usage": usage, "kv_transfer_params": {"do_remote_prefill": True}}
    if not body.get("stream"):
        return {"choices": choices, "usage": usage}
    chunks = [
        {name.replace("message", "delta"): value for name, value in choice.items()} for choice in choices
    ]
    if engine.script.feature_fault == "streamed_text":
        chunks = [chunk | {"text": chunk.get("text", "")[:-1]} for chunk in chunks]
    return [*({"choices": [chunk]} for chunk in chunks), {"choices": [], "usage": usage}]
