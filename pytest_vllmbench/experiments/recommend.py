"""Ranking the presets that fit this machine by what was recorded for them here."""

import os
from collections.abc import Callable
from statistics import geometric_mean

from ..errors import InputError, VllmbenchError
from ..gate.baseline import find_baseline
from ..host.allocation import likely_machine
from ..presets.schema import Preset
from ..records.catalog import lower_is_better
from ..records.raw import digest
from ..servers.preflight import gpus
from ..stats.sample import typical
from .project import Project

# What a workload tag cares about most. Others rank by one stream's speed.
METRIC_OF = {
    "batch": "output_tps",
    "throughput": "output_tps",
    "rag": "ttft_ms",
    "long-context": "ttft_ms",
    "code": "decode_tps.code",
}


def _recorded(project: Project, preset: Preset, metric: str) -> dict[str, float]:
    """The metric by workload, on real prompts where there are any."""
    machine = likely_machine(preset, os.environ.get("VLLMBENCH_MACHINE"))
    baseline = find_baseline(project.baselines, machine, preset.name)
    entries = {
        key: entry for key, entry in (baseline.entries if baseline else {}).items() if metric in entry.metrics
    }
    real = {key: entry for key, entry in entries.items() if "prompt_tokens" not in entry.workload}
    return {
        digest([key, entry.workload.get("output_tokens")]): geometric_mean(
            max(typical(boot), 1e-9) for boot in entry.metrics[metric]
        )
        for key, entry in (real or entries).items()
    }


def _lowest_first(presets: list[Preset], metric: str) -> bool:
    usual = "lower" if lower_is_better(metric) else "higher"
    said_by = {preset.gate.directions.get(metric, usual): preset.name for preset in presets}
    if len(said_by) > 1:
        raise InputError(
            f"gate.directions: {said_by['lower']} says that lower is better for {metric}, and "
            f"{said_by['higher']} says higher; make them agree, or rank by another --metric"
        )
    return "lower" in said_by


def ranking(
    project: Project, presets: list[Preset], metric: str, number: Callable[[float], str]
) -> list[list[str]]:
    measured: dict[str, dict[str, float]] = {}
    others = []
    for preset in presets:
        try:
            status, seen = ("FAIL", "it runs elsewhere") if preset.launch.url or preset.host else gpus(preset)
        except VllmbenchError as error:
            status, seen = "FAIL", str(error)
        if status == "FAIL":
            others.append(["", preset.name, preset.tier, f"does not fit: {seen}"])
        elif found := _recorded(project, preset, metric):
            measured[preset.name] = found
        else:
            others.append(
                [
                    "",
                    preset.name,
                    preset.tier,
                    f"no {metric} is recorded here: `vllmbench record {preset.name}`",
                ]
            )
    shared = set.intersection(*map(set, measured.values())) if measured else set()
    values = {name: geometric_mean(found[key] for key in shared or found) for name, found in measured.items()}
    tiers, caveat = (
        {preset.name: preset.tier for preset in presets},
        "" if shared else " (on workloads that differ)",
    )
    lowest_first = _lowest_first([preset for preset in presets if preset.name in values], metric)
    ranked = sorted(values, key=values.__getitem__, reverse=not lowest_first)
    rows = [
        [str(place), name, tiers[name], number(values[name]) + caveat] for place, name in enumerate(ranked, 1)
    ]
    return [["", "preset", "tier", metric], *rows, *others]
