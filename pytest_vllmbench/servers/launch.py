"""Starting a preset's server as a process or a container, on devices of its own."""

import os
import time
from contextlib import ExitStack

from ..errors import ServerError
from ..host import devices
from ..host.allocation import candidate_gpus, wait_until_fit
from ..host.machine import local_machine
from ..presets.schema import VISIBILITY_NAMES, Preset
from . import bootlog, ownership
from .connection import Connection, Launched
from .environment import ensure_environment
from .identity import Started
from .live import LiveSetup
from .process import ServerProcess
from .resources import Resources
from .watchdog import Watchdog


def _take_gpus(preset: Preset, resources: Resources, machine_gpus: int | None) -> None:
    """The machine is that of `machine_gpus`, so that a test's own parallelism stays in its preset's baseline."""
    candidates = {sensor.gpu.id: sensor for sensor in candidate_gpus(preset)}
    pinned = bool(VISIBILITY_NAMES & preset.env.keys())
    used = len(candidates) if pinned else preset.gpus_needed
    named = used if pinned or machine_gpus is None else machine_gpus
    if 0 < len(candidates) < (needed := max(named, preset.gpus_needed)):
        raise ServerError(
            f"it needs {needed} GPUs, and {len(candidates)} can be used here; "
            "lower its parallelism, or set hardware.gpus"
        )
    # With no GPU in sight the CPU is the device, and runs take turns on it.
    names = resources.lock(list(candidates) or ["cpu"], max(used, named) if candidates else 1, preset)
    held = [candidates[name] for name in names if name in candidates]
    resources.gpus = held[:used]
    resources.machine = local_machine([sensor.gpu for sensor in held[:named]], resources.site.machine_label)


def _spawn(preset: Preset, resources: Resources, env: dict[str, str], watchdog: Watchdog) -> Launched:
    if not preset.launch.image:
        return ServerProcess(preset, env, resources.site.root, watchdog)
    from .container import ServerContainer

    gpus = [sensor.gpu for sensor in resources.gpus]
    vendor, indices = gpus[0].vendor if gpus else None, [gpu.index for gpu in gpus]
    return ServerContainer(preset, vendor, indices, resources.site.root, watchdog, resources.say)


def launch(preset: Preset, resources: Resources, machine_gpus: int | None) -> Started:
    say = resources.say
    _take_gpus(preset, resources, machine_gpus)
    if removed := ownership.end_processes(ownership.abandoned, None, 2):
        say(f"ended {removed} process(es) left by a run that is gone")
    afterwards = resources.cleanup.enter_context(ExitStack())  # once the watchdog has ended the processes
    watchdog = resources.guard(preset)
    env = devices.confined_to([sensor.gpu for sensor in resources.gpus], os.environ | preset.env)
    if preset.launch.requirements:
        folder = ensure_environment(preset.launch, say, ownership.marked_env(watchdog.mark))
        env |= {"VIRTUAL_ENV": str(folder), "PATH": f"{folder / 'bin'}{os.pathsep}{env.get('PATH', '')}"}
    resources.run_hooks(preset, watchdog)
    wait_until_fit(preset, resources.gpus, say)
    sampler = resources.start_sensors(measure_idle=True)
    with resources.sensing("boot"):
        say(f"booting; the log is {resources.log}")
        resources.launched_at = time.time()
        launched = _spawn(preset, resources, env, watchdog)
        began, connection = time.monotonic(), Connection(preset, launched, resources.log)
        afterwards.callback(connection.close)
        if launched.pid:
            sampler.follow(launched.pid)
        connection.wait_until_ready(say)
    facts = {"boot_s": time.monotonic() - began, **bootlog.facts(connection.read_log())}
    say(f"ready after {facts['boot_s']:.0f} s")
    return Started(connection, LiveSetup(preset.server, launched.env), launched.identity(), facts)
