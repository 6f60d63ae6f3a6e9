"""A vLLM plugin that plants faults in its CPU build, for testing the audit and `features()`. It needs eager mode and one process.

The file that PLANTED_FAULT names holds the fault's name. It is read for each request, so one boot serves them all.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

LONGEST_STEP = 4  # a token and three drafts; a longer query is a prefill
DEEP = 1200
LATE = 80
CROWD = 6
LOSSY = "lossy_cache"  # no fault, and others can be named after it with a plus


class State:
    """What the wrapped functions share."""

    fault = ""
    is_lossy = False
    requests = 0
    hit_blocks: frozenset[int] = frozenset()


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def step() -> Any:
    from vllm.forward_context import get_forward_context

    return next(iter(get_forward_context().attn_metadata.values()))


def fresh() -> Any:
    """For each token of the step, whether its sequence has nothing in the cache yet."""
    lengths = step().query_start_loc.diff()
    return (step().seq_lens == lengths).repeat_interleave(lengths)


def decoding() -> tuple[Any, Any, int]:
    """For each token of the step, whether it is decoded and how long its sequence is; and how many sequences decode."""
    batch = step()
    lengths = batch.query_start_loc.diff()
    decodes = (lengths <= LONGEST_STEP) & (batch.seq_lens > lengths)
    return decodes.repeat_interleave(lengths), batch.seq_lens.repeat_interleave(lengths), int(decodes.sum())


def rounded(values: Any, bits: int, group: int = 64) -> Any:
    groups = values.reshape(-1, group)
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).reshape(values.shape)


def attend(layer: Any, positions: Any, hidden_states: Any) -> Any:
    fault = "lost_writes" if State.fault == "late" and State.requests > LATE else State.fault
    decoded, depths, crowd = decoding()
    query, key, value = layer.qkv_proj(hidden_states)[0].split(
        [layer.q_size, layer.kv_size, layer.kv_size], dim=-1
    )
    shift = 3 * decoded if fault == "shifted_positions" else 0
    query, key = layer.rotary_emb(positions + shift, query, key)
    if fault == "lost_writes":
        value[decoded & (positions % 16 == 0)] = 0
    elif fault == "kv_4_bit" or fault == "kv_8_bit":
        bits = int(fault[3])
        key[decoded], value[decoded] = rounded(key[decoded], bits), rounded(value[decoded], bits)
    elif fault == "deep":
        value[decoded & (depths > DEEP)] *= 0.5
    elif fault == "batch_leak" and crowd >= CROWD:
        value[decoded] = 0.8 * value[decoded] + 0.2 * value[decoded].roll(LONGEST_STEP, 0)
    elif fault == "one_row" and crowd >= CROWD:
        value[int(decoded.nonzero()[-1])] = value[int(decoded.nonzero()[0])]
    elif fault == "mixed_batch" and len(positions) > 256:
        value[decoded] = 0
    if (
        State.is_lossy
    ):  # as TurboQuant does: a prompt's first chunk attends to exact values, and stores rounded ones
        exact = layer.attn(query, key, value).clone()
        stored = layer.attn(query, rounded(key, 5), rounded(value, 4))
        return layer.o_proj(torch.where(fresh()[:, None], exact, stored))[0]
    return layer.o_proj(layer.attn(query, key, value))[0]


def planted() -> list[str]:
    return Path(os.environ["PLANTED_FAULT"]).read_text().strip().split("+")


def register_for_features() -> None:
    """Plants the faults that `features()` is to find. Each is named `no_` and what it drops."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore

    @wrap(AsyncLLM, "generate")
    def generate(original: Any, engine: Any, prompt: Any, sampling: Any, *args: Any, **kwargs: Any) -> Any:
        fault = planted()[-1]
        if fault == "no_penalties":
            sampling.presence_penalty = sampling.frequency_penalty = 0.0
            sampling.repetition_penalty = 1.0
        elif fault == "no_stop":
            sampling.stop = []
        elif fault == "no_n":
            sampling.n = 1
        elif fault == "no_seed":
            sampling.seed = None
        elif fault == "no_lora":
            kwargs["lora_request"] = None
        elif (
            fault == "no_schema_in_a_batch" and engine.output_processor.get_num_unfinished_requests() % 3 == 2
        ):
            sampling.structured_outputs = None
        return original(engine, prompt, sampling, *args, **kwargs)

    @wrap(EngineCore, "abort_requests")
    def abort(original: Any, core: Any, ids: Any) -> Any:
        return None if planted()[-1] == "no_abort" else original(core, ids)


def register() -> None:
    from vllm.config import CacheConfig
    from vllm.model_executor.models.llama import LlamaAttention
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.sample import rejection_sampler

    register_for_features()

    @wrap(Scheduler, "add_request")
    def count(original: Any, scheduler: Any, request: Any) -> Any:
        fault, sampling = planted()[-1], request.sampling_params
        State.is_lossy = LOSSY in planted()
        State.fault, State.requests = fault, State.requests + 1 if fault == State.fault else 1
        if fault == "hot" or fault == "cool":
            sampling.temperature *= 1.4 if fault == "hot" else 0.7
        elif fault == "no_top_k":
            sampling.top_k = 0
        return original(scheduler, request)

    @wrap(LlamaAttention, "forward")
    def forward(original: Any, layer: Any, positions: Any, hidden_states: Any) -> Any:
        return (
            attend(layer, positions, hidden_states)
            if State.fault and not State.fault.startswith("no")
            else original(layer, positions, hidden_states)
        )

    @wrap(rejection_sampler, "rejection_sample")
    def accept(original: Any, drafts: Any, *args: Any, **kwargs: Any) -> Any:
        if State.fault == "lenient":  # a draft within 2 nats of the best token wins
            logits = args[4]
            logits[torch.arange(len(drafts)), drafts.long()] += 2
        return original(drafts, *args, **kwargs)

    @wrap(rejection_sampler, "expand_batch_to_tokens")
    def expand(original: Any, values: Any, ends: Any, *args: Any, **kwargs: Any) -> Any:
        if State.fault != "mended_sampling":  # no fault either: it mends the CPU build's own
            return original(values, ends, *args, **kwargs)
        values = values.masked_fill(values == kwargs.get("replace_from", 0), kwargs.get("replace_to", 0))
        return values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)).long())

    @wrap(CacheConfig, "metrics_info")
    def report(original: Any, config: Any) -> Any:
        return original(config) | ({"cache_dtype": "planted_4bit"} if LOSSY in planted() else {})

    @wrap(KVCacheManager, "get_computed_blocks")
    def look_up(original: Any, manager: Any, request: Any) -> Any:
        found = original(manager, request)
        if State.fault == "cache":
            State.hit_blocks = frozenset(found[0].get_block_ids()[0][-1:])
        return found

    @wrap(CPUAttentionBackendImpl, "do_kv_cache_update")
    def write(original: Any, backend: Any, layer: Any, key: Any, value: Any, cache: Any, slots: Any) -> Any:
        for block in State.hit_blocks if State.fault == "cache" else ():  # its values are stale
            cache[block].view(cache.shape[1], 2, -1)[:, 1] = 0
        return original(backend, layer, key, value, cache, slots)
