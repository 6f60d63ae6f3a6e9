"""Taking a server that already runs, if it is the one that the preset declares."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import ServerError
from ..host.allocation import gpus_in_use
from ..host.machine import local_machine, remote_machine
from ..presets.schema import Preset
from . import live
from .checkout import source_identity
from .connection import Connection, api_url
from .identity import Started
from .resources import Resources


def _check_declared(
    preset: Preset, connection: Connection, setup: live.LiveSetup
) -> tuple[live.LiveSetup, list[str]]:
    """The setup with what the server itself reports, and the declared keys that could not be seen."""
    card = connection.card
    reported = live.reported_flags(card, connection.session.scrape().cache_config)
    known = replace(setup, flags=reported | setup.flags)
    served = None if preset.model == card["id"] else card.get("root") or card["id"]
    differing, unseen = live.mismatches(preset, setup, served, reported)
    if rows := differing + live.undeclared(preset, setup):
        raise ServerError(
            f"the server at {connection.session.endpoint.url} is not the one that the preset declares:\n"
            f"{live.mismatch_table(rows)}\n"
            "restart it as declared, or update the preset with `vllmbench preset snapshot`"
        )
    return setup if setup.whole else known, unseen


def attach(preset: Preset, resources: Resources) -> Started:
    url, label = api_url(preset.launch.url or ""), resources.site.machine_label
    parts = urlsplit(url)
    host = "localhost" if live.is_loopback(url) else parts.hostname or ""
    resources.lock([f"{host}:{parts.port or parts.scheme}"], 1, preset)
    if preset.before or preset.after:
        resources.run_hooks(preset, resources.guard(preset))
    setup = live.local_process(url) or live.LiveSetup()
    resources.machine = remote_machine(host, label)
    if setup.pid:
        running = Preset(server=setup.flags, hardware=preset.hardware)
        resources.gpus = gpus_in_use(running, setup.pid, setup.env or {})
        resources.machine = local_machine([sensor.gpu for sensor in resources.gpus], label)
        resources.start_sensors(measure_idle=False).follow(setup.pid)
    connection = Connection(preset)
    resources.cleanup.callback(connection.close)
    connection.wait_until_ready(resources.say)
    setup, unseen = _check_declared(preset, connection, setup)
    if unseen:
        resources.notes.append(f"declared, and not visible on the attached server: {', '.join(unseen)}")
    return Started(
        connection, setup, source_identity(Path(setup.program), setup.env) if setup.env else {}, {}
    )
