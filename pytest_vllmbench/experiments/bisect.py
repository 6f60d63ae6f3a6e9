"""Finding what makes a good setup bad: the smallest set of settings, or the first of some versions."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from math import ceil, log, log2
from typing import Any

from ..errors import InputError
from ..presets.flags import as_text, flatten, merge, nest
from ..presets.schema import Preset
from ..records.results import PresetResult
from .ab import Question
from .evidence import changed_outputs, fault, scores
from .trials import Arm, Lab

CLEAR = 3.0
Answer = bool | None  # None: that one cannot tell


def first_bad(count: int, is_bad: Callable[[int], Answer]) -> tuple[int, int]:
    """The last good and the first bad position, given that 0 is good and `count` is bad."""
    good, bad = 0, count
    while True:
        for middle in sorted(range(good + 1, bad), key=lambda position: abs(2 * position - good - bad)):
            if (answer := is_bad(middle)) is not None:
                good, bad = (good, middle) if answer else (middle, bad)
                break
        else:
            return good, bad


def smallest_set(keys: Sequence[str], is_bad: Callable[[frozenset[str]], Answer]) -> list[str]:
    """The end of the shortest bad start of `keys` is needed. With it held, the search goes on before it."""
    needed: list[str] = []
    rest = list(keys)
    while rest:
        good, bad = first_bad(len(rest), lambda count: is_bad(frozenset(needed + rest[:count])))  # noqa: B023
        needed, rest = rest[good:bad] + needed, rest[:good]
        if not rest or is_bad(frozenset(needed)):
            break
    return needed


def most_boots(candidates: int) -> int:
    """For one culprit: both ends, the search, and a try of the culprit alone."""
    return 3 + ceil(log2(max(1, candidates)))


def differences(good: Preset, bad: Preset) -> dict[str, list[str]]:
    """For each setting that differs, the overrides that move the good preset to the bad one's value."""
    old, new = good.model_dump(exclude_defaults=True), bad.model_dump(exclude_defaults=True)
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
    if good.launch != bad.launch:
        cleared: dict[str, Any] = nest(["launch"], dict.fromkeys(old.get("launch", {})))
        launch = cleared["launch"] | merge({}, new.get("launch", {}))
        found["launch"] = [f"launch={as_text(launch)}"]
    return found


class Symptom:
    """What is wrong with the bad end, and whether another boot has it too."""

    def __init__(self, good: PresetResult, bad: PresetResult, question: Question, preset: Preset) -> None:
        if broken := fault(good):
            raise InputError(f"the good end fails too: {broken[1]}")
        self._good, self._question, self._halfway = good, question, 0.0
        found = scores([good, bad], question.metric, question.tests, preset.gate.drift)
        if broken := fault(bad, [good]):
            self.kind, self.description = broken
        elif found and found.costs[1] - found.costs[0] > max(CLEAR * found.noise, log(1 + question.margin)):
            self._halfway = (found.costs[1] - found.costs[0]) / 2
            self.kind, self.description = (
                "regression",
                f"{question.metric} goes from {found.value([0]):.4g} to {found.value([1]):.4g}",
            )
        elif preset.gate.outputs != "off" and (changed := changed_outputs([good], [bad])):
            self.kind, self.description = "diagnostic-only", changed
        else:
            raise InputError(
                "the bad end passes, and is not clearly slower in one boot; use `vllmbench ab` for a small loss"
            )
        self._boots = bool(bad.identity)

    def shows_in(self, result: PresetResult) -> Answer:
        broken = fault(result, [self._good])
        if self._boots and not result.identity:
            return None  # it did not boot, which is another fault
        if self._halfway:
            found = scores([self._good, result], self._question.metric, self._question.tests)
            return found.costs[1] - found.costs[0] > self._halfway if found else None
        if broken:
            return True if broken[0] == self.kind else None
        return self.kind == "diagnostic-only" and bool(changed_outputs([self._good], [result]))


def bisect_settings(lab: Lab, good: Arm, bad: Arm, question: Question) -> tuple[Symptom, list[str]]:
    """The symptom, and the overrides that are enough to cause it."""
    preset = good.preset(lab.project)
    moves = differences(preset, bad.preset(lab.project))

    def with_keys(keys: Sequence[str] | frozenset[str]) -> Arm:
        return good.plus(*(override for key in moves if key in keys for override in moves[key]))

    # The bad end runs with the good one's workload, so that their numbers compare.
    symptom = Symptom(lab.boot(good), lab.boot(with_keys(list(moves))), question, preset)
    is_bad = cache(lambda keys: len(keys) == len(moves) or symptom.shows_in(lab.boot(with_keys(keys))))
    return symptom, list(with_keys(smallest_set(list(moves), is_bad)).overrides[len(good.overrides) :])


def bisect_ordered(
    lab: Lab, base: Arm, settings: Sequence[str], question: Question
) -> tuple[Symptom, int, int]:
    """The symptom, and the positions of the last good and the first bad setting."""
    arms = [base.plus(setting) for setting in settings]
    symptom = Symptom(lab.boot(arms[0]), lab.boot(arms[-1]), question, arms[0].preset(lab.project))
    return symptom, *first_bad(
        len(arms) - 1, cache(lambda position: symptom.shows_in(lab.boot(arms[position])))
    )
