"""Starting a preset's server as a process or a container, on devices of its own."""

import time

from ..presets.schema import Preset
from ..records.identity import BUILD, LIVE
from ..records.raw import digest
from . import bootlog, observed
from .cluster import Cluster
from .connection import Connection
from .identity import Started
from .live import LiveSetup
from .reservation import Reservation
from .resources import Resources


def launch(preset: Preset, resources: Resources, machine_gpus: int | None) -> Started:
    say = resources.say
    reservation = Reservation(preset, resources, machine_gpus)
    cluster = Cluster(preset, resources)
    resources.run_hooks(preset, reservation.watchdog)
    reservation.settle()
    cluster.start_others()
    sampler = resources.start_sensors(measure_idle=True)
    with resources.sensing("boot"):
        say(f"booting; the log is {resources.log}")
        resources.launched_at = time.time()
        head = reservation.spawn(cluster.flags)
        launched = cluster.led_by(head)
        began = time.monotonic()
        connection = Connection(preset, launched, resources.log, cluster.logs)
        reservation.afterwards.callback(connection.close)
        if launched.pid:
            sampler.follow(launched.pid)
        connection.wait_until_ready(say)
    facts = {"boot_s": time.monotonic() - began}
    facts |= bootlog.facts(connection.boot_log())
    say(f"ready after {facts['boot_s']:.0f} s")
    origin = launched.identity() | observed.of_launched(preset, head, connection)
    installation = head.installation
    live = {key: value for key, value in origin.items() if key.startswith((f"{LIVE}env.", BUILD))}
    return Started(
        connection,
        LiveSetup(preset.server, launched.env),
        origin,
        facts,
        patched_files=installation.patched_files,
        foreign_graph=installation.compile_cache.foreign_graph(
            connection.read_log(), digest(preset.arguments), live
        ),
    )
