"""What moves a number while nothing changed: drift between boots, and luck in the text.

Drift is measured in three ways, and the largest counts: in this metric of the baseline, as the median of
similar metrics there, and in similar metrics of the history. A larger assumed drift is averaged in.

A greedy text has the same luck on every boot, so only more prompts can average it out. Sampled answers are
new in every round, so more rounds can.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from statistics import fmean, median

from ..records.catalog import Kind
from .estimate import Estimate
from .sample import Sample, deviation_of, variance
from .student import quantile
from .thresholds import (
    ACCEPTANCE_DRIFT,
    DRIFT_PER_SPREAD,
    FIRST_TOKEN_DRIFT,
    LEARNED_DRIFTS,
    LEAST_HISTORY,
    LUCK_ALPHA,
    MOST_HISTORY,
    ONE_PROMPT,
    PRIOR_BOOTS,
    Limits,
)


def assumed_drift(kind: Kind, drift: float, jitter: float = 0.0) -> float:
    """Gives the deviation between boots to expect of a kind of metric. `drift` is that of a rate."""
    if kind == "first token":
        drift = min(FIRST_TOKEN_DRIFT * drift, max(drift, FIRST_TOKEN_DRIFT / 100))
    elif kind == "acceptance":
        drift *= ACCEPTANCE_DRIFT
    return max(drift, DRIFT_PER_SPREAD * jitter)


@dataclass(frozen=True)
class Learned:
    """The drift of one kind of metric from run to run, as a history shows it."""

    variance: float = 0.0
    runs: int = 0

    @classmethod
    def of(cls, series: Sequence[Sequence[float]], limits: Limits) -> "Learned":
        """Learns from each series of losses against the baseline, in the order of their runs.

        A clear gain is a change that was never accepted, and so is no drift.
        It goes by the gaps between neighbours, which one step in the level hardly moves.
        """
        usual = ([loss for loss in losses if loss > -limits.tolerated] for losses in series)
        recent = [losses[-MOST_HISTORY - 1 :] for losses in usual if len(losses) > LEAST_HISTORY]
        if not recent:
            return cls()
        deviation = deviation_of([abs(b - a) for losses in recent for a, b in pairwise(losses)])
        return cls(min(deviation, limits.ruled_out / LEARNED_DRIFTS) ** 2, max(map(len, recent)) - 1)


@dataclass(frozen=True)
class Noise:
    """What the metrics of one kind say together about a machine. The drifts are variances."""

    assumed: float
    common: float = 0.0
    learned: Learned = Learned()
    spread: float = 0.0  # the usual deviation between rounds, stalls included

    @classmethod
    def of(cls, kind: Kind, alike: Sequence[Sample], drift: float, learned: Learned) -> "Noise":
        jitter = median([sample.jitter for sample in alike] or [0.0])
        common = median([sample.seen_drift for sample in alike] or [0.0])
        spread = median([sample.spread for sample in alike if sample.rounds > sample.boots] or [0.0])
        return cls(assumed_drift(kind, drift, jitter) ** 2, common, learned, spread)

    def drift(self, sample: Sample) -> float:
        """Gives the variance between boots. The assumption can raise what was seen, and never lowers it."""
        seen = max(sample.seen_drift, self.common, self.learned.variance)
        evidence = sample.boots - 1 + self.learned.runs
        return max(seen, (PRIOR_BOOTS * self.assumed + evidence * seen) / (PRIOR_BOOTS + evidence))


@dataclass(frozen=True)
class Pair:
    """One prompt on two setups."""

    loss: float  # in log tokens per step
    new_text: bool


def over_prompts(pairs: Sequence[Pair]) -> Estimate:
    """Estimates the loss in tokens per step. A new text has the same luck on every boot."""
    losses = [pair.loss for pair in pairs]
    count = len(pairs)
    new_texts = sum(pair.new_text for pair in pairs)
    squares = (count - 1) * variance(losses) + ONE_PROMPT**2 * new_texts / count
    freedom = count + 2 if new_texts else None
    return Estimate(fmean(losses), sample_error=sqrt(squares) / count, sample_freedom=freedom)


def is_luck(own: Sequence[Pair], others: Sequence[Pair]) -> bool:
    """Tells whether some prompts fare no worse than others, within the luck that those others show."""
    lucks = [pair.loss for pair in others if pair.new_text] or [0.0]
    one_prompt = ((len(lucks) - 1) * variance(lucks) + ONE_PROMPT**2) / len(lucks)
    new_texts = sum(pair.new_text for pair in own)
    theirs = over_prompts(others)
    error = sqrt(one_prompt * new_texts / len(own) ** 2 + theirs.sample_error**2)
    return over_prompts(own).loss - theirs.loss <= quantile(LUCK_ALPHA) * error
