"""The scripted server's completions and counters, in the wire format of tests/data/vllm-0.32-*."""

import asyncio
import json
import math
import os
import random
import sys
import time
from collections import Counter

from . import decoding, families, language, model

_COUNTERS = (
    "request_success prompt_tokens generation_tokens num_preemptions prefix_cache_queries prefix_cache_hits"
)
_DRAFT_COUNTERS = "spec_decode_num_drafts spec_decode_num_draft_tokens spec_decode_num_accepted_tokens"
_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos"


class Engine:
    def __init__(self, script, flags, name, boot):
        self.script, self.flags, self.name, self.boot = script, flags, name, boot
        self.draft_length = json.loads(flags.get("speculative-config", "{}")).get("num_speculative_tokens", 0)
        self.slowness = 1 + random.Random(boot).gauss(0, script.drift)
        self.slowness += 0.25 * self._is_among(script.bad_boots) - 0.05 * self._is_among(script.fast_boots)
        self.counts, self.cache, self.codes = Counter(), set(), []
        self.drawn = Counter()
        self.featuring = self.exposed = self.kv_usage = self.made = self.had_lora = 0
        self.is_wedged, self.seen, self.feature_luck = False, {}, random.Random(boot)
        self.ballast = b"x" * (script.ballast_mib << 20)
        self.served = self.running = self.long_prompts = 0
        self.traced = None  # each step's mark and seconds, while the profiler runs
        self.caches = "no-enable-prefix-caching" not in flags
        if self.draft_length and script.spec_fault:
            script.state_fault = script.spec_fault
        if script.faulty_boots and not self._is_among(script.faulty_boots):
            script.state_fault = ""
        self.ranks, self.turn = int(flags.get("data-parallel-size", 1)), 0
        lora = flags.get("lora-modules", "").partition("=")[0]
        self.served_names = [flags.get("served-model-name", name), *filter(None, [lora])]
        self.slots = asyncio.Semaphore(script.slots)

    def _is_among(self, boots):
        return str(self.boot) in boots.split(",")

    def _has_slow_steps(self):
        script = self.script
        if script.slow_steps_every and self.served % script.slow_steps_every == 0:
            return True
        return self.served > script.worn_after and (
            not script.worn_boots or self._is_among(script.worn_boots)
        )

    def scrape(self):
        labels = f'engine="0",model_name="{self.name}"'
        names = f"{_COUNTERS} {_DRAFT_COUNTERS if self.draft_length else ''}".split()
        lines = [f"vllm:{name}_total{{{labels}}} {self.counts[name]:.1f}" for name in names]
        lines += [f"vllm:{name}_created{{{labels}}} 1.79e+09" for name in names]
        for at in range(self.draft_length):
            lines.append(f'vllm:{_PER_POSITION}_total{{{labels},position="{at}"}} {self.counts[at]:.1f}')
        self.script.busy_polls -= 1
        running = self.running + (self.script.busy_polls >= 0)
        lines.append(f"vllm:num_requests_running{{{labels}}} {running:.1f}")
        for rank in range(1, self.ranks):
            lines.append(f'vllm:num_requests_running{{engine="{rank}",model_name="{self.name}"}} 0.0')
        lines.append(f"vllm:num_requests_waiting{{{labels}}} 0.0")
        lines.append(f"vllm:kv_cache_usage_perc{{{labels}}} {self.kv_usage}")
        if self.script.counts_steps:
            lines.append(f"vllm:inter_token_latency_seconds_count{{{labels}}} {self.counts['steps']:.1f}")
        for part in ("queue", "prefill", "decode"):
            name = f"vllm:request_{part}_time_seconds"
            lines.append(f"{name}_count{{{labels}}} {self.counts['timed']:.1f}")
            lines.append(f"{name}_sum{{{labels}}} {self.counts[part]}")
        lines.append(f"vllm:external_prefix_cache_hits_total{{{labels}}} {self.counts['external']:.1f}")
        cache = {
            "block_size": self.script.block,
            "cache_dtype": self.flags.get("kv-cache-dtype", "auto"),
            "enable_prefix_caching": self.caches,
            "enable_extensible_kv_cache": "enable-extensible-kv-cache" in self.flags,
        }
        config = ",".join(f'{name}="{value}"' for name, value in cache.items())
        lines.append(f"vllm:cache_config_info{{{config}}} 1.0")
        return "\n".join(lines) + "\n"

    def next_fault(self):
        self.served += 1
        return self.script.fault if self.served > self.script.fault_after else ""

    def _cached(self, body, prompt_ids):
        block, starts, state = self.script.block, [], 0
        for end in range(block, len(prompt_ids), block):
            starts.append((body["cache"], state := hash((state, *prompt_ids[end - block : end]))))
        found = sum(start in self.cache for start in starts) * (self.script.cache != "off") * self.caches
        hits = block * max(
            0, found - (self.draft_length > 0 and block > 16)
        )  # MTP on a hybrid model drops one
        self.cache.update(starts)
        self.counts.update(prefix_cache_queries=len(prompt_ids), prefix_cache_hits=hits)
        outside = max(0, self._cached_outside(body, prompt_ids) - hits)
        self.counts.update(external=outside)
        return hits + outside

    def _cached_outside(self, body, prompt_ids):
        """What a KV connector brings: all that another server has prefilled, or LMCache's chunks of 256."""
        if (body.get("kv_transfer_params") or {}).get("do_remote_prefill"):
            return len(prompt_ids) - 1
        if self.script.cache != "outside":
            return 0
        starts = [hash(tuple(prompt_ids[:end])) for end in range(256, len(prompt_ids), 256)]
        found = sum(start in self.cache for start in starts)
        self.cache.update(starts)
        return 256 * found

    def _steps(self, body, tokens, fault):
        """The tokens of each chunk."""
        if fault == "burst":
            return [tokens[:1], tokens[1:]]
        steps, at, rng = [tokens[:1]], 1, random.Random("".join(tokens) if self.script.lucky else len(tokens))
        accept = self.script.accept * (self.counts["generation_tokens"] < self.script.drafter_dies_after)
        if self.script.sampled_accept and body.get("temperature"):
            prompt = str(body.get("messages"))  # so that the order in which a batch arrives changes nothing
            self.drawn[prompt] += 1
            accept = self.script.sampled_accept
            rng = random.Random(f"{self.boot}{prompt}{self.drawn[prompt]}")
        while at < len(tokens):
            accepted = 0
            drafted = self.draft_length * (self.script.drafting == 1 or rng.random() < self.script.drafting)
            while accepted < drafted and rng.random() < accept:
                self.counts[accepted] += 1
                accepted += 1
            self.counts.update(
                dict(zip(_DRAFT_COUNTERS.split(), (drafted > 0, drafted, accepted), strict=True))
            )
            steps.append(tokens[at : at + accepted + 1])
            at += accepted + 1
        return steps

    def _luck(self):
        return random.Random(f"{self.script.noise_seed}:{self.boot}:{self.served}")

    def _rated(self, body, step, decoder):
        """The step of a prompt of token ids. It is decoded only now, since a fault may depend on the company."""
        drawn = [next(decoder) for _ in step]
        step[:] = [language.TEXTS[token] for token, _ in drawn]
        if body.get("logprobs") is None:
            return {}
        tops = [language.listed(rating, body["logprobs"], token) for token, rating in drawn]
        return {
            "logprobs": {
                "token_logprobs": [rating[token] for token, rating in drawn],
                "tokens": [f"token_id:{token}" for token, _ in drawn],
                "top_logprobs": [
                    {f"token_id:{token}": value for token, value in top.items()} for top in tops
                ],
            }
        }

    def _tokens(self, body, prompt, prompt_ids, fault):
        script, limit = self.script, body.get("max_tokens") or 16
        if isinstance(body.get("prompt"), list):
            return [""] * limit, limit
        seed = {"boot": self.boot, "request": self.served}.get(script.text, script.text)
        if script.wrong == "batched" and self.running > 1:
            seed = "batched"
        thoughts = families.thoughts(script, body)[0]
        answer = model.answer(prompt, len(prompt_ids), limit, script, self.codes)
        if "tools" in body:
            answer = model.pieces(self._call_as_text(body)) or [" call"] * 2
        if body.get("model") in self.served_names[1:] and not answer:
            seed = body["model"]
        tokens = thoughts + (answer or decoding.free_text(prompt_ids, limit, script, seed, self._luck()))
        if script.wrong == "tags":
            tokens.insert(len(thoughts), " Easy.</think>")
        if body.get("ignore_eos") and len(tokens) < limit:
            tokens += ["<|im_end|>" if body.get("skip_special_tokens") is False else ""]
            tokens += (
                [" and"] * limit
                if tokens[-1]
                else decoding.free_text(prompt_ids, limit, script, seed, self._luck())
            )
        return tokens[: limit // 2 if fault == "short" else limit], limit

    def _call_as_text(self, body):
        """Empty where a parser takes it out."""
        if self.script.calls == "none":
            return "I cannot say."
        if self.script.calls != "unparsed" and "enable-auto-tool-choice" in self.flags:
            return ""
        name, values = (model.tool_calls(body["messages"], self.script, 0) or [("none", {})])[0]
        return f"<tool_call> {json.dumps({'name': name, 'arguments': values})} </tool_call>"

    def _calls(self, body, cached):
        if self.script.calls == "streamed_badly" and body.get("stream"):
            return [{"index": 0, "type": "function", "function": {"name": "get_weather", "arguments": "{"}}]
        return [
            {"index": index, "type": "function", "function": {"name": name, "arguments": json.dumps(values)}}
            for index, (name, values) in enumerate(model.tool_calls(body["messages"], self.script, cached))
        ]

    def whole(self, body):
        prompt_ids = model.prompt_of(body)[1]
        self.counts.update(request_success=1, generation_tokens=1)
        if (body.get("kv_transfer_params") or {}).get("do_remote_decode"):  # it prefills for another server
            details = {"cached_tokens": self._cached(body, prompt_ids)}
            usage = {
                "prompt_tokens": len(prompt_ids),
                "prompt_tokens_details": details if self.script.details else None,
            }
            return {"choices": [], "usage": usage, "kv_transfer_params": {"do_remote_prefill": True}}
        if "prompt_logprobs" in body:
            if (
                "lora-modules" in self.flags and self.running
            ):  # add_lora_logits in lora/punica_wrapper/punica_cpu.py
                os._exit(1)
            if self.script.scoring == "fatal" and len(prompt_ids) > 700:
                print("torch.OutOfMemoryError: CUDA out of memory.", file=sys.stderr, flush=True)
                os._exit(1)
            rated = decoding.prefill(prompt_ids, body["prompt_logprobs"], self.script, self._luck())
            return {"choices": [{"text": "", "prompt_logprobs": rated}]}
        if text := self._call_as_text(body) if "tools" in body else "Hello.":
            return {
                "choices": [
                    {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
                ]
            }
        calls = self._calls(body, self._cached(body, prompt_ids))
        message = {"role": "assistant", "content": None, "tool_calls": calls}
        return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}

    def _choice(self, body, step, done, cached):
        text = "".join(step)
        if "messages" not in body:
            return {"text": text}
        thoughts, channel = families.thoughts(self.script, body)
        count = (
            len(step) if self.script.wrong == "all_reasoning" else max(0, len(thoughts) - done)
        )  # of this step's tokens that are still thoughts
        delta = {channel: "".join(step[:count])} if count else {}
        if "tools" in body and not self._call_as_text(body):
            starts = done <= len(thoughts) < done + len(step)
            return {"delta": delta | {"tool_calls": self._calls(body, cached) if starts else None}}
        if step[count:]:
            delta["content"] = delta.get("content", "") + "".join(step[count:])
        return {"delta": delta}

    async def _others_have_arrived(self):
        served = None
        while served != self.served:
            served = self.served
            await asyncio.sleep(0.05)

    def _chunks(self, steps):
        """Each chunk's tokens, with the number of its last step. The first step is always sent at once."""
        interval, rng, held = int(self.flags.get("stream-interval", 1)), self._luck(), []
        for number, step in enumerate(steps):
            held += step
            is_due = len(held) >= interval and not (self.script.joined and rng.random() < self.script.joined)
            if is_due or number in (0, len(steps) - 1):
                yield number, held
                held = []

    async def stream(self, body, fault):
        """Each event's data."""
        script, (prompt, prompt_ids) = self.script, model.prompt_of(body)
        row, luck = self.running, self._luck()
        if script.wrong == "batched" or (script.state_fault in ("crowd", "row") and body["max_tokens"] > 24):
            await self._others_have_arrived()
        tokens, limit = self._tokens(body, prompt, prompt_ids, fault)
        cached, started, done = self._cached(body, prompt_ids), time.monotonic(), 0
        cached = len(prompt_ids) // 2 if fault == "phantom" else cached
        slowness = self.slowness * math.exp(
            random.Random(f"{self.boot}:{self.served}").gauss(0, script.jitter)
        )
        ttft = script.ttft * (10 if script.slow_every and self.served % script.slow_every == 0 else 1)
        ttft += script.prefill * (len(prompt_ids) - cached)
        chunk = int(self.flags.get("max-num-batched-tokens", 10**9)) if script.chunk_s else 10**9
        chunks = -(-len(prompt_ids) // chunk)
        ttft += script.chunk_s * chunks
        if script.crowded < 10**9:
            await self._others_have_arrived()
        is_slow = self.running >= script.crowded or len(prompt_ids) >= script.deep
        is_slow |= script.slow_sampler and bool(body.get("temperature"))
        pace = (3 if is_slow else 1) * (2 if self._has_slow_steps() else 1)
        with_ids, chat = (
            body.get("return_token_ids") and not script.version.startswith("0.10."),
            "messages" in body,
        )
        decoder = decoding.decode(prompt_ids, body, self, luck, cached, row)

        def event(choice, due, **more):
            usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": done * (1 + (fault == "inflate"))}
            if choice is None and script.details and script.cache != "unreported" and not script.hosted:
                usage["prompt_tokens_details"] = {"cached_tokens": cached}
            choices = [] if choice is None else [{"index": 0, "finish_reason": None, **choice}]
            counted = choice is None or body["stream_options"].get("continuous_usage_stats")
            data = {
                "id": "cmpl-0",
                "model": self.name,
                "choices": choices,
                "usage": usage if counted else None,
            }
            return json.dumps(data | more | ({"due": due} if script.exact else {}), separators=(",", ":"))

        steps = self._steps(body, tokens, fault)
        for number, step in self._chunks(steps):
            steps_so_far = number + 9 * (number // script.stall_every if script.stall_every else 0)
            decoding_time = script.step * steps_so_far or script.tpot * (done + len(step) - 1)
            due = (ttft + decoding_time * pace) * slowness
            if number == len(steps) - 1:
                due *= 1 + script.late_end
            await asyncio.sleep(0 if script.exact else started + due - time.monotonic())
            prompt_part = {"prompt_token_ids": prompt_ids} if with_ids and not number else {}
            if chat and not number:
                yield event({"delta": {"role": "assistant", "content": ""}}, due, **prompt_part)
            if number == 1 and fault in ("error", "cut", "stall", "hang", "die"):
                async for data in self._break(fault):
                    yield data
                return
            if "<|im_end|>" in step and families.breaks_past_its_end(script, body):
                yield json.dumps(
                    {"error": {"message": "Unexpected token 200002 while expecting start token 200006"}}
                )
                yield "[DONE]"
                return
            rated = self._rated(body, step, decoder) if isinstance(body.get("prompt"), list) else {}
            choice = self._choice(body, step, done, cached) | rated | ({} if chat else prompt_part)
            done += len(step)
            if number == len(steps) - 1:
                choice["finish_reason"] = "length" if done == limit else "stop"
            elif chat and done <= script.held and not with_ids:  # chat_completion/serving.py
                continue
            yield event(choice | ({"token_ids": model.ids(step)} if with_ids else {}), due)
        self.counts.update(timed=1, prefill=ttft * slowness, decode=due - ttft * slowness)
        if self.traced is not None:
            prefill = f"1({min(chunk, len(prompt_ids))})_generation_0(0)", ttft / chunks
            self.traced += [prefill] * chunks + [("0(0)_generation_1(1)", script.tpot * pace)] * (
                len(steps) - 1
            )
        self.counts.update(prompt_tokens=len(prompt_ids), generation_tokens=done, steps=len(steps) - 1)
        self.counts.update(request_success=1 + (fault == "foreign"), num_preemptions=int(fault == "preempt"))
        if fault == "restart":
            self.counts.clear()
            self.script.fault = ""
        yield event(None, due)
        yield "[DONE]"

    async def _break(self, fault):
        if fault in ("error", "cut", "stall"):  # these strike once, and the server lives on
            self.script.fault = ""
        if fault == "error":
            yield json.dumps({"error": {"message": "the engine gave up", "type": "InternalServerError"}})
            yield "[DONE]"
        elif fault == "die":
            print(self.script.log or "RuntimeError: UR_RESULT_ERROR_DEVICE_LOST", file=sys.stderr, flush=True)
            os._exit(1)
        elif fault != "cut":
            await asyncio.sleep(3600)
