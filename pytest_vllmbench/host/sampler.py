"""Reads the sensors in a process of its own, so that the timed loop never waits for it."""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ..files import MIB
from .cpu import CpuTime
from .devices import discover
from .gpu import Sensor
from .window import Sample, Window

INTERVAL = 0.5
TREE_INTERVAL = 5.0  # finding the server's children walks all of /proc


class Sampler:
    """If the sampling process dies, its figures are absent."""

    def __init__(self, gpu_ids: Sequence[str], measure_idle: bool) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(int(measure_idle)), *gpu_ids],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            text=True,
        )
        self._windows = 0
        self.followed: int | None = None

    @property
    def pid(self) -> int:
        return self._process.pid

    def _ask(self, command: str, value: int) -> dict[str, float]:
        commands, answers = self._process.stdin, self._process.stdout
        assert commands and answers
        with suppress(OSError, ValueError):
            print(command, value, file=commands, flush=True)
            if select.select([answers], [], [], 10)[0]:  # NVML blocks on a hung driver
                return dict(json.loads(answers.readline()))
        self._process.kill()
        return {}

    def follow(self, pid: int) -> None:
        self.followed = pid
        self._ask("follow", pid)

    @contextmanager
    def window(self) -> Iterator[dict[str, float]]:
        """The dict is filled when the block ends."""
        figures: dict[str, float] = {}
        number = self._windows = self._windows + 1
        self._ask("open", number)
        try:
            yield figures
        finally:
            figures |= self._ask("close", number)

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)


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
    """Takes samples of the cards, the host and the server's processes."""

    def __init__(self, sensors: Sequence[Sensor]) -> None:
        self.sensors = sensors
        self.pid: int | None = None
        self._tree: list[psutil.Process] = []
        self._tree_time = float("-inf")

    def _server(self, fresh: bool) -> list[psutil.Process]:
        if self.pid and (fresh or time.monotonic() - self._tree_time > TREE_INTERVAL):
            self._tree, self._tree_time = [], time.monotonic()
            with suppress(psutil.Error):
                leader = psutil.Process(self.pid)
                self._tree = [leader, *leader.children(recursive=True)]
        return self._tree

    def sample(self, fresh: bool = False) -> Sample:
        readings = [sensor.read() for sensor in self.sensors]
        server, resident = self._server(fresh), []
        for process in server:
            with suppress(psutil.Error):
                resident.append(process.memory_info().rss)
        on_gpus: set[int] = {pid for reading in readings for pid in reading.pids or ()}
        ours = on_gpus & {process.pid for process in server}
        memory = psutil.virtual_memory()
        return Sample(
            time.monotonic(),
            readings,
            ram_mib=(memory.total - memory.available) / MIB,
            rss_mib=sum(resident) / MIB if resident else None,
            oom_kills=_oom_kills(self.pid) if server and self.pid else None,
            # Inside a container NVML gives the host's pids, so none is ours and we cannot tell.
            other_processes=len(on_gpus - ours) if ours else None,
            cpu=CpuTime.now([*server, psutil.Process(os.getppid())]) if server else None,
        )


def _serve(measure_idle: bool, gpu_ids: list[str]) -> None:
    probe = Probe([sensor for sensor in discover() if sensor.gpu.id in gpu_ids] if gpu_ids else [])
    idle = sum(reading.memory_mib or 0 for reading in probe.sample().gpus) if measure_idle else None
    windows: dict[str, Window] = {}
    while True:
        asked = select.select([sys.stdin], [], [], INTERVAL if windows else None)[0]
        command, _, value = sys.stdin.readline().strip().partition(" ") if asked else ("sample", "", "")
        if not command:
            return
        if command == "follow":
            probe.pid = int(value)
        sample = probe.sample(fresh=command in ("follow", "open"))
        for window in windows.values():
            window.add(sample)
        answer: dict[str, Any] = windows.pop(value).figures() if command == "close" else {}
        if command == "open":
            windows[value] = Window(sample, idle)
        if asked:
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1] == "1", sys.argv[2:])
