"""Where a user's presets, baselines and results are, and one preset with changes."""

from dataclasses import dataclass
from pathlib import Path

from ..gate.baseline import find_baseline
from ..gate.history import series_in
from ..gate.reference import Reference
from ..presets.library import Library
from ..presets.schema import Preset
from ..progress import Say
from ..records.results import Machine
from ..records.store import Store
from ..servers.finding import other_hosts
from ..servers.resources import Site


@dataclass(frozen=True)
class Project:
    """A repository that uses this plugin."""

    root: Path
    library: Library
    baselines: Path
    store: Store

    def site(self, say: Say) -> Site:
        return Site(self.root, say, hosts=other_hosts(self.library.hosts()))

    def reference(self, preset: str, machine: Machine) -> Reference | None:
        """The preset's baseline as the gate sees it, with the drift that the history shows."""
        baseline = find_baseline(self.baselines, machine, preset)
        history = series_in(self.store.recent_history(), preset).get(machine.name, [])
        return Reference(baseline, machine, history) if baseline else None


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
