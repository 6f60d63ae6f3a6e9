"""The ways of serving that a run did not time, although its server allows them."""

from collections.abc import Iterator

from ..records.results import Measurement, PresetResult

NEAR = 0.75  # of a limit, which then counts as covered


def _context(measurement: Measurement) -> float:
    """The mean tokens of a request and its answer."""
    metrics = measurement.metrics
    return metrics["total_tps"].value / metrics["request_rps"].value if "request_rps" in metrics else 0.0


def uncovered(result: PresetResult) -> Iterator[str]:
    timed = [m for m in result.measurements() if "decode_tps" in m.metrics and m.workload and not m.void]
    if not timed or result.selection or not result.servers:  # a narrowed run says so already
        return
    if not any(
        (m.workload.get("cohort") or m.workload.get("sampling", {})).get("temperature") for m in timed
    ):
        yield "sampling"
    slots, streams = (
        result.identity.get("server.max-num-seqs", ""),
        max(m.params.get("concurrency", 1) for m in timed),
    )
    if not slots.isdigit():
        yield f"more than {streams} stream(s)"
    elif streams < NEAR * int(slots):
        yield f"more than {streams} of its {slots} streams"
    limit, deepest = result.identity.get("context_limit", ""), max(map(_context, timed))
    if limit.isdigit() and deepest < NEAR * int(limit):
        yield f"more than {deepest:,.0f} of its {int(limit):,} tokens of context"
