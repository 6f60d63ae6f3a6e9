"""llama-benchy's figures, by its own formulas."""

from collections.abc import Sequence
from itertools import chain

from ..records.raw import Reply
from .formulas import Figures, decode_span


def token_times(reply: Reply) -> list[float]:
    """A time for each token: a chunk's tokens are spread since the chunk before."""
    times, counts, total = reply.chunk_times, reply.chunk_tokens, reply.output_tokens or 0
    if len(times) == total or not times:
        return times
    if not counts:
        return [times[0] + decode_span(reply) * index / max(1, total - 1) for index in range(total)]
    stamps: list[float] = []
    for before, time, count in zip([times[0], *times], times, counts, strict=False):
        stamps += [before + (time - before) * (index + 1) / count for index in range(count)]
    return stamps


def peak_rate(stamps: Sequence[float]) -> float | None:
    """The most of these sorted times that fall within one second."""
    if len(stamps) < 2 or stamps[-1] == stamps[0]:
        return None
    if stamps[-1] - stamps[0] < 1:
        return len(stamps) / (stamps[-1] - stamps[0])
    most = 1
    for index in range(len(stamps)):
        while index + most < len(stamps) and stamps[index + most] - stamps[index] < 1:
            most += 1
    return most


def benchy_figures(replies: Sequence[Reply], round_trip: float, new_tokens: int | None = None) -> Figures:
    """`new_tokens` stands in for the prompt's length when its start is meant to be cached."""
    figures = Figures()
    prompts = [new_tokens or reply.prompt_tokens or 0 for reply in replies]
    responses = [(reply.first_response or reply.sent) - reply.sent for reply in replies]
    prefills = [max(0.0, response - round_trip) for response in responses]
    figures.mean_of("ttfr_ms", (1000 * response for response in responses))
    figures.mean_of("est_ppt_ms", (1000 * prefill for prefill in prefills))
    figures.mean_of(
        "pp_req_tps", (n / prefill for n, prefill in zip(prompts, prefills, strict=True) if prefill)
    )
    decoded = [(reply.output_tokens or 1) - (reply.chunk_tokens or [1])[0] for reply in replies]
    spans = [decode_span(reply) for reply in replies]
    figures.mean_of("tg_req_tps", (n / span for n, span in zip(decoded, spans, strict=True) if span))
    stamps = [token_times(reply) for reply in replies]
    figures.mean_of("peak_req_tps", (rate for own in stamps if (rate := peak_rate(own))))
    if len(replies) == 1:
        return figures | figures.renamed({f"{name}_req_tps": f"{name}_tps" for name in ("pp", "tg", "peak")})
    firsts = [reply.first_token or reply.sent for reply in replies]
    figures.ratio("pp_tps", sum(prompts), max(firsts) - min(reply.sent for reply in replies))
    figures.ratio("tg_tps", sum(decoded) or None, max(r.last_token or r.sent for r in replies) - min(firsts))
    figures.ratio("peak_tps", peak_rate(sorted(chain.from_iterable(stamps))), 1)
    return figures
