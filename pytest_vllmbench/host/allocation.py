"""Which GPUs a preset gets, and what it needs of them."""

import os
from collections.abc import Mapping, Sequence

import psutil

from ..errors import ServerError
from ..presets.schema import VISIBILITY_NAMES, Preset
from ..progress import Say
from . import devices, readiness
from .gpu import Sensor

DEFAULT_MEMORY_SHARE = 0.9


def candidate_gpus(preset: Preset) -> list[Sensor]:
    """The GPUs that the preset may run on: those that it names, within those that the user allows."""
    if preset.gpus_needed == 0:
        return []
    found = devices.discover()
    allowed = devices.visible(found, os.environ)
    if not VISIBILITY_NAMES & preset.env.keys():
        fitting = [s for s in allowed if (preset.hardware.gpu or "").lower() in s.gpu.name.lower()]
        return fitting or allowed
    named = devices.visible(found, preset.env)
    restricted = VISIBILITY_NAMES & os.environ.keys()
    if restricted and (outside := {s.gpu.index for s in named} - {s.gpu.index for s in allowed}):
        raise ServerError(
            f"env names GPU {min(outside)}, which {min(restricted)} does not allow; change one of them"
        )
    return named


def memory_share(preset: Preset) -> float:
    """The share of a GPU's memory that must be free for vLLM to start."""
    stated = preset.server.get("gpu-memory-utilization")
    if isinstance(stated, (int, float)):
        return float(stated)
    return DEFAULT_MEMORY_SHARE if preset.launch.pass_flags and preset.engine != "llama.cpp" else 0.0


def wait_until_fit(preset: Preset, sensors: Sequence[Sensor], say: Say) -> None:
    hardware = preset.hardware
    for gpu in (sensor.gpu for sensor in sensors):
        if hardware.max_power_w and (gpu.power_limit_w or 0) > hardware.max_power_w:
            raise ServerError(
                f"GPU {gpu.index} may draw {gpu.power_limit_w:g} W, over hardware.max_power_w; lower its limit"
            )
    readiness.wait_for_memory(sensors, memory_share(preset), preset.timeouts.memory, say)
    if hardware.cool_below_c:
        readiness.wait_until_cool(sensors, hardware.cool_below_c, preset.timeouts.cool, say)


def gpus_in_use(running: Preset, pid: int, env: Mapping[str, str]) -> list[Sensor]:
    """The GPUs of a local server that someone else started."""
    found = devices.discover() if running.gpus_needed else []
    family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    using = [sensor for sensor in found if family & (sensor.read().pids or set())]
    return using or devices.visible(found, env)[: running.gpus_needed]
