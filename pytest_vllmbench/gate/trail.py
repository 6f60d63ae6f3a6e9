"""Between which two images a moving tag went bad."""

from collections.abc import Sequence

from ..records.results import HistoryEntry, PresetResult
from .baseline import Baseline

_DIGEST = "image.digest"


def image_trail(
    history: Sequence[HistoryEntry], result: PresetResult, baseline: Baseline | None
) -> list[str]:
    """For a run that failed. Runs with other settings say nothing of it. Before any that passed stands the baseline."""
    now, image = result.identity[_DIGEST], result.identity.get("image")
    recorded = {stack.get(_DIGEST) for stack in (baseline.stacks.values() if baseline else ())}
    good, since, bad = recorded.pop() if len(recorded) == 1 else None, "the baseline's", None
    for entry in history:
        alike = (entry.preset, entry.machine, entry.settings) == (
            result.name,
            result.machine.name,
            result.settings,
        )
        if alike and (found := entry.identity.get(_DIGEST)):
            if entry.verdict.clean:
                good, since, bad = found, entry.time[:10], None
            elif entry.verdict == result.verdict and found != good:
                bad = bad or f"{found} ({entry.time[:10]})"
    if good in (None, now):
        return []
    return [
        f"{image} has moved: the last good digest is {good} ({since}), and the first bad one is {bad or f'{now} (this run)'}"
    ]
