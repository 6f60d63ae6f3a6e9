"""Finding the process behind a URL, whoever owns it, and in whatever container."""

import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from ..errors import InputError, ServerError
from ..host import devices, processes, visibility
from ..host.gpu import Sensor
from ..host.processes import Process
from ..host.remote import Remote
from ..importers.setups.serve import split_program
from ..presets.flags import from_argv
from ..presets.schema import Host, Preset
from ..records.identity import Identity
from . import ownership
from .live import LiveSetup, is_loopback

_SERVING_PROGRAMS = ("python", "vllm", "llama-server")  # and not a sudo or a `docker run` with the same words


class Serving(NamedTuple):
    """The process that serves a port."""

    process: Process
    flags: dict[str, Any]
    container: dict[str, Any]  # as its engine describes it; empty if it has none

    @property
    def is_plainly_ours(self) -> bool:
        """Tells whether we may run its Python: it has our user, and sees our files."""
        return self.process.is_ours and not (self.container or self.process.is_contained)

    @property
    def env(self) -> dict[str, str] | None:
        if self.process.env is not None or not self.container:
            return self.process.env
        entries = (entry.partition("=") for entry in self.container["Config"].get("Env") or ())
        return {name: value for name, _, value in entries}


@dataclass
class Found:
    """A server that someone else started, as far as it can be seen."""

    setup: LiveSetup = field(default_factory=LiveSetup)
    gpus: list[Sensor] = field(default_factory=list)
    image: Identity = field(default_factory=dict)
    was_hidden: bool = True  # from release 0.1.0, which took it for a remote one
    possible_gpus: list[Sensor] = field(default_factory=list)  # where `gpus` is only a guess among these
    has_owner: bool = False  # a run of ours started it, and holds its locks


def machine_of(target: str) -> str:
    return target.split()[-1].rpartition("@")[2]


def other_hosts(hosts: Mapping[str, Host]) -> dict[str, Host]:
    """Those that ssh reaches, and that are not this one."""
    own = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    return {name: host for name, host in hosts.items() if host.ssh and not own & {name, machine_of(host.ssh)}}


def is_here(url: str) -> bool:
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    with suppress(OSError, UnicodeError):
        found = (str(entry[4][0]) for entry in socket.getaddrinfo(urlsplit(url).hostname, None))
        return any(address in own or address.startswith("127.") for address in found)
    return is_loopback(url)


def _servers(candidates: Iterable[Process]) -> Iterator[tuple[Process, dict[str, Any]]]:
    for process in candidates:
        found = split_program(process.argv)
        if found and (process.holds_port or os.path.basename(process.argv[0]).startswith(_SERVING_PROGRAMS)):
            with suppress(InputError):
                yield process, from_argv(found[1])[0]


def _local_containers() -> list[dict[str, Any]]:
    from .container_engine import connect, engine_errors

    with suppress(ServerError), closing(connect()) as client, engine_errors("list its containers"):
        listed = [client.api.inspect_container(found["Id"]) for found in client.api.containers()]
        return [found for found in listed if processes.is_in_container(found["State"]["Pid"], found["Id"])]
    return []


def _inner_port(container: Mapping[str, Any], port: int) -> int | None:
    for inner, published in ((container.get("NetworkSettings") or {}).get("Ports") or {}).items():
        if any(binding.get("HostPort") == str(port) for binding in published or ()):
            return int(inner.partition("/")[0])
    return None


def _listens_on(port: int, process: Process, flags: Mapping[str, Any]) -> bool:
    usual = 8080 if "llama-server" in process.argv[0] else 8000
    return bool(flags.get("port", port if "config" in flags else usual) == port)


def locate(port: int, remote: Remote | None = None) -> Serving | None:
    """Finds the server on a port. The port may as well be a tunnel to another host."""
    host = remote or processes
    servers = list(_servers(host.possible_servers(port)))
    direct = [pair for pair in servers if pair[0].holds_port] or [
        pair for pair in servers if pair[0].may_hold_port and _listens_on(port, *pair)
    ]
    if not servers or (direct and not direct[0][0].is_contained):
        return Serving(*direct[0], {}) if direct else None
    for container in remote.containers() if remote else _local_containers():
        inside, inner = set(host.family(container["State"]["Pid"])), _inner_port(container, port)
        for process, flags in direct or (pair for pair in servers if inner and _listens_on(inner, *pair)):
            if process.pid in inside:
                return Serving(process, flags, container)
    return Serving(*direct[0], {}) if direct else None


def _gpus_of(setup: LiveSetup, preset: Preset, remote: Remote | None) -> tuple[list[Sensor], list[Sensor]]:
    """Its GPUs and, where those are a guess, all that it could be on."""
    needed = Preset(server=setup.flags, hardware=preset.hardware, launch=preset.launch).gpus_needed
    maker = visibility.maker_named(setup.env or {}, preset.env)
    found = (remote or devices).discover(maker) if needed else []
    family = set((remote or processes).family(setup.pid or 0)) if found else set()
    if using := [sensor for sensor in found if family & (sensor.read().pids or set())]:
        return using, []
    with suppress(InputError):  # a container's numbers are not the host's
        allowed = visibility.visible(found, preset.env if setup.env is None else setup.env)
        return allowed[:needed], allowed if setup.env is None and len(allowed) > needed else []
    return [], []


def find(preset: Preset, remote: Remote | None) -> Found:
    url = preset.launch.url or ""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if not (located := locate(port, remote) if remote or is_here(url) else None):
        return Found()
    process, flags, container = located
    env = located.env
    image = {"image": container["Config"]["Image"], "image.id": container["Image"]} if container else {}
    program = process.argv if process.is_ours and not (remote or container) else []
    setup = LiveSetup(flags, env, process.pid, program, whole="config" not in flags)
    gpus, possible = _gpus_of(setup, preset, remote)
    labels = container["Config"].get("Labels") or {} if container else {}
    has_owner = ownership.VARIABLE in (env or {}) or ownership.LABEL in labels
    return Found(setup, gpus, image, not (process.holds_port and is_loopback(url)), possible, has_owner)
