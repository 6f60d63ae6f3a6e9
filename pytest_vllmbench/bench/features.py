"""The check of what requests can ask for."""

from typing_extensions import Unpack

from ..errors import NotApplicable, Unused
from ..presets.known_flags import release_of
from ..quality.features import ABORT, Asker, all_features, try_out
from ..records.description import Task
from ..records.findings import Code
from ..records.results import FeatureTry, Measurement
from .call import Call, Overrides
from .limits import dies_when_sampling
from .run import Run

TRIES = 3


def _gaps(measurement: Measurement) -> str:
    """Names all that was not seen to work or to break."""
    tries = measurement.features.items()
    refused = [name for name, found in tries if found.state == "not offered"]
    untold = [f"{name} ({found.story})" for name, found in tries if found.state == "not told"]
    untold += [f"{name} {found.story}" for name, found in tries if found.state == "works" and found.story]
    lists = {"not offered": refused, "not checked": untold}
    return "; ".join(f"{label}: {', '.join(names)}" for label, names in lists.items() if names)


def features(call: Call, **overrides: Unpack[Overrides]) -> Run:
    """Finds out what the server offers beside plain chat, and checks each. Needs no baseline."""
    session, timeouts = call.session, call.preset.timeouts
    if not call.quality.features:
        raise Unused("quality.features is off")
    session.require_task(Task.GENERATE)
    if session.description.side_routes != "vllm":
        raise NotApplicable("only vLLM's features are known")
    measurement = call.open("features", [], {}, quality=True)
    if overrides.get("sampling") or overrides.get("extra_body"):
        measurement.note(Code.NOT_SENT, "features() sets its own fields, so only `model` is used")
    session.wait_until_idle(timeouts.idle, timeouts.idle_poll)
    asker = Asker(session, can_sample_drafts=not dies_when_sampling(call.deployment), show=call.notebook.show)
    release = release_of(call.deployment.connection.version or "")
    may_abort = not call.preset.launch.url if call.quality.abort is None else call.quality.abort
    entry = call.entry(measurement)
    for feature in all_features(asker):
        call.notebook.begin(f"feature '{feature.name}'")
        if feature.name == ABORT and not may_abort:
            measurement.features[ABORT] = FeatureTry("not told", "quality.abort: true allows it")
            continue
        # Noise can leave a feature untold, and the baseline asks for it.
        for _ in range(TRIES if entry and feature.name in entry.features else 1):
            found = measurement.features[feature.name] = try_out(asker, feature, release)
            if found.state != "not told":
                break
    if gaps := _gaps(measurement):
        measurement.note(Code.NOT_COVERED, gaps)
    return Run(measurement)
