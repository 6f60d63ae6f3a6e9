"""What the boots of an A/B say about one metric, with luck in the text set apart."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import expm1, hypot, sqrt
from statistics import fmean

from ..gate import abba, rule
from ..gate.comparison import Scale
from ..gate.luck import Pair, Shift, pairs_of, which_moved
from ..gate.reference import Reference
from ..presets.schema import Gate
from ..records import catalog
from ..records.results import Drafted, Measurement, PresetResult
from .outcome import Boots
from .scores import Scores, scores

USUAL = 3.0  # deviations within which a boot is like those of its baseline
_MADE_OF_STEPS = ("decode_tps", "tpot_ms")


def arm(boots: Boots, b: bool) -> list[PresetResult]:
    return [result for boot, result in enumerate(boots) if abba.is_b(boot) == b]


def _measurement(boot: PresetResult, key: str) -> Measurement | None:
    return next((found for found in boot.measurements() if found.key == key and not found.void), None)


def _drafted(boots: Boots, key: str) -> dict[str, Drafted]:
    pooled: dict[str, Drafted] = {}
    for count, found in enumerate(filter(None, (_measurement(boot, key) for boot in boots))):
        pooled |= {name: one.with_others(pooled.get(name, one), count) for name, one in found.drafted.items()}
    return pooled


def _shift(boots: Boots, keys: Sequence[str]) -> Shift | None:
    """A prompt that several tests send counts once."""
    by_prompt: dict[str, list[Pair]] = defaultdict(list)
    for key in keys:
        for name, pair in pairs_of(_drafted(arm(boots, False), key), _drafted(arm(boots, True), key)).items():
            by_prompt[name].append(pair)
    pairs = [Pair(fmean(p.gain for p in own), any(p.new_text for p in own)) for own in by_prompt.values()]
    return Shift.of(pairs) if pairs else None


@dataclass(frozen=True)
class Known:
    """What A's baseline and history say about this machine."""

    reference: Reference
    gate: Gate

    def level(self, found: Scores, boot: PresetResult) -> tuple[float, float] | None:
        """The mean cost of these tests in the baseline, and its deviation from boot to boot."""
        centres, drifts, withins = [], [], []
        for now in filter(None, (_measurement(boot, key) for key in found.keys)):
            entry, metric = self.reference.entry_for(now), found.metric
            if not (entry and metric in entry.metrics and self.reference.knows_drift(metric, entry)):
                return None
            if (scale := Scale.of(metric, entry, self.gate)).unit or not self.reference.noise(
                entry, metric, self.gate
            ).pooled:
                return None
            recorded = scale.recorded(metric, entry)
            centres.append(recorded.centre)
            drifts.append(self.reference.noise(entry, metric, self.gate).drift(recorded))
            withins.append(rule.TRIM_VARIANCE * recorded.jitter**2 / len(now.metrics[metric].rounds))
        # A slow boot is slow in all its tests, while the noise of their rounds averages out.
        return fmean(centres), sqrt(fmean(drifts) + fmean(withins) / len(withins))


class Contrast:
    """One metric over two boots, or over whole ABBA blocks."""

    def __init__(self, boots: Boots, found: Scores, known: Known | None, tests: str = "") -> None:
        self._boots, self.scores, self._known, self._tests = boots, found, known, tests

    @cached_property
    def _steps(self) -> Scores | None:
        """The step times of those tests, if the metric is made of them."""
        if self.scores.metric not in _MADE_OF_STEPS:
            return None
        return scores(self._boots, "step_ms", synthetic=self.scores.synthetic, keys=self.scores.keys)

    @cached_property
    def _shift(self) -> Shift | None:
        """With the prompts of `acceptance()`, which times nothing else."""
        found, first = self.scores, self._boots[0].measurements()
        if not catalog.follows_the_text(found.metric):
            return None
        more = [
            m.key for m in first if m.kind == "acceptance" and self._tests in m.key and not found.synthetic
        ]
        own = _shift(self._boots, found.keys)
        wider = _shift(self._boots, [*found.keys, *more]) if own and more and self._steps else None
        # They cannot speak for timed prompts that clearly fare worse.
        return wider if own and wider and wider.gain - own.gain < own.reach(0.025) else own

    @cached_property
    def _by_parts(self) -> bool:
        return bool(self._steps and self._shift and self._shift.new_texts)

    @cached_property
    def _timed(self) -> Scores:
        return self._steps if self._steps and self._by_parts else self.scores

    @cached_property
    def _level(self) -> tuple[float, float] | None:
        return self._known.level(self._timed, self._boots[0]) if self._known else None

    @property
    def drift_is_known(self) -> bool:
        return self._level is not None

    @property
    def control_is_usual(self) -> bool:
        """Whether the first boot is as fast as those of its baseline, and so is no bad one."""
        return bool(self._level and abs(self._timed.costs[0] - self._level[0]) < USUAL * self._level[1])

    @cached_property
    def _bad_boot(self) -> int | None:
        return abba.bad_boot(self._timed.costs, self._level[1]) if self._level else None

    def _of_boots(self, found: Scores) -> abba.Effect:
        count = len(self._boots)
        if count >= abba.FIRST_LOOK or (count == abba.BLOCK and not self._level):
            return abba.effect(abba.without(found.costs, self._bad_boot))
        return abba.effect(found.costs, self._level[1] if self._level else found.noise / sqrt(2))

    @cached_property
    def effect(self) -> abba.Effect:
        """The gain in step time is over boots, and that in tokens per step over prompts. Their variances add."""
        found, shift = self.scores, self._shift
        effect, sampling = self._of_boots(self._timed), sqrt(found.sampling)
        if shift is None:
            return replace(effect, sampling=sampling)
        if self._by_parts:
            return replace(
                effect, gain=effect.gain + shift.gain, sampling=shift.error, sampling_freedom=shift.freedom
            )
        measured = filter(None, (_measurement(self._boots[0], key) for key in found.keys))
        own = [
            (
                one.luck_in(found.metric, m.params.get("concurrency", 1))
                if (one := _shift(self._boots, [m.key]))
                else 0.0
            )
            for m in measured
        ]
        luck = max(shift.error, hypot(*own) / len(own))
        return replace(effect, sampling=hypot(sampling, luck), sampling_freedom=shift.freedom)

    @property
    def numbers(self) -> dict[str, float]:
        found, boots = self.scores, [boot for boot in range(len(self._boots)) if boot != self._bad_boot]
        change, reach = (
            -self.effect.gain if found.lower_is_better else self.effect.gain,
            self.effect.reach(0.025),
        )
        return {
            "a": found.value([boot for boot in boots if not abba.is_b(boot)]),
            "b": found.value([boot for boot in boots if abba.is_b(boot)]),
            "change": expm1(change),
            "low": expm1(change - reach),
            "high": expm1(change + reach),
        }

    def __str__(self) -> str:
        n = self.numbers
        text = f"{self.scores.metric} {n['a']:.4g} -> {n['b']:.4g}, {n['change']:+.1%} (95% interval {n['low']:+.1%} to {n['high']:+.1%})"
        if (bad := self._bad_boot) is not None:
            text += f", without boot {bad + 1}, which was far slower than the others of {'B' if abba.is_b(bad) else 'A'}"
        if not (self._steps and self._shift):
            return text
        steps = self._of_boots(self._steps)
        return f"{text}; {which_moved(-steps.gain, steps.reach(0.025), self._shift)}"
