"""Finding what makes a good setup bad: the smallest set of settings, or the first of some versions.

A slowdown is judged by its share of the bad end's loss, and not by the gate's rule. Wrong answers and
changed texts are judged by the gate's decision.
"""

import json
from collections.abc import Sequence
from functools import cache
from math import ceil, log1p, log2
from statistics import median

from ..errors import InputError
from ..presets.flags import as_text, flatten
from ..presets.schema import Preset
from ..records.results import PresetResult, Ruling
from ..records.verdicts import Verdict
from ..stats.thresholds import ODD_BOOT
from .ab import Goal
from .contrast import Contrast
from .control import Control
from .outcome import Outcome
from .project import Arm
from .search import Answer, first_bad, smallest_set
from .trials import Trials

LIKE_GOOD, LIKE_BAD = 0.3, (0.7, 1.5)  # shares of the bad end's loss
MOST_TRIES = 3


def most_boots(candidates: int) -> int:
    """For one culprit: both ends, the search, a try of the culprit alone, and one to confirm it."""
    return 4 + ceil(log2(max(1, candidates)))


def differences(good: Preset, bad: Preset) -> dict[str, list[str]]:
    """For each setting that differs, the overrides that move the good preset to the bad one's value."""
    old, new = good.stated, bad.stated
    found: dict[str, list[str]] = {}
    for section in ("server", "env"):
        before, after = old.get(section, {}), new.get(section, {})
        for name in dict.fromkeys([*after, *before]):
            a, b = before.get(name), after.get(name)
            # A map that is only on one side is one switch; half of it would not boot.
            inside = isinstance(a, dict) and isinstance(b, dict)
            flat_a, flat_b = (flatten({name: side}) if inside else {name: side} for side in (a, b))
            for key in (
                key for key in dict.fromkeys([*flat_b, *flat_a]) if flat_a.get(key) != flat_b.get(key)
            ):
                value = flat_b.get(key)
                written = value if section == "env" and value is not None else json.dumps(value)
                found[f"{section}.{key}"] = [f"{section}.{key}={written}"]
    if good.model != bad.model:  # a revision belongs to its model
        revisions = [found.pop(key)[0] for key in list(found) if key.endswith("revision")]
        found["model"] = [f"model={json.dumps(bad.model)}", *revisions]
    before, after = ({**side.get("launch", {}), "patches": None} for side in (old, new))
    if before != after:
        launch = dict.fromkeys(before) | after
        del launch["patches"]
        found["launch"] = [f"launch={as_text(launch)}"]
    for name in (name for name in good.launch.patches if name not in bad.launch.patches):
        found[f"patch {name}"] = [f"launch.patches-={name}"]
    for name in (name for name in bad.launch.patches if name not in good.launch.patches):
        found[f"patch {name}"] = [f"launch.patches+={name}"]
    return found


def _size(ruling: Ruling) -> float:
    return ruling.comparison.of_limit if ruling.comparison else 0.0


class Symptom:
    """What is wrong with the bad end, and whether another boot has it too."""

    def __init__(self, trials: Trials, good: Arm, bad: Arm, goal: Goal) -> None:
        self._trials, self._goal, self._gap = trials, goal, 0.0
        self._loss: Ruling | None = None  # in a metric other than the goal's
        self._preset = preset = good.preset(trials.project)
        self._good = trials.boot(good)
        if broken := Control([], preset).fault(self._good, preset):
            raise InputError(f"the good end fails too: {broken.reason}")
        self._control, result = Control([self._good], preset), trials.boot(bad, control=self._good)
        contrast = self._contrast(result)
        if broken := self._control.fault(result, preset):
            self.outcome = broken
        elif contrast and contrast.verdict(goal.margin) is Verdict.REGRESSION:
            self._gap = contrast.effect.firm.loss
            self.outcome = Outcome(Verdict.REGRESSION, str(contrast))
        elif changed := self._control.changed_outputs([result], preset):
            self.outcome = Outcome(Verdict.DIAGNOSTIC_ONLY, changed.reason)
        elif losses := [ruling for ruling in self._control.compared(result, preset) if ruling.is_slowdown]:
            self._loss = max(losses, key=_size)
            self.outcome = Outcome(Verdict.REGRESSION, str(self._loss))
        else:
            raise InputError(
                "the bad end passes, and is not clearly slower in one boot; an A/B finds a small loss"
            )
        self._boots = bool(result.identity)

    def _contrast(self, result: PresetResult) -> Contrast | None:
        goal = self._goal
        return Contrast.of_arms([self._good], [result], goal.metric, goal.tests, self._preset.gate)

    def _share(self, result: PresetResult) -> float | None:
        """How much of the bad end's loss a boot has."""
        if loss := self._loss:
            same = (
                r
                for r in self._control.compared(result, self._preset)
                if (r.key, r.metric) == (loss.key, loss.metric)
            )
            return next((_size(r) / _size(loss) for r in same if r.comparison), None)
        contrast = self._contrast(result)
        return contrast.effect.firm.loss / self._gap if contrast else None

    def _is_slow(self, arm: Arm, first: PresetResult) -> Answer:
        """A boot that is like neither end may be noise or a bad boot, and is repeated."""
        if (share := self._share(first)) is None:
            return None
        shares = [share]
        while len(shares) < MOST_TRIES and not (
            shares[-1] < LIKE_GOOD or LIKE_BAD[0] < median(shares) < LIKE_BAD[1]
        ):
            self._trials.say(
                f"that boot has {shares[-1]:.0%} of the bad end's loss, which is not clear; trying again"
            )
            self._trials.planned += 1
            settled = self._control.settled(first, self._preset, self._goal.metric)
            if (share := self._share(self._trials.boot(arm, control=self._good, settled=settled))) is None:
                break
            shares.append(share)
        return shares[-1] >= LIKE_GOOD and median(shares) > 0.5

    def confirm(self, culprit: Arm) -> None:
        """Boots the culprit once more, if its loss is one that a bad boot could have made."""
        other = self._loss.comparison if self._loss else None
        loss = abs(log1p(max(-0.99, other.change))) if other else self._gap
        if not 0 < loss <= ODD_BOOT:
            return
        self._trials.planned = self._trials.boots + 1
        if not self.shows_in(culprit):
            raise InputError(
                f"{culprit} was not slow on a second boot, so a bad boot misled the search; run it again"
            )

    def shows_in(self, arm: Arm) -> Answer:
        answer = self._answer(arm)
        self._trials.say(
            f"  {'it cannot tell' if answer is None else 'it is bad' if answer else 'it is good'}"
        )
        return answer

    def _answer(self, arm: Arm) -> Answer:
        result = self._trials.boot(arm, control=self._good)
        if self._boots and not result.identity:
            return None  # it did not boot, which is another fault
        if self._gap or self._loss:
            return self._is_slow(arm, result)
        if broken := self._control.fault(result, self._preset):
            return True if broken.verdict is self.outcome.verdict else None
        changed = self._control.changed_outputs([result], self._preset)
        return self.outcome.verdict is Verdict.DIAGNOSTIC_ONLY and bool(changed)


def bisect_settings(trials: Trials, good: Arm, bad: Arm, goal: Goal) -> tuple[Symptom, list[str]]:
    """The symptom, and the overrides that are enough to cause it."""
    preset = good.preset(trials.project)
    moves = differences(preset, bad.preset(trials.project))

    def with_keys(keys: Sequence[str] | frozenset[str]) -> Arm:
        return good.plus(*(override for key in moves if key in keys for override in moves[key]))

    with_keys(list(moves)).preset(trials.project)  # refuses what cannot be delivered, before any boot
    # The bad end runs with the good one's workload, so that their numbers compare.
    symptom = Symptom(trials, good, with_keys(list(moves)), goal)
    is_bad = cache(lambda keys: len(keys) == len(moves) or symptom.shows_in(with_keys(keys)))
    culprit = with_keys(smallest_set(list(moves), is_bad))
    symptom.confirm(culprit)
    return symptom, list(culprit.overrides[len(good.overrides) :])


def bisect_ordered(
    trials: Trials, base: Arm, settings: Sequence[str], goal: Goal
) -> tuple[Symptom, int, int]:
    """The symptom, and the positions of the last good and the first bad setting."""
    arms = [base.plus(setting) for setting in settings]
    symptom = Symptom(trials, arms[0], arms[-1], goal)
    good, bad = first_bad(len(arms) - 1, cache(lambda position: symptom.shows_in(arms[position])))
    symptom.confirm(arms[bad])
    return symptom, good, bad
