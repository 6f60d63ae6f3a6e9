"""The timed workloads that a test can ask for."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace
from typing_extensions import Unpack

from ..client.images import image_part, showing
from ..errors import InputError, suggest
from ..importers.traces import read_trace
from ..records.description import Task
from ..records.findings import Code
from ..records.raw import Prompt
from ..records.results import Summary
from ..workloads import plans
from ..workloads.arrivals import arrival_times
from ..workloads.plans import Shape
from ..workloads.realistic import CHAT_COHORTS, chat_prompts
from ..workloads.synthetic import Outline, filled_in
from .call import Call, Overrides, Prompts
from .rounds import at_least, begin, measure, own_or_realistic, play, shape_of, sized
from .run import Run

LIMITS = ("ttft_ms", "tpot_ms", "e2e_ms")
Limits = Mapping[str, float]


def _with_images(call: Call, prompts: list[Prompt], images: Sequence[str | Path]) -> list[Prompt]:
    listed = [images] if isinstance(images, (str, Path)) else images
    parts = [image_part(image, call.path("."), "images") for image in listed]
    return (
        [replace(p, messages=showing(p.messages, parts), tokens=None) for p in prompts] if parts else prompts
    )


def _limits(call: Call, limits: Limits | None) -> dict[str, float]:
    chosen = {
        str(name): limit for name, limit in (call.workload.limits if limits is None else limits).items()
    }
    for name in chosen.keys() - set(LIMITS):
        raise InputError(f"limits: unknown latency '{name}'; {suggest(name, LIMITS)}")
    return chosen


def throughput(
    call: Call,
    prompt_tokens: int | None = None,
    output_tokens: int | None = None,
    concurrency: int = 1,
    *,
    prompts: Prompts | None = None,
    depth: int = 0,
    cached: bool = False,
    requests: int | None = None,
    images: Sequence[str | Path] = (),
    ignore_eos: bool | None = None,
    api: str | None = None,
    rounds: int | None = None,
    warmup: int | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """A closed loop over your `prompts`, or over text of exactly `depth + prompt_tokens` tokens.

    With `cached`, the first `depth` tokens are loaded into the prefix cache beforehand.
    Each of the `images` is added to every prompt: a path, a URL, or a size such as "640x480".
    """
    at_least(
        1,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        requests=requests,
    )
    at_least(int(cached), depth=depth)
    workload, session = call.workload, call.session
    session.require_task(Task.GENERATE)
    force = (prompts is None and workload.ignore_eos) if ignore_eos is None else ignore_eos
    shape = Shape(output_tokens or workload.output_tokens, session.api_for(api or workload.api, force), force)
    if images and cached:
        raise InputError("throughput: give either images or cached")
    if prompts is not None:
        if prompt_tokens or depth:
            raise InputError("throughput: give either prompts, or prompt_tokens and depth")
        own = _with_images(call, call.prompts(prompts), images)
        chosen = plans.repeated(own, max(requests or len(own), concurrency))
        return measure(call, plans.closed_loop(chosen, shape, concurrency), rounds, warmup)
    prompt_tokens = prompt_tokens or workload.prompt_tokens
    session.require_room(depth + prompt_tokens + shape.output_tokens)
    count = concurrency if cached else max(requests or 0, concurrency)
    texts = _with_images(
        call, sized(call, depth + prompt_tokens, count, shape.api, shuffle=not cached), images
    )
    if cached:
        contexts = sized(call, depth, count, shape.api, shuffle=False)
        plan = plans.cached_context(contexts, texts, shape, session.control.round_trip())
    else:
        plan = plans.closed_loop(texts, shape, concurrency, session.control.round_trip())
    plan.params |= {"prompt_tokens": prompt_tokens, "depth": depth}
    return measure(call, plan, rounds, warmup)


def realistic(
    call: Call,
    output_tokens: int | None = None,
    concurrency: int = 1,
    *,
    prompts: Prompts | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Six classes of real prompts, or your own by their `class`, with figures for each class."""
    at_least(1, output_tokens=output_tokens, concurrency=concurrency)
    chosen = [replace(p, at=None, label=p.label or "other") for p in own_or_realistic(call, prompts)]
    return measure(call, plans.by_class(chosen, shape_of(call, output_tokens), concurrency))


def chat_c1(
    call: Call,
    cohort: str = "greedy",
    output_tokens: int = 1024,
    *,
    prompts: Prompts | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """The chat-c1-v1 method: eight prompts in turn, a discarded pass, then `greedy` or `sampled`."""
    if cohort not in CHAT_COHORTS:
        raise InputError(f"unknown cohort '{cohort}'; {suggest(cohort, CHAT_COHORTS)}")
    if fixed := sorted(CHAT_COHORTS[cohort].keys() & (overrides.get("sampling") or {}).keys()):
        raise InputError(f"chat_c1: its method sets {fixed[0]}; use throughput(prompts=, sampling=)")
    call.session.require_chat()
    chosen = chat_prompts() if prompts is None else call.prompts(prompts)
    shape = Shape(output_tokens, sampling=CHAT_COHORTS[cohort])
    plan = plans.closed_loop(plans.repeated(chosen, len(chosen)), shape, 1)
    plan.kind = "chat-c1-v1"
    timed = play(call, plan, warmup=1)
    run = timed.run
    if any(reply.reasoning or (reply.output_tokens or 0) < min(32, output_tokens) for reply in run.replies):
        timed.measurement.note(Code.PROTOCOL, "chat-c1-v1 allows no reasoning, and no answer under 32 tokens")
    return run


def _arriving(
    call: Call, prompts: Sequence[Prompt], rate: float, arrival: str | None, count: int | None
) -> list[Prompt]:
    workload = call.workload
    times = arrival_times(
        count or workload.arrivals, rate, arrival or workload.arrival, workload.burstiness, workload.seed
    )
    return [
        replace(prompt, at=at) for prompt, at in zip(plans.repeated(prompts, len(times)), times, strict=True)
    ]


def open_loop(
    call: Call,
    rate: float,
    *,
    arrival: str | None = None,
    requests: int | None = None,
    prompts: Prompts | None = None,
    output_tokens: int | None = None,
    limits: Limits | None = None,
    max_concurrency: int | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Requests arrive at `rate` a second whatever the server does, and are timed from then."""
    chosen = _arriving(call, own_or_realistic(call, prompts), rate, arrival, requests)
    plan = plans.open_loop(chosen, shape_of(call, output_tokens), max_concurrency, _limits(call, limits))
    plan.params["rate"] = rate
    return measure(call, plan)


def trace(
    call: Call,
    path: str | Path,
    *,
    speed: float = 1.0,
    unit: str | None = None,
    block_tokens: int | None = None,
    output_tokens: int | None = None,
    limits: Limits | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Replays a file of prompts or of lengths at their timestamps, `speed` times as fast.

    `unit` is "s", "ms" or "days", and `block_tokens` is how many tokens each of the `hash_ids` stands for.
    """
    if speed <= 0:
        raise InputError("speed: must be above 0")
    rows = read_trace(call.path(path), speed, unit, block_tokens)
    shape = shape_of(call, output_tokens)
    prompts = call.servable([row for row in rows if isinstance(row, Prompt)])
    if outlines := [row for row in rows if isinstance(row, Outline)]:
        call.session.require_room(
            max(row.tokens + (row.output_tokens or shape.output_tokens) for row in outlines)
        )
        prompts = filled_in(call.session, outlines, shape.api)
        shape = Shape(shape.output_tokens, shape.api, force=call.workload.ignore_eos)
    starts = Counter(row.blocks[0] for row in outlines if row.blocks and row.tokens > row.block_tokens)
    shared = max(starts.values(), default=0) > 1
    return measure(call, plans.open_loop(prompts, shape, None, _limits(call, limits), shared))


def max_rate(
    call: Call,
    start: float = 1.0,
    *,
    limits: Limits | None = None,
    share: float = 0.95,
    requests: int | None = None,
    prompts: Prompts | None = None,
    output_tokens: int | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Searches from `start` for the highest rate at which `share` of requests meet the limits."""
    if not (chosen_limits := _limits(call, limits)):
        raise InputError("a rate search needs limits; set workload.limits, such as {ttft_ms: 500}")
    chosen, shape = own_or_realistic(call, prompts), shape_of(call, output_tokens)
    session = call.session
    session.ask(shape.requests(session, plans.repeated(chosen, len(chosen))), len(chosen))  # warm-up
    plan = plans.rate_search(
        lambda rate: _arriving(call, chosen, rate, None, requests), shape, start, chosen_limits, share
    )
    timed = begin(call, plan, warmup=0)
    timed.play(1)
    return timed.run


def conversations(
    call: Call,
    turns: int,
    concurrency: int = 4,
    *,
    output_tokens: int | None = None,
    prompts: Prompts | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Growing conversations, with `cache_hit_rate`."""
    at_least(1, turns=turns, concurrency=concurrency)
    call.session.require_chat()
    openers = plans.repeated(own_or_realistic(call, prompts), concurrency)
    shape = Shape(output_tokens or call.workload.output_tokens)
    call.session.require_room(turns * (shape.output_tokens + 32) + 256)
    return measure(call, plans.conversations(openers, shape, turns))


def shared_prefix(
    call: Call,
    prefix_tokens: int,
    concurrency: int = 4,
    *,
    output_tokens: int | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Different questions after one cached prefix, with `cache_hit_rate`."""
    at_least(1, prefix_tokens=prefix_tokens, concurrency=concurrency)
    call.session.require_task(Task.GENERATE)
    shape = Shape(output_tokens or call.workload.output_tokens, call.session.api_for("chat"))
    call.session.require_room(prefix_tokens + shape.output_tokens + 256)
    questions = plans.repeated(own_or_realistic(call, None), 2 * concurrency)
    return measure(
        call, plans.shared_prefix(sized(call, prefix_tokens, 1, shape.api)[0], questions, shape, concurrency)
    )


def soak(
    call: Call,
    seconds: float,
    concurrency: int = 4,
    *,
    output_tokens: int | None = None,
    prompts: Prompts | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """The same load for a long time, with `speed_retention` and the growth in memory."""
    chosen = own_or_realistic(call, prompts)
    plan = plans.closed_loop(
        plans.repeated(chosen, max(len(chosen), concurrency)), shape_of(call, output_tokens), concurrency
    )
    plan.kind, plan.params["seconds"] = "soak", seconds
    timed = begin(call, plan, call.workload.warmup)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or len(timed.rounds["output_tps"]) < 3:
        timed.play_round()
    timed.conclude()
    metrics, derived = timed.measurement.metrics, {}
    if "decode_tps" in metrics:
        speeds = metrics["decode_tps"].rounds
        third = max(1, len(speeds) // 3)
        derived["speed_retention"] = fmean(speeds[-third:]) / fmean(speeds[:third])
    for memory in ("vram", "rss"):
        if peaks := timed.rounds.get(f"{memory}_peak_mib"):
            derived[f"{memory}_growth_mib"] = peaks[-1] - peaks[0]
    metrics |= {name: Summary.of(value) for name, value in derived.items()}
    return timed.run
