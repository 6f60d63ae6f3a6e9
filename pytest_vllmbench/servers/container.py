"""A server that runs in a container, on Docker or Podman."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from docker import DockerClient
from docker.errors import APIError
from docker.models.containers import Container

from ..errors import ServerError
from ..files import require_writable
from ..host.gpu import Gpu
from ..host.processes import is_in_container
from ..presets.schema import Preset
from ..progress import Heartbeat, Say
from ..records.results import Identity
from . import ownership
from .container_engine import age, connect, engine_errors, inspect_image, labels, remove_containers
from .container_spec import create_options
from .mounts import Mounts
from .process import free_port
from .resources import Site
from .watchdog import Watchdog


def follow_pull(events: Iterator[dict[str, Any]], heartbeat: Heartbeat, image: str) -> None:
    layers: dict[str, tuple[int, int]] = {}

    def progress() -> str:
        done, total = (sum(sizes) / 1e9 for sizes in zip((0, 0), *layers.values(), strict=True))
        return f"pulling {image}: {done:.1f} of {total:.1f} GB"

    for event in events:
        if "error" in event:  # a failed pull still has status 200
            raise ServerError(f"launch.image: {image} could not be pulled: {event['error']}")
        detail = event.get("progressDetail") or {}
        if event.get("status") == "Downloading" and detail.get("total"):
            layers[event["id"]] = (detail.get("current", 0), detail["total"])
        heartbeat.beat(progress)


def find_image(client: DockerClient, preset: Preset) -> dict[str, Any] | None:
    """None if it has to be pulled first."""
    found = inspect_image(client, preset.launch.image or "")
    if found is None and preset.launch.pull == "never":
        raise ServerError(
            f"launch.image: the engine lacks {preset.launch.image}, and launch.pull is never; pull or build it"
        )
    return found


def _create(client: DockerClient, mounts: Mounts, mark: str, options: dict[str, Any]) -> Container:
    for cache in (cache for cache in mounts.caches.values() if not cache.exists()):
        require_writable(cache).mkdir(parents=True, exist_ok=True)
    # No auto_remove: the log of a crash would go with the container.
    return client.containers.create(
        mounts.preset.launch.image or "", labels=labels(client, mark, mounts.caches), **options
    )


def rehearse(client: DockerClient, mounts: Mounts, gpus: Sequence[Gpu]) -> None:
    """Starts the very container, with a program that does nothing. Raises what a boot would."""
    options = create_options(mounts, gpus, free_port()) | {"entrypoint": ["true"], "command": []}
    with engine_errors(f"start {mounts.preset.launch.image}"):
        container = _create(client, mounts, ownership.new_mark(), options)
        try:
            container.start()
        except APIError as error:
            if '"true"' not in str(error.explanation):  # all else worked, and the image lacks that program
                raise
        finally:
            container.remove(force=True, v=True)


class ServerContainer:
    """A container that we started."""

    def __init__(self, preset: Preset, gpus: Sequence[Gpu], site: Site, watchdog: Watchdog, say: Say) -> None:
        self._image, self._client, self.port = preset.launch.image or "", connect(), free_port()
        for leftover in remove_containers(ownership.abandoned, 0):
            say(f"removed {leftover}, left by a run that is gone")
        mounts = Mounts(preset, site.root)
        options = create_options(mounts, gpus, self.port)
        self.env: dict[str, str] = options["environment"]
        if not find_image(self._client, preset) or (
            preset.launch.pull == "always" and self._image not in site.pulled
        ):
            say(f"pulling {self._image}")
            with engine_errors(f"pull {self._image}"):
                follow_pull(
                    self._client.api.pull(self._image, stream=True, decode=True), Heartbeat(say), self._image
                )
        site.pulled.add(self._image)
        if image := find_image(self._client, preset):
            say(f"{self._image} was {age(image)}")
        watchdog.order(container=True)
        with engine_errors(f"start {self._image}"):
            self._container = _create(self._client, mounts, watchdog.mark, options)
            self._container.start()
            self._container.reload()
        pid = self._container.attrs["State"].get("Pid")
        self.pid: int | None = pid if pid and is_in_container(pid, str(self._container.id)) else None
        self._copier = threading.Thread(target=self._copy_log, args=[os.dup(watchdog.log_pipe)], daemon=True)
        self._copier.start()

    def _copy_log(self, pipe: int) -> None:
        with suppress(Exception), os.fdopen(pipe, "wb", buffering=0) as log:
            for piece in self._container.logs(stream=True, follow=True):
                log.write(piece)

    def ending(self) -> str | None:
        try:
            with engine_errors("inspect the container"):
                self._container.reload()
        except ServerError as error:
            return f"is gone ({error})"
        state = self._container.attrs["State"]
        if state["Running"]:
            return None
        self._copier.join(2)
        return "was OOM-killed" if state.get("OOMKilled") else f"exited with status {state['ExitCode']}"

    def check_port(self) -> None:
        """The engine binds the port alone, and fails to start the container if it cannot."""

    def identity(self) -> Identity:
        with engine_errors(f"inspect {self._image}"):
            image = self._client.api.inspect_image(self._container.attrs["Image"])
        return {
            "image": self._image,
            "image.digest": (image.get("RepoDigests") or [image["Id"]])[0].rpartition("@")[2],
        }

    def reap(self) -> None:
        self._client.close()
