"""What a new text does to a speed under speculation, from the tokens per step of each prompt."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import log, sqrt
from statistics import fmean

from ..records import catalog
from ..records.description import LOOKUP_METHODS
from ..records.identity import Identity
from ..stats.estimate import Estimate
from ..stats.noise import Pair, over_prompts
from ..stats.sample import typical
from ..stats.thresholds import MOST_LUCK
from .baseline import Entry

Pairs = dict[str, Pair]  # by prompt
_MADE_OF_STEPS = ("decode_tps", "tpot_ms", "tg_req_tps", "first100_tps")
TAIL_ERROR = 0.25  # of a batch's correction, since steps get quicker as its streams end


def pairs_of(control: Entry, candidate: Entry) -> Pairs:
    """Pairs the prompts of two entries, except where each round samples new answers.

    There luck is part of the spread between rounds, and more rounds lower it.
    """
    old, new = control.drafted, candidate.drafted
    if not ("tokens_per_step" in control.metrics and "tokens_per_step" in candidate.metrics):
        return {}
    if not (old and new):  # a side that does not speculate makes one token in a step, which is no luck
        sign = 1 if old else -1
        return {name: Pair(sign * log(one.tokens_per_step), False) for name, one in (old or new).items()}
    sampling = control.workload.get("cohort") or control.workload.get("sampling", {})
    if sampling.get("temperature") and not any(one.text for one in old.values()):
        return {}
    offset = control.offsets.get("tokens_per_step", 0.0) - candidate.offsets.get("tokens_per_step", 0.0)
    return {
        name: Pair(
            log(old[name].tokens_per_step / one.tokens_per_step) + offset,
            new_text=not one.text or one.text != old[name].text,
        )
        for name, one in new.items()
        if name in old
    }


def has_new_text(pairs: Pairs) -> bool:
    return any(pair.new_text for pair in pairs.values())


def joined(tests: Iterable[Pairs]) -> Pairs:
    """Joins the pairs of several tests. A prompt that several of them send counts once."""
    by_prompt: dict[str, list[Pair]] = {}
    for pairs in tests:
        for name, pair in pairs.items():
            by_prompt.setdefault(name, []).append(pair)
    return {
        name: Pair(fmean(pair.loss for pair in own), any(pair.new_text for pair in own))
        for name, own in by_prompt.items()
    }


def _drafter(identity: Identity) -> Mapping[str, str]:
    return {key: value for key, value in identity.items() if key.startswith("server.spec")}


def is_other_drafter(control: Entry, before: Identity, candidate: Entry, now: Identity) -> bool:
    old, new = ({name for name in side.metrics if "acceptance_at." in name} for side in (control, candidate))
    return old != new or _drafter(before) != _drafter(now)


def acceptance_of(pairs: Pairs, identity: Identity) -> Estimate:
    """Estimates the loss in tokens per step. A lookup's luck has no limit, since a text may repeat itself."""
    estimate = over_prompts(list(pairs.values()))
    settings = _drafter(identity).values()
    if settings and not any(value.startswith(LOOKUP_METHODS) for value in settings):
        return replace(estimate, most_luck=MOST_LUCK)
    return estimate


@dataclass(frozen=True)
class TextPart:
    """What the candidate's own answers did to one metric."""

    loss: float = 0.0
    share: float = 0.0  # of the metric that follows tokens per step
    error: float = 0.0  # the luck that could not be divided out

    def divided_out_of(self, measured: Estimate) -> Estimate:
        return measured.plus(Estimate(-self.loss, sample_error=self.error))


def _value(entry: Entry, metric: str) -> float:
    return fmean(map(typical, entry.metrics[metric]))


def _part(share: float, steps_before: float, steps_now: float) -> TextPart:
    """Gives the part of a time of which `share` went to so many steps."""
    share = min(1.0, max(0.0, share))
    return TextPart(-log(1 - share + share * steps_before / steps_now), share)


def text_part(metric: str, pairs: Pairs, control: Entry, candidate: Entry) -> TextPart:
    """Works out how much of a metric's loss came from the measured tokens per step."""
    if not (catalog.follows_the_text(metric) and has_new_text(pairs)):
        return TextPart()
    # Steps for each token.
    old, new = ([1 / side.drafted[name].tokens_per_step for name in pairs] for side in (control, candidate))
    luck = over_prompts(list(pairs.values())).sample_error
    streams = candidate.workload.get("concurrency")
    measured = candidate.metrics.keys()
    if metric in _MADE_OF_STEPS:
        return _part(1.0, fmean(old), fmean(new))
    if metric in ("e2e_ms", "e2e_tps") and measured >= {"ttft_ms", "e2e_ms"}:
        return _part(1 - _value(candidate, "ttft_ms") / _value(candidate, "e2e_ms"), fmean(old), fmean(new))
    if metric not in catalog.OF_THE_WALL or not streams or not measured >= {"output_tps", "decode_tps"}:
        is_of_few_prompts = "." in metric  # a class or a percentile
        return TextPart(error=luck * sqrt(len(pairs)) if is_of_few_prompts else luck)
    decoding = _value(candidate, "output_tps") / (streams * _value(candidate, "decode_tps"))
    if streams == 1:
        return _part(decoding, fmean(old), fmean(new))
    if (
        len(pairs) <= streams and candidate.kind == "throughput"
    ):  # one batch, which ends with its slowest answer
        part = _part(decoding * max(new) / fmean(new), max(old), max(new))
        return replace(part, error=TAIL_ERROR * abs(part.loss))
    return replace(_part(decoding, fmean(old), fmean(new)), error=luck * sqrt(streams) / 2)
