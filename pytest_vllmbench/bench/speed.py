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
from ..files import read_text
from ..gate.pacing import Pace
from ..importers.rows import ROWS_LIMIT
from ..importers.traces import read_trace
from ..records.description import Task
from ..records.findings import Code
from ..records.raw import Prompt
from ..records.results import Summary
from ..workloads import plans, realistic
from ..workloads.arrivals import arrival_times
from ..workloads.plans import Plan, Shape
from ..workloads.synthetic import BLOCK, Outline, filled_in, sized_prompts
from .base import BenchBase, Overrides, Prompts, measuring
from .run import Run
from .timed import TimedRun

LIMITS = ("ttft_ms", "tpot_ms", "e2e_ms")
Limits = Mapping[str, float]


def at_least(least: int, **given: float | None) -> None:
    for name, value in given.items():
        if value is not None and value < least:
            raise InputError(f"{name}: is {value}, and must be at least {least}")


class SpeedBench(BenchBase):
    """The timed calls. What is left as None comes from the preset's `workload`."""

    def _timed(self, plan: Plan, warmup: int) -> TimedRun:
        if plan.brief or self._preset.sampling != self._deployment.preset.sampling:
            self._unseed()  # the calls of the first release keep their seed, and so their baselines
        shape = plan.shape
        params = {"output_tokens": shape.output_tokens, **plan.params}
        hidden = {"api": shape.api, "ignore_eos": shape.force, "cohort": dict(shape.sampling) or None}
        measurement = self._open(plan.kind, plan.prompts, params, quality=False, **hidden)
        timed = TimedRun(
            self._deployment,
            self._session,
            self._preset,
            self._notebook,
            plan,
            measurement,
            self._collapse_check(),
        )
        timed.settle(warmup)
        return timed

    def _play(self, plan: Plan, rounds: int | None = None, warmup: int | None = None) -> TimedRun:
        """Every round is played here, while whatever the test has set up around this call still holds."""
        at_least(1, rounds=rounds)
        references = self._references
        again = references.rounds.get(self._notebook.next_key, 0)
        pace = Pace(self._preset, references.recording, rounds, plan.brief, again)
        timed = self._timed(plan, self._workload.warmup if warmup is None else warmup)
        if references.only_loads and again:
            timed.play(again)
            return timed
        timed.play_round()
        least = pace.least(timed.seconds)
        timed.play((least if rounds else max(least, timed.rounds_to_reach_all)) - 1)
        self._notebook.spare = True
        while references.has_time(timed.seconds / timed.played) and pace.wants_more(
            timed.measurement, references.rulings_on(timed.measurement), timed.played, timed.seconds
        ):
            timed.play(1)
        return timed

    def _measure(self, plan: Plan, rounds: int | None = None, warmup: int | None = None) -> Run:
        return self._play(plan, rounds, warmup).run

    def _shape(self, output_tokens: int | None) -> Shape:
        self._session.require_task(Task.GENERATE)
        return Shape(
            output_tokens or self._workload.realistic_tokens, self._session.api_for(self._workload.api)
        )

    def _own_or_realistic(self, prompts: Prompts | None) -> list[Prompt]:
        return (
            realistic.class_prompts(self._workload.prompts_per_class)
            if prompts is None
            else self._prompts(prompts)
        )

    def _sized(self, tokens: int, count: int, api: str, shuffle: bool = True) -> list[Prompt]:
        workload = self._workload
        source = read_text(self._path(workload.text), ROWS_LIMIT) if workload.text else ""
        return sized_prompts(self._session, tokens, count, api, workload.seed, source, shuffle)

    def _with_images(self, prompts: list[Prompt], images: Sequence[str | Path]) -> list[Prompt]:
        listed = [images] if isinstance(images, (str, Path)) else images
        parts = [image_part(image, self._path("."), "images") for image in listed]
        return (
            [replace(p, messages=showing(p.messages, parts), tokens=None) for p in prompts]
            if parts
            else prompts
        )

    def _limits(self, limits: Limits | None) -> dict[str, float]:
        chosen = {
            str(name): limit for name, limit in (self._workload.limits if limits is None else limits).items()
        }
        for name in chosen.keys() - set(LIMITS):
            raise InputError(f"limits: unknown latency '{name}'; {suggest(name, LIMITS)}")
        return chosen

    @measuring
    def throughput(
        self,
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
        workload, session = self._workload, self._session
        session.require_task(Task.GENERATE)
        force = (prompts is None and workload.ignore_eos) if ignore_eos is None else ignore_eos
        shape = Shape(
            output_tokens or workload.output_tokens, session.api_for(api or workload.api, force), force
        )
        if images and cached:
            raise InputError("throughput: give either images or cached")
        if prompts is not None:
            if prompt_tokens or depth:
                raise InputError("throughput: give either prompts, or prompt_tokens and depth")
            own = self._with_images(self._prompts(prompts), images)
            chosen = plans.repeated(own, max(requests or len(own), concurrency))
            return self._measure(plans.closed_loop(chosen, shape, concurrency), rounds, warmup)
        prompt_tokens = prompt_tokens or workload.prompt_tokens
        session.require_room(depth + prompt_tokens + shape.output_tokens)
        count = concurrency if cached else max(requests or 0, concurrency)
        sized = self._with_images(
            self._sized(depth + prompt_tokens, count, shape.api, shuffle=not cached), images
        )
        if cached:
            contexts = self._sized(depth, count, shape.api, shuffle=False)
            plan = plans.cached_context(contexts, sized, shape, session.control.round_trip())
        else:
            plan = plans.closed_loop(sized, shape, concurrency, session.control.round_trip())
        plan.params |= {"prompt_tokens": prompt_tokens, "depth": depth}
        return self._measure(plan, rounds, warmup)

    @measuring
    def realistic(
        self,
        output_tokens: int | None = None,
        concurrency: int = 1,
        *,
        prompts: Prompts | None = None,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Six classes of real prompts, or your own by their `class`, with figures for each class."""
        at_least(1, output_tokens=output_tokens, concurrency=concurrency)
        chosen = [replace(p, at=None, label=p.label or "other") for p in self._own_or_realistic(prompts)]
        return self._measure(plans.by_class(chosen, self._shape(output_tokens), concurrency))

    @measuring
    def chat_c1(
        self,
        cohort: str = "greedy",
        output_tokens: int = 1024,
        *,
        prompts: Prompts | None = None,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """The chat-c1-v1 method: eight prompts in turn, a discarded pass, then `greedy` or `sampled`."""
        if cohort not in realistic.CHAT_COHORTS:
            raise InputError(f"unknown cohort '{cohort}'; {suggest(cohort, realistic.CHAT_COHORTS)}")
        if fixed := sorted(realistic.CHAT_COHORTS[cohort].keys() & (overrides.get("sampling") or {}).keys()):
            raise InputError(f"chat_c1: its method sets {fixed[0]}; use throughput(prompts=, sampling=)")
        self._session.require_chat()
        chosen = realistic.chat_prompts() if prompts is None else self._prompts(prompts)
        shape = Shape(output_tokens, sampling=realistic.CHAT_COHORTS[cohort])
        plan = plans.closed_loop(plans.repeated(chosen, len(chosen)), shape, 1)
        plan.kind = "chat-c1-v1"
        timed = self._play(plan, warmup=1)
        run = timed.run
        if any(
            reply.reasoning or (reply.output_tokens or 0) < min(32, output_tokens) for reply in run.replies
        ):
            timed.measurement.note(
                Code.PROTOCOL, "chat-c1-v1 allows no reasoning, and no answer under 32 tokens"
            )
        return run

    def _arriving(
        self, prompts: Sequence[Prompt], rate: float, arrival: str | None, count: int | None
    ) -> list[Prompt]:
        workload = self._workload
        times = arrival_times(
            count or workload.arrivals, rate, arrival or workload.arrival, workload.burstiness, workload.seed
        )
        return [
            replace(prompt, at=at)
            for prompt, at in zip(plans.repeated(prompts, len(times)), times, strict=True)
        ]

    @measuring
    def open_loop(
        self,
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
        chosen = self._arriving(self._own_or_realistic(prompts), rate, arrival, requests)
        plan = plans.open_loop(chosen, self._shape(output_tokens), max_concurrency, self._limits(limits))
        plan.params["rate"] = rate
        return self._measure(plan)

    @measuring
    def trace(
        self,
        path: str | Path,
        *,
        speed: float = 1.0,
        unit: str | None = None,
        output_tokens: int | None = None,
        limits: Limits | None = None,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Replays a file of prompts or of lengths at their timestamps, `speed` times as fast. `unit` is "s" or "ms"."""
        if speed <= 0:
            raise InputError("speed: must be above 0")
        rows, shape = read_trace(self._path(path), speed, unit), self._shape(output_tokens)
        prompts = self._servable([row for row in rows if isinstance(row, Prompt)])
        if outlines := [row for row in rows if isinstance(row, Outline)]:
            self._session.require_room(
                max(row.tokens + (row.output_tokens or shape.output_tokens) for row in outlines)
            )
            prompts = filled_in(self._session, outlines, shape.api)
            shape = Shape(shape.output_tokens, shape.api, force=self._workload.ignore_eos)
        starts = Counter(row.blocks[0] for row in outlines if row.blocks and row.tokens > BLOCK)
        shared = max(starts.values(), default=0) > 1
        return self._measure(plans.open_loop(prompts, shape, None, self._limits(limits), shared))

    @measuring
    def max_rate(
        self,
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
        if not (chosen_limits := self._limits(limits)):
            raise InputError("a rate search needs limits; set workload.limits, such as {ttft_ms: 500}")
        chosen, shape = self._own_or_realistic(prompts), self._shape(output_tokens)
        session = self._session
        session.ask(shape.requests(session, plans.repeated(chosen, len(chosen))), len(chosen))  # warm-up
        plan = plans.rate_search(
            lambda rate: self._arriving(chosen, rate, None, requests), shape, start, chosen_limits, share
        )
        timed = self._timed(plan, warmup=0)
        timed.play(1)
        return timed.run

    @measuring
    def conversations(
        self,
        turns: int,
        concurrency: int = 4,
        *,
        output_tokens: int | None = None,
        prompts: Prompts | None = None,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Growing conversations, with `cache_hit_rate`."""
        at_least(1, turns=turns, concurrency=concurrency)
        self._session.require_chat()
        openers = plans.repeated(self._own_or_realistic(prompts), concurrency)
        shape = Shape(output_tokens or self._workload.output_tokens)
        self._session.require_room(turns * (shape.output_tokens + 32) + 256)
        return self._measure(plans.conversations(openers, shape, turns))

    @measuring
    def shared_prefix(
        self,
        prefix_tokens: int,
        concurrency: int = 4,
        *,
        output_tokens: int | None = None,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Different questions after one cached prefix, with `cache_hit_rate`."""
        at_least(1, prefix_tokens=prefix_tokens, concurrency=concurrency)
        self._session.require_task(Task.GENERATE)
        shape = Shape(output_tokens or self._workload.output_tokens, self._session.api_for("chat"))
        self._session.require_room(prefix_tokens + shape.output_tokens + 256)
        questions = plans.repeated(self._own_or_realistic(None), 2 * concurrency)
        return self._measure(
            plans.shared_prefix(self._sized(prefix_tokens, 1, shape.api)[0], questions, shape, concurrency)
        )

    @measuring
    def soak(
        self,
        seconds: float,
        concurrency: int = 4,
        *,
        output_tokens: int | None = None,
        prompts: Prompts | None = None,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """The same load for a long time, with `speed_retention` and the growth in memory."""
        chosen = self._own_or_realistic(prompts)
        plan = plans.closed_loop(
            plans.repeated(chosen, max(len(chosen), concurrency)), self._shape(output_tokens), concurrency
        )
        plan.kind, plan.params["seconds"] = "soak", seconds
        timed = self._timed(plan, self._workload.warmup)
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
