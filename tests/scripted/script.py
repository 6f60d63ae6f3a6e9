"""What the scripted server does. SCRIPT_NAME=value in its environment sets a field."""

import json
import os
from dataclasses import dataclass, fields


@dataclass
class Script:
    ttft: float = 0.01
    tpot: float = 0.002
    step: float = 0.0  # in place of tpot: the time of a step, however many tokens it makes
    stall_every: int = 0  # each such step takes ten times as long
    crowded: int = 10**9  # with so many requests, or
    deep: int = 10**9  # a prompt so long, or
    slow_sampler: bool = False  # when it samples, its steps take three times as long
    exact: bool = False  # never sleep; each event says when it was due, for scripted.clock
    drift: float = 0.0  # deviation of speed between boots
    bad_boots: str = ""  # those that are 25% slower, counted from 0, with commas between
    fast_boots: str = ""  # those that are 5% faster
    jitter: float = 0.0  # deviation of speed between requests
    worn_after: int = 10**9  # requests, after which its steps take twice as long
    worn_boots: str = ""  # if only some boots wear out
    slow_steps_every: int = 0  # the steps of each such request take twice as long
    late_end: float = 0.0  # the share of its time that an answer waits for its last chunk
    slow_every: int = 0  # each such request waits ten times as long for its first token
    missed: str = ""  # the words that it will not say when asked to, with commas between
    live: str = ""  # a JSON file of these fields, which is read again for each request
    version: str = "0.0.1"
    accept: float = 0.6
    sampled_accept: float = 0.0  # in place of that when it samples, and then each answer has its own luck
    lucky: bool = False  # what is accepted depends on the text, and not on its length alone
    slots: int = 4096
    text: str = (
        "usual"  # seeds the answers; "boot" and "request" make them waver, and "flipped" takes runners-up
    )
    says: str = ""  # every free answer, in place of the model's
    grade: str = ""  # what it replies as a judge
    collapse_over: int = 10**9  # prompts longer than this get B!!!!
    believes: bool = False  # its prefill finds the words that it `says` the likeliest
    ties: float = 0.0  # the share of places where the best two tokens are all but even
    lossy: float = 0.0  # deviation of the logits from the true model's, the same on each path and each time
    noise: float = 0.0  # and from one time to the next
    gap: float = 0.0  # and in decoding alone, the same each time
    cache_gap: float = 0.0  # and wherever the KV cache is read, as with TurboQuant
    noise_seed: int = 0
    state_fault: str = ""  # where decoding is off: always, short, crowd, row, beside, deep, cached or late
    bad_row: int = 13  # the one of a crowd that is off, by its arrival
    damage: float = 1.0  # by what deviation of its logits
    sampler_fault: str = ""  # hot, cool, greedy, no_top_k or lenient
    details: bool = True  # as with --enable-prompt-tokens-details
    zero_logprobs: bool = False  # of decoded tokens
    scoring: str = "on"  # prompt logprobs: corrupt when short, refused, or fatal past 700 tokens
    max_logprobs: int = 20
    block: int = 16
    kv_tokens: int = 23_296
    thinking: str = ""  # the field that reasoning goes to; it ignores enable_thinking
    thinking_tokens: int = 4
    template: str = ""  # none, mistral, harmony, opens_thoughts or has_switch; see families.py
    today: str = ""  # a date that the template puts in each prompt
    task: str = "generate"  # or embed or rerank
    vector_fault: str = ""  # nan, same, scaled, batched or short
    calls: str = "parallel"  # single; none; unparsed, as text; or streamed_badly
    held: int = 0  # the first tokens, for which a parser sends no chunk
    prefill: float = 0.0  # seconds for each token of a prompt
    chunk_s: float = 0.0  # and for each step that max-num-batched-tokens cuts it into
    wrong: str = ""  # needle, echo, leak, canaries, tools, warm_tools, tags, all_reasoning or batched
    fault: str = (
        ""  # error, cut, stall, short, burst, die, hang, restart, foreign, preempt, inflate, phantom or 429
    )
    fault_after: int = 1  # completions that succeed first; the first one is the readiness probe
    cache: str = "salted"  # or shared, unreported, off, or outside: a second one that ignores the salt
    metrics: str = "on"  # or broken
    counts_steps: bool = True  # it has the histogram of the latency between tokens
    joined: float = 0.0  # the share of chunks that are sent with the next one
    drafting: float = 1.0  # the share of steps that have a draft
    busy_polls: int = 0
    hosted: bool = False
    boot: str = ""  # crash, hang or mute
    boot_delay: float = 0.0
    log: str = ""
    engine: bool = False  # starts a child that ignores SIGTERM, as a stuck engine would
    ignores: str = ""  # fields of a request that it accepts and drops, with commas between
    refuses: str = ""  # fields or APIs
    feature_fault: str = ""  # see offered.py
    feature_tps: float = 0.0  # the pace at which it answers features(), which is else at once
    sees: bool = False  # images
    drafter_dies_after: int = 10**9  # generated tokens
    profiler: str = ""  # or hangs
    slow_kernel: str = "attention"  # or idle: what takes the time of a step past 2 ms, in a trace
    spec_fault: str = ""  # a state_fault that needs speculation
    faulty_boots: str = ""  # if only some boots have the state_fault
    compile_s: float = 0.0
    ballast_mib: int = 0
    journal: str = ""  # a file that gets a line for each boot and each request
    tls: str = ""  # a PEM file with key and certificate


def read_script(env, flags):
    """SCRIPT_RULES is a JSON list of [conditions, fields]: those fields hold where all the conditions do."""
    given = {
        field.name: text if field.type is str else json.loads(text.lower())
        for field in fields(Script)
        if (text := env.get(f"SCRIPT_{field.name.upper()}")) is not None
    }
    for conditions, settings in json.loads(env.get("SCRIPT_RULES", "[]")):
        if all({**env, **flags}.get(name) == value for name, value in conditions.items()):
            given |= settings
    return Script(**given)


def follow_live_file(script):
    if script.live and os.path.exists(script.live):
        with open(script.live) as file:
            vars(script).update(json.load(file))
