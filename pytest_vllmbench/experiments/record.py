"""The boots of a baseline: each is shown, and a disturbed one is taken again."""

from collections.abc import Callable

from ..gate.validity import NOISY_CV, variation
from ..presets.schema import Gate
from ..records.findings import Level
from ..records.results import PresetResult
from .project import Arm
from .trials import Trials

SPARE_BOOTS = 2  # after these, the noise is the machine's own


def disturbances(result: PresetResult, gate: Gate) -> list[str]:
    """Void numbers, and rounds that differ by far more than a `noisy` mark takes."""
    found = []
    for measurement in result.measurements():
        found += [
            f"{measurement.key}: {flaw}" for flaw in measurement.findings if flaw.level is not Level.MARK
        ]
        for metric in {"decode_tps", "output_tps"} & measurement.metrics.keys():
            if (spread := variation(measurement.metrics[metric].rounds) or 0) > max(
                2 * NOISY_CV, gate.tolerance
            ):
                found.append(f"{measurement.key}: {metric} varies by {spread:.0%} between rounds")
    return sorted(found)


def take_boots(
    trials: Trials, arm: Arm, count: int, show: Callable[[PresetResult], None]
) -> list[PresetResult]:
    """The `count` calmest boots, or the one that failed."""
    gate, boots = arm.preset(trials.project).gate, list[tuple[PresetResult, list[str]]]()
    trials.planned = count
    while sum(not found for _, found in boots) < count and len(boots) < count + SPARE_BOOTS:
        show(result := trials.boot(arm, "full"))
        if result.verdict.fails or not any(result.measurements()):
            return [result]
        boots.append((result, found := disturbances(result, gate)))
        if found and trials.planned < count + SPARE_BOOTS:
            trials.planned += 1
            trials.say(f"this boot was disturbed, so another is taken: {found[0]}")
        elif found and not any(other.trusted() for other, _ in boots):
            break
    calmest = sorted(boots, key=lambda pair: (-len(pair[0].trusted()), len(pair[1])))[:count]
    for _, found in calmest:
        if found:
            trials.say(
                f"warning: a disturbed boot is recorded, since the spare ones were no calmer: {found[0]}"
            )
    return [result for result, _ in calmest]
