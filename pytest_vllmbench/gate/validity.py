"""Whether a number can be trusted. docs/gate.md has the table of what each finding does."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median, stdev

from ..records.raw import Batch, Reply
from ..records.results import Level

LEVELS: dict[str, Level] = {
    "failed_request": "fail",
    "restart": "fail",
    "busy_server": "fail",
    "collapsed": "fail",
    "dead_drafter": "fail",
    "cache_hit": "fail",
    "short_output": "fail",
    "prompt_length": "fail",
    "foreign_traffic": "void",
    "missed_concurrency": "void",
    "client_behind": "void",
    "throttled": "void",
    "gpu_shared": "void",
    "burst": "mark",
    "preemption": "mark",
    "queued": "mark",
    "noisy": "mark",
    "cache_miss": "mark",
    "cache_unknown": "mark",
    "idle_unknown": "mark",
    "low_acceptance": "mark",
    "dead_positions": "mark",
}
NOISY_CV = 0.08
CLIENT_CPU_LIMIT = 0.9
CLIENT_LAG_LIMIT_MS = 50.0
Flaw = tuple[str, str]


def most_at_once(spans: Sequence[tuple[float, float]]) -> int:
    current = most = 0
    for _, step in sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans]):
        current += step
        most = max(most, current)
    return most


def is_burst(reply: Reply, tokens_per_step: int) -> bool:
    """A parser that holds text back, then flushes it, hides when the tokens were made."""
    total, chunks = reply.output_tokens or 0, reply.chunk_tokens
    largest = max(chunks) if chunks else total / max(1, len(reply.chunk_times))
    return largest > 4 * tokens_per_step + 8 and largest > total / 4


def fatal_flaws(batch: Batch) -> Iterator[Flaw]:
    if batch.restarted:
        yield "restart", "the server's counters fell, so it restarted during the round"
    if errors := [reply.error for reply in batch.replies if reply.error]:
        first = min(errors, key=lambda error: error.startswith("not sent"))
        yield "failed_request", f"{len(errors)} of {len(batch.replies)} requests failed: {first}"


def _traffic(batch: Batch) -> Iterator[Flaw]:
    ours, counters = len(batch.replies), batch.counters
    tokens = sum(reply.output_tokens or 0 for reply in batch.replies)
    if counters.get("finished", 0) > ours:
        yield "foreign_traffic", f"the server finished {counters['finished']:g} requests, and we sent {ours}"
    elif counters.get("generation_tokens", 0) > tokens + 8 * ours:  # a step may run past a stop
        yield (
            "foreign_traffic",
            f"the server generated {counters['generation_tokens']:g} tokens, and we got {tokens}",
        )
    elif batch.left_running:
        yield "foreign_traffic", f"{batch.left_running:g} other requests were running when ours had ended"
    if counters.get("preemptions"):
        yield (
            "preemption",
            f"{counters['preemptions']:g} preemptions: the KV cache is too small for this load",
        )


def _cache(batch: Batch) -> Iterator[Flaw]:
    reported = [reply.cached_tokens for reply in batch.replies if reply.cached_tokens is not None]
    hits = sum(reported) if reported else batch.counters.get("cache_hits")
    # Without usage, the counter may hold others' hits, or a preempted request's hits on itself.
    ambiguous = not reported and any(_traffic(batch))
    if hits is None:
        yield "cache_unknown", "the server reports no cached tokens, so the cache's state is not proven"
    elif hits and batch.cold and not ambiguous:
        yield (
            "cache_hit",
            f"{hits:g} prompt tokens came from the cache in a cold test; does the server obey cache_salt?",
        )
    elif not hits and not batch.cold:
        yield "cache_miss", "nothing came from the cache: it is off, or the prefix is shorter than a block"


def _lengths(batch: Batch) -> Iterator[Flaw]:
    for request, reply in zip(batch.requests, batch.replies, strict=True):
        if request.forced_tokens and (reply.output_tokens or 0) < request.forced_tokens:
            yield (
                "short_output",
                f"{reply.output_tokens} of {request.forced_tokens} tokens came, despite ignore_eos",
            )
        target = request.prompt.tokens
        if target and abs((reply.prompt_tokens or 0) - target) > max(2, target / 100):
            yield (
                "prompt_length",
                f"the server counted {reply.prompt_tokens} prompt tokens, and we sized {target}",
            )


def _concurrency(batch: Batch) -> Iterator[Flaw]:
    wanted = min(batch.concurrency or 1, len(batch.replies))
    if wanted <= 1 or batch.replies[0].scheduled is not None:
        return
    if (sent := most_at_once([(reply.sent, reply.ended) for reply in batch.replies])) < wanted:
        yield "missed_concurrency", f"at most {sent} of {wanted} requests were in flight"
    elif (
        served := most_at_once([(r.first_token or r.sent, r.ended + 1e-9) for r in batch.replies])
    ) < wanted:
        yield "queued", f"at most {served} of {wanted} streams decoded at once, so the rest were waiting"


def batch_flaws(batch: Batch) -> Iterator[Flaw]:
    for check in (_traffic, _cache, _lengths, _concurrency):
        yield from check(batch)


def run_flaws(rounds: Mapping[str, Sequence[float]]) -> Iterator[Flaw]:
    """Flaws that take all the rounds to see. One bad round is trimmed away, and voids nothing."""
    cpu, lag = (median(rounds.get(name) or [0.0]) for name in ("client_cpu_share", "client_lag_ms"))
    if cpu > CLIENT_CPU_LIMIT or lag > CLIENT_LAG_LIMIT_MS:
        yield (
            "client_behind",
            f"the client fell behind (CPU {cpu:.0%}, loop lag {lag:.0f} ms); raise client.processes",
        )
    if (throttled := fmean(rounds.get("throttled_share") or [0.0])) > 0.05:
        yield "throttled", f"the GPU was throttled by heat or a hardware brake {throttled:.0%} of the time"
    if max(rounds.get("other_gpu_processes") or [0.0]):
        yield "gpu_shared", "another process was using the GPU"
    for metric in ("decode_tps", "output_tps"):
        if (spread := variation(rounds.get(metric, ()))) and spread > NOISY_CV:
            yield "noisy", f"{metric} varies by {spread:.0%} between rounds"


def variation(rounds: Sequence[float]) -> float | None:
    """The coefficient of variation."""
    return stdev(rounds) / abs(fmean(rounds)) if len(rounds) > 1 and fmean(rounds) else None
