"""Waiting, within limits, for GPUs to be fit for a boot."""

import time
from collections.abc import Callable, Sequence

from ..errors import ServerError
from ..progress import Heartbeat, Say
from .gpu import Sensor

# NVML counts the driver's own memory as used, while vLLM takes its share of a total that leaves it out.
DRIVER_RESERVE_MIB = 1000


def _wait(obstacle: Callable[[], str], limit: float, setting: str, say: Say) -> None:
    heartbeat = Heartbeat(say)
    if first := obstacle():
        say(f"waiting: {first}")
    while found := obstacle():
        if heartbeat.elapsed > limit:
            raise ServerError(f"after {limit:g} s ({setting}), {found}")
        heartbeat.beat(obstacle)
        time.sleep(min(0.5, limit))


def short_of_memory(sensors: Sequence[Sensor], share: float) -> str:
    for sensor in sensors:
        reading, total = sensor.read(), sensor.gpu.memory_mib
        if not total or reading.memory_mib is None:
            continue
        free, needed = total - reading.memory_mib, share * (total - DRIVER_RESERVE_MIB)
        if free < needed:
            holders = (
                f"; it is held by pid {', '.join(map(str, sorted(reading.pids)))}" if reading.pids else ""
            )
            return (
                f"GPU {sensor.gpu.index} has {free:.0f} MiB free, and the server needs {needed:.0f}{holders}"
            )
    return ""


def wait_for_memory(sensors: Sequence[Sensor], share: float, limit: float, say: Say) -> None:
    _wait(lambda: short_of_memory(sensors, share), limit, "timeouts.memory", say)


def wait_until_cool(sensors: Sequence[Sensor], below: float, limit: float, say: Say) -> None:
    def too_warm() -> str:
        temperatures = [t for sensor in sensors if (t := sensor.read().temperature_c) is not None]
        if not temperatures:
            raise ServerError(
                "hardware.cool_below_c is set, and no GPU here reports a temperature; remove it"
            )
        return (
            f"a GPU is at {max(temperatures):.0f} C, not below {below:g}"
            if max(temperatures) >= below
            else ""
        )

    _wait(too_warm, limit, "timeouts.cool", say)
