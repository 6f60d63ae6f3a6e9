"""The requests of a test that show its fault, picked from all that it sent."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...gate.obligations.of_audit import limit_for
from ...gate.reference import Reference
from ...presets.schema import Preset
from ...quality.cases import sign_in, story_of
from ...quality.texts import PROMPTS
from ...records.inquiry import Errand
from ...records.raw import PROBE, Batch, Reply, Request
from ...records.results import Measurement
from ...redact import scrub
from ...workloads.prompt_classes import CLASSES
from ..notebook import Notebook

MOST_REQUESTS = 256
_OF_OUR_PROMPTS = ("audit", "features", "needle", "canaries", "structured", "tools", "agent", "thinking")
Waves = list[list[Request]]  # the requests of one wave are sent at once, and the waves in turn


@dataclass(frozen=True)
class Exhibit:
    """Requests, with what a script needs to tell the fault in their answers."""

    waves: Waves
    has_own_prompts: bool
    texts: dict[int, str] = field(default_factory=dict)  # a known answer, by the id of its request
    limit: float = 0.0  # of the audit's KL, or of the time
    is_indivisible: bool = False


def waves_of(batches: Sequence[Batch]) -> Waves:
    waves = []
    for batch in batches:
        requests = batch.requests[:MOST_REQUESTS]
        width = batch.concurrency or len(requests)
        waves += [requests[start : start + width] for start in range(0, len(requests), width)]
    return waves[:MOST_REQUESTS]


def said_in(reply: Reply) -> str:
    """Gives a reply's text as the script joins it."""
    return reply.generated + "".join(call.name + call.arguments for call in reply.tool_calls)


def _has_own_prompts(measurement: Measurement, batches: Sequence[Batch], preset: Preset) -> bool:
    """Errs towards yes, since the user is to look before they post it."""
    if measurement.kind in _OF_OUR_PROMPTS or (measurement.synthetic and not preset.workload.text):
        return False
    ours = {text for texts in CLASSES.values() for text in texts} | set(PROMPTS)
    prompts = (request.prompt for batch in batches for request in batch.requests)
    return any(prompt.text and prompt.text not in ours for prompt in prompts)


def _is_wrong(request: Request, reply: Reply, measurement: Measurement, preset: Preset) -> bool:
    """Tells whether the measurement quotes this answer as a wrong one, or it has collapsed."""
    if request.prompt.label == PROBE or reply.error:
        return False
    if (sign := sign_in(request, reply, preset.quality.collapse)) and sign.is_proof:
        return True
    return any(scrub(story_of(request, reply)) in story for story in measurement.details.values())


def _known_texts(errand: Errand, batch: Batch, measurement: Measurement, preset: Preset) -> dict[int, str]:
    pairs = list(zip(batch.requests, batch.replies, strict=True))
    if errand.fault == "changed":
        return {
            id(request): old
            for request, reply in pairs
            for start, old, new in errand.changes
            if scrub(request.prompt.text).startswith(start) and scrub(said_in(reply)) == new
        }
    if measurement.features:  # which of its answers is the wrong one, only the feature's check knows
        return {
            id(request): said_in(reply) for request, reply in pairs if not request.body.get("temperature")
        }
    return {
        id(request): said_in(reply)
        for request, reply in pairs
        if _is_wrong(request, reply, measurement, preset)
    }


def exhibit_of(
    errand: Errand, notebook: Notebook, preset: Preset, reference: Reference | None
) -> Exhibit | None:
    measurements = [
        found for found in notebook.measurements if found.key == errand.key
    ] or notebook.measurements
    if not measurements:
        return None
    measurement = measurements[-1]
    sent = [(phase, batch) for key, phase, batch in notebook.batches or () if key == measurement.key]
    batches = [batch for _, batch in sent]
    texts: dict[int, str] = {}
    limit = 0.0
    if errand.fault == "audit":
        path = errand.metric.partition(".")[2]
        batches = [batch for phase, batch in sent if phase == f"path '{path}'"]
        limit = limit_for(measurement, path, reference, preset) if path in measurement.paths else 0.0
    elif errand.fault == "error":
        batches = [batch for batch in batches if any(reply.error for reply in batch.replies)][:1]
    elif errand.fault in ("text", "changed"):
        if measurement.features:
            batches = [batch for phase, batch in sent if phase == f"feature '{errand.metric}'"]
        for batch in batches:
            texts |= _known_texts(errand, batch, measurement, preset)
        batches = [batch for batch in batches if any(id(request) in texts for request in batch.requests)]
        batches = batches if measurement.features else batches[:1]
    else:
        rounds = [phase for phase, _ in sent if phase.startswith("round")]
        batches = [batch for phase, batch in sent if phase in rounds[-1:]]
    if not batches:
        return None
    return Exhibit(
        waves_of(batches),
        _has_own_prompts(measurement, batches, preset),
        texts,
        limit,
        bool(measurement.features),
    )
