"""Every chance and margin that a verdict rests on, with its reason. benchmarks/gate_sim.py tests them."""

from dataclasses import dataclass
from math import log

# Chances of a false alarm.
GATE_ALPHA = 0.002  # for one run of the gate; its gated metrics share it
ITEM_ALPHA = 0.01  # for a score over items, since a small set could never reach the chance above
AB_ALPHA = 0.005  # for each side of an experiment, at each look
LUCK_ALPHA = 0.0002  # that one test's prompts are taken for worse than the run's others
SHOWN_ALPHA = 0.01  # a move in acceptance that is less likely than this is taken for real
SUSPECT_ALPHA = 0.05  # enough to ask for more evidence, and never to decide
INTERVAL_TAIL = 0.025  # on each side of the intervals that we show

# The gate.
RULED_OUT = log(1.10 / 1.03)  # a pass rules out a loss this far past the tolerance: 10% by default
RULED_OUT_OF_FIRST_TOKEN = log(1.20 / 1.03)  # real GPUs vary more in it
STATED_DRIFTS = 2  # a stated drift widens that, or ordinary boots of such a machine would fail
PASSING_ERRORS = 2  # a loss past the tolerance can pass only if it is within so many errors of none
IMPLAUSIBLE = log(2)  # a server that is twice as fast has often skipped some of the work
FAR_SPREAD = 2.5  # times the baseline's spread between rounds, which a few rounds overstate
LEAST_ERRATIC_ROUNDS = 4  # fewer cannot show a spread once the worst is left out
OUTVOTING_ROUNDS = 12  # if one round in four were slow, 96% of such series would show a second one
FEWEST_RIGHT = 5  # items of a large set; luck could take away all of fewer

# Noise.
DRIFT_PER_SPREAD = 0.4  # a jittery machine is taken to drift more
FIRST_TOKEN_DRIFT = 3  # times that of a rate, as on real GPUs
ACCEPTANCE_DRIFT = 0.2  # likewise
PRIOR_BOOTS = 3  # what the assumed drift weighs against the drift seen
LEAST_HISTORY, MOST_HISTORY = 5, 20  # gaps between runs; older ones say little about the machine today
LEARNED_DRIFTS = 4.5  # a regression takes about so many, so a history cannot hide what a pass must rule out
ONE_PROMPT = 0.15  # the luck to expect of a new answer, which counts as one more prompt
MOST_LUCK = log(1.8)  # no published answer was so much harder to draft than another
MOST_ITEM_SPREAD = 3  # times the baseline's, or one wild item would widen the bar that it should trip

# Experiments.
MARGIN = 0.02  # the least gain that is worth a change
LIKELY_GAIN = 0.03  # the sequential bound is tightest for gains of this size
LOOKS = 3  # a lucky sample gets a new chance at each, so it has only a share of the alpha
BAD_BOOT = 5  # known deviations slower than the others of its arm
ODD_BOOT = log(1.35)  # a bad boot can be so much slower, so such a loss must show on a second one
PLAIN_LOSS = 2  # times a large loss; two boots of A say too little of one test's drift to show less
USUAL_BOOT = 3  # deviations within which a boot is like those of its baseline


@dataclass(frozen=True)
class Limits:
    """What one metric may lose, in costs."""

    tolerated: float  # this never fails
    ruled_out: float  # only evidence clears a measured loss past this
    alpha: float = GATE_ALPHA
    sample_alpha: float = GATE_ALPHA

    @classmethod
    def of(
        cls, tolerance: float, drift: float, *, first_token: bool, gated: int = 1, of_items: bool = False
    ) -> "Limits":
        """Works them out from what the user states, for one of so many `gated` metrics."""
        tolerated = log(1 + tolerance)
        beyond = max(RULED_OUT_OF_FIRST_TOKEN if first_token else RULED_OUT, STATED_DRIFTS * drift)
        alpha = GATE_ALPHA / max(1, gated)
        return cls(tolerated, tolerated + beyond, alpha, ITEM_ALPHA if of_items else alpha)
