"""The rule on an effect, for the gate and for an experiment. docs/gate.md explains it."""

from dataclasses import dataclass, replace
from enum import IntEnum
from math import log

from .effect import Effect
from .estimate import Estimate
from .noise import Noise
from .sample import Sample
from .student import quantile
from .thresholds import (
    AB_ALPHA,
    FAR_SPREAD,
    INTERVAL_TAIL,
    ITEM_ALPHA,
    LEAST_ERRATIC_ROUNDS,
    OUTVOTING_ROUNDS,
    PASSING_ERRORS,
    SUSPECT_ALPHA,
    Limits,
)

_SURE = quantile(SUSPECT_ALPHA)


class Call(IntEnum):
    """What the evidence says, from best to worst."""

    BETTER = 0
    SAME = 1  # in the gate a large loss is ruled out, and in an experiment a gain is
    UNCLEAR = 2
    WORSE = 3


@dataclass(frozen=True)
class Judgement:
    """The gate's rule on one metric."""

    call: Call
    of_limit: float  # the measured loss, as a share of the one that a pass must rule out
    detectable: float  # the loss that would be a regression in 95% of runs like this one
    settled: bool = True  # more rounds on this boot would hardly change it


def _bar(estimate: Estimate, limits: Limits) -> float:
    return max(limits.tolerated, estimate.reach(limits.alpha, limits.sample_alpha))


def _is_in_doubt(estimate: Estimate, limits: Limits) -> bool:
    if estimate.loss <= limits.tolerated:
        # A small sample rules out little, and no run can mend that. It raises doubt only beside a loss.
        return estimate.loss + _SURE * estimate.timing_error > limits.ruled_out
    is_noise = estimate.loss <= PASSING_ERRORS * estimate.error
    return not is_noise or estimate.loss + _SURE * estimate.error > limits.ruled_out


def _call(effect: Effect, limits: Limits) -> Call:
    suspects = effect.suspects
    if any(estimate.loss > _bar(estimate, limits) for estimate in suspects):
        return Call.WORSE
    if _is_in_doubt(suspects[0], limits) or suspects[-1].loss > limits.ruled_out:
        return Call.UNCLEAR
    if all(-estimate.loss > _bar(estimate, limits) for estimate in suspects):
        return Call.BETTER
    return Call.SAME


def _of_limit(effect: Effect, limits: Limits) -> float:
    return max(estimate.loss for estimate in effect.suspects) / limits.ruled_out


def _consequence(call: Call, of_limit: float) -> tuple[Call, bool]:
    """Gives what follows for the run. A gain passes like no change."""
    return max(Call.SAME, call), call is Call.UNCLEAR and of_limit > 1


def judge(effect: Effect, limits: Limits) -> Judgement:
    """Applies the gate's rule."""
    call = _call(effect, limits)
    of_limit = _of_limit(effect, limits)
    settled = True
    if reach := _SURE * effect.machine.round_error:
        for side in (-1, 1):  # where endless rounds could take it
            machine = replace(effect.machine, loss=effect.machine.loss + side * reach, round_error=0.0)
            later = replace(effect, machine=machine)
            settled &= _consequence(_call(later, limits), _of_limit(later, limits)) == _consequence(
                call, of_limit
            )
    sharpest = effect.suspects[0]
    return Judgement(call, of_limit, _bar(sharpest, limits) + _SURE * sharpest.error, settled)


def judge_rate(estimate: Estimate, chance: float, before: float, limits: Limits) -> Judgement:
    """Applies the gate's rule to a share of items, which was `before`. An exact test gave the `chance`."""
    found = judge(Effect(estimate), limits)
    call = min(max(found.call, Call.SAME), Call.UNCLEAR)
    if chance < ITEM_ALPHA and abs(estimate.loss) > limits.tolerated:
        # The exact test knows nothing of the drift between boots.
        if not estimate.timing_error or abs(estimate.loss) > estimate.reach(INTERVAL_TAIL):
            call = Call.WORSE if estimate.loss > 0 else Call.BETTER
        elif estimate.loss > 0:
            call = Call.UNCLEAR
    # One more error among very few is a large share of them. Unless it is suspect, it counts against the rest.
    weight = 1.0 if chance < SUSPECT_ALPHA else before / max(before, 1 - before)
    return replace(found, call=call, of_limit=weight * found.of_limit)


def judge_spread(control: Sample, candidate: Sample, noise: Noise, limits: Limits) -> Judgement | None:
    """Judges rounds that differ far more than the control's, which a trimmed mean would hide.

    One stray round asks for more rounds, and a second one among them is a regression.
    """
    bar = max(limits.ruled_out, FAR_SPREAD * max(control.spread, noise.spread))
    if candidate.spread <= bar:
        return None
    rounds = candidate.rounds / candidate.boots
    rest = candidate.without_worst_rounds()
    is_slow = max(map(max, rest.by_boot)) - control.centre > limits.tolerated
    if rounds >= LEAST_ERRATIC_ROUNDS and is_slow and rest.spread > bar:
        return Judgement(Call.WORSE, rest.spread / limits.ruled_out, bar, rounds >= OUTVOTING_ROUNDS)
    return None if rounds >= OUTVOTING_ROUNDS else Judgement(Call.UNCLEAR, 0.0, bar, settled=False)


def race(effect: Effect, margin: float, alpha: float = AB_ALPHA) -> Call:
    """Applies an experiment's rule, in which a change counts from the `margin` on."""
    smallest = log(1 + margin)
    net = effect.net
    if any(estimate.loss > max(smallest, estimate.bound(alpha)) for estimate in effect.suspects):
        return Call.WORSE
    if -net.loss > max(smallest, net.bound(alpha)):
        return Call.BETTER
    return Call.SAME if net.reach(INTERVAL_TAIL) - net.loss < smallest else Call.UNCLEAR


def rests_on_its_sample(effect: Effect, margin: float) -> bool:
    """Tells whether an experiment would stay unclear however many more boots there were."""
    machine = effect.machine
    reach = PASSING_ERRORS * machine.timing_error
    after_endless_boots = [
        replace(machine, loss=machine.loss + side * reach, boot_error=0.0, round_error=0.0)
        for side in (-1, 1)
    ]
    calls = {race(replace(effect, machine=later), margin) for later in after_endless_boots}
    return effect.net.sample_error > reach and calls == {Call.UNCLEAR}
