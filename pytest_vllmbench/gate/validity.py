"""Whether a number can be trusted. docs/verdicts.md has the table of what each finding does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, median, stdev

from ..records.description import Description
from ..records.findings import Code, Flaw
from ..records.raw import Batch, Reply
from ..workloads.formulas import most_at_once
from ..workloads.vectors import defect

NEIGHBOURS_SHARE = 0.05  # a desktop that draws its clock stays under this
NOISY_CV = 0.08
OTHERS_CORES = SPARE_CORES = 0.5
SHORTEST_HOST_SAMPLE = 1.0
CLIENT_CPU_LIMIT = 0.9
CLIENT_LAG_LIMIT_MS = 50.0


def is_burst(reply: Reply, tokens_per_step: int) -> bool:
    """A parser that holds text back, then flushes it, hides when the tokens were made."""
    total, chunks = reply.output_tokens or 0, reply.chunk_tokens
    largest = max(chunks) if chunks else total / max(1, len(reply.chunk_times))
    return largest > 4 * tokens_per_step + 8 and largest > total / 4


def fatal_flaws(batch: Batch) -> Iterator[Flaw]:
    if batch.restarted:
        yield Code.RESTART, "the server's counters fell, so it restarted during the round"
    if errors := [reply for reply in batch.replies if reply.error]:
        first = min(errors, key=lambda reply: reply.ended).error
        yield Code.FAILED_REQUEST, f"{len(errors)} of {len(batch.replies)} requests failed: {first}"


def vector_flaws(replies: Sequence[Reply]) -> Iterator[Flaw]:
    for reply in replies:
        if found := defect(reply.vector):
            yield Code.BAD_VECTOR, f"the result for a text of {reply.prompt_tokens} tokens {found}"


def other_rank_flaws(batch: Batch, description: Description) -> Iterator[Flaw]:
    """Each data-parallel engine has its own cache, so a request that went to another one ran cold."""
    if batch.cold or description.ranks == 1 or not description.block:
        return
    due = [reply for reply in batch.replies if (reply.prompt_tokens or 0) > 3 * description.block]
    hits = [
        batch.counters.get("cache_hits") if reply.cached_tokens is None else reply.cached_tokens
        for reply in due
    ]
    if missed := hits.count(0):
        yield Code.OTHER_RANK, (
            f"{missed} of {len(due)} requests missed the cache of this data-parallel server; "
            "the header X-data-parallel-rank must reach it, and vLLM 0.11 ignores that"
        )  # fmt: skip


def _traffic(batch: Batch) -> Iterator[Flaw]:
    ours, counters = len(batch.replies), batch.counters
    tokens = sum(reply.output_tokens or 0 for reply in batch.replies)
    if counters.get("finished", 0) > ours:
        yield (
            Code.FOREIGN_TRAFFIC,
            f"the server finished {counters['finished']:g} requests, and we sent {ours}",
        )
    elif counters.get("generation_tokens", 0) > tokens + 8 * ours:  # a step may run past a stop
        yield (
            Code.FOREIGN_TRAFFIC,
            f"the server generated {counters['generation_tokens']:g} tokens, and we got {tokens}",
        )
    elif batch.left_running:
        yield Code.FOREIGN_TRAFFIC, f"{batch.left_running:g} other requests were running when ours had ended"
    if counters.get("preemptions"):
        yield (
            Code.PREEMPTION,
            f"{counters['preemptions']:g} preemptions: the KV cache is too small for this load",
        )


def _disagreements(batch: Batch) -> Iterator[str]:
    """Where usage and the counters differ, either may be the wrong one."""
    for request, reply in zip(batch.requests, batch.replies, strict=True):
        limit = request.body.get("max_tokens", 0) * request.body.get("n", 1)
        if limit and (reply.output_tokens or 0) > limit:
            yield f"usage claims {reply.output_tokens} output tokens for max_tokens: {limit}"
    counters, tokens = batch.counters, sum(reply.output_tokens or 0 for reply in batch.replies)
    # Behind a load balancer, the counters that we read may have seen only some of our requests.
    if counters.get("finished") != len(batch.replies) or any(_traffic(batch)):
        return
    if counters.get("generation_tokens", tokens) < tokens:
        yield f"usage claims {tokens} output tokens, and the counters {counters['generation_tokens']:g}"
    reported = [reply.cached_tokens for reply in batch.replies if reply.cached_tokens is not None]
    if not reported or (hits := counters.get("cache_hits")) is None:
        return
    # A request that waits is looked up more than once, so the counter may rightly be the larger.
    if sum(reported) > hits + counters.get("external_cache_hits", 0) or (hits and not sum(reported)):
        yield f"usage claims {sum(reported)} cached tokens, and the counters {hits:g}"


def _counts(batch: Batch) -> Iterator[Flaw]:
    if found := list(dict.fromkeys(_disagreements(batch))):
        yield Code.COUNTS_DISAGREE, f"{'; '.join(found[:3])}: one of them is wrong"


def _cache(batch: Batch) -> Iterator[Flaw]:
    hits, reported = batch.cache_hits, any(reply.cached_tokens is not None for reply in batch.replies)
    # Without usage, the counter may hold others' hits, or a preempted request's hits on itself.
    ambiguous = not reported and any(_traffic(batch))
    if hits is None:
        yield Code.CACHE_UNKNOWN, "the server reports no cached tokens, so the cache's state is not proven"
    elif batch.cold and hits > sum(request.template_tokens for request in batch.requests) and not ambiguous:
        yield (
            Code.CACHE_HIT,
            f"{hits:g} prompt tokens came from the cache in a cold test; does the server obey cache_salt? "
            "If it cannot, put nothing long before the first message, such as tools",
        )
    elif not hits and not batch.cold:
        yield Code.CACHE_MISS, "nothing came from the cache: it is off, or the prefix is shorter than a block"


def _lengths(batch: Batch) -> Iterator[Flaw]:
    for request, reply in zip(batch.requests, batch.replies, strict=True):
        if request.forced_tokens and (reply.output_tokens or 0) < request.forced_tokens:
            yield (
                Code.SHORT_OUTPUT,
                f"{reply.output_tokens} of {request.forced_tokens} tokens came, despite ignore_eos",
            )
        target = request.prompt.tokens
        if target and abs((reply.prompt_tokens or 0) - target) > max(2, target / 100):
            yield (
                Code.PROMPT_LENGTH,
                f"the server counted {reply.prompt_tokens} prompt tokens, and we sized {target}",
            )


def _concurrency(batch: Batch) -> Iterator[Flaw]:
    wanted = min(batch.concurrency or 1, len(batch.replies))
    if wanted <= 1 or batch.replies[0].scheduled is not None:
        return
    if (sent := most_at_once([(reply.sent, reply.ended) for reply in batch.replies])) < wanted:
        yield Code.MISSED_CONCURRENCY, f"at most {sent} of {wanted} requests were in flight"
    elif (
        served := most_at_once([(r.first_token or r.sent, r.ended + 1e-9) for r in batch.replies])
    ) < wanted:
        yield Code.QUEUED, f"at most {served} of {wanted} streams decoded at once, so the rest were waiting"


def batch_flaws(batch: Batch) -> Iterator[Flaw]:
    for check in (_traffic, _counts, _cache, _lengths, _concurrency):
        yield from check(batch)


def run_flaws(rounds: Mapping[str, Sequence[float]]) -> Iterator[Flaw]:
    """Flaws that take all the rounds to see. One bad round is trimmed away, and voids nothing."""
    cpu, lag = (median(rounds.get(name) or [0.0]) for name in ("client_cpu_share", "client_lag_ms"))
    if cpu > CLIENT_CPU_LIMIT or lag > CLIENT_LAG_LIMIT_MS:
        yield (
            Code.CLIENT_BEHIND,
            f"the client fell behind (CPU {cpu:.0%}, loop lag {lag:.0f} ms); raise client.processes",
        )
    if (throttled := fmean(rounds.get("throttled_share") or [0.0])) > 0.05:
        yield Code.THROTTLED, f"the GPU was throttled by heat or a hardware brake {throttled:.0%} of the time"
    for metric in ("decode_tps", "output_tps"):
        if (spread := variation(rounds.get(metric, ()))) and spread > NOISY_CV:
            yield Code.NOISY, f"{metric} varies by {spread:.0%} between rounds"


def host_flaws(rounds: Mapping[str, Sequence[float]], busiest: Callable[[], list[str]]) -> Iterator[Flaw]:
    """Other work harms nothing while a core is to spare."""
    if "idle_cores" not in rounds or sum(rounds["duration_s"]) < SHORTEST_HOST_SAMPLE:
        return
    others, idle = fmean(rounds["others_cores"]), fmean(rounds["idle_cores"])
    if others >= OTHERS_CORES and idle < SPARE_CORES:
        named = ", ".join(busiest()) or "those processes have ended, or cannot be seen from here"
        yield (
            Code.BUSY_HOST,
            f"other work took {others:.1f} of the host's cores, and left {idle:.1f} idle: {named}",
        )


def neighbour_flaws(
    rounds: Sequence[Mapping[str, float | None]], idle_load: Callable[[], float | None]
) -> Iterator[Flaw]:
    """Each round gives the others on the GPU with their shares of it. Where the driver does not tell those,
    the load of the GPU while our server rests stands in."""
    if not (names := sorted({name for found in rounds for name in found})):
        return
    shares = {name: fmean(found.get(name) or 0.0 for found in rounds) for name in names}
    untold = any(share is None for found in rounds for share in found.values())
    load = idle_load() if untold else sum(shares.values())
    if load is None:
        yield Code.GPU_NEIGHBOUR, f"also on the GPU, and the driver does not say how busy: {', '.join(names)}"
    elif load > NEIGHBOURS_SHARE:
        busy = [name for name in names if shares[name]] or names
        yield Code.GPU_SHARED, f"others used {min(load, 1):.0%} of the GPU: {', '.join(busy)}"
    else:
        yield Code.GPU_NEIGHBOUR, f"also on the GPU, and idle: {', '.join(names)}"


def variation(rounds: Sequence[float]) -> float | None:
    """The coefficient of variation."""
    return stdev(rounds) / abs(fmean(rounds)) if len(rounds) > 1 and fmean(rounds) else None
