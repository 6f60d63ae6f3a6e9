"""What the boots of two arms say about one metric, over all the tests that they share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import expm1, hypot, sqrt
from statistics import fmean

from ..gate import drafts
from ..gate.baseline import Entry
from ..presets.schema import Gate
from ..records import catalog
from ..records.results import PresetResult
from ..records.verdicts import Verdict
from ..stats.effect import Effect, which_moved
from ..stats.estimate import BLOCK, FIRST_LOOK, Estimate, bad_boot, between, is_b, over_abba, without
from ..stats.noise import over_prompts
from ..stats.rule import Call, race
from ..stats.sample import Sample, variance
from ..stats.thresholds import AB_ALPHA, INTERVAL_TAIL
from .outcome import Boots
from .scores import Scores, scores
from .stored import Level, Stored

_VERDICTS = {
    Call.BETTER: Verdict.WIN,
    Call.SAME: Verdict.NO_WIN,
    Call.UNCLEAR: Verdict.INCONCLUSIVE,
    Call.WORSE: Verdict.REGRESSION,
}


def arm(boots: Boots, b: bool) -> list[PresetResult]:
    """Picks one arm's boots out of ABBA order."""
    return [result for boot, result in enumerate(boots) if is_b(boot) == b]


class Contrast:
    """B against A in one metric."""

    def __init__(
        self,
        boots: Boots,
        found: Scores,
        stored: Stored | None = None,
        tests: str = "",
        controls: int | None = None,
    ) -> None:
        """The boots are in ABBA order, unless the first so many `controls` are A and the rest are B."""
        self.scores = found
        self._boots = boots
        self._stored = stored
        self._tests = tests
        self._is_abba = controls is None
        self._of_b = [is_b(boot) if controls is None else boot >= controls for boot in range(len(boots))]
        self._entries: dict[str, tuple[Entry, Entry]] = {}

    @classmethod
    def of_arms(cls, a: Boots, b: Boots, metric: str, tests: str, gate: Gate) -> "Contrast | None":
        """Contrasts boots that came in any order. Gives None if they share no valid figure."""
        found = scores([*a, *b], metric, tests, gate)
        return cls([*a, *b], found, None, tests, controls=len(a)) if found else None

    def _sides(self, key: str) -> tuple[Entry, Entry]:
        """Gives one test's boots as an entry for each arm."""
        if key not in self._entries:
            sides = self._entries[key] = Entry("", 0, "", {}), Entry("", 0, "", {})
            for boot, b in zip(self._boots, self._of_b, strict=True):
                for found in (one for one in boot.measurements() if one.key == key and not one.void):
                    sides[b].kind, sides[b].workload = found.kind, found.workload
                    sides[b].add_boot(found)
        return self._entries[key]

    def _pairs(self, keys: Sequence[str]) -> drafts.Pairs:
        return drafts.joined(drafts.pairs_of(*self._sides(key)) for key in keys)

    @cached_property
    def _new_texts(self) -> list[str]:
        """The tests in which a new text has a part in the metric."""
        keys = self.scores.keys if catalog.follows_the_text(self.scores.metric) else []
        return [key for key in keys if drafts.has_new_text(self._pairs([key]))]

    def _acceptance(self, keys: Sequence[str]) -> Estimate | None:
        """Estimates it with the prompts of `acceptance()` too, which times nothing else."""
        own = self._pairs(keys)
        if not own:
            return None
        untimed = [
            m.key for m in self._boots[0].measurements() if m.kind == "acceptance" and self._tests in m.key
        ]
        wider = own if self.scores.synthetic else self._pairs([*keys, *untimed])
        timed = over_prompts(list(own.values()))
        # They cannot speak for timed prompts that clearly fare worse.
        fares_worse = timed.loss - over_prompts(list(wider.values())).loss > timed.reach(INTERVAL_TAIL)
        return drafts.acceptance_of(
            own if fares_worse else wider, self._boots[self._of_b.index(True)].identity
        )

    @cached_property
    def _text_parts(self) -> list[list[drafts.TextPart]]:
        """For each boot and test, what its answers did to the metric, against those of A."""
        parts = []
        for measurements in self.scores.by_boot:
            parts.append([drafts.TextPart()] * len(measurements))
            for at, found in enumerate(measurements):
                if found.key in self._new_texts:
                    control, own = self._sides(found.key)[0], Entry.of(found)
                    pairs = drafts.pairs_of(control, own)
                    parts[-1][at] = drafts.text_part(self.scores.metric, pairs, control, own)
        return parts

    @cached_property
    def _costs(self) -> list[float]:
        """The cost of each boot, with what a new text did divided out."""
        by_text = [fmean(part.loss for part in parts) for parts in self._text_parts]
        return [cost - part for cost, part in zip(self.scores.costs, by_text, strict=True)]

    @cached_property
    def _level(self) -> Level | None:
        return self._stored.level(self.scores) if self._stored else None

    @property
    def control_lag(self) -> float | None:
        """By how many deviations A's boots are slower than its baseline's. None if their drift is not known."""
        if self._level is None:
            return None
        of_a = [cost for cost, b in zip(self.scores.costs, self._of_b, strict=True) if not b]
        return (fmean(of_a) - self._level.cost) / self._level.deviation if self._level.deviation else 0.0

    @cached_property
    def _bad_boot(self) -> int | None:
        return bad_boot(self._costs, self._level.deviation) if self._level else None

    def _over_boots(self, costs: Sequence[float]) -> Estimate:
        count = len(costs)
        if self._is_abba and (count >= FIRST_LOOK or (count == BLOCK and not self._level)):
            return over_abba(without(costs, self._bad_boot))
        a, b = (
            [cost for cost, own in zip(costs, self._of_b, strict=True) if own == side]
            for side in (False, True)
        )
        # One odd boot shows in how far it lies from the others of its arm.
        seen = sum((len(own) - 1) * variance(own) for own in (a, b)) / max(1, count - 2)
        expected = self._level.deviation if self._level else self.scores.deviation
        return between(Sample([[cost] for cost in a]), Sample([[cost] for cost in b]), max(expected**2, seen))

    @cached_property
    def effect(self) -> Effect:
        """The machine's part is measured over boots, and that of acceptance over prompts."""
        parts = self._text_parts[self._of_b.index(True)]
        luck = hypot(*(part.error for part in parts)) / len(parts)
        machine = replace(self._over_boots(self._costs), sample_error=hypot(sqrt(self.scores.sampling), luck))
        share = fmean(part.share for part in parts)
        if not share:
            return Effect(machine)
        before, now = (self._boots[self._of_b.index(side)].identity for side in (False, True))
        control, candidate = self._sides(self._new_texts[0])
        other_drafter = drafts.is_other_drafter(control, before, candidate, now)
        return Effect(machine, self._acceptance(self._new_texts), share, other_drafter)

    def verdict(self, margin: float, alpha: float = AB_ALPHA) -> Verdict:
        return _VERDICTS[race(self.effect, margin, alpha)]

    @property
    def numbers(self) -> dict[str, float]:
        found, net = self.scores, self.effect.net
        counted = [boot for boot in range(len(self._boots)) if boot != self._bad_boot]
        change = net.loss if found.lower_is_better else -net.loss
        reach = net.reach(INTERVAL_TAIL)
        return {
            "a": found.value([boot for boot in counted if not self._of_b[boot]]),
            "b": found.value([boot for boot in counted if self._of_b[boot]]),
            "change": expm1(change),
            "low": expm1(change - reach),
            "high": expm1(change + reach),
        }

    def __str__(self) -> str:
        found, numbers = self.scores, self.numbers
        text = "{} {a:.4g} -> {b:.4g}, {change:+.1%} (95% interval {low:+.1%} to {high:+.1%})".format(
            found.metric, **numbers
        )
        if (bad := self._bad_boot) is not None:
            text += f", without boot {bad + 1}, which was far slower than the others of {'B' if is_b(bad) else 'A'}"
        if found.metric not in ("decode_tps", "tpot_ms"):
            return text
        steps = scores(self._boots, "step_ms", synthetic=found.synthetic, keys=found.keys)
        acceptance = self.effect.acceptance or self._acceptance(found.keys)
        if not (steps and acceptance):
            return text
        return f"{text}; {which_moved(self._over_boots(steps.costs), acceptance)}"
