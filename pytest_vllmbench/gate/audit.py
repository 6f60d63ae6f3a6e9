"""Whether a path of the audit is wrong. docs/audit.md gives the reasons for these limits."""

from collections.abc import Mapping, Sequence
from statistics import median

from ..records.results import PathTry

LIMIT = 0.05
EXACT_FLOOR = 1e-6  # under this the server's sums are as good as exact, and so less is excused
EXACT_LIMIT = 0.01
AGAINST_OTHERS = (0.03, 10)  # the least limit, and how many times the other paths' KL is too much
AGAINST_BASELINE = (0.01, 5)
FLOORS = 4
FLOOR_CAP = 0.06  # a broken server is noisy too
GROSS = 10  # times the limit: that needs no second try to confirm it
SUSPICIOUS, CERTAIN = 2.0, 4.5  # deviations of the sampler
LEAST_ERROR = 1.1  # of the temperature


def limit_of(
    path: str,
    paths: Mapping[str, Sequence[PathTry]],
    recorded: Sequence[float] = (),
    chosen: float | None = None,
) -> float:
    """The KL that this path may have: by the server's floor, by its other paths, and by its own past."""
    if chosen:
        return chosen
    floor = max(found.floor for found in paths[path])
    limits = [EXACT_LIMIT if floor < EXACT_FLOOR else LIMIT]
    others = [tries[0].kl for name, tries in paths.items() if name != path and tries[0].kl is not None]
    if len(others) > 2:
        limits.append(max(AGAINST_OTHERS[0], AGAINST_OTHERS[1] * median(others)))
    if recorded:
        limits.append(max(AGAINST_BASELINE[0], AGAINST_BASELINE[1] * max(recorded)))
    return max(min(limits), FLOORS * min(floor, FLOOR_CAP))


def is_suspect(found: PathTry, limit: float) -> bool:
    """Worth a second try. A token that its own logprobs rule out needs none."""
    return not found.forbidden and ((found.kl or 0) > limit or abs(found.surprise) > SUSPICIOUS)


def fault_of(tries: Sequence[PathTry], limit: float) -> tuple[str, PathTry] | None:
    """What is wrong, and the try that shows it."""
    for found in tries:
        if found.forbidden:
            rule = "outside top-k" if found.temperature else "not the best one"
            return f"{found.forbidden} token(s) were {rule} by the server's own logprobs", found
    last = tries[-1]
    if last.temperature and abs(last.surprise) > CERTAIN:
        asked, seen = last.temperature
        if not 1 / LEAST_ERROR < seen / asked < LEAST_ERROR:
            return (
                f"asked for temperature {asked:g}, it draws as if at {seen:.2g} ({last.surprise:+.1f} deviations)",
                last,
            )
    worst = max(tries, key=lambda found: found.kl or 0)
    if all((found.kl or 0) > limit for found in tries) or (worst.kl or 0) > GROSS * limit:
        return f"its KL from its own prefill is {worst.kl:.2g}, over the limit of {limit:.2g}", worst
    return None


def is_doubtful(tries: Sequence[PathTry], limit: float) -> bool:
    """Clearly wrong once, and right the other time."""
    return any((found.kl or 0) > 2 * limit for found in tries)
