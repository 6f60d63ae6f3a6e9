"""When requests arrive in an open loop."""

import random
from itertools import accumulate

from ..errors import InputError


def arrival_times(count: int, rate: float, pattern: str, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. Random gaps are rescaled, so that every seed offers the same rate."""
    if pattern not in ("constant", "poisson", "gamma") or rate <= 0:
        raise InputError("an open loop needs a rate above 0, and arrival = constant, poisson or gamma")
    rng, shape = random.Random(seed), burstiness if pattern == "gamma" else 1.0
    gaps = [1.0 if pattern == "constant" else rng.gammavariate(shape, 1.0) for _ in range(count - 1)]
    scale = len(gaps) / rate / (sum(gaps) or 1)
    return [time * scale for time in accumulate(gaps, initial=0.0)]
