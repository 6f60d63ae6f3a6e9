"""What a GPU is and what it reads, whoever made it. None always means "not reported"."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Gpu:
    """The facts of one card that do not change during a run."""

    vendor: str  # nvidia, amd, intel or jetson
    index: str  # as the vendor's visibility variable counts
    id: str  # unique on the host
    name: str
    memory_mib: float | None = None
    power_limit_w: float | None = None
    driver: str | None = None
    interconnect: str | None = None
    reserved_mib: float | None = None  # the driver's own part of the memory
    unified: bool = False  # its memory is the host's
    power_mode: str | None = None
    former_name: str | None = None  # what release 0.1.0 called it, if that differs

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclass(frozen=True)
class Reading:
    """What one card's sensors say now. A sensor that is missing is None."""

    energy_j: float | None = None  # a counter with an arbitrary start
    power_w: float | None = None
    memory_mib: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    power_capped: bool | None = None
    throttled: bool | None = None
    pids: frozenset[int] | None = None
    busy: float | None = None  # the share of the last moment in which any kernel ran
    activity: dict[int, float] | None = None  # the same for each process that ran one


class Sensor(Protocol):
    """One card, and a way to read it."""

    gpu: Gpu

    def read(self) -> Reading: ...
