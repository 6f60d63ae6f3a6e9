"""The boots of a baseline: each is shown, and a disturbed one is taken again.

A boot is disturbed if one of its numbers is discarded, if its speed varies between rounds by more than both
16% and the tolerance, or if one of its tests is clearly slower than in the other boots.
"""

from collections.abc import Callable, Sequence
from math import expm1
from statistics import median

from ..gate.validity import NOISY_CV, variation
from ..presets.schema import Gate
from ..records.findings import Level
from ..records.results import PresetResult
from ..stats.sample import jitter
from .project import Arm
from .scores import scores
from .trials import OutOfTime, Trials

SPARE_BOOTS = 2  # after these, the noise is the machine's own
SLOW_BOOT, SLOW_SPREADS = 0.04, 4


def disturbances(result: PresetResult, gate: Gate) -> list[str]:
    """Void numbers, and rounds that differ by far more than a `noisy` mark takes."""
    found = []
    for measurement in result.measurements():
        found += [
            f"{measurement.key}: {flaw}" for flaw in measurement.findings if flaw.level is not Level.MARK
        ]
        # Under speculation a rate also varies with the text.
        steady = {"step_ms"} if measurement.drafted else {"decode_tps", "output_tps"}
        for metric in steady & measurement.metrics.keys():
            if (spread := variation(measurement.metrics[metric].rounds) or 0) > max(
                2 * NOISY_CV, gate.tolerance
            ):
                found.append(f"{measurement.key}: {metric} varies by {spread:.0%} between rounds")
    return sorted(found)


def _lags(result: PresetResult, others: Sequence[PresetResult], gate: Gate) -> list[str]:
    """A test that is evenly slow looks calm by itself, and would widen its bar for good."""
    lags = []
    for measurement in result.measurements() if len(others) > 1 else ():
        metric = "input_tps" if measurement.kind == "pooling" else "step_ms"
        if found := scores([result, *others], metric, keys=[measurement.key]):
            own, *rest = found.costs
            if (lag := own - median(rest)) > max(SLOW_BOOT, gate.tolerance, SLOW_SPREADS * jitter(rest)):
                lags.append(f"{measurement.key}: {metric} is {expm1(lag):.0%} worse than in the other boots")
    return lags


def _with_faults(boots: Sequence[PresetResult], gate: Gate) -> list[tuple[PresetResult, list[str]]]:
    return [
        (
            result,
            disturbances(result, gate)
            or _lags(result, [other for other in boots if other is not result], gate),
        )
        for result in boots
    ]


def take_boots(
    trials: Trials, arm: Arm, count: int, review: Callable[[PresetResult], None], against_stored: bool = False
) -> list[PresetResult]:
    """The `count` calmest boots, or as many as the budget allows, or the one that failed."""
    gate, boots, told = arm.preset(trials.project).gate, list[PresetResult](), set[int]()
    trials.planned = count
    while len(boots) < trials.planned:
        try:
            review(result := trials.boot(arm, "full", against_stored=against_stored))
        except OutOfTime as why:
            if not boots:
                raise
            trials.say(f"warning: {why}; --extend can add more later")
            break
        if result.verdict.fails or not any(result.measurements()):
            return [result]
        boots.append(result)
        disturbed = {number: found for number, (_, found) in enumerate(_with_faults(boots, gate), 1) if found}
        for number in sorted(disturbed.keys() - told)[: count + SPARE_BOOTS - trials.planned]:
            which = "this boot" if number == len(boots) else f"boot {number}"
            trials.say(f"{which} was disturbed, so another is taken: {disturbed[number][0]}")
        told |= disturbed.keys()
        trials.planned = count + min(SPARE_BOOTS, len(disturbed))
        if len(boots) > SPARE_BOOTS and not any(other.trusted() for other in boots):
            break
    calmest = sorted(_with_faults(boots, gate), key=lambda pair: (-len(pair[0].trusted()), len(pair[1])))[
        :count
    ]
    for _, found in calmest:
        if found:
            trials.say(
                f"warning: a disturbed boot is recorded, since the spare ones were no calmer: {found[0]}"
            )
    return [result for result, _ in calmest]
