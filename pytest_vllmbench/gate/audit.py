"""Whether a path of the audit is wrong. docs/audit.md gives the reasons for these limits."""

from collections.abc import Mapping, Sequence
from statistics import median

from ..presets.schema import Preset
from ..records.results import PathTry, Price

CACHE_FLAG = "server.kv-cache-dtype"
LIMIT = 0.05
EXACT_LIMIT = 0.01  # in float32
HEALTHY_GAP = 0.025  # the most that a healthy server is known to show on every path at once
TIMES_THE_OTHERS = 10
LEAST_AGAINST_OTHERS = 0.03
LEAST_AGAINST_OTHERS_IN_A_BATCH = 0.015  # its mean is over far more tokens
TIMES_THE_BASELINE = 5
LEAST_AGAINST_BASELINE = 0.01
FLOORS = 4
FLOOR_CAP = 0.06  # a broken server is noisy too
TIMES_THE_CACHE_GAP = 3  # decoding reads more of a lossy cache than our test of that cache does
GROSS = 10  # times the limit: that needs no second try to confirm it
LEAST_TOKENS = 10
SUSPICIOUS = 2.0  # deviations of the sampler
CERTAIN = 4.5
LEAST_ERROR = 1.1  # of the temperature
Paths = Mapping[str, Sequence[PathTry]]


def usual_gap(paths: Paths) -> float:
    """Gives the median KL of the paths, which a fault on a few of them does not move."""
    return median([tries[0].kl for tries in paths.values() if tries[0].kl is not None] or [0.0])


def most_cache_gap(preset: Preset) -> float:
    return preset.gate.max_kl or LIMIT


def noise_of(tries: Sequence[PathTry]) -> float:
    return min(max(found.floor for found in tries), FLOOR_CAP)


def gap_by_design(found: PathTry, paths: Paths, preset: Preset) -> float:
    """Gives the KL that a lossy cache explains, as far as the preset accepts it. Such a gap is on every path."""
    if not found.lossy_cache:
        return 0.0
    usual = usual_gap(paths)
    if found.cache_gap is None:  # then only a price that the user has named can excuse it
        return min(usual, preset.gate.max_kl or 0.0)
    explained = usual if usual <= TIMES_THE_CACHE_GAP * found.cache_gap else found.cache_gap
    return min(explained, most_cache_gap(preset))


def _limit_of_any_server(found: PathTry, paths: Paths) -> float:
    if found.float32:
        return EXACT_LIMIT
    usual = usual_gap(paths)
    healthy = LIMIT if found.lossy_cache and found.cache_gap is None else HEALTHY_GAP
    if len(paths) > 2 and usual <= healthy:
        return max(LIMIT, FLOORS * usual)
    return LIMIT


def limit_of(
    path: str, paths: Paths, preset: Preset, recorded: Sequence[float] = (), recorded_cache: str = ""
) -> float:
    """Gives the KL that a path may have: by the server's floor, by its other paths, and by its own past."""
    if preset.quality.audit.max_kl:
        return preset.quality.audit.max_kl
    first = paths[path][0]
    limits = [_limit_of_any_server(first, paths)]
    others = {name: tries for name, tries in paths.items() if name != path and tries[0].kl is not None}
    if len(others) > 2:
        least = LEAST_AGAINST_OTHERS_IN_A_BATCH if path == "batch" else LEAST_AGAINST_OTHERS
        limits.append(max(least, TIMES_THE_OTHERS * usual_gap(others)))
    if recorded:
        limits.append(max(LEAST_AGAINST_BASELINE, TIMES_THE_BASELINE * max(recorded)))
    gap = gap_by_design(first, paths, preset)
    if recorded and recorded_cache == first.lossy_cache:  # then its gap is known, and may not grow
        gap = min(gap, max(recorded))
    return max(min(limits), FLOORS * max(noise_of(paths[path]), gap))


def cache_price(paths: Paths) -> Price | None:
    """Prices the gap between decode and prefill, as far as a lossy cache makes it by design."""
    firsts = [tries[0] for tries in paths.values() if not tries[0].temperature and tries[0].kl is not None]
    if not (firsts and firsts[0].lossy_cache):
        return None
    kl, gap = median(found.kl or 0.0 for found in firsts), firsts[0].cache_gap
    if gap is not None:  # one or two paths are too rough a measure to count for more than our own test
        kl = min(kl, gap * (TIMES_THE_CACHE_GAP if len(firsts) > 2 else 1))
    tail, agreement = median(found.tail for found in firsts), median(found.agreement for found in firsts)
    return Price(f"decoding from a KV cache in {firsts[0].lossy_cache}", kl, tail, agreement, 0.0)


def _row_excess(found: PathTry, limit: float) -> float:
    """Gives the worst row's KL, in multiples of what one row may have."""
    if found.worst_row is None:
        return 0.0
    least = EXACT_LIMIT if found.float32 else LIMIT
    return found.worst_row.kl / max(limit, least, FLOORS * found.worst_row.others)


def _excess(found: PathTry, limit: float) -> float:
    return max((found.kl or 0) / limit, _row_excess(found, limit))


def is_too_thin(tries: Sequence[PathTry], limit: float) -> bool:
    """Whether too few tokens were rated to call a path right, or anything but grossly wrong."""
    is_gross = any(found.forbidden or _excess(found, limit) > GROSS for found in tries)
    return max(found.tokens for found in tries) < LEAST_TOKENS and not is_gross


def is_suspect(found: PathTry, limit: float) -> bool:
    """Whether it is worth a second try. A token that its own logprobs rule out needs none."""
    return not found.forbidden and (_excess(found, limit) > 1 or abs(found.surprise) > SUSPICIOUS)


def excess_in_words(found: PathTry, limit: float) -> str:
    row = found.worst_row
    if row and (found.kl or 0) <= limit:
        return (
            f"decode and prefill disagree in row {row.number} (KL {row.kl:.2g}; other rows {row.others:.2g})"
        )
    return f"decode and prefill disagree on the same text (KL {found.kl:.2g}; limit {limit:.2g})"


def fault_of(tries: Sequence[PathTry], limit: float) -> tuple[str, PathTry] | None:
    """Says what is wrong, with the try that shows it."""
    for found in tries:
        if found.forbidden:
            rule = (
                "outside the server's own top-k" if found.temperature else "not the server's own top choice"
            )
            return f"{found.forbidden} token(s) were {rule}", found
    last = tries[-1]
    if last.temperature and abs(last.surprise) > CERTAIN:
        asked, seen = last.temperature
        if not 1 / LEAST_ERROR < seen / asked < LEAST_ERROR:
            return (
                f"asked for temperature {asked:g}, it draws as if at {seen:.2g} ({last.surprise:+.1f} deviations)",
                last,
            )
    worst = max(tries, key=lambda found: _excess(found, limit))
    if all(_excess(found, limit) > 1 for found in tries) or _excess(worst, limit) > GROSS:
        return excess_in_words(worst, limit), worst
    return None


def doubtful_try(tries: Sequence[PathTry], limit: float) -> PathTry | None:
    """Finds a try that is clearly wrong, on a path that was right the other time."""
    return next((found for found in tries if _excess(found, limit) > 2), None)
