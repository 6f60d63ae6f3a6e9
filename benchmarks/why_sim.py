"""The search of `vllmbench why` on simulated faults that come and go.

usage: why_sim.py [RUNS]
"""

import random
import sys
from collections import Counter

from pytest_vllmbench.experiments.search import Keys, NotFound, Search

KEYS = [f"setting {number}" for number in range(10)]


def simulate(runs: int, share: float, culprits: int) -> tuple[Counter[str], float]:
    """Gives how the searches ended, and their mean boots. The fault needs all its culprits, of which it may have none."""
    rng = random.Random(f"{share} {culprits}")
    endings = Counter[str]()
    boots = 0
    for _ in range(runs):
        needed = set(rng.sample(KEYS, culprits))

        def boot(keys: Keys, needed: set[str] = needed) -> bool:
            nonlocal boots
            boots += 1
            return needed <= keys and rng.random() < share

        try:
            named = {key for cause in Search(KEYS, boot).causes() for key in cause}
            endings["innocent" if named - needed else "right" if named == needed else "in part"] += 1
        except NotFound:
            endings["not found"] += 1
    return endings, boots / runs


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    for size, chance in [(1, 1.0), (1, 0.8), (1, 0.5), (2, 1.0), (2, 0.8), (0, 0.8)]:
        ended, mean = simulate(count, chance, size)
        shares = ", ".join(
            f"{name} {ended[name] / count:.1%}" for name in ("right", "innocent", "not found", "in part")
        )
        print(f"{size} culprit(s), in {chance:.0%} of boots: {shares}; {mean:.1f} boots")
