"""The GPUs of this host."""

import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .gpu import Gpu, Reading, Sensor
from .nvml import nvml_sensors
from .sysfs import card_sensors, is_tegra, jetson_sensors, power_mode


@dataclass
class _Board:
    """A Jetson, whose own sensors fill in what NVML lacks."""

    gpu: Gpu
    sources: list[Sensor]

    def read(self) -> Reading:
        readings = (vars(source.read()) for source in reversed(self.sources))
        return Reading(**{name: v for reading in readings for name, v in reading.items() if v is not None})


def _sysfs() -> Path:
    return Path(os.environ.get("VLLMBENCH_SYSFS", "/sys"))


def on_tegra() -> bool:
    return is_tegra(_sysfs())


def discover(maker: str | None = None) -> list[Sensor]:
    """Finds the GPUs of one maker: of this one if it has any here, and else of the first that has."""
    root, kernel = _sysfs(), f"Linux {platform.release()}"
    if maker in ("amd", "intel") and (cards := card_sensors(root, kernel, maker)):
        return cards
    nvidia, rail = nvml_sensors(), jetson_sensors(root)
    sources = [*nvidia, *rail]
    if sources and len(nvidia) <= 1 and (rail or is_tegra(root)):
        gpu = sources[0].gpu
        facts = replace(gpu, vendor="jetson", unified=gpu.memory_mib is None, power_mode=power_mode(root))
        return [_Board(facts, sources)]
    return nvidia or card_sensors(root, kernel)


def with_ids(gpu_ids: Sequence[str], look: Callable[[str], list[Sensor]] = discover) -> list[Sensor]:
    """Finds cards again. The id of an AMD or Intel card starts with its maker."""
    found = look(gpu_ids[0].partition("-")[0]) if gpu_ids else []
    return [sensor for sensor in found if sensor.gpu.id in gpu_ids]
