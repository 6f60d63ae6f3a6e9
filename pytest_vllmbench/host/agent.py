"""Runs on another host, and answers questions about it: a line of JSON in, a line out.

It and the modules that it imports are sent there, so they use only the standard library and pynvml.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from . import processes
from .devices import discover
from .gpu import Sensor
from .locks import Lease


class Agent:
    """Each method is a question. Its locks last until its input ends."""

    def __init__(self) -> None:
        self._sensors: dict[str, Sensor] = {}
        self._locked: list[str] = []

    def gpus(self, maker: str | None) -> Any:
        self._sensors = {sensor.gpu.id: sensor for sensor in discover(maker)}
        return [asdict(sensor.gpu) for sensor in self._sensors.values()]

    def read(self, gpu_id: str) -> Any:
        return asdict(self._sensors[gpu_id].read())

    def possible_servers(self, port: int) -> Any:
        return [asdict(process) for process in processes.possible_servers(port)]

    def family(self, pid: int) -> Any:
        return processes.family(pid)

    def names(self, pids: list[int]) -> Any:
        return processes.names(pids)

    def containers(self) -> Any:
        engine = shutil.which("docker") or shutil.which("podman")

        def ask(*words: str) -> str:
            return subprocess.run(
                [str(engine), *words], stdin=subprocess.DEVNULL, capture_output=True, text=True
            ).stdout

        running = ask("ps", "--quiet").split() if engine else []
        return json.loads(ask("container", "inspect", *running) or "[]") if running else []

    def lock(self, devices: list[str], holder: str) -> Any:
        """Takes all or none, and gives what stood in the way."""
        lease = Lease([device for device in devices if device not in self._locked])
        if lease.obstacle:
            lease.release()
        lease.sign(holder)
        self._locked += lease.devices
        return lease.obstacle


def serve() -> None:
    agent = Agent()
    for line in sys.stdin:
        question, *arguments = json.loads(line)
        print("answer", json.dumps(getattr(agent, question)(*arguments), default=list), flush=True)
