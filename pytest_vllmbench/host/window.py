"""From a series of samples to the figures of one phase.

Some drivers do not say how busy each process is. There the load of the whole GPU is read just after the
test, so a neighbour that was busy only during the test is missed. Inside a container NVML's pids are the
host's, so only a process that was on the GPU before the boot can be told from the server.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .cpu import CpuTime
from .gpu import Reading


@dataclass(frozen=True)
class Sample:
    """The cards and the host at one moment."""

    time: float
    gpus: Sequence[Reading]
    ram_mib: float | None = None
    rss_mib: float | None = None
    oom_kills: int | None = None
    neighbours: dict[str, float | None] = field(
        default_factory=dict
    )  # each with its share of a GPU, if known
    cpu: CpuTime | None = None


def _total(values: Iterable[float | None]) -> float | None:
    """A sum over GPUs is absent if any of them is."""
    listed = list(values)
    return sum(v for v in listed if v is not None) if listed and None not in listed else None


def _joules(before: Reading, after: Reading, seconds: float) -> float | None:
    if before.energy_j is not None and after.energy_j is not None and after.energy_j >= before.energy_j:
        return after.energy_j - before.energy_j
    if before.power_w is not None and after.power_w is not None:
        return (before.power_w + after.power_w) / 2 * seconds
    return None  # no sensor, or a counter that wrapped or was reset


_SUMS = ("power_w", "peak_power_w", "vram_peak_mib")
_WORST = {"temperature_c": max, "throttled_share": max, "power_capped_share": max, "clock_mhz": min}


def over_nodes(head: dict[str, float], others: Sequence[dict[str, float]]) -> dict[str, float]:
    """Joins the figures of a server's nodes. A sum is absent if any node lacks its part."""
    nodes = [head, *others]
    figures = {name: value for name, value in head.items() if name not in (*_SUMS, "energy_j")}
    for name in _SUMS:
        if (total := _total(node.get(name) for node in nodes)) is not None:
            figures[name] = total
    if "power_w" in figures:  # the others' windows are longer by the time that ssh takes
        figures["energy_j"] = figures["power_w"] * head["duration_s"]
    for name, worst in _WORST.items():
        if values := [node[name] for node in nodes if name in node]:
            figures[name] = worst(values)
    return figures


class Window:
    """Turns the samples of one phase into figures."""

    def __init__(self, first: Sample, idle_memory_mib: float | None = None) -> None:
        self._first = self._last = first
        self._idle = idle_memory_mib
        self._energy = self._metered = 0.0
        self._peaks: dict[str, float] = {}
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._samples = 0
        self._neighbours: dict[str, float | None] = {}
        self._note(first, None)

    def add(self, sample: Sample) -> None:
        seconds = sample.time - self._last.time
        energy = _total(_joules(a, b, seconds) for a, b in zip(self._last.gpus, sample.gpus, strict=True))
        if energy is not None:
            self._energy += energy
            self._metered += seconds
        # A counter moves in steps, so only a long enough interval gives a power.
        self._note(sample, energy / seconds if energy is not None and seconds > 0.2 else None)
        self._last = sample

    def _note(self, sample: Sample, derived_power: float | None) -> None:
        gpus = sample.gpus
        self._samples += 1
        for name, share in sample.neighbours.items():
            self._neighbours[name] = None if share is None else share + (self._neighbours.get(name) or 0.0)
        memory, power = _total(gpu.memory_mib for gpu in gpus), _total(gpu.power_w for gpu in gpus)
        peaks = [
            ("peak_power_w", derived_power if power is None else power),
            ("vram_peak_mib", None if memory is None or self._idle is None else memory - self._idle),
            ("ram_peak_mib", sample.ram_mib),
            ("rss_peak_mib", sample.rss_mib),
            *(("temperature_c", gpu.temperature_c) for gpu in gpus),
        ]
        for name, value in peaks:
            if value is not None:
                self._peaks[name] = max(value, self._peaks.get(name, value))
        for gpu in gpus:
            means = {
                "clock_mhz": gpu.clock_mhz,
                "power_capped_share": gpu.power_capped,
                "throttled_share": gpu.throttled,
            }
            for name, value in means.items():
                if value is not None:
                    self._sums[name] += value
                    self._counts[name] += 1

    def neighbours(self) -> dict[str, float | None]:
        """Others on the GPUs, each with its mean share of the busiest one."""
        return {name: total and total / self._samples for name, total in self._neighbours.items()}

    def figures(self) -> dict[str, float]:
        seconds = self._last.time - self._first.time
        figures = {"duration_s": seconds, **self._peaks}
        figures |= {name: total / self._counts[name] for name, total in self._sums.items()}
        if self._energy > 0 and self._metered > seconds / 2:
            power = self._energy / self._metered  # also stands in for an interval lost to a wrap
            figures |= {"power_w": power, "energy_j": power * seconds}
        if self._first.oom_kills is not None and self._last.oom_kills is not None:
            figures["oom_kills"] = self._last.oom_kills - self._first.oom_kills
        if self._first.cpu and self._last.cpu and seconds > 0:
            figures |= self._last.cpu.cores_since(self._first.cpu, seconds)
        return figures
