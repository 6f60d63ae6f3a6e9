"""Metrics as pure functions of the raw record. catalog.py words each one."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from math import dist, sqrt
from statistics import fmean, median

from ..records.raw import Batch, Reply
from ..records.results import ScoredText, Summary
from .steps import step_values


@dataclass
class Figures:
    """One round: a value for each metric that exists, and the per-request samples behind some."""

    values: dict[str, float] = field(default_factory=dict)
    samples: dict[str, Sequence[float]] = field(default_factory=dict)

    def mean_of(self, name: str, samples: Iterable[float]) -> None:
        if listed := array("d", samples):  # there may be one for each token
            self.samples[name], self.values[name] = listed, fmean(listed)

    def ratio(self, name: str, above: float | None, below: float | None) -> None:
        if above is not None and below is not None and below > 0:
            self.values[name] = above / below

    def __or__(self, other: "Figures") -> "Figures":
        return Figures(self.values | other.values, self.samples | other.samples)

    def renamed(self, names: Mapping[str, str]) -> "Figures":
        return Figures(
            {new: self.values[old] for old, new in names.items() if old in self.values},
            {new: self.samples[old] for old, new in names.items() if old in self.samples},
        )


def percentile(ordered: Sequence[float], share: float) -> float:
    """Linear between ranks, as numpy's default."""
    position = share * (len(ordered) - 1)
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


def decode_span(reply: Reply) -> float:
    return reply.last_token - reply.first_token if reply.last_token and reply.first_token is not None else 0.0


def tpot_ms(reply: Reply) -> float | None:
    tokens, span = reply.output_tokens or 0, decode_span(reply)
    return 1000 * span / (tokens - 1) if tokens > 1 and span > 0 else None


def latencies_ms(reply: Reply) -> dict[str, float | None]:
    def since_arrival(time: float | None) -> float | None:
        return None if time is None else 1000 * (time - reply.arrival)

    return {
        "ttft_ms": since_arrival(reply.first_token),
        "first_answer_ms": since_arrival(reply.first_answer),
        "tpot_ms": tpot_ms(reply),
        "e2e_ms": since_arrival(reply.ended),
        "queue_ms": None if reply.scheduled is None else since_arrival(reply.sent),
    }


def request_figures(replies: Sequence[Reply], duration: float) -> Figures:
    figures, latencies = Figures(), [latencies_ms(reply) for reply in replies]
    for name in latencies[0]:
        figures.mean_of(name, (value for row in latencies if (value := row[name]) is not None))
    gaps = ([1000 * (b - a) for a, b in pairwise(reply.chunk_times)] for reply in replies)
    figures.mean_of("chunk_gap_ms", chain.from_iterable(gaps))
    figures.mean_of("output_tokens", (reply.output_tokens or 0 for reply in replies))
    if tpots := figures.samples.get("tpot_ms"):
        figures.values["decode_tps"] = 1000 / fmean(tpots)
        figures.samples["decode_tps"] = [1000 / tpot for tpot in tpots]
    output = sum(reply.output_tokens or 0 for reply in replies)
    prompt = sum(reply.prompt_tokens or 0 for reply in replies)
    cached = sum(reply.cached_tokens or 0 for reply in replies)
    figures.ratio("output_tps", output, duration)
    figures.ratio("total_tps", prompt + output, duration)
    figures.ratio("request_rps", len(replies), duration)
    figures.ratio("e2e_tps", output, sum(reply.ended - reply.arrival for reply in replies))
    figures.ratio("prefill_tps", prompt - cached, sum((r.first_token or r.sent) - r.sent for r in replies))
    figures.ratio("tokens_per_chunk", output, sum(len(reply.chunk_times) for reply in replies))
    return figures


def total_counters(batches: Iterable[Batch]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for batch in batches:
        for name, change in batch.counters.items():
            totals[name] = totals.get(name, 0.0) + change
    return totals


def acceptance_figures(counters: Mapping[str, float]) -> Figures:
    """With no drafts, acceptance is undefined and so absent."""
    figures, accepted, drafts = Figures(), counters.get("accepted"), counters.get("drafts")
    figures.ratio("acceptance_rate", accepted, counters.get("draft_tokens"))
    figures.ratio("acceptance_length", None if accepted is None else accepted + (drafts or 0), drafts)
    for name, count in counters.items():
        if name.startswith("accepted_at."):
            figures.ratio(name.replace("accepted", "acceptance"), count, drafts)
    return figures


def server_time_figures(replies: Sequence[Reply], counters: Mapping[str, float]) -> Figures:
    """Splits a request's time as the server does, if it has timed just these requests."""
    figures = Figures()
    figures.ratio("server_preemptions", counters.get("preemptions"), 1)
    parts = {f"server_{name}_ms": counters.get(f"{name}_s") for name in ("queue", "prefill", "decode")}
    if counters.get("timed") == len(replies) and None not in parts.values():
        rest = sum(reply.ended - reply.sent for reply in replies) - sum(filter(None, parts.values()))
        for name, seconds in (parts | {"front_end_ms": max(0.0, rest)}).items():
            figures.ratio(name, seconds, len(replies) / 1000)
    return figures


def round_figures(batches: Sequence[Batch]) -> Figures:
    replies, counters = [reply for batch in batches for reply in batch.replies], total_counters(batches)
    figures = request_figures(replies, sum(batch.duration for batch in batches)) | acceptance_figures(
        counters
    )
    figures.values |= step_values(batches) | server_time_figures(replies, counters).values
    if not all(batch.cold for batch in batches):
        if all(reply.cached_tokens is not None for reply in replies):
            cached = sum(reply.cached_tokens or 0 for reply in replies)
            figures.ratio("cache_hit_rate", cached, sum(reply.prompt_tokens or 0 for reply in replies))
        elif counters.get("cache_hits"):
            figures.values.pop("prefill_tps", None)  # which tokens were computed is not known per request
        figures.ratio("cache_hit_rate", counters.get("cache_hits"), counters.get("cache_queries"))
    return figures


def goodput_figures(batch: Batch, limits: Mapping[str, float]) -> Figures:
    figures = Figures()
    if limits:
        rows = map(latencies_ms, batch.replies)
        good = sum(all((row[name] or 0) <= limit for name, limit in limits.items()) for row in rows)
        figures.ratio("goodput_rps", good, batch.duration)
        figures.ratio("goodput_share", good, len(batch.replies))
    return figures


def first_100_rate(replies: Iterable[Reply]) -> float | None:
    """The median over replies of 99 / (t100 - t1), each token at its chunk's time."""
    rates = []
    for reply in replies:
        stamps = [
            t for t, count in zip(reply.chunk_times, reply.chunk_tokens, strict=False) for _ in range(count)
        ]
        if len(stamps) >= 100 and stamps[99] > stamps[0]:
            rates.append(99 / (stamps[99] - stamps[0]))
    return median(rates) if rates else None


def energy_figures(output_tokens: float, sensed: Mapping[str, float]) -> Figures:
    figures = Figures()
    figures.ratio("tokens_per_joule", output_tokens, sensed.get("energy_j"))
    figures.ratio("power_w", sensed.get("energy_j"), sensed.get("duration_s"))
    return figures


def rescoring_figures(recorded: Sequence[ScoredText], scored: Sequence[ScoredText]) -> dict[str, float]:
    """How two servers rate the same tokens. There are no figures unless they scored the same texts."""
    texts = [[(text.prompt_ids, text.token_ids) for text in side] for side in (recorded, scored)]
    if not recorded or texts[0] != texts[1]:
        return {}
    agreements, changes = [], []
    for old, new in zip(recorded, scored, strict=True):
        agreements += [a == b for a, b in zip(old.top_ids, new.top_ids, strict=True)]
        changes += [abs(a - b) for a, b in zip(old.logprobs, new.logprobs, strict=True)]
    return {"top1_agreement": fmean(agreements), "logprob_change": fmean(changes)}


def _percentile_error(ordered: Sequence[float], share: float) -> float:
    """The rank of a percentile is binomial; this is half the span of one deviation of it to each side."""
    reach = sqrt(share * (1 - share) / len(ordered))
    return (percentile(ordered, min(1.0, share + reach)) - percentile(ordered, max(0.0, share - reach))) / 2


def summarise(value: float, rounds: list[float], samples: Sequence[float]) -> Summary:
    if not samples:
        return Summary(value, rounds)
    ordered, mean, shares = sorted(samples), fmean(samples), (0.5, 0.95, 0.99)
    # statistics.stdev is exact, and far too slow for a gap of every token.
    sd = dist(samples, [mean] * len(samples)) / sqrt(len(samples) - 1) if len(samples) > 1 else None
    p50, p95, p99 = (percentile(ordered, share) for share in shares)
    return Summary(value, rounds, sd, p50, p95, p99, 0.0, [_percentile_error(ordered, s) for s in shares])


def most_at_once(spans: Sequence[tuple[float, float]]) -> int:
    current = most = 0
    for _, step in sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans]):
        current += step
        most = max(most, current)
    return most
