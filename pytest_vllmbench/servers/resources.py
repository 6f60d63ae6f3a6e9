"""What a server needs around it: locks, a watchdog, its `before` and `after` commands, and sensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..host import cpu, locks
from ..host.gpu import Sensor
from ..host.sampler import Sampler
from ..presets.schema import Preset
from ..progress import Say
from ..records.results import Machine
from . import hooks
from .kept import make_room
from .watchdog import Watchdog


@dataclass(frozen=True)
class Site:
    """Where a run takes place."""

    root: Path
    say: Say
    machine_label: str | None = None
    controller: int | None = None  # the pid of a local xdist controller
    kept: Path | None = None  # the folder of the servers that `vllmbench up` keeps


class Resources:
    """All that one boot holds. `release` gives it back in reverse order, however far the boot came."""

    def __init__(self, name: str, site: Site, log: Path) -> None:
        self.site, self.log, self._name = site, log, name
        self.cleanup = ExitStack()
        self.devices: list[str] = []  # those that it has locked
        self.launched_at = 0.0  # after any install and `before` command
        self.gpus: list[Sensor] = []
        self.machine: Machine | None = None
        self.sampler: Sampler | None = None
        self.telemetry: dict[str, dict[str, float]] = {}
        self.notes: list[str] = []
        self.errors: list[str] = []

    def say(self, message: str) -> None:
        self.site.say(f"{self._name}: {message}")

    def lock(self, devices: list[str], count: int, preset: Preset) -> list[str]:
        if self.site.kept:
            make_room(self.site.kept, devices, count, preset.timeouts.lock, self.say)
        lease = locks.lease(devices, count, f"preset {self._name}", preset.timeouts.lock, self.say)
        self.cleanup.callback(lease.release)
        self.devices = lease.devices
        return lease.devices

    def guard(self, preset: Preset) -> Watchdog:
        watchdog = Watchdog(self.log, self.site.controller)
        self.cleanup.callback(lambda: self.errors.extend(watchdog.finish(preset.timeouts.stop)))
        return watchdog

    def run_hooks(self, preset: Preset, watchdog: Watchdog) -> None:
        watchdog.order(after=preset.after, folder=str(self.site.root), hook_limit=preset.timeouts.hook)
        for command in preset.before:
            self.say(f"before: {command}")
            hooks.run("before", command, self.site.root, preset.timeouts.hook)

    def start_sensors(self, measure_idle: bool) -> Sampler:
        self.sampler = Sampler([sensor.gpu.id for sensor in self.gpus], measure_idle)
        self.cleanup.callback(self.sampler.close)
        return self.sampler

    @contextmanager
    def sensing(self, phase: str | None = None) -> Iterator[dict[str, float]]:
        """Sensor figures for the block, filled when it ends. There are none for a remote server."""
        if self.sampler is None:
            yield {}
            return
        with self.sampler.window() as figures:
            if phase:
                self.telemetry[phase] = figures
            yield figures

    def busiest_others(self) -> list[str]:
        return cpu.busiest_others(self.sampler.followed if self.sampler else None)

    def release(self) -> None:
        self.sampler = None
        self.cleanup.close()
