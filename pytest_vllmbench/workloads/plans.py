"""Each workload as a plan: how to play one round, and how to turn it into figures."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, zip_longest
from math import sqrt
from statistics import median
from typing import Any

from msgspec.structs import replace

from ..client.session import Session
from ..records.catalog import BY_CLASS
from ..records.raw import Batch, Prompt, Request
from .benchy import benchy_figures
from .formulas import Figures, first_100_rate, goodput_figures, round_figures
from .realistic import FOLLOW_UPS

SEARCH_PRECISION = 1.05


@dataclass(frozen=True)
class Shape:
    """How prompts become requests."""

    output_tokens: int
    api: str = "chat"
    force: bool = False
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def requests(
        self, session: Session, prompts: Sequence[Prompt], salts: Sequence[str] = ()
    ) -> list[Request]:
        return [self._request(session, prompt, salt) for prompt, salt in zip_longest(prompts, salts)]

    def _request(self, session: Session, prompt: Prompt, salt: str | None) -> Request:
        if nonce := session.nonce(salt):
            prompt = _starting_with(nonce, session.nonce_tokens, prompt)
        request = session.request(
            prompt, self.output_tokens, api=self.api, force=self.force, salt=salt, **self.sampling
        )
        return replace(request, template_tokens=session.template_tokens) if nonce else request


def _starting_with(nonce: str, tokens: int, prompt: Prompt) -> Prompt:
    first, *rest = prompt.messages
    content = first["content"]
    if isinstance(content, list):
        first = first | {"content": [{"type": "text", "text": nonce}, *content]}
    else:
        first = first | {"content": nonce + (content or "")}
    return replace(prompt, messages=[first, *rest], tokens=prompt.tokens and prompt.tokens + tokens)


@dataclass
class Plan:
    """One workload: its prompts, how a round is played, and how that gives figures."""

    kind: str
    prompts: Sequence[Prompt]
    shape: Shape
    params: dict[str, Any]
    play: Callable[[Session], list[Batch]]
    figures: Callable[[list[Batch]], Figures] = round_figures
    brief: bool = False  # a few tokens warm it up, and one long round may be enough

    def keep_only(self, *starts: str) -> None:
        """Leaves out the figures whose names start otherwise."""
        every_figure = self.figures

        def chosen(batches: list[Batch]) -> Figures:
            found = every_figure(batches)
            return found.renamed({name: name for name in found.values if name.startswith(starts)})

        self.figures = chosen


def repeated(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """Exactly `count` prompts with no arrival time."""
    return [replace(prompt, at=None) for prompt in islice(cycle(prompts), count)]


def _salts(count: int) -> list[str]:
    return [secrets.token_hex(12) for _ in range(count)]


def closed_loop(
    prompts: Sequence[Prompt], shape: Shape, concurrency: int, round_trip: float | None = None
) -> Plan:
    """With a `round_trip`, llama-benchy's figures are added."""

    def figures(batches: list[Batch]) -> Figures:
        one_wave = round_trip is not None and len(prompts) == concurrency
        return round_figures(batches) | (
            benchy_figures(batches[0].replies, round_trip or 0) if one_wave else Figures()
        )

    def play(session: Session) -> list[Batch]:
        return [session.measure(shape.requests(session, prompts), concurrency)]

    return Plan("throughput", prompts, shape, {"concurrency": concurrency}, play, figures)


def pooling(prompts: Sequence[Prompt], concurrency: int) -> Plan:
    """Each text gets a new start, since vLLM 0.11 takes no cache_salt here."""

    def play(session: Session) -> list[Batch]:
        requests = [session.pooling(prompt, f"{secrets.randbelow(900_000) + 100_000} ") for prompt in prompts]
        return [session.measure(requests, concurrency)]

    def figures(batches: list[Batch]) -> Figures:
        found = round_figures(batches).renamed({"total_tps": "input_tps", "request_rps": "request_rps"})
        found.mean_of("e2e_ms", (1000 * (reply.ended - reply.sent) for reply in batches[0].replies))
        return found

    return Plan("pooling", prompts, Shape(0, "pooling"), {"concurrency": concurrency}, play, figures)


def cached_context(
    contexts: Sequence[Prompt], prompts: Sequence[Prompt], shape: Shape, round_trip: float
) -> Plan:
    """Loads each context cold, then asks with it cached. Each prompt starts with its context."""
    new_tokens = (prompts[0].tokens or 0) - (contexts[0].tokens or 0)

    def play(session: Session) -> list[Batch]:
        salts = _salts(len(prompts))
        loading = session.measure(
            shape.requests(session, contexts, salts), len(prompts), "context", cold=session.salted
        )
        return [loading, session.measure(shape.requests(session, prompts, salts), len(prompts), cold=False)]

    def figures(batches: list[Batch]) -> Figures:
        loading = benchy_figures(batches[0].replies, round_trip).renamed(
            {"pp_tps": "ctx_pp_tps", "tg_tps": "ctx_tg_tps"}
        )
        return (
            round_figures(batches[1:]) | benchy_figures(batches[1].replies, round_trip, new_tokens) | loading
        )

    return Plan("throughput", prompts, shape, {"concurrency": len(prompts), "cached": True}, play, figures)


def by_class(prompts: Sequence[Prompt], shape: Shape, concurrency: int) -> Plan:
    """A batch for each class, because the server's counters cannot tell requests apart."""
    classes: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        classes.setdefault(prompt.label, []).append(prompt)

    def play(session: Session) -> list[Batch]:
        return [
            session.measure(
                shape.requests(session, repeated(own, max(len(own), concurrency))), concurrency, label
            )
            for label, own in classes.items()
        ]

    def figures(batches: list[Batch]) -> Figures:
        found = round_figures(batches)
        for batch in batches:
            found |= round_figures([batch]).renamed({name: f"{name}.{batch.label}" for name in BY_CLASS})
        rates = [rate for batch in batches if (rate := first_100_rate(batch.replies))]
        if len(rates) == len(batches):
            found.values["first100_tps"] = median(rates)
        return found

    return Plan("realistic", prompts, shape, {"concurrency": concurrency}, play, figures)


def open_loop(
    prompts: Sequence[Prompt],
    shape: Shape,
    cap: int | None,
    limits: Mapping[str, float],
    shared: bool = False,
) -> Plan:
    """Each prompt carries its time of arrival. If their prefixes are `shared`, so is the cache within a round."""

    def play(session: Session) -> list[Batch]:
        salts = _salts(1) * len(prompts) if shared else []
        return [session.measure(shape.requests(session, prompts, salts), cap, cold=not shared)]

    return Plan(
        "open_loop",
        prompts,
        shape,
        {"cap": cap, "limits": dict(limits)},
        play,
        lambda batches: round_figures(batches) | goodput_figures(batches[0], limits),
    )


def rate_search(
    at_rate: Callable[[float], list[Prompt]],
    shape: Shape,
    start: float,
    limits: Mapping[str, float],
    share: float,
) -> Plan:
    """Doubles or halves the rate until it has one that holds and one that does not, then bisects."""

    def holds(batch: Batch) -> bool:
        return goodput_figures(batch, limits).values["goodput_share"] >= share

    def play(session: Session) -> list[Batch]:
        batches: list[Batch] = []
        good, bad, rate = 0.0, float("inf"), start
        while bad > good * SEARCH_PRECISION and start / 8 <= rate <= start * 256:
            batches.append(session.measure(shape.requests(session, at_rate(rate)), None, repr(rate)))
            if any(reply.error for reply in batches[-1].replies):
                break
            good, bad = (rate, bad) if holds(batches[-1]) else (good, rate)
            rate = bad / 2 if not good else 2 * good if bad == float("inf") else sqrt(good * bad)
        return batches

    def figures(batches: list[Batch]) -> Figures:
        held = [batch for batch in batches if holds(batch)]
        if len(held) in (0, len(batches)):  # the limit was not found, so there is no such rate to report
            return Figures({"goodput_share": goodput_figures(batches[-1], limits).values["goodput_share"]})
        return Figures({"max_rate_rps": max(float(batch.label) for batch in held)})

    return Plan("rate_search", at_rate(start), shape, {"limits": dict(limits), "share": share}, play, figures)


def conversations(openers: Sequence[Prompt], shape: Shape, turns: int) -> Plan:
    """The conversations take each turn together; the model's own answers become their history."""

    def play(session: Session) -> list[Batch]:
        prompts, salts, batches = list(openers), _salts(len(openers)), []
        for turn, question in zip(range(turns), cycle(FOLLOW_UPS), strict=False):
            cold = turn == 0 and session.salted
            batch = session.measure(
                shape.requests(session, prompts, salts), len(prompts), f"turn {turn + 1}", cold
            )
            batches.append(batch)
            if any(reply.error for reply in batch.replies):
                break
            prompts = [
                Prompt(
                    [
                        *prompt.messages,
                        {"role": "assistant", "content": reply.text},
                        *Prompt.of(question).messages,
                    ],
                    fields=prompt.fields,
                )
                for prompt, reply in zip(prompts, batch.replies, strict=True)
            ]
        return batches

    return Plan("conversation", openers, shape, {"concurrency": len(openers), "turns": turns}, play)


def shared_prefix(prefix: Prompt, questions: Sequence[Prompt], shape: Shape, concurrency: int) -> Plan:
    """One request loads the prefix, and is left out of the figures; the others share it."""
    prompts = [Prompt.of(f"{prefix.text}\n\n{question.text}") for question in questions]

    def play(session: Session) -> list[Batch]:
        salt = _salts(1)
        loading = session.measure(shape.requests(session, [prefix], salt), 1, "prefix", cold=session.salted)
        return [
            loading,
            session.measure(shape.requests(session, prompts, salt * len(prompts)), concurrency, cold=False),
        ]

    params = {"concurrency": concurrency, "prefix_tokens": prefix.tokens}
    return Plan(
        "shared_prefix", [prefix, *prompts], shape, params, play, lambda batches: round_figures(batches[1:])
    )
