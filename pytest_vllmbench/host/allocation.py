"""Which GPUs a preset gets. Preflight and the run both ask this.

Unless the preset states the memory that it needs, only the largest cards count, so that a small card never
stands in for a large one that is busy. An integrated GPU is used only where there is no other. On unified
memory, the host's available memory counts.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..errors import ServerError
from ..presets.schema import Preset
from ..records.results import Machine
from . import devices, nvml, readiness, visibility
from .gpu import Sensor
from .machine import local_machine

DEFAULT_MEMORY_SHARE = 0.92
NOMINAL = 0.9  # cards report a little under the size that they are sold as


def cards_for(preset: Preset) -> list[Sensor]:
    """Finds this host's cards of the maker that the preset or the user's variables name."""
    access = preset.launch.gpu_access
    maker = visibility.maker_named(preset.env, os.environ) if access == "auto" else access
    return devices.discover(maker)


def _allowed(preset: Preset, found: Sequence[Sensor]) -> list[Sensor]:
    """Those that the preset names, within those that the user allows."""
    outer = visibility.inherited(os.environ, len(found))
    allowed = visibility.visible(found, outer)
    if not visibility.restrictions(preset.env):
        return allowed
    order = {name: value for name, value in outer.items() if name == "CUDA_DEVICE_ORDER"}
    named = visibility.visible(found, order | preset.env)
    limits = visibility.restrictions(outer)
    if limits and (outside := {s.gpu.index for s in named} - {s.gpu.index for s in allowed}):
        raise ServerError(
            f"env names GPU {min(outside)}, which {min(limits)} does not allow; change one of them"
        )
    return named


def _size(sensor: Sensor) -> float:
    return readiness.size_mib(sensor.gpu) or float("inf")


def _fitting(preset: Preset, allowed: Sequence[Sensor], count: int, pinned: bool) -> list[Sensor]:
    hardware = preset.hardware
    if len(allowed) < count:
        raise ServerError(
            f"it needs {count} GPUs, and {len(allowed)} can be used here; lower its parallelism, or set hardware.gpus"
        )
    fitting = [
        sensor
        for sensor in allowed
        if isinstance(sensor, visibility.Unsensed)
        or (
            (hardware.gpu or "").lower() in f"{sensor.gpu.name} {sensor.gpu.former_name or ''}".lower()
            and _size(sensor) >= NOMINAL * 1024 * (hardware.memory_gb or 0)
        )
    ]
    if len(fitting) < count:
        size = f" of {hardware.memory_gb:g} GB" if hardware.memory_gb else ""
        raise ServerError(
            f"it needs {count} x {hardware.gpu or 'GPU'}{size}, and here are {', '.join(map(described, allowed))}; "
            "change hardware.gpu or hardware.memory_gb"
        )
    if pinned or hardware.memory_gb:
        return fitting
    # Nothing says how small a card will do, so a small one never stands in for a large one that is busy.
    least = sorted(map(_size, fitting))[-count]
    return [sensor for sensor in fitting if _size(sensor) >= NOMINAL * least]


def described(sensor: Sensor) -> str:
    size = readiness.size_mib(sensor.gpu)
    return f"{sensor.gpu.name}{f' with {size / 1024:.0f} GB' if size else ''}"


def memory_share(preset: Preset) -> float:
    """The share of a GPU's memory that must be free for vLLM to start."""
    stated = preset.server.get("gpu-memory-utilization")
    if isinstance(stated, (int, float)):
        return float(stated)
    return DEFAULT_MEMORY_SHARE if preset.launch.pass_flags and preset.engine != "llama.cpp" else 0.0


@dataclass(frozen=True)
class Choice:
    """The GPUs that would do for a preset, as they are now. It has no candidates if it runs without a GPU."""

    preset: Preset
    candidates: list[Sensor]
    used: int  # how many its server sees
    named: int  # and how many make its machine
    pinned: bool = False

    @classmethod
    def of(cls, preset: Preset, machine_gpus: int | None = None) -> "Choice":
        """The machine is that of `machine_gpus`, so that a test's own parallelism stays in its preset's baseline."""
        if preset.gpus_needed == 0:
            return cls(preset, [], 0, 0)
        found = cards_for(preset)
        if not found and nvml.driver_mismatch():
            raise ServerError(
                'NVML says "Driver/library version mismatch": NVIDIA\'s driver was upgraded, '
                "and the old one is still loaded; reboot this host"
            )
        if not (allowed := _allowed(preset, found)):
            return cls(preset, [], 0, 0)
        pinned = bool(visibility.restrictions(preset.env))
        needed = preset.gpus_needed
        if preset.uses_ray and preset.hardware.gpus is None:  # it finds the rest on other nodes
            needed = min(needed, len(allowed))
        used = max(len(allowed), needed) if pinned else needed
        named = used if pinned or machine_gpus is None else machine_gpus
        return cls(preset, _fitting(preset, allowed, max(used, named), pinned), used, named, pinned)

    @property
    def count(self) -> int:
        return max(self.used, self.named)

    @property
    def ids(self) -> list[str]:
        return [sensor.gpu.id for sensor in self.candidates]

    def shortage(self, sensor: Sensor) -> str:
        return readiness.short_of_memory(sensor, memory_share(self.preset))

    def over_power(self, sensor: Sensor) -> str:
        gpu, most = sensor.gpu, self.preset.hardware.max_power_w
        if most and (gpu.power_limit_w or 0) > most:
            return f"GPU {gpu.index} may draw {gpu.power_limit_w:g} W, over hardware.max_power_w; lower its limit"
        return ""

    def best(self, among: Collection[str] | None = None) -> list[Sensor]:
        """Of those that are fit to boot on, the largest, always of one model; then those that others leave alone."""

        def rank(sensor: Sensor) -> tuple[object, ...]:
            size, free = readiness.size_mib(sensor.gpu) or 0, readiness.free_mib(sensor) or 0
            unfit = bool(self.shortage(sensor) or self.over_power(sensor))
            return unfit, -round(size / 1024), sensor.gpu.name, bool(sensor.read().pids), -round(free / 1024)

        own = [sensor for sensor in self.candidates if among is None or sensor.gpu.id in among]
        chosen = [sensor.gpu.id for sensor in (own if self.pinned else sorted(own, key=rank))[: self.count]]
        return [sensor for sensor in own if sensor.gpu.id in chosen]

    def first_shortage(self, among: Collection[str] | None = None) -> str:
        return next(filter(None, map(self.shortage, self.best(among)[: self.used])), "")

    def machine(self, chosen: Sequence[Sensor], label: str | None) -> Machine:
        return local_machine([sensor.gpu for sensor in chosen[: self.named]], label)


def likely_machine(preset: Preset, label: str | None) -> Machine:
    """That of a boot, as far as it can be told beforehand. Who is on which GPU does not count."""
    choice = Choice.of(preset)
    return choice.machine(
        sorted(choice.candidates, key=lambda s: (-round(min(_size(s), 2**30) / 1024), s.gpu.name)), label
    )
