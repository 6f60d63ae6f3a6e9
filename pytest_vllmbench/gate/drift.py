"""What a preset's earlier runs say about the drift of a machine."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from math import log
from statistics import median

from ..records.catalog import HEADLINE, Kind, kind_of
from ..records.raw import digest
from ..records.results import HistoryEntry, configured
from .rule import GAP_TO_SD, Seen

LEAST_RUNS, MOST_RUNS = 5, 20
History = Mapping[Kind, Seen]


def _is_a_calm_boot(entry: HistoryEntry) -> bool:
    """A run that failed must not teach the gate to pass the next one, and a recording is in the baseline."""
    return entry.is_gate_run and not (entry.verdict.fails or entry.kept or entry.busy_host)


def _seen(series: list[list[float]]) -> Seen:
    """From the gaps between neighbours, which one step in the level hardly moves."""
    gaps = [abs(log(b / a)) for values in series for a, b in pairwise(values[-MOST_RUNS - 1 :])]
    return Seen((GAP_TO_SD * median(gaps)) ** 2, min(MOST_RUNS, max(map(len, series)) - 1))


def drift_in(entries: Iterable[HistoryEntry], preset: str) -> dict[str, dict[Kind, Seen]]:
    """By machine. Only runs of one setup and one workload are held against each other."""
    values: dict[tuple[str, Kind], dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for entry in [entry for entry in entries if entry.preset == preset and _is_a_calm_boot(entry)][
        -2 * MOST_RUNS :
    ]:
        setup = digest([entry.settings, configured(entry.identity)])
        for key, metrics in entry.metrics.items():
            for name in (name for name in HEADLINE if metrics.get(name, 0) > 0):
                values[entry.machine, kind_of(name)][setup, key, entry.workloads.get(key), name].append(
                    metrics[name]
                )
    found: dict[str, dict[Kind, Seen]] = {}
    for (machine, kind), series in values.items():
        if long := [own for own in series.values() if len(own) > LEAST_RUNS]:
            found.setdefault(machine, {})[kind] = _seen(long)
    return found
