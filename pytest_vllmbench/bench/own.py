"""Numbers that a test brings itself, such as the score of another tool's evaluation."""

import re
from collections.abc import Iterable, Mapping
from math import isfinite, sqrt
from statistics import fmean, stdev
from typing import Any, Literal

from msgspec.structs import replace

from ..errors import InputError
from ..records import catalog
from ..records.results import OWN, Summary
from ..records.verdicts import Grade
from ..redact import without_home
from ..workloads.formulas import summarise
from .call import Call
from .run import Run

# Words that may mean "less is better". With one of them, nothing is assumed.
_MAY_BE_A_COST = re.compile(
    r"(?i)(?<![a-z])([mnuµ]?s|(milli|micro)?sec(ond)?s?|min(ute)?s?|time|latency|duration|delay|wait|ttft|tpot|itl|"
    r"err(or)?s?|fail\w*|miss\w*|loss|ppl|perplexity|nll|kl|[wc]er|r?mse|mae|cost|[kmg]i?b|bytes|memory|joules?)(?![a-z])"
)


def _number(value: Any, where: str) -> float:
    if isinstance(value, (str, bytes)) or not hasattr(value, "__float__") or not isfinite(value):
        raise InputError(f"{where}: {value!r} is not a finite number; record only what was measured")
    return float(value)


def rate_of(value: float, count: int, whole: float = 1.0) -> Summary:
    """Gives a rate over so many cases, with its error."""
    share = (value / whole * count + 1) / (count + 2)  # or a rate of 0 or 1 would claim to have no error
    return Summary(value, [value], error=whole * sqrt(share * (1 - share) / count), count=count)


def _of_samples(samples: list[float], where: str) -> Summary:
    if not samples:
        raise InputError(f"{where}: there are no samples")
    mean = fmean(samples)
    if set(samples) <= {0.0, 1.0}:
        return rate_of(mean, len(samples))
    error = stdev(samples) / sqrt(len(samples)) if len(samples) > 1 else 0.0
    return replace(summarise(mean, [mean], samples), error=error, count=len(samples))


def _summary(value: Any, unit: str, n: int | None, where: str) -> Summary:
    if (
        isinstance(value, Iterable)
        and not isinstance(value, (str, bytes))
        and getattr(value, "shape", None) != ()
    ):
        samples = [_number(sample, where) for sample in value]
        if n not in (None, len(samples)):
            raise InputError(f"{where}: n is {n}, and there are {len(samples)} samples; leave n out")
        return _of_samples(samples, where)
    number, whole = _number(value, where), 100.0 if unit == "%" else 1.0
    if n is None:
        return Summary.of(number)
    if _number(n, f"{where}: n") < 1 or n != int(n):
        raise InputError(f"{where}: n: {n!r} must be a whole number of items, at least 1")
    if not 0 <= number <= whole:
        raise InputError(
            f"{where}: with n, the value is a rate from 0 to 1, or to 100 with unit='%'; "
            "for a mean, pass its samples as a list"
        )
    return rate_of(number, int(n), whole)


def record(
    call: Call,
    name: str,
    value: float | Iterable[float] | Mapping[Any, float],
    better: Literal["higher", "lower"] | None = None,
    unit: str = "",
    n: int | None = None,
) -> Run:
    """Gates a number, a list of samples, or a map from each item's name to whether it was right.

    `n` is the count of items behind a rate. With no `better`, higher is taken to be, and each run warns of that.
    """
    where = f"record({name!r})"
    _check_name(call, name, where)
    if better not in (None, "higher", "lower"):
        raise InputError(f"{where}: better: {better!r} must be 'higher' or 'lower'")
    if better is None and _MAY_BE_A_COST.search(re.sub(r"(/|per[ _])s(ec(ond)?)?\b", "", f"{name} {unit}")):
        raise InputError(f"{where}: say which way is better, with better='higher' or better='lower'")
    params = {} if better or isinstance(value, Mapping) else {"better": "assumed"}
    better = better or "higher"
    grades = {}
    if isinstance(value, Mapping):
        scores = {
            without_home(str(item)): _number(right, f"{where}: {item}") for item, right in value.items()
        }
        if not set(scores.values()) <= {0.0, 1.0} or better == "lower":
            raise InputError(
                f"{where}: each item must be right or wrong, 1 or 0; pass other scores as a list"
            )
        grades = {item: Grade.OK if right else Grade.MISSED for item, right in scores.items()}
        value = list(scores.values())
    summary = _summary(value, unit, n, where)
    workload = {"kind": OWN, "better": better, "unit": unit}
    fields = {"params": params, "workload": workload, "metrics": {name: summary}, "grades": grades}
    return Run(call.notebook.open(OWN, name, quality=call.notebook.quality, **fields))


def _check_name(call: Call, name: str, where: str) -> None:
    if not isinstance(name, str):
        raise InputError(f"{where}: the first argument is the number's name, as text")
    if catalog.definition(name) or name.rpartition(".")[2] in catalog.STATISTICS:
        raise InputError(f"{where}: that is the name of one of our metrics or percentiles; choose another")
    try:
        catalog.check_metric(name)
    except ValueError as error:
        raise InputError(f"{where}: choose another name, since a preset would refuse it: {error}") from None
    if any(name in measurement.metrics for measurement in call.notebook.measurements):
        raise InputError(f"{where}: this test has recorded it already; pass the values as one list")
