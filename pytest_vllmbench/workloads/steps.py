"""Decode speed as its two parts: the time of a step, and the tokens that a step makes.

A chunk is one step, unless a slow reader, a proxy or `stream-interval` has joined several.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ..records.raw import Batch, Reply, digest
from ..records.results import Drafted

LEAST_STEPS = 2  # of each stream, for a step time
MOST_PROMPTS = 512
AGREEMENT = 0.005  # of two ways to share out the steps of joined chunks
Stretch = tuple[Reply, int, int]  # the chunks after the first of these two, up to the second


def _decoding(batch: Batch) -> list[Reply]:
    return [reply for reply in batch.replies if len(reply.chunk_times) > 1]


def _later_tokens(reply: Reply) -> int:
    return (reply.output_tokens or 0) - (reply.chunk_tokens[0] if reply.chunk_tokens else 1)


def _later_chunks(batch: Batch) -> int:
    return sum(len(reply.chunk_times) - 1 for reply in _decoding(batch))


def _steps(batch: Batch) -> float | None:
    """Counts the steps of all streams after their first chunks. Gives None where nothing can tell."""
    counters, chunks = batch.counters, _later_chunks(batch)
    tokens = sum(map(_later_tokens, _decoding(batch)))
    if tokens <= chunks:
        return chunks or None
    if counters.get("finished") != len(batch.replies):
        return None
    # Accepted drafts are counted before max_tokens trims them, so they cannot tell the steps.
    if not (accepted := counters.get("accepted")):
        return tokens
    all_tokens = sum((reply.output_tokens or 1) - 1 for reply in batch.replies)
    least = max(chunks, counters.get("drafts", 0), all_tokens - accepted)
    if least <= (counted := counters.get("steps", 0)) <= all_tokens:
        return max(chunks, counted * tokens / all_tokens)
    longest = sum(name.startswith("accepted_at.") for name in counters) + 1
    is_joined = longest > 1 and any(max(reply.chunk_tokens, default=0) > longest for reply in batch.replies)
    return chunks if chunks == least and not is_joined else None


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


def _full_stretches(batch: Batch) -> Iterator[Stretch]:
    """Finds the chunks of each stream in each of those spans."""
    spans = _full_spans(batch)
    starts = [start for start, _ in spans]
    for reply in _decoding(batch):
        times = reply.chunk_times
        for start, end in spans[bisect_left(starts, times[0]) : bisect_left(starts, times[-1])]:
            # The last step of an answer is cut short.
            first, last = bisect_left(times, start), min(bisect_right(times, end), len(times) - 1) - 1
            if last > first:
                yield reply, first, last


def _steps_outside(batch: Batch, stretches: Sequence[Stretch], steps: float) -> float:
    """Estimates the steps of all other chunks, from how long each took."""
    replies = _decoding(batch)
    step = sum(reply.chunk_times[-1] - reply.chunk_times[0] for reply in replies) / steps
    inside = defaultdict[int, set[int]](set)
    for reply, first, last in stretches:
        inside[id(reply)].update(range(first + 1, last + 1))
    count = 0.0
    for reply in replies:
        times = reply.chunk_times
        for at in set(range(1, len(times))) - inside[id(reply)]:
            most = reply.chunk_tokens[at] if reply.chunk_tokens else steps
            count += max(1, min(most, round((times[at] - times[at - 1]) / step)))
    return count


def _steps_within(batch: Batch, stretches: Sequence[Stretch], steps: float) -> float | None:
    """Counts the steps in the stretches. Gives None if joined chunks leave that in doubt."""
    chunks, all_chunks = sum(last - first for _, first, last in stretches), _later_chunks(batch)
    if steps == all_chunks or not chunks:
        return chunks
    if not batch.counters.get("accepted") and all(reply.chunk_tokens for reply, _, _ in stretches):
        return sum(sum(reply.chunk_tokens[first + 1 : last + 1]) for reply, first, last in stretches)
    by_time = max(chunks, steps - _steps_outside(batch, stretches, steps))
    if batch.concurrency == 1:  # then no other stream's prefill lengthens a chunk
        gaps = [
            b - a
            for reply, first, last in stretches
            for a, b in pairwise(reply.chunk_times[first : last + 1])
        ]
        step = sum(gaps) / by_time
        other = float(sum(max(1, round(gap / step)) for gap in gaps)) if step else 0.0
    else:
        other = steps * chunks / all_chunks
    return other if abs(other / by_time - 1) <= AGREEMENT else None


def _step_ms(counted: Sequence[tuple[Batch, float]]) -> float | None:
    """Gives the mean time of a step, since a median would hide a stall on every twentieth."""
    seconds = timed_steps = 0.0
    for batch, steps in counted:
        stretches = list(_full_stretches(batch)) if batch.replies[0].scheduled is None else []
        if (within := _steps_within(batch, stretches, steps)) is None:
            return None
        if within >= LEAST_STEPS * min(batch.concurrency or 1, len(batch.replies)):
            seconds += sum(
                reply.chunk_times[last] - reply.chunk_times[first] for reply, first, last in stretches
            )
            timed_steps += within
    return 1000 * seconds / timed_steps if seconds else None


def step_values(batches: Sequence[Batch]) -> dict[str, float]:
    counted = []
    for batch in filter(_decoding, batches):
        if (steps := _steps(batch)) is None:
            return {}
        counted.append((batch, steps))
    if not counted:
        return {}
    tokens = sum(_later_tokens(reply) for batch, _ in counted for reply in _decoding(batch))
    values = {"tokens_per_step": max(1.0, round(tokens / sum(steps for _, steps in counted), 9))}
    if step_ms := _step_ms(counted):
        values["step_ms"] = step_ms
    return values


def has_uncounted_steps(batches: Iterable[Batch]) -> bool:
    """Whether some chunks may hold several steps, and nothing says how many."""
    return any(_steps(batch) != _later_chunks(batch) for batch in batches if _decoding(batch))


def drafted_by_prompt(batches: Iterable[Batch]) -> dict[str, Drafted]:
    """A prompt counts once however often it was sent, since its luck is the same each time."""
    if not any(batch.counters.get("drafts") for batch in batches):
        return {}
    seen: dict[str, list[tuple[int, float, str]]] = defaultdict(list)
    for batch in batches:
        if not (all_steps := _steps(batch)):
            continue
        per_chunk = all_steps / _later_chunks(batch)
        for request, reply in zip(batch.requests, batch.replies, strict=True):
            name = digest(request.prompt.messages, 8)
            if len(reply.chunk_times) > 1 and (name in seen or len(seen) < MOST_PROMPTS):
                steps = per_chunk * (len(reply.chunk_times) - 1)
                seen[name].append((_later_tokens(reply), steps, digest(reply.generated, 8)))
    found = {}
    for name, answers in seen.items():
        tokens, counts, texts = zip(*answers, strict=True)
        text = texts[0] if len(set(texts)) == 1 else ""
        found[name] = Drafted(round(max(1.0, sum(tokens) / sum(counts)), 4), text)
    return found
