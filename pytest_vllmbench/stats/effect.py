"""What a change did to one metric, with the machine's part and the text's part set apart."""

from dataclasses import dataclass
from functools import cached_property
from math import expm1

from .estimate import Estimate
from .thresholds import INTERVAL_TAIL, SHOWN_ALPHA

SMALLEST_SHOWN = 0.005
NOTICEABLE = 0.02


@dataclass(frozen=True)
class Effect:
    """The gate and the experiments all judge one of these."""

    machine: Estimate  # with what a new text did divided out
    acceptance: Estimate | None = None  # None where no new text has a part in the metric
    share: float = 1.0  # of the metric that follows acceptance
    other_drafter: bool = False

    @cached_property
    def net(self) -> Estimate:
        """The whole loss, with the luck of the text in its error."""
        return self.machine.plus(self.acceptance, self.share) if self.acceptance else self.machine

    @property
    def is_trade(self) -> bool:
        """Whether more tokens in each step may be what pays for a slower machine."""
        return bool(self.acceptance and (self.other_drafter or is_real_gain(self.acceptance)))

    @cached_property
    def suspects(self) -> list[Estimate]:
        """The estimates in which a clear loss is a regression. A lucky text excuses no slower machine."""
        return [self.net] if self.is_trade or not self.acceptance else [self.machine, self.net]

    @property
    def firm(self) -> Estimate:
        """The loss without what may be mere luck."""
        if (
            self.acceptance
            and not self.is_trade
            and self.acceptance.loss <= self.acceptance.reach(SHOWN_ALPHA)
        ):
            return self.machine
        return self.net


def is_real_gain(estimate: Estimate) -> bool:
    return -estimate.loss > estimate.reach(SHOWN_ALPHA)


def _in_words(estimate: Estimate, tail: float, moved: str, doubt: str) -> str:
    if abs(estimate.loss) > max(SMALLEST_SHOWN, estimate.reach(tail)):
        return moved
    return f"{moved} (within the {doubt})" if abs(estimate.loss) > NOTICEABLE else "unchanged"


def which_moved(steps: Estimate | None, acceptance: Estimate | None) -> str:
    """Says which part of decode speed moved, as in "steps 4% faster, acceptance unchanged"."""
    parts = []
    if steps:
        moved = f"{abs(expm1(steps.loss)):.1%} {'slower' if steps.loss > 0 else 'faster'}"
        parts.append(f"steps {_in_words(steps, INTERVAL_TAIL, moved, 'noise')}")
    if acceptance:
        moved = f"{'down' if acceptance.loss > 0 else 'up'} {abs(expm1(-acceptance.loss)):.1%}"
        parts.append(f"acceptance {_in_words(acceptance, SHOWN_ALPHA, moved, 'luck of the text')}")
    return ", ".join(parts)
