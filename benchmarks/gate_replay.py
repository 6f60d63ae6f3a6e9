"""The shipped gate rule on timings from real GPUs.

Each night is compared with the five before it. The published nights have one round each,
their code changed between them, and their engine is mostly not vLLM. No data has step times, so rates are
judged whole. Which boots are comparable is model-labelled.

usage: gate_replay.py TIMINGS.jsonl

Each line has `relation` and `metrics`, which maps TEST/METRIC to the values of each boot's rounds, in order of time.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_vllmbench.gate.baseline import Baseline, Entry
from pytest_vllmbench.gate.comparison import Pairing
from pytest_vllmbench.gate.reference import Reference
from pytest_vllmbench.presets.schema import Gate
from pytest_vllmbench.records.catalog import HEADLINE
from pytest_vllmbench.records.results import FORMAT, Machine
from pytest_vllmbench.records.verdicts import Verdict

BASELINE_BOOTS = 5
Metrics = Mapping[str, Sequence[Sequence[float]]]


def alarms(metrics: Metrics, baseline: Sequence[int], now: int) -> set[str]:
    """Lists the gated metrics in which boot `now` would fail under CI, before any confirming boot."""

    def entry(name: str, chosen: Sequence[int]) -> Entry:
        rounds = [list(metrics[name][boot]) for boot in chosen]
        return Entry("throughput", len(chosen), "", {}, {name.rpartition("/")[2]: rounds})

    entries = {
        name: entry(name, baseline)
        for name, boots in metrics.items()
        if name.rpartition("/")[2] in HEADLINE and all(boots[boot] for boot in (*baseline, now))
    }
    reference = Reference(Baseline(FORMAT, "", Machine(""), False, {}, entries))
    failing = set()
    for name, recorded in entries.items():
        found = Pairing(recorded, entry(name, [now]), reference, Gate()).compare(name.rpartition("/")[2])
        if found.verdict is Verdict.REGRESSION or found.of_limit > 1:
            failing.add(name)
    return failing


def nights(metrics: Metrics) -> list[tuple[set[str], set[str]]]:
    """For each night against the five before it: its alarms, and those that the next night raises too."""
    found = []
    for night in range(BASELINE_BOOTS, min(map(len, metrics.values())) - 1):
        before = range(night - BASELINE_BOOTS, night)
        found.append((first := alarms(metrics, before, night), first & alarms(metrics, before, night + 1)))
    return found


def main(path: str) -> None:
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    sets = {
        kind: [row["metrics"] for row in rows if row["relation"] == kind]
        for kind in ("near-A/A", "change", "nightly")
    }
    pairs = [alarms(metrics, [a], 1 - a) for metrics in sets["near-A/A"] for a in (0, 1)]
    print(
        f"near-equal boots, each way round: {sum(map(bool, pairs))} of {len(pairs)} raise an alarm {[sorted(p) for p in pairs if p]}"
    )
    changes = [alarms(metrics, [0], 1) for metrics in sets["change"]]
    print(f"known changes: {sum(map(bool, changes))} of {len(changes)} raise an alarm")
    runs = [night for metrics in sets["nightly"] for night in nights(metrics)]
    first, again = (sum(bool(run[at]) for run in runs) / len(runs) for at in (0, 1))
    print(
        f"{len(runs)} nights: {first:.0%} raise an alarm, and {again:.0%} one that the next night raises too"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
