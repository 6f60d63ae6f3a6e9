"""Starting a preset's server as a process or a container, on devices of its own."""

import os
import time
from contextlib import ExitStack

from ..errors import ServerError
from ..host import locks, readiness, visibility
from ..host.allocation import Choice
from ..host.locks import Lease, Queue
from ..presets.schema import Preset
from . import bootlog, ownership
from .connection import Connection, Launched
from .environment import ensure_environment
from .identity import Started
from .kept import Kept
from .live import LiveSetup
from .process import ServerProcess
from .resources import Resources
from .watchdog import Watchdog

VACATED_MIB = 512


def _lock_gpus(choice: Choice, resources: Resources) -> Lease:
    """Where it cannot yet be told which GPUs will have room, it takes all that are free."""
    preset, folder = choice.preset, resources.site.kept
    kept = {
        d
        for found in (Kept.all_in(folder) if folder else ())
        if (state := found.state)
        for d in state.devices
    }
    usable = [
        s.gpu.id for s in choice.candidates if preset.before or s.gpu.id in kept or not choice.shortage(s)
    ]
    resources.make_room(usable, choice.count, preset)
    queue = Queue(preset.timeouts.lock, resources.say)
    while True:
        lease = Lease(choice.ids)
        if len(lease.devices) >= choice.count:
            if not preset.before and not choice.first_shortage(lease.devices):
                lease.keep_only(sensor.gpu.id for sensor in choice.best(lease.devices))
                return lease
            if not lease.obstacle or not choice.first_shortage(lease.devices):
                return lease
        lease.release()
        queue.wait(lease.obstacle)


def _free_mib(choice: Choice) -> dict[str, float]:
    return {sensor.gpu.id: readiness.free_mib(sensor) or 0 for sensor in choice.candidates}


def _settle_gpus(choice: Choice, lease: Lease, resources: Resources, was_free: dict[str, float]) -> None:
    """After `before`, which may have freed memory or set a power limit."""
    preset, say = choice.preset, resources.say
    readiness.wait(
        lambda: choice.first_shortage(lease.devices), preset.timeouts.memory, "timeouts.memory", say
    )
    if len(chosen := choice.best(lease.devices)) < choice.count:
        raise ServerError("its GPUs were gone after the `before` commands")
    if chosen:
        # What `before` stopped, `after` brings back, and no other run may be on its GPUs then.
        vacated = [
            gpu for gpu, free in _free_mib(choice).items() if free > was_free.get(gpu, free) + VACATED_MIB
        ]
        lease.keep_only([*(sensor.gpu.id for sensor in chosen), *(vacated if preset.after else ())])
    resources.gpus, resources.machine = (
        chosen[: choice.used],
        choice.machine(chosen, resources.site.machine_label),
    )
    for problem in filter(None, map(choice.over_power, resources.gpus)):
        raise ServerError(problem)
    if below := preset.hardware.cool_below_c:
        readiness.wait(
            lambda: readiness.too_warm(resources.gpus, below), preset.timeouts.cool, "timeouts.cool", say
        )


def _spawn(preset: Preset, resources: Resources, env: dict[str, str], watchdog: Watchdog) -> Launched:
    gpus = [sensor.gpu for sensor in resources.gpus]
    if not preset.launch.image:
        return ServerProcess(preset, visibility.confined_to(gpus, env), resources.site.root, watchdog)
    from .container import ServerContainer

    return ServerContainer(preset, gpus, resources.site, watchdog, resources.say)


def launch(preset: Preset, resources: Resources, machine_gpus: int | None) -> Started:
    say, choice = resources.say, Choice.of(preset, machine_gpus)
    resources.machine = choice.machine(choice.best(), resources.site.machine_label)
    if choice.candidates:
        lease = _lock_gpus(choice, resources)
    else:  # with no GPU in sight the CPU is the device, and runs take turns on it
        resources.make_room(["cpu"], 1, preset)
        lease = locks.lease(["cpu"], 1, resources.holder, preset.timeouts.lock, say)
    resources.hold(lease)
    for leftover in ownership.end_processes(ownership.abandoned, None, 2):
        say(f"ended {leftover}, left by a run that is gone")
    afterwards = resources.cleanup.enter_context(ExitStack())  # once the watchdog has ended the processes
    watchdog = resources.guard(preset)
    env = os.environ | preset.env
    if preset.launch.requirements:
        folder = ensure_environment(preset.launch, say, ownership.marked_env(watchdog.mark))
        env |= {"VIRTUAL_ENV": str(folder), "PATH": f"{folder / 'bin'}{os.pathsep}{env.get('PATH', '')}"}
    was_free = _free_mib(choice)
    resources.run_hooks(preset, watchdog)
    _settle_gpus(Choice.of(preset, machine_gpus) if preset.before else choice, lease, resources, was_free)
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
