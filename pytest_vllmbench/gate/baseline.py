"""The baseline file: baselines/MACHINE/PRESET.json."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..files import read_text
from ..records.results import Identity, Machine, Output, ScoredText
from ..records.store import STORED_LIMIT, decode, preset_folder

ENOUGH_BOOTS = 5
_Some = Meta(min_length=1)


class Entry(Struct, omit_defaults=True):
    kind: str
    boots: int
    stack: str
    workload: dict[str, Any]
    metrics: dict[str, Annotated[list[Annotated[list[float], _Some]], _Some]] = {}  # rounds, by boot
    cells: dict[str, str] = {}
    outputs: dict[str, Output] = {}
    scored: list[ScoredText] = []


class Baseline(Struct):
    format: int
    preset: str
    machine: Machine
    provisional: bool
    stacks: dict[str, Identity]  # several after a -k update on a changed setup
    entries: dict[str, Entry]

    @property
    def boots(self) -> int:
        return min((entry.boots for entry in self.entries.values()), default=0)


def baseline_path(folder: Path, machine: str, preset: str) -> Path:
    return folder / machine / f"{preset_folder(preset)}.json"


def read_baseline(path: Path) -> Baseline | None:
    return decode(read_text(path, STORED_LIMIT), Baseline, str(path)) if path.exists() else None


def read_baselines(folder: Path, preset: str) -> dict[str, Baseline]:
    """A preset's baselines by machine."""
    machines = sorted(path.name for path in folder.glob("*") if path.is_dir())
    found = {machine: read_baseline(baseline_path(folder, machine, preset)) for machine in machines}
    return {machine: baseline for machine, baseline in found.items() if baseline}
