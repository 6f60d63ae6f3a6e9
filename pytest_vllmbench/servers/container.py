"""A server that runs in a container, on Docker or Podman."""

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from docker import DockerClient
from docker.errors import APIError
from docker.models.containers import Container

from ..errors import ServerError
from ..host.gpu import Gpu
from ..host.processes import is_in_container
from ..presets.patches import Patch, read_patches
from ..presets.schema import Preset
from ..progress import Heartbeat, Say
from ..records.identity import Identity
from . import ownership, podman
from .compile_cache import ROOT
from .container_engine import age, connect, engine_errors, inspect_image, labels, remove_containers
from .container_spec import DEVICES_INSIDE, create_options, gpu_access
from .container_survey import survey_container, survey_image
from .installation import Installation, wanted_by
from .mounts import Mounts
from .overlay import Overlay, overlay_of
from .ports import claim_port, free_port
from .resources import Resources, Site
from .survey import Survey
from .watchdog import Watchdog

REHEARSAL_LIMIT = 60  # seconds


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
    mounts.make_caches()
    # No auto_remove: the log of a crash would go with the container.
    image, marks = mounts.preset.launch.image or "", labels(client, mark, mounts.caches)
    if "device_requests" in options and podman.is_podman(client):
        return podman.create(client, image, marks, options)
    return client.containers.create(image, labels=marks, **options)


def _options(client: DockerClient, mounts: Mounts, gpus: Sequence[Gpu], port: int) -> dict[str, Any]:
    with engine_errors("tell its version"):
        return create_options(mounts, gpus, port, podman.is_podman(client))


def rehearse(client: DockerClient, mounts: Mounts, gpus: Sequence[Gpu]) -> bool:
    """Starts the very container, only to look for its GPU. Raises what a boot would; False if it could not look."""
    devices = DEVICES_INSIDE[gpu_access(mounts.preset, gpus)]
    look = " || ".join(f"test -e {device}" for device in devices) or "true"
    options = _options(client, mounts, gpus, free_port()) | {"entrypoint": ["sh"], "command": ["-c", look]}
    with engine_errors(f"start {mounts.preset.launch.image}"):
        container = _create(client, mounts, ownership.new_mark(), options)
        try:
            container.start()
            status = container.wait(timeout=REHEARSAL_LIMIT)["StatusCode"]
        except APIError as error:
            if not re.search('["`]sh["`]', str(error.explanation)):
                raise
            return not devices  # all else worked, and the image has no shell
        finally:
            container.remove(force=True, v=True)
    if status:
        raise ServerError(
            f"the container starts, and has no GPU inside ({devices[0]} is missing); "
            "check the engine's GPU support, or set launch.gpu_access"
        )
    return True


def obtain_image(client: DockerClient, preset: Preset, site: Site, say: Say) -> dict[str, Any]:
    """Pulls the preset's image if that is due, and gives what the engine knows of it."""
    name = preset.launch.image or ""
    if not find_image(client, preset) or (preset.launch.pull == "always" and name not in site.pulled):
        say(f"pulling {name}")
        with engine_errors(f"pull {name}"):
            follow_pull(client.api.pull(name, stream=True, decode=True), Heartbeat(say), name)
    site.pulled.add(name)
    if not (image := find_image(client, preset)):
        raise ServerError(f"launch.image: the engine lacks {name}, although it has just pulled it")
    return image


def overlay_in_image(client: DockerClient, mounts: Mounts, patches: Sequence[Patch]) -> Overlay:
    preset = mounts.preset
    usual = _options(client, mounts, (), preset.launch.port)
    options = {name: usual[name] for name in ("environment", "volumes", "user") if name in usual}

    def create(command: list[str]) -> Container:
        own = {"entrypoint": command[:1], "command": command[1:], "network_mode": "none"}
        return _create(client, mounts, ownership.new_mark(), options | own)

    with engine_errors(f"look into {preset.launch.image}"):
        survey = survey_image(create, preset.program, wanted_by(patches))
    return overlay_of(patches, survey, preset.launch.image or "")


def _with_installation(
    options: dict[str, Any], installation: Installation, mounts: Mounts, image: Mapping[str, Any]
) -> dict[str, Any]:
    """Adds the patched copy and the compile cache to the options of a container."""
    entries = (entry.partition("=") for entry in (image.get("Config") or {}).get("Env") or ())
    env = {name: value for name, _, value in entries} | mounts.preset.env
    root, volumes = installation.compile_cache.for_container(env, mounts.preset.launch)
    installation.env[ROOT] = root
    if overlay := installation.overlay:
        volumes += [
            f"{overlay.path}:{overlay.path}:ro",
            f"{installation.loaded_list}:{installation.loaded_list}",
        ]
    return options | {
        "environment": options["environment"] | installation.env,
        "volumes": [*options.get("volumes", ()), *volumes],
    }


class ServerContainer:
    """A container that we started."""

    def __init__(self, preset: Preset, gpus: Sequence[Gpu], resources: Resources, watchdog: Watchdog) -> None:
        self._image, self._client = preset.launch.image or "", connect()
        self.port = claim_port(resources.cleanup)
        self._program = preset.program
        site, say = resources.site, resources.say
        for leftover in remove_containers(ownership.abandoned, 0):
            say(f"removed {leftover}, left by a run that is gone")
        mounts = Mounts(preset, site.root)
        options = _options(self._client, mounts, gpus, self.port)
        # Where its caches are is no part of its setup.
        self.env = {
            name: value for name, value in options["environment"].items() if mounts.env.get(name) != value
        }
        image = obtain_image(self._client, preset, site, say)
        say(f"{self._image} was {age(image)}")
        patches = read_patches(preset, site.root)
        overlay = overlay_in_image(self._client, mounts, patches) if patches else None
        self.installation = Installation(preset, preset.env, resources, overlay, {"image": image["Id"]})
        options = _with_installation(options, self.installation, mounts, image)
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
        return self.installation.patches | {
            "image": self._image,
            "image.digest": (image.get("RepoDigests") or [image["Id"]])[0].rpartition("@")[2],
        }

    def survey(self, argv: Sequence[str] | None, env: Mapping[str, str]) -> Survey | None:
        overlay = self.installation.overlay
        python_path = overlay.survey.python_path if overlay else env.get("PYTHONPATH")
        return survey_container(self._container, argv or self._program, python_path)

    def kill(self) -> None:
        with suppress(ServerError), engine_errors("kill the container"):
            self._container.kill()

    def reap(self) -> None:
        self._client.close()
