"""Decode speed as its two parts: the time of a step, and the tokens that a step makes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ..records.raw import Batch, Reply, digest
from ..records.results import Drafted

LEAST_STEPS = 2  # of each stream, for a step time
MOST_PROMPTS = 512


def _decoding(batch: Batch) -> list[Reply]:
    return [reply for reply in batch.replies if len(reply.chunk_times) > 1]


def _later_tokens(reply: Reply) -> int:
    return (reply.output_tokens or 0) - (reply.chunk_tokens[0] if reply.chunk_tokens else 1)


def _steps_per_chunk(batch: Batch) -> float | None:
    """One, unless a slow reader or `stream-interval` joined chunks. None where nothing can tell."""
    replies, counters = _decoding(batch), batch.counters
    gaps, tokens = sum(len(reply.chunk_times) - 1 for reply in replies), sum(map(_later_tokens, replies))
    if not gaps or (tokens > gaps and counters.get("finished") != len(batch.replies)):
        return None
    # Not the count of drafts: a lookup drafts on only some steps.
    return max(1.0, (tokens - counters.get("accepted", 0)) / gaps)


def _full_spans(batch: Batch) -> list[tuple[float, float]]:
    """The times at which all its streams decode, so that none is in prefill and none has ended."""
    wanted, replies = min(batch.concurrency or 0, len(batch.replies)), _decoding(batch)
    events = sorted([(r.chunk_times[0], 1) for r in replies] + [(r.chunk_times[-1], -1) for r in replies])
    spans, streams = [], 0
    for (time, change), (until, _) in pairwise(events):
        streams += change
        if streams == wanted:
            spans.append((time, until))
    return spans


def _full_steps(batch: Batch, per_chunk: float) -> Iterator[tuple[float, float]]:
    """The seconds and the steps of each stream in each of those spans."""
    spans, speculates = _full_spans(batch), bool(batch.counters.get("accepted"))
    starts = [start for start, _ in spans]
    for reply in _decoding(batch):
        times = reply.chunk_times
        for start, end in spans[bisect_left(starts, times[0]) : bisect_left(starts, times[-1])]:
            # The last step of an answer is cut short.
            first, last = bisect_left(times, start), min(bisect_right(times, end), len(times) - 1) - 1
            if last > first:
                counted = 0 if speculates else sum(reply.chunk_tokens[first + 1 : last + 1])
                yield times[last] - times[first], counted or per_chunk * (last - first)


def step_values(batches: Sequence[Batch]) -> dict[str, float]:
    """The step time is a mean, since a median would hide a stall on every twentieth step."""
    tokens = steps = seconds = timed_steps = 0.0
    for batch in (batch for batch in batches if _decoding(batch)):
        if (per_chunk := _steps_per_chunk(batch)) is None:
            return {}
        tokens += sum(map(_later_tokens, _decoding(batch)))
        steps += per_chunk * sum(len(reply.chunk_times) - 1 for reply in _decoding(batch))
        full = [] if batch.replies[0].scheduled is not None else list(_full_steps(batch, per_chunk))
        if sum(count for _, count in full) >= LEAST_STEPS * min(batch.concurrency or 1, len(batch.replies)):
            seconds += sum(span for span, _ in full)
            timed_steps += sum(count for _, count in full)
    values = {"tokens_per_step": max(1.0, round(tokens / steps, 9))} if steps else {}
    return values | ({"step_ms": 1000 * seconds / timed_steps} if seconds else {})


def drafted_by_prompt(batches: Iterable[Batch]) -> dict[str, Drafted]:
    """A prompt counts once however often it was sent, since its luck is the same each time."""
    if not any(batch.counters.get("drafts") for batch in batches):
        return {}
    seen: dict[str, list[tuple[int, float, str]]] = defaultdict(list)
    for batch in batches:
        per_chunk = _steps_per_chunk(batch)
        for request, reply in zip(batch.requests, batch.replies, strict=True):
            name = digest(request.prompt.messages, 8)
            if per_chunk and len(reply.chunk_times) > 1 and (name in seen or len(seen) < MOST_PROMPTS):
                steps = per_chunk * (len(reply.chunk_times) - 1)
                seen[name].append((_later_tokens(reply), steps, digest(reply.generated, 8)))
    found = {}
    for name, answers in seen.items():
        tokens, counts, texts = zip(*answers, strict=True)
        text = texts[0] if len(set(texts)) == 1 else ""
        found[name] = Drafted(round(max(1.0, sum(tokens) / sum(counts)), 4), text)
    return found
