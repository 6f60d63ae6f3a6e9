"""The process behind `vllmbench up`. It boots one server, and holds it until it is told to stop or is idle."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import Timeout

from ..errors import ServerError, VllmbenchError
from ..files import write_atomically
from ..presets.library import with_variables
from ..presets.schema import Preset
from ..presets.secrets import remember_secrets
from ..progress import Say
from ..redact import remember_named, scrub
from .borrow import asked_with
from .deployment import Deployment
from .kept import Kept, State
from .resources import Site
from .staleness import setup_of, targets_of, watched_paths

POLL = 0.2


class Orders(msgspec.Struct):
    """What the keeper reads on its standard input."""

    preset: dict[str, Any]
    root: str
    folder: str
    idle: float


def keep(preset: Preset, root: Path, folder: Path, idle: float, say: Say) -> State:
    """Starts a keeper, and passes on what it says until the server is ready."""
    kept, said = Kept(folder, preset.name), ""
    command = [sys.executable, "-m", __name__]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    keeper = subprocess.Popen(command, **pipes, text=True, start_new_session=True)
    assert keeper.stdin
    assert keeper.stdout
    try:
        with keeper.stdin:  # if this closes before the server is ready, the keeper stops
            orders = Orders(preset.stated, str(root), str(folder), idle)
            print(msgspec.json.encode(orders).decode(), file=keeper.stdin, flush=True)
            for line in keeper.stdout:
                said += line if said or line.startswith("error: ") else ""
                if not said:
                    say(line.rstrip())
    except BaseException:
        keeper.terminate()
        keeper.wait()
        raise
    if said or (state := kept.state) is None:
        keeper.wait()
        raise ServerError(said.removeprefix("error: ").strip() or "it was stopped while it booted")
    return state


def _state(deployment: Deployment, preset: Preset) -> State:
    launched, resources = deployment.connection.launched, deployment.resources
    assert launched
    watched = watched_paths(preset, launched.env, resources.site.root)
    return State(
        setup_of(preset, resources.site.root),
        watched,
        resources.launched_at,
        launched.port,
        launched.pid,
        resources.devices,
        [sensor.gpu.id for sensor in resources.gpus],
        deployment.identity,
        deployment.session.description,
        asked_with(preset),
        deployment.boot_facts.get("kv_tokens"),
        targets_of(watched),
        deployment.patched_files,
        deployment.foreign_graph,
    )


def _wait(kept: Kept, deployment: Deployment, idle: float) -> None:
    """Returns with the turn in hand if it is idle, so that no run takes a server that is stopping."""
    while not deployment.connection.has_ended():
        time.sleep(POLL)
        try:
            kept.turn.acquire(blocking=False)
        except Timeout:
            kept.touch()
            continue
        if time.time() - kept.state_path.stat().st_mtime > idle:
            return
        kept.turn.release()


def _obey_stop_request(kept: Kept) -> None:
    while kept.folder.exists() and not kept.stop_request.exists():
        time.sleep(POLL)
    os.kill(os.getpid(), signal.SIGTERM)


def _stop_if_abandoned(is_ready: threading.Event) -> None:
    """Stops the boot if `up` is killed, since nobody would then know of the server."""
    while os.read(0, 1):
        pass
    if not is_ready.is_set():
        os.kill(os.getpid(), signal.SIGTERM)


def _serve(orders: Orders, say: Say) -> None:
    preset = Preset.model_validate(orders.preset)
    remember_named(os.environ)
    remember_secrets(preset)
    kept = Kept(Path(orders.folder), preset.name)
    kept.folder.mkdir(parents=True, exist_ok=True)
    with kept.life.acquire(2):
        for leftover in (kept.state_path, kept.stop_request, kept.log):
            leftover.unlink(missing_ok=True)
        threading.Thread(target=_obey_stop_request, args=[kept], daemon=True).start()
        is_ready = threading.Event()
        threading.Thread(target=_stop_if_abandoned, args=[is_ready], daemon=True).start()
        deployment = Deployment(preset, Site(Path(orders.root), say, kept=Path(orders.folder)), kept.log)
        try:
            with kept.turn:
                deployment.start(fresh=True)
                state = _state(deployment, with_variables(preset, os.environ))
                write_atomically(kept.state_path, msgspec.json.encode(state).decode())
            is_ready.set()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # tells `up` that it is ready
            _wait(kept, deployment, orders.idle)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            kept.state_path.unlink(missing_ok=True)
            deployment.stop()
            write_atomically(kept.errors_path, "\n".join(map(scrub, deployment.resources.errors)))


def _say(text: str) -> None:
    with suppress(OSError):
        print(scrub(text, homes=False), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(msgspec.json.decode(sys.stdin.readline(), type=Orders), _say)
    except Timeout:
        _say("error: another `vllmbench up` of this preset came first")
    except VllmbenchError as error:
        _say(f"error: {error}")
