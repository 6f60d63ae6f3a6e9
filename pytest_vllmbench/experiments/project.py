"""Where a user's presets, baselines and results are, and one preset with changes."""

from dataclasses import dataclass
from pathlib import Path

from ..presets.library import Library
from ..presets.schema import Preset
from ..records.store import Store


@dataclass(frozen=True)
class Project:
    """A repository that uses this plugin."""

    root: Path
    library: Library
    baselines: Path
    store: Store


@dataclass(frozen=True)
class Arm:
    """One side of an experiment: a preset, and the settings that override it."""

    name: str
    overrides: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.name, *self.overrides])

    def plus(self, *overrides: str) -> "Arm":
        return Arm(self.name, (*self.overrides, *overrides))

    def preset(self, project: Project) -> Preset:
        return project.library.load(self.name, self.overrides)
