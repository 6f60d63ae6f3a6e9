"""Who uses the host's cores: the server and its client, or others."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

LOOK = 0.3  # seconds
LEAST_CORES, MOST_NAMED = 0.1, 3


def _seconds(process: psutil.Process) -> float:
    """With those of its children that have ended."""
    with suppress(psutil.Error):
        return float(sum(process.cpu_times()[:4]))
    return 0.0


@dataclass(frozen=True)
class CpuTime:
    """Seconds so far, on the cores that we may use."""

    idle: float
    others: float

    @classmethod
    def now(cls, ours: Iterable[psutil.Process]) -> "CpuTime":
        every = psutil.cpu_times(percpu=True)
        cores = [every[core] for core in os.sched_getaffinity(0) if core < len(every)] or every
        busy = sum(core.user + core.nice + core.system + core.steal for core in cores)
        return cls(sum(core.idle + core.iowait for core in cores), busy - sum(map(_seconds, ours)))

    def cores_since(self, before: "CpuTime", seconds: float) -> dict[str, float]:
        return {
            "idle_cores": (self.idle - before.idle) / seconds,
            "others_cores": max(0.0, self.others - before.others) / seconds,
        }


def busiest_others(server: int | None) -> list[str]:
    """By name and pid alone, since a command line may hold a secret."""
    ours = {os.getpid()}
    for pid in filter(None, [server, os.getpid()]):
        with suppress(psutil.Error):
            ours |= {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    before = {process: _seconds(process) for process in psutil.process_iter() if process.pid not in ours}
    time.sleep(LOOK)
    cores = {process: (_seconds(process) - seconds) / LOOK for process, seconds in before.items()}
    named = []
    for process in sorted(cores, key=cores.__getitem__, reverse=True)[:MOST_NAMED]:
        with suppress(psutil.Error):
            if cores[process] >= LEAST_CORES:
                named.append(f"{process.name()} (pid {process.pid})")
    return named
