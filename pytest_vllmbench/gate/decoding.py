"""A timed measurement against its entry, with decode speed judged by its two parts."""

from collections.abc import Iterable
from functools import cached_property
from math import exp, expm1, log, log1p

from msgspec.structs import replace

from ..presets.schema import Gate
from ..records import catalog
from ..records.description import LOOKUP_METHODS
from ..records.results import Comparison, Identity, Measurement, Summary
from ..records.verdicts import Verdict
from . import rule
from .baseline import Entry
from .comparison import compare, tolerance_of
from .luck import SHOWN, Shift, pairs_of, which_moved
from .reference import Reference

LUCKS = 3.0  # deviations of luck that excuse a loss
SUSPICIOUS = 0.002
LARGE = 2.5  # errors
MOST_LUCK = log(1.8)


def _drafter(identity: Identity, metrics: Iterable[str]) -> object:
    flags = {key: value for key, value in identity.items() if key.startswith("server.spec")}
    return flags, {name for name in metrics if name.startswith("acceptance_at.")}


class Contest:
    """One measurement and its entry. Slower steps may pay for themselves in tokens, and luck counts neither way."""

    def __init__(
        self, now: Measurement, entry: Entry, reference: Reference, gate: Gate, identity: Identity
    ) -> None:
        self._now, self._entry, self._reference, self._gate, self._identity = (
            now,
            entry,
            reference,
            gate,
            identity,
        )

    @cached_property
    def shift(self) -> Shift | None:
        if "tokens_per_step" not in self._entry.metrics.keys() & self._now.metrics.keys():
            return None
        pairs = pairs_of(self._entry.drafted, self._now.drafted)
        return Shift.of(list(pairs.values())) if pairs else None

    @cached_property
    def _steps(self) -> Comparison | None:
        now = self._now.metrics.get("step_ms")
        return self._plain("step_ms", now) if now and "step_ms" in self._entry.metrics else None

    @property
    def parts(self) -> str:
        """Which of the two moved, in words."""
        if (steps := self._steps) is None:
            return which_moved(None, 0.0, self.shift)
        return which_moved(log1p(steps.change), log1p(steps.high) - log1p(steps.change), self.shift)

    def _plain(self, metric: str, now: Summary, excused: float = 0.0) -> Comparison:
        noise = self._reference.noise(self._entry, metric, self._gate)
        return compare(metric, self._entry, now, self._gate, noise, excused)

    def _bar(self, shift: Shift) -> float:
        """The loss in tokens per step that is no luck."""
        bar = shift.reach(
            rule.ALPHA / self._reference.noise(self._entry, "tokens_per_step", self._gate).gated
        )
        # A lookup has no such limit: it drafts a text that repeats itself perfectly.
        methods = [value for key, value in self._identity.items() if key.startswith("server.spec")]
        return (
            min(bar, MOST_LUCK) if methods and not any(m.startswith(LOOKUP_METHODS) for m in methods) else bar
        )

    def compare(self, metric: str, now: Summary) -> Comparison:
        if (shift := self.shift) is None:
            return self._plain(metric, now)
        if metric == "step_ms":
            return self._step_time(now, shift)
        if metric == "tokens_per_step":
            return self._tokens_per_step(now, shift)
        luck = shift.luck_in(metric, self._now.params.get("concurrency", 1))
        if not (luck and catalog.follows_the_text(metric)) or -shift.gain > self._bar(shift):
            return self._plain(metric, now)
        # Where the parts are gated in its place, it only has to show a loss that they cannot.
        lucks = LUCKS if self._steps or metric in catalog.OF_THE_WALL else 1
        return self._plain(metric, now, max(0.0, -shift.gain) + lucks * luck)

    def _step_time(self, now: Summary, shift: Shift) -> Comparison:
        if not shift.new_texts or shift.gain > shift.reach(SHOWN):
            return self._plain("step_ms", now, max(0.0, shift.gain))
        recorded = self._reference.baseline.stacks.get(self._entry.stack, {})
        if _drafter(recorded, self._entry.metrics) == _drafter(self._identity, self._now.metrics):
            return self._plain("step_ms", now)
        found = self._plain("step_ms", now, max(0.0, shift.gain))
        if found.verdict is Verdict.REGRESSION and log1p(found.change) - shift.gain < shift.reach(SHOWN):
            note = "too few prompts to tell whether the new drafter makes up for it"
            return replace(found, verdict=Verdict.INCONCLUSIVE, note=note)
        return found

    def _tokens_per_step(self, now: Summary, shift: Shift) -> Comparison:
        allowed, loss, steps = log(1 + tolerance_of("tokens_per_step", self._gate)), -shift.gain, self._steps
        # Faster steps make up for fewer tokens in each, as far as they may be faster.
        net = loss + (log1p(steps.low) if steps and steps.high < 0 else 0.0)
        verdict = Verdict.PASS
        if net > allowed and loss > self._bar(shift):
            verdict = Verdict.REGRESSION
        elif net > allowed and loss > shift.reach(SUSPICIOUS):
            verdict = Verdict.INCONCLUSIVE
        elif net > allowed + rule.RULED_OUT and loss > LARGE * shift.error:
            verdict = Verdict.INCONCLUSIVE  # few prompts cannot prove it, and it is too much to call fine
        seen = max(allowed, self._bar(shift)) + shift.reach(0.05)
        low, high = (expm1(shift.gain + side * shift.reach(0.025)) for side in (-1, 1))
        return Comparison(
            verdict,
            now.value / exp(shift.gain),
            expm1(shift.gain),
            low,
            high,
            -expm1(-seen),
            gain=shift.gain > seen,
        )
