"""A server that runs in a container, on Docker or Podman."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError, ServerError
from ..presets.schema import Preset
from ..progress import Heartbeat, Say
from ..records.results import Identity
from . import ownership
from .container_engine import connect, engine_errors, has_image, remove_containers
from .container_spec import create_options, hub_cache
from .process import free_port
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


class ServerContainer:
    """A container that we started."""

    def __init__(
        self,
        preset: Preset,
        vendor: str | None,
        gpus: Sequence[str],
        folder: Path,
        watchdog: Watchdog,
        say: Say,
    ) -> None:
        self._image, self._client, self.port = preset.launch.image or "", connect(), free_port()
        if removed := remove_containers(ownership.abandoned, 0):
            say(f"removed {removed} container(s) left by a run that is gone")
        options = create_options(preset, vendor, gpus, self.port, folder)
        self.env: dict[str, str] = options["environment"]
        if preset.launch.mount_caches:
            hub_cache().mkdir(parents=True, exist_ok=True)
        for source in (volume.partition(":")[0] for volume in options.get("volumes", [])):
            if source.startswith("/") and not os.path.exists(
                source
            ):  # the engine would mount an empty folder
                raise InputError(
                    f"preset {preset.name}: launch.volumes: {source} does not exist; create it or correct it"
                )
        if not has_image(self._client, self._image):
            say(f"pulling {self._image}")
            with engine_errors(f"pull {self._image}"):
                follow_pull(
                    self._client.api.pull(self._image, stream=True, decode=True), Heartbeat(say), self._image
                )
        watchdog.order(container=True)
        with engine_errors(f"start {self._image}"):
            # No auto_remove: the log of a crash would go with the container.
            labels = {ownership.LABEL: watchdog.mark}
            self._container = self._client.containers.create(self._image, labels=labels, **options)
            self._container.start()
            self._container.reload()
        self.pid: int | None = self._container.attrs["State"].get("Pid") or None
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
