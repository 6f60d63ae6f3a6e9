"""When an A/B has seen enough of a loss in one of its tests."""

import pytest
from builders import rounds, run, timed

from pytest_vllmbench import Preset
from pytest_vllmbench.experiments.ab import Duel, Goal
from pytest_vllmbench.experiments.stored import Stored
from pytest_vllmbench.gate.baseline import Baseline
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.stats.estimate import is_b


def boot(seed, share=1.0):
    """Twenty tests, of which the first has that share of its speed."""
    levels = [100 * share, *[100] * 19]
    return run(
        *(timed(f"t::{at}", decode_tps=rounds(level, 0.002, 3, seed)) for at, level in enumerate(levels))
    )


@pytest.mark.parametrize(("share", "boots"), [(0.92, 8), (0.75, 4)])
def test_a_small_loss_in_one_test_takes_more_boots_and_still_counts(share, boots):
    stored = Stored(Reference(Baseline.of([boot(seed) for seed in range(5)])), Preset())
    duel = Duel(Goal(metric="decode_tps", margin=0.01), Preset(), Preset(), stored)
    so_far = [boot(9), boot(10, share)]
    while not (outcome := duel.outcome_so_far(so_far)):
        so_far.append(boot(9 + len(so_far), share if is_b(len(so_far)) else 1.0))
    assert (outcome.verdict, "a guard got worse in t::0" in outcome.reason) == ("regression", True)
    assert len(so_far) == boots
