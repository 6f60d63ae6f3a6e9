"""The numbers of one measurement against those of its entry."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

import msgspec

from ..presets.schema import Gate
from ..records import catalog
from ..records.identity import Identity
from ..records.results import OWN, Comparison
from ..records.verdicts import Verdict
from ..stats import rule
from ..stats.counts import Flips, chance_of_rates
from ..stats.effect import Effect, is_real_gain, which_moved
from ..stats.estimate import Estimate, between
from ..stats.noise import Noise, is_luck
from ..stats.rule import Call, Judgement
from ..stats.sample import Sample
from ..stats.student import quantile
from ..stats.thresholds import IMPLAUSIBLE, INTERVAL_TAIL, LUCK_ALPHA, MOST_ITEM_SPREAD, Limits
from . import drafts
from .baseline import Entry
from .metrics import Scale, all_items
from .reference import Reference

IMPLAUSIBLE_GAIN = "implausible gain: check that the work was really done"
# The prompts of the run's other tests, or None while those tests are still to come.
OtherPrompts = Callable[[], drafts.Pairs | None]
_VERDICTS = {Call.UNCLEAR: Verdict.INCONCLUSIVE, Call.WORSE: Verdict.REGRESSION}


def _comparison(level: float, scale: Scale, shown: Estimate, found: Judgement, **more: Any) -> Comparison:
    reach = quantile(INTERVAL_TAIL) * shown.error
    low, high = sorted(scale.change(shown.loss + side * reach) for side in (-1, 1))
    return Comparison(
        _VERDICTS.get(found.call, Verdict.PASS),
        baseline=level,
        change=scale.change(shown.loss),
        low=low,
        high=high,
        detectable=abs(scale.change(found.detectable)),
        settled=found.settled,
        gain=found.call is Call.BETTER,
        of_limit=found.of_limit,
        **more,
    )


def _as_share_of_baseline(found: Comparison, unit: float) -> Comparison:
    """Restates a change that was measured in units, so that a fall to 0 is -100% whatever the outliers."""
    factor = unit / abs(found.baseline)
    return msgspec.structs.replace(
        found, change=found.change * factor, low=found.low * factor, high=found.high * factor
    )


def compare_flips(flips: Flips, tolerance: float, limits: Limits) -> Comparison:
    """Judges a large set of items. Its tolerance is a plain share of those that were right."""
    beyond = limits.ruled_out - limits.tolerated
    limits = replace(limits, tolerated=tolerance, ruled_out=tolerance + beyond)
    before = flips.before / flips.total
    found = rule.judge_rate(flips.estimate, flips.chance, before, limits)
    fewest = next(count for count in range(1, 64) if 0.5**count < limits.sample_alpha)  # with none gained
    detectable = max(tolerance, fewest / max(flips.before, 1.0))
    return _comparison(before, Scale(-1, 1.0), flips.estimate, replace(found, detectable=detectable))


@dataclass(frozen=True)
class _Sides:
    """One metric of both entries, in costs."""

    scale: Scale
    old: Sample
    new: Sample
    noise: Noise
    measured: Estimate


class Pairing:
    """Two entries of one workload. The reference says how noisy their machine is."""

    def __init__(
        self,
        control: Entry,
        candidate: Entry,
        reference: Reference,
        gate: Gate,
        identity: Identity | None = None,
    ) -> None:
        """`identity` is the candidate's setup, if that may not be the control's."""
        self._control = control
        self._candidate = candidate
        self._reference = reference
        self._gate = gate
        self._identity = identity or reference.setup_of(control)
        self._by_metric: dict[str, _Sides] = {}

    @cached_property
    def pairs(self) -> drafts.Pairs:
        return drafts.pairs_of(self._control, self._candidate)

    def _sides(self, metric: str) -> _Sides:
        if metric in self._by_metric:
            return self._by_metric[metric]
        control, candidate = self._control, self._candidate
        scale = Scale.of(metric, control, self._gate, [v for boot in candidate.values(metric) for v in boot])
        old = scale.sample(metric, control)
        new = scale.sample(metric, candidate)
        if metric not in control.errors:  # a percentile keeps none, so each boot's is taken to be this one's
            old.sampling = new.sampling / old.boots
        elif metric in control.counts and metric in candidate.counts:
            usual = old.sampling * control.counts[metric] / candidate.counts[metric]
            new.sampling = min(new.sampling, MOST_ITEM_SPREAD**2 * usual)
        noise = self._reference.noise(control, metric, self._gate)
        measured = between(old, new, noise.drift(old), drift_is_known=control.kind != OWN)
        return self._by_metric.setdefault(metric, _Sides(scale, old, new, noise, measured))

    def _measured(self, metric: str) -> Estimate:
        return self._sides(metric).measured

    def _has(self, metric: str) -> bool:
        return metric in self._control.metrics and metric in self._candidate.metrics

    @cached_property
    def _steps(self) -> Estimate | None:
        return self._measured("step_ms") if self._has("step_ms") else None

    @cached_property
    def acceptance(self) -> Estimate | None:
        """The loss in tokens per step, or None where nothing speculates."""
        if self.pairs:
            return drafts.acceptance_of(self.pairs, self._identity)
        speculates = self._control.drafted and self._candidate.drafted
        return self._measured("tokens_per_step") if speculates and self._has("tokens_per_step") else None

    @cached_property
    def _other_drafter(self) -> bool:
        before = self._reference.setup_of(self._control)
        return drafts.is_other_drafter(self._control, before, self._candidate, self._identity)

    @cached_property
    def _which_moved(self) -> str:
        return which_moved(self._steps, self.acceptance)

    def effect(self, metric: str, acceptance: Estimate | None = None) -> Effect:
        """Gives what the change did. `acceptance` may come from more prompts than this test has."""
        measured = self._measured(metric)
        acceptance = acceptance or self.acceptance
        if acceptance is None or self.acceptance is None or self._sides(metric).scale.unit:
            return Effect(measured)
        if metric == "step_ms":
            if self._other_drafter and measured.loss > 0 and acceptance.loss >= 0:
                return Effect(measured.plus(replace(acceptance, loss=0.0)))  # luck may hide what pays for it
            is_trade = self._other_drafter or is_real_gain(self.acceptance)
            return Effect(measured.paid_by(acceptance) if is_trade else measured)
        if metric == "tokens_per_step":
            is_trade = bool(self._steps and is_real_gain(self._steps))
            return Effect(acceptance.paid_by(self._steps) if self._steps and is_trade else acceptance)
        if not drafts.has_new_text(self.pairs):
            return Effect(measured)
        if metric == "acceptance_length":
            # It moves with tokens per step, so it has the same luck.
            luck = self.acceptance.loss - acceptance.loss
            return Effect(measured.plus(replace(acceptance, loss=-luck)))
        part = drafts.text_part(metric, self.pairs, self._control, self._candidate)
        if not part.share:
            return Effect(part.divided_out_of(measured))
        return Effect(part.divided_out_of(measured), acceptance, part.share, self._other_drafter)

    def firm_loss(self, metric: str) -> float:
        """Gives the loss that no luck in the text has a part in."""
        if catalog.about_drafts(metric) and drafts.has_new_text(self.pairs):
            return 0.0
        return self.effect(metric).firm.loss

    def _wider(self, others: drafts.Pairs | None) -> Estimate | None:
        """Gives the acceptance over the whole run, unless this test's prompts clearly fare worse."""
        if others is None and self.acceptance:  # the best that the tests to come could show
            best = self.acceptance.loss - self.acceptance.reach(LUCK_ALPHA)
            return Estimate(best if self._other_drafter else max(0.0, best))
        more = [pair for name, pair in (others or {}).items() if name not in self.pairs]
        if not (others and more and is_luck(list(self.pairs.values()), more)):
            return None
        return drafts.acceptance_of(others | self.pairs, self._identity)

    def _judge_level(self, metric: str, limits: Limits, other_prompts: OtherPrompts) -> Judgement:
        if whole := all_items(metric, self._control):
            sides = self._control, self._candidate
            before, now = (min(1.0, abs(fmean(map(fmean, side.values(metric)))) / whole) for side in sides)
            if all_items(metric, self._candidate):
                chance = chance_of_rates(before, sides[0].counts[metric], now, sides[1].counts[metric])
                return rule.judge_rate(self._measured(metric), chance, before, limits)
        found = rule.judge(self.effect(metric), limits)
        if found.call is not Call.UNCLEAR or not drafts.has_new_text(self.pairs):
            return found
        if (wider := self._wider(other_prompts())) is None:
            return found
        effect = self.effect(metric, wider)
        lost_nothing = wider.loss <= limits.tolerated
        again = rule.judge(Effect(effect.firm) if lost_nothing else effect, limits)
        return replace(again, call=max(Call.SAME, again.call), detectable=found.detectable)

    def _what_decided(
        self, metric: str, limits: Limits, other_prompts: OtherPrompts, call: Call
    ) -> Literal["", "history", "luck"]:
        if call is not Call.WORSE and drafts.has_new_text(self.pairs) and catalog.follows_the_text(metric):
            plain = rule.judge(Effect(self._measured(metric)), limits)
            is_paid = metric == "tokens_per_step" and self._steps and is_real_gain(self._steps)
            if plain.call is Call.WORSE and not is_paid:
                return "luck"
        if not self._sides(metric).noise.learned.runs:
            return ""
        alone = Pairing(
            self._control, self._candidate, self._reference.without_history, self._gate, self._identity
        )
        without = alone._judge_level(metric, limits, other_prompts).call
        return "history" if max(Call.SAME, without) is not max(Call.SAME, call) else ""

    def compare(self, metric: str, other_prompts: OtherPrompts = dict) -> Comparison:
        limits = self._reference.limits(self._control, metric, self._gate)
        sides = self._sides(metric)
        scale, old, new = sides.scale, sides.old, sides.new
        found = self._judge_level(metric, limits, other_prompts)
        decided_by = self._what_decided(metric, limits, other_prompts, found.call)
        shown = self._measured(metric)
        level = scale.value(old.centre)
        if metric == "tokens_per_step" and self.acceptance:
            shown = self.acceptance
            level = scale.value(new.centre - shown.loss)
        elif catalog.follows_the_text(metric) and drafts.has_new_text(self.pairs) and not scale.unit:
            shown = replace(self.effect(metric).net, loss=shown.loss)
        note = self._which_moved if metric in ("decode_tps", *catalog.PARTS) else ""
        may_leap = scale.unit and (self._control.kind == OWN or not level)  # a score, or a value that was 0
        if found.call is Call.BETTER and -self.firm_loss(metric) > IMPLAUSIBLE and not may_leap:
            found = replace(found, call=Call.UNCLEAR)
            note = IMPLAUSIBLE_GAIN
        spread = rule.judge_spread(old, new, sides.noise, limits)
        erratic = spread is not None and spread.call >= found.call
        if erratic:
            note = f"its rounds differ by {new.spread:.0%}, and those of the baseline by {old.spread:.0%}"
        if spread and found.call is not Call.WORSE:
            of_limit = max(spread.of_limit, found.of_limit)
            found = replace(spread, of_limit=of_limit, detectable=found.detectable)
            decided_by = ""
        said = _comparison(level, scale, shown, found, note=note, decided_by=decided_by, erratic=erratic)
        return _as_share_of_baseline(said, scale.unit) if scale.unit and level else said
