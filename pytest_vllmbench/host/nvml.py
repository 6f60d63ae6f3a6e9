"""NVIDIA GPUs, through NVML. On unified memory many calls are unsupported, and give None."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from ..files import MIB
from .gpu import Gpu, Reading, Sensor

_POWER_CAP = 0x4
_HEAT_OR_BRAKE = 0x8 | 0x20 | 0x40 | 0x80  # hardware slowdown, both thermal kinds, power brake
_RECENT = 1.0  # seconds; the driver samples each process about so often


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
        detailed = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        name = _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
        self.gpu = Gpu(
            vendor="nvidia",
            index=str(index),
            id=_ask(pynvml.nvmlDeviceGetUUID, handle) or f"nvidia-{index}",
            name=name,
            memory_mib=_scaled(memory and memory.total, MIB),
            power_limit_w=_scaled(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle), 1000),
            driver=f"{driver} (CUDA {cuda // 1000}.{cuda % 1000 // 10})" if cuda else driver,
            interconnect="NVLink" if _ask(pynvml.nvmlDeviceGetNvLinkState, handle, 0) else bus,
            reserved_mib=_scaled(detailed and detailed.reserved, MIB),
            unified=memory is None and ("GB10" in name or "Thor" in name),
        )

    def _activity(self) -> dict[int, float] | None:
        since = int((time.time() - _RECENT) * 1e6)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, since)
        except pynvml.NVMLError as error:
            return {} if error.value in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND) else None
        ordered = sorted(samples, key=lambda sample: sample.timeStamp)
        return {sample.pid: sample.smUtil / 100 for sample in ordered if sample.pid and sample.smUtil}

    def read(self) -> Reading:
        handle = self._handle
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:  # the call's name in drivers before 535
            reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return Reading(
            energy_j=_scaled(_ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle), 1000),
            power_w=_scaled(_ask(pynvml.nvmlDeviceGetPowerUsage, handle), 1000),
            memory_mib=_scaled(memory and memory.used, MIB),
            temperature_c=_ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            power_capped=None if reasons is None else bool(reasons & _POWER_CAP),
            throttled=None if reasons is None else bool(reasons & _HEAT_OR_BRAKE),
            pids=None if processes is None else frozenset(process.pid for process in processes),
            busy=_scaled(rates and rates.gpu, 100),
            activity=self._activity(),
        )


def driver_mismatch() -> bool:
    """After an upgrade, the library is newer than the driver that is still loaded."""
    return _init_error() == int(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


def driver_not_loaded() -> bool:
    return _init_error() == int(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def _init_error() -> int | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return int(error.value)
    return None


def nvml_sensors() -> list[Sensor]:
    _ask(pynvml.nvmlInit)
    indices = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
    handles = {index: _ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices}
    return [NvmlSensor(index, handle) for index, handle in handles.items() if handle is not None]
