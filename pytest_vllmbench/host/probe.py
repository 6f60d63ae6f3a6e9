"""Taking one sample of the cards, the host and the server's processes."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..files import MIB
from . import processes
from .cpu import CpuTime
from .devices import discover, with_ids
from .gpu import Reading
from .remote import Remote
from .window import Sample

TREE_INTERVAL = 5.0  # finding the server's children walks all of /proc


def _oom_kills(pid: int) -> int | None:
    """From the server's cgroup; else for the whole host."""
    sources = [Path("/proc/vmstat")]
    with suppress(OSError, IndexError):
        group = Path(f"/proc/{pid}/cgroup").read_text().split("0::")[1].split()[0]
        sources.insert(0, Path(f"/sys/fs/cgroup{group}/memory.events"))
    for source in sources:
        with suppress(OSError, IndexError):
            return int(source.read_text().split("oom_kill ")[1].split()[0])
    return None


class Probe:
    """Of this host, or of the GPUs alone of a `remote` one."""

    def __init__(self, gpu_ids: Sequence[str], remote: Remote | None) -> None:
        self._remote, self._processes = remote, remote or processes
        self._sensors = with_ids(gpu_ids, remote.discover if remote else discover)
        self.pid: int | None = None
        self._family: set[int] = set()
        self._family_time = float("-inf")
        self._earlier: set[int] = set()  # on the GPUs before our server was

    def note_idle(self) -> float:
        """Before a boot. Gives the memory that is in use already."""
        readings = [sensor.read() for sensor in self._sensors]
        self._earlier = {pid for reading in readings for pid in reading.pids or ()}
        return sum(reading.memory_mib or 0 for reading in readings)

    def _neighbours(self, readings: Sequence[Reading]) -> dict[str, float | None]:
        shares: dict[int, float | None] = {}
        for reading in readings:
            # A busy GPU on which nobody is active has a driver that does not tell.
            activity = None if reading.busy and not reading.activity else reading.activity
            for pid in {*(reading.pids or ()), *(activity or ())}:
                own = None if activity is None else activity.get(pid, 0.0)
                shares[pid] = None if own is None else max(own, shares.get(pid) or 0.0)
        # Inside a container NVML gives the host's pids, so none is ours and only the earlier ones are surely not.
        others = (
            shares.keys() - self._family if shares.keys() & self._family else shares.keys() & self._earlier
        )
        named = self._processes.names(others) if others else []
        return dict(zip(named, (shares[pid] for pid in sorted(others)), strict=True))

    def sample(self, fresh: bool = False) -> Sample:
        readings = [sensor.read() for sensor in self._sensors]
        if self.pid and (fresh or time.monotonic() - self._family_time > TREE_INTERVAL):
            self._family, self._family_time = set(self._processes.family(self.pid)), time.monotonic()
        neighbours = self._neighbours(readings)
        if self._remote:
            return Sample(time.monotonic(), readings, neighbours=neighbours)
        server, resident = [], []
        for pid in self._family:
            with suppress(psutil.Error):
                resident.append((process := psutil.Process(pid)).memory_info().rss)
                server.append(process)
        memory = psutil.virtual_memory()
        return Sample(
            time.monotonic(),
            readings,
            ram_mib=(memory.total - memory.available) / MIB,
            rss_mib=sum(resident) / MIB if resident else None,
            oom_kills=_oom_kills(self.pid) if server and self.pid else None,
            neighbours=neighbours,
            cpu=CpuTime.now([*server, psutil.Process(os.getppid())]) if server else None,
        )
