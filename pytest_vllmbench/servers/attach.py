"""Taking a server that already runs, if it is the one that the preset declares."""

import socket
from contextlib import closing
from dataclasses import replace
from urllib.parse import urlsplit

from ..errors import ServerError
from ..host.machine import local_machine, remote_machine
from ..host.remote import Remote
from ..presets.schema import Preset
from ..records.results import Machine
from ..redact import pastable
from . import live, observed
from .cluster import watch_others
from .connection import Connection, api_url
from .finding import Found, find
from .identity import Started
from .resources import Resources


def _check_declared(
    preset: Preset, connection: Connection, setup: live.LiveSetup, ssh: str | None
) -> tuple[live.LiveSetup, list[str]]:
    """The setup with what the server itself reports, and the declared keys that could not be seen."""
    card = connection.card
    reported = live.reported_flags(card, connection.session.scrape().cache_config)
    known = replace(setup, flags=reported | setup.flags)
    served = None if preset.model == card["id"] else card.get("root") or card["id"]
    differing, unseen = live.mismatches(preset, setup, served, reported)
    if rows := differing + live.undeclared(preset, setup):
        snapshot = [
            "vllmbench",
            "preset",
            "snapshot",
            connection.session.endpoint.url,
            *(["--ssh", ssh] if ssh else ()),
        ]
        raise ServerError(
            f"the server at {connection.session.endpoint.url} is not the one that the preset declares:\n"
            f"{live.mismatch_table(rows)}\n"
            f"restart it as declared, or update the preset from what `{pastable(snapshot)}` prints"
        )
    return setup if setup.whole else known, unseen


def reach(preset: Preset, resources: Resources) -> None:
    """Opens the way to the preset's host, if that is another one and has ssh."""
    if ssh := resources.site.ssh.get(preset.host or ""):
        try:
            remote = resources.cleanup.enter_context(closing(Remote(ssh)))
            remote.discover()
            resources.remote = remote
        except ServerError as error:
            resources.notes.append(f"its flags and its GPU were not seen: {error}")


def connect(preset: Preset, found: Found, resources: Resources) -> tuple[Connection, live.LiveSetup]:
    """Raises unless it answers, and is the server that the preset declares."""
    connection = Connection(preset)
    resources.cleanup.callback(connection.close)
    connection.wait_until_ready(resources.say)
    setup, unseen = _check_declared(
        preset, connection, found.setup, resources.site.ssh.get(preset.host or "")
    )
    if unseen:
        resources.notes.append(f"declared, and not visible on the attached server: {', '.join(unseen)}")
    if setup.pid and setup.env is None:
        resources.notes.append(
            f"the server (pid {setup.pid}) is another user's, so its variables cannot be read"
        )
    if resources.remote and not setup.pid:
        resources.notes.append(
            f"no vLLM on {preset.host} has that port, so its flags and its GPU were not seen"
        )
    return connection, setup


def _find_and_lock(preset: Preset, resources: Resources) -> Found:
    found = find(preset, resources.remote)
    ids = [sensor.gpu.id for sensor in found.possible_gpus or found.gpus]
    if found.has_owner or not (wanted := [gpu for gpu in ids if gpu not in resources.devices]):
        return found
    if resources.remote:
        resources.remote.lock(wanted, resources.holder, preset.timeouts.lock, resources.say)
    else:
        resources.lock(wanted, preset)
    return find(preset, resources.remote)  # the run that we waited for may have restarted it


def _machine(host: str, found: Found, resources: Resources) -> Machine:
    gpus, label = [sensor.gpu for sensor in found.gpus], resources.site.machine_label
    if resources.remote or not found.setup.pid:
        return remote_machine(host, label, gpus)
    machine = local_machine(gpus, label)
    return Machine(machine.name, machine.facts, remote_machine(host, label)) if found.was_hidden else machine


def attach(preset: Preset, resources: Resources) -> Started:
    url = api_url(preset.launch.url or "")
    parts = urlsplit(url)
    host = "localhost" if live.is_loopback(url) else parts.hostname or ""
    port = parts.port or parts.scheme
    known_as = resources.site.machine_label or (socket.gethostname() if host == "localhost" else host)
    resources.attached_to = f"{known_as}:{port}"
    resources.lock([f"{host}:{port}"], preset)
    reach(preset, resources)
    found = _find_and_lock(preset, resources)
    watch_others(preset, resources)
    if preset.before or preset.after:
        resources.run_hooks(preset, resources.guard(preset))
        found = _find_and_lock(preset, resources)  # `before` may have started it
    resources.gpus = [] if found.possible_gpus else found.gpus
    resources.own_machine = _machine(host, found, resources)
    if found.possible_gpus:
        resources.notes.append(
            "it cannot be told which GPU the server is on, so all are locked and none is sensed; "
            "name it in the preset's env, as the server's own variables do"
        )
    if found.setup.pid:
        resources.start_sensors(measure_idle=False).follow(found.setup.pid)
    connection, setup = connect(preset, found, resources)
    return Started(
        connection, setup, observed.of_attached(preset, setup, connection.engine) | found.image, {}
    )
