"""The GPUs of this host."""

import os
import platform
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


def discover() -> list[Sensor]:
    root = _sysfs()
    nvidia, rail = nvml_sensors(), jetson_sensors(root)
    sources = [*nvidia, *rail]
    if sources and len(nvidia) <= 1 and (rail or is_tegra(root)):
        gpu = sources[0].gpu
        facts = replace(gpu, vendor="jetson", unified=gpu.memory_mib is None, power_mode=power_mode(root))
        return [_Board(facts, sources)]
    return nvidia or card_sensors(root, f"Linux {platform.release()}")
