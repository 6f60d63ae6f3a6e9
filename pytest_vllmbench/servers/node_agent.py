"""Runs on another node of a server: locks its GPUs, starts its part of the server, and reports on it.

The end of its input is its cue to clean up, and ssh closes that however the run ends.
"""

import codecs
import json
import os
import queue
import signal
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import redact
from ..errors import ServerError, VllmbenchError
from ..presets.schema import Preset
from . import preflight
from .checkout import installed_version
from .connection import Owned
from .node import NEWS, release
from .process import find_program
from .reservation import Reservation
from .resources import Resources, Site

POLL = 0.1
LOG_TRAILS = 0.5  # seconds
_STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def _tell(**news: Any) -> None:
    with suppress(OSError):
        print(NEWS + json.dumps(news), flush=True)


def _read_orders(orders: "queue.SimpleQueue[Any]") -> None:
    # Not sys.stdin, whose lock this thread would hold while Python exits.
    with open(0, "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            orders.put(json.loads(line))
    os.kill(os.getpid(), signal.SIGTERM)


def _identity(preset: Preset, launched: Owned, resources: Resources) -> dict[str, str]:
    found = {"driver": next((sensor.gpu.driver for sensor in resources.gpus), None)}
    if not preset.launch.image:
        program = find_program(preset, launched.env, resources.site.root)
        found["version"] = installed_version(Path(program), launched.env)
    return {key: value for key, value in found.items() if value} | launched.identity()


def _follow(launched: Owned, log: Path) -> None:
    """Passes its log on until it ends."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with log.open("a+b") as file:
        file.seek(0)
        ending = None
        while not ending:
            ending = launched.ending()
            time.sleep(LOG_TRAILS if ending else POLL)
            if text := decoder.decode(file.read()):
                _tell(log=text)
    _tell(ending=ending)


def _run(preset: Preset, resources: Resources, orders: "queue.SimpleQueue[Any]") -> None:
    reservation = Reservation(preset, resources, None)
    _tell(head=os.environ.get("SSH_CONNECTION", "").partition(" ")[0])
    orders.get()  # the `before` commands have run
    reservation.settle()
    assert resources.machine
    _tell(gpus=[sensor.gpu.id for sensor in resources.gpus], facts=resources.machine.facts)
    launched = reservation.spawn(orders.get()["flags"])
    _tell(pid=launched.pid, identity=_identity(preset, launched, resources))
    _follow(launched, resources.log)
    orders.get()  # its locks last as long as the others'


def _serve(orders: "queue.SimpleQueue[Any]", scratch: Path) -> None:
    first = orders.get()
    if first["release"] != release():
        raise ServerError(f"it has pytest-vllmbench {release()}; install {first['release']} there")
    redact.remember(first["secrets"])
    preset = Preset.model_validate(first["preset"])
    root = Path(first["root"]) if os.path.isdir(first["root"]) else Path.home()
    site = Site(root, lambda text: _tell(say=text))
    if first["task"] == "check":
        _tell(rows=list(preflight.of_this_host(preset, site)))
        return
    resources = Resources(preset.name, site, scratch / "server.log")
    try:
        _run(preset, resources, orders)
    finally:
        for number in _STOPS:
            signal.signal(number, signal.SIG_IGN)
        resources.release()


def main() -> None:
    for number in _STOPS:
        signal.signal(number, signal.default_int_handler)
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as scratch:
        threading.Thread(target=_read_orders, args=[orders], daemon=True).start()
        try:
            _serve(orders, Path(scratch))
        except VllmbenchError as error:
            _tell(error=str(error))


if __name__ == "__main__":
    main()
