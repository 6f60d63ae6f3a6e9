"""Taking this host's devices for a server, and starting it on them."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ..errors import ServerError
from ..host import locks, readiness, visibility
from ..host.allocation import Choice
from ..host.locks import Lease, Queue
from ..presets.flags import merge
from ..presets.schema import Preset
from . import ownership
from .caches import in_use
from .connection import Owned
from .environment import activated, ensure_environment
from .kept import Kept
from .process import ServerProcess
from .resources import Resources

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
    resources.gpus = chosen[: choice.used]
    resources.own_machine = choice.machine(chosen, resources.site.machine_label)
    for problem in filter(None, map(choice.over_power, resources.gpus)):
        raise ServerError(problem)
    if below := preset.hardware.cool_below_c:
        readiness.wait(
            lambda: readiness.too_warm(resources.gpus, below), preset.timeouts.cool, "timeouts.cool", say
        )


def _take_devices(choice: Choice, resources: Resources) -> Lease:
    if choice.candidates:
        return _lock_gpus(choice, resources)
    # With no GPU in sight the CPU is the device, and runs take turns on it.
    resources.make_room(["cpu"], 1, choice.preset)
    return locks.lease(["cpu"], 1, resources.holder, choice.preset.timeouts.lock, resources.say)


class Reservation:
    """The locks, the watchdog and the environment of one boot. The `before` commands run between its steps."""

    def __init__(self, preset: Preset, resources: Resources, machine_gpus: int | None) -> None:
        self._preset = preset
        self._resources = resources
        self._machine_gpus = machine_gpus
        self._choice = Choice.of(preset, machine_gpus)
        resources.own_machine = self._choice.machine(self._choice.best(), resources.site.machine_label)
        self._lease = _take_devices(self._choice, resources)
        resources.hold(self._lease)
        for leftover in ownership.end_processes(ownership.abandoned, None, 2):
            resources.say(f"ended {leftover}, left by a run that is gone")
        self.afterwards = resources.cleanup.enter_context(
            ExitStack()
        )  # once the watchdog has ended the processes
        self.watchdog = resources.guard(preset)
        self._env = os.environ | preset.env
        if preset.launch.requirements:
            environment = ensure_environment(
                preset.launch,
                resources.say,
                resources.site.root,
                env=ownership.marked_env(self.watchdog.mark),
                warn=resources.notes.append,
                hold=lambda folder: resources.cleanup.enter_context(in_use(folder)),
                log=resources.log.with_name(resources.log.name.replace("server", "install")),
            )
            self._env = activated(environment, self._env)
        self._was_free = _free_mib(self._choice)

    def settle(self) -> None:
        """Waits until its GPUs are fit for a boot, and unlocks the others."""
        choice = Choice.of(self._preset, self._machine_gpus) if self._preset.before else self._choice
        _settle_gpus(choice, self._lease, self._resources, self._was_free)

    def spawn(self, flags: Mapping[str, Any]) -> Owned:
        """Starts the server, with more `flags` than its preset has."""
        resources = self._resources
        preset = self._preset.model_copy(update={"server": merge(self._preset.server, flags)})
        gpus = [sensor.gpu for sensor in resources.gpus]
        if not preset.launch.image:
            env = visibility.confined_to(gpus, self._env)
            return ServerProcess(preset, env, resources, self.watchdog)
        from .container import ServerContainer

        return ServerContainer(preset, gpus, resources, self.watchdog)
