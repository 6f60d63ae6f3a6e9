"""Whether a GPU is fit for a boot."""

import time
from collections.abc import Callable, Sequence

import psutil

from ..errors import ServerError
from ..files import MIB
from ..progress import Heartbeat, Say
from . import processes
from .gpu import Gpu, Sensor

LOAD_TRAILS, IDLE_LOAD = 2.0, 0.05
LARGEST_RESERVE_MIB = 1000  # for a driver that does not tell its own part of the memory


def wait(obstacle: Callable[[], str], limit: float, setting: str, say: Say) -> None:
    heartbeat = Heartbeat(say)
    if first := obstacle():
        say(f"waiting: {first}")
    while found := obstacle():
        if heartbeat.elapsed > limit:
            raise ServerError(f"after {limit:g} s ({setting}), {found}")
        heartbeat.beat(obstacle)
        time.sleep(min(0.5, limit))


def size_mib(gpu: Gpu) -> float | None:
    return psutil.virtual_memory().total / MIB if gpu.unified else gpu.memory_mib


def free_mib(sensor: Sensor) -> float | None:
    """On unified memory the host's page cache counts as free, as it does for vLLM."""
    if sensor.gpu.unified:
        return psutil.virtual_memory().available / MIB
    total, used = sensor.gpu.memory_mib, sensor.read().memory_mib
    return total - used if total and used is not None else None


def occupants(sensor: Sensor) -> str:
    return ", ".join(processes.names(sensor.read().pids or ()))


def short_of_memory(sensor: Sensor, share: float) -> str:
    """NVML counts the driver's own memory as used, while vLLM takes its share of a total that leaves it out."""
    gpu, free = sensor.gpu, free_mib(sensor)
    if free is None:
        return ""
    reserve = 0 if gpu.unified else gpu.reserved_mib or LARGEST_RESERVE_MIB
    if free >= (needed := share * ((size_mib(gpu) or 0) - reserve)):
        return ""
    holders = (
        f"it is held by {found}" if (found := occupants(sensor)) else "its holder cannot be seen from here"
    )
    return (
        f"GPU {gpu.index} has {free:.0f} MiB free, and the server needs {needed:.0f}; {holders}. "
        f"Free it, or set server.gpu-memory-utilization under {share:g}"
    )


def too_warm(sensors: Sequence[Sensor], below: float) -> str:
    temperatures = [t for sensor in sensors if (t := sensor.read().temperature_c) is not None]
    if not temperatures:
        raise ServerError("hardware.cool_below_c is set, and no GPU here reports a temperature; remove it")
    return f"a GPU is at {max(temperatures):.0f} C, not below {below:g}" if max(temperatures) >= below else ""


def idle_load(sensors: Sequence[Sensor]) -> float | None:
    """How busy the GPUs are now that our server rests. The driver's figure trails by up to a second."""
    deadline, least = time.monotonic() + LOAD_TRAILS, 1.0
    while loads := [busy for sensor in sensors if (busy := sensor.read().busy) is not None]:
        least = min(least, max(loads))
        if least <= IDLE_LOAD or time.monotonic() > deadline:
            return least
        time.sleep(0.1)
    return None
