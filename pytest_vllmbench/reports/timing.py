"""Where the time of a slower test went, from the server's own counters. It takes no boot."""

from collections.abc import Iterator
from math import ceil

from ..records.results import Comparison, Measurement, PresetResult, Ruling

_PARTS = {
    "server_queue_ms": "waiting in the queue",
    "server_prefill_ms": "prefill",
    "server_decode_ms": "decoding",
    "front_end_ms": "the front end and the network",
}
LEAST_SHARE = 0.25  # of all the added time, for a part to be named
LEAST_MOVE = 0.05
_STEP_SIZE = "server.max-num-batched-tokens: "


def _times(found: Comparison, now: float) -> str:
    ratio = now / found.baseline if found.baseline > 0 else 0.0
    if not 0 < ratio < 100:
        return f"{now:.3g} ms, against {found.baseline:.2g}"
    return f"{ratio:.2g} times as long" if ratio >= 1.5 else f"{ratio - 1:.0%} longer"


def _prefill_steps(result: PresetResult, measurement: Measurement) -> str:
    """Works the steps out from the size of a step. vLLM counts no step that gives no token."""
    sizes = next(
        (change.removeprefix(_STEP_SIZE) for change in result.changes if change.startswith(_STEP_SIZE)), ""
    )
    old, _, new = sizes.partition(" -> ")
    figures = measurement.metrics
    if not (new.isdigit() and {"total_tps", "output_tps", "request_rps"} <= figures.keys()):
        return ""
    prompt = round((figures["total_tps"].value - figures["output_tps"].value) / figures["request_rps"].value)
    if not old.isdigit():
        return f", in {ceil(prompt / int(new))} steps" if prompt > int(new) else ""
    ratio = ceil(prompt / int(new)) / max(1, ceil(prompt / int(old)))
    return f", in {ratio:.3g} times the steps" if ratio > 1 else ""


def _circumstances(measurement: Measurement) -> Iterator[str]:
    preempted, clock = (measurement.comparisons.get(name) for name in ("server_preemptions", "clock_mhz"))
    if preempted and (now := measurement.metrics["server_preemptions"].value) > preempted.baseline:
        yield f"a round had {now:.3g} preemption(s), against {preempted.baseline:.3g}"
    if clock and clock.change < -LEAST_MOVE:
        yield f"the GPU's clock was {-clock.change:.0%} lower"


def _decode_steps(measurement: Measurement) -> str:
    steps, drafts = (measurement.comparisons.get(name) for name in ("step_ms", "tokens_per_step"))
    parts = [f"steps {steps.change:.0%} slower"] if steps and steps.change > LEAST_MOVE else []
    parts += (
        [f"{-drafts.change:.0%} fewer tokens in a step"] if drafts and drafts.change < -LEAST_MOVE else []
    )
    return f", with {' and '.join(parts)}" if parts else ""


def time_went(result: PresetResult, ruling: Ruling, with_steps: bool = True) -> str:
    """Names the parts of a request that have grown. It is empty if the server or the baseline has no such times."""
    measurement = next((found for found in result.measurements() if found.key == ruling.key), None)
    if measurement is None:
        return ""
    compared = {name: measurement.comparisons[name] for name in _PARTS if name in measurement.comparisons}
    added = {name: measurement.metrics[name].value - found.baseline for name, found in compared.items()}
    total = sum(ms for ms in added.values() if ms > 0)
    detail = {
        "server_prefill_ms": _prefill_steps(result, measurement),
        "server_decode_ms": _decode_steps(measurement) if with_steps else "",
    }
    parts = [
        f"{_PARTS[name]} took {_times(compared[name], measurement.metrics[name].value)}{detail.get(name, '')}"
        for name in sorted(added, key=lambda name: -added[name])
        if added[name] > max(LEAST_SHARE * total, LEAST_MOVE * compared[name].baseline)
    ]
    return "; ".join([*parts, *_circumstances(measurement)])
