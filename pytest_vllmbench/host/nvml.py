"""NVIDIA GPUs, through NVML. On unified memory many calls are unsupported, and give None."""

from collections.abc import Callable
from typing import Any

import pynvml

from ..files import MIB
from .gpu import Gpu, Reading, Sensor

_POWER_CAP = 0x4
_HEAT_OR_BRAKE = 0x8 | 0x20 | 0x40 | 0x80  # hardware slowdown, both thermal kinds, power brake


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _scaled(value: float | None, divisor: float) -> float | None:
    return None if value is None else value / divisor


class NvmlSensor:
    """An NVIDIA card, read through NVML."""

    def __init__(self, index: int, handle: object) -> None:
        self._handle = handle
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
        driver = _ask(pynvml.nvmlSystemGetDriverVersion)
        width = _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
        generation = _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
        bus = f"PCIe {generation} x{width}" if width and generation else None
        self.gpu = Gpu(
            vendor="nvidia",
            index=str(index),
            id=_ask(pynvml.nvmlDeviceGetUUID, handle) or f"nvidia-{index}",
            name=_ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            memory_mib=_scaled(memory and memory.total, MIB),
            power_limit_w=_scaled(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle), 1000),
            driver=f"{driver} (CUDA {cuda // 1000}.{cuda % 1000 // 10})" if cuda else driver,
            interconnect="NVLink" if _ask(pynvml.nvmlDeviceGetNvLinkState, handle, 0) else bus,
        )

    def read(self) -> Reading:
        handle = self._handle
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:  # the call's name in drivers before 535
            reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return Reading(
            energy_j=_scaled(_ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle), 1000),
            power_w=_scaled(_ask(pynvml.nvmlDeviceGetPowerUsage, handle), 1000),
            memory_mib=_scaled(memory and memory.used, MIB),
            temperature_c=_ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            power_capped=None if reasons is None else bool(reasons & _POWER_CAP),
            throttled=None if reasons is None else bool(reasons & _HEAT_OR_BRAKE),
            pids=None if processes is None else frozenset(process.pid for process in processes),
        )


def nvml_sensors() -> list[Sensor]:
    _ask(pynvml.nvmlInit)
    indices = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
    handles = {index: _ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices}
    return [NvmlSensor(index, handle) for index, handle in handles.items() if handle is not None]
