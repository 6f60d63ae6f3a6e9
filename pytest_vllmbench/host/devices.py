"""The GPUs of this host, and which of them a run may use."""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import InputError
from .gpu import Gpu, Reading, Sensor
from .nvml import nvml_sensors
from .sysfs import card_sensors, jetson_sensors

VISIBILITY = {
    "nvidia": ("CUDA_VISIBLE_DEVICES",),
    "jetson": ("CUDA_VISIBLE_DEVICES",),
    "amd": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "intel": ("ZE_AFFINITY_MASK",),
}


@dataclass
class Unsensed:
    """A device that a visibility variable names and no driver here reports, such as a MIG slice."""

    gpu: Gpu

    def read(self) -> Reading:
        return Reading()


@dataclass
class _Filled:
    """NVML's values, with the board's own sensors where it has none."""

    gpu: Gpu
    first: Sensor
    second: Sensor

    def read(self) -> Reading:
        known = {name: value for name, value in vars(self.first.read()).items() if value is not None}
        return replace(self.second.read(), **known)


def discover() -> list[Sensor]:
    root = Path(os.environ.get("VLLMBENCH_SYSFS", "/sys"))
    nvidia, jetson = nvml_sensors(), jetson_sensors(root)
    if len(nvidia) == 1 and jetson:
        return [_Filled(nvidia[0].gpu, nvidia[0], jetson[0])]
    return nvidia or jetson or card_sensors(root, f"Linux {platform.release()}")


def visible(sensors: Sequence[Sensor], env: Mapping[str, str]) -> list[Sensor]:
    """The sensors that the visibility variables in `env` allow, in their order."""
    vendors = [sensors[0].gpu.vendor] if sensors else ["nvidia", "amd", "intel"]
    for vendor in vendors:
        names = [name for name in VISIBILITY[vendor] if name in env][:2]
        if not names:
            continue
        chosen = [_named(word, vendor, sensors) for word in _listed(env[names[0]])]
        if names[0] == "ROCR_VISIBLE_DEVICES" and names[1:]:  # HIP counts within what ROCr shows
            positions = _listed(env[names[1]])
            chosen = [sensor for position, sensor in enumerate(chosen) if str(position) in positions]
        return chosen
    return list(sensors)


def _listed(value: str) -> list[str]:
    return [word for word in dict.fromkeys(map(str.strip, value.split(","))) if word not in ("", "-1")]


def _named(word: str, vendor: str, sensors: Sequence[Sensor]) -> Sensor:
    for sensor in sensors:
        if word == sensor.gpu.index or (word.startswith("GPU-") and sensor.gpu.id.startswith(word)):
            return sensor
    if sensors and word.isdigit():
        raise InputError(
            f"{VISIBILITY[vendor][0]}: names GPU {word}, and this host has {len(sensors)}; correct it"
        )
    return Unsensed(Gpu(vendor, word, f"{vendor}-{word}", f"{vendor} GPU"))


def confined_to(gpus: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """`env`, changed so that a process sees just these GPUs."""
    if not gpus:
        return dict(env)
    confined = {name: value for name, value in env.items() if name not in VISIBILITY[gpus[0].vendor]}
    indices = ",".join(gpu.index for gpu in gpus)
    if gpus[0].vendor == "amd":
        return confined | {"HIP_VISIBLE_DEVICES": indices}
    if gpus[0].vendor == "intel":
        return confined | {"ZE_AFFINITY_MASK": indices}
    # NVML counts in PCI order, and CUDA by default does not.
    return confined | {"CUDA_VISIBLE_DEVICES": indices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
