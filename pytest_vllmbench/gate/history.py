"""The figures of a preset's earlier runs, from which the gate learns a machine's drift."""

from collections.abc import Iterable

from msgspec import Struct

from ..records.catalog import HEADLINE
from ..records.identity import configured
from ..records.raw import digest
from ..records.results import HistoryEntry
from ..stats.thresholds import MOST_HISTORY


class Series(Struct):
    """One metric of one test, over runs of one setup and one workload."""

    key: str
    metric: str
    workload: str | None  # a digest, which the first release did not keep
    values: list[float]


def _is_a_calm_boot(entry: HistoryEntry) -> bool:
    """A run that failed must not teach the gate to pass the next one, and a recording is in the baseline."""
    return entry.is_gate_run and not (entry.verdict.fails or entry.kept or entry.busy_host)


def series_in(entries: Iterable[HistoryEntry], preset: str) -> dict[str, list[Series]]:
    """Gives the series of each machine."""
    calm = [entry for entry in entries if entry.preset == preset and _is_a_calm_boot(entry)]
    by_machine: dict[str, dict[object, Series]] = {}
    for entry in calm[-2 * MOST_HISTORY :]:
        setup = digest([entry.settings, configured(entry.identity)])
        known = by_machine.setdefault(entry.machine, {})
        for key, metrics in entry.metrics.items():
            workload = entry.workloads.get(key)
            for name in (name for name in HEADLINE if metrics.get(name, 0) > 0):
                series = known.setdefault((setup, key, workload, name), Series(key, name, workload, []))
                series.values.append(metrics[name])
    return {machine: list(known.values()) for machine, known in by_machine.items()}
