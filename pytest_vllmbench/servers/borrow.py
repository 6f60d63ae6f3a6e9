"""Using the server that `vllmbench up` keeps, in place of a boot."""

from dataclasses import dataclass, field

from ..host import devices
from ..host.machine import local_machine
from ..presets.schema import Preset
from ..records.identity import Identity
from ..records.raw import digest
from . import ownership
from .connection import Connection
from .kept import Kept, State
from .resources import Resources
from .staleness import edited_since, setup_of, targets_of


@dataclass
class KeptServer:
    """Stands in for a process or a container, which belongs to its keeper."""

    kept: Kept
    port: int
    pid: int | None
    env: dict[str, str] = field(default_factory=dict)

    def ending(self) -> str | None:
        lives = self.kept.is_up and (self.pid is None or ownership.alive(self.pid))
        return None if lives else "that `vllmbench up` kept has ended"

    def check_port(self) -> None:
        """Its keeper has done so."""

    def identity(self) -> Identity:
        return {}

    def reap(self) -> None:
        self.kept.touch()


def asked_with(preset: Preset) -> str:
    return digest([preset.sampling.model_dump(), preset.client.extra_body])


def _difference(state: State, preset: Preset, resources: Resources) -> str | None:
    now = setup_of(preset, resources.site.root)
    if keys := sorted(key for key in now.keys() | state.setup.keys() if now.get(key) != state.setup.get(key)):
        return f"it differs in {', '.join(keys[:5])}"
    for path, then, now_at in zip(state.watched, state.targets, targets_of(state.watched), strict=False):
        if then != now_at:
            return f"{path} now leads to {now_at}"
    edited = edited_since(state.watched, state.started, resources.site.root)
    return f"{edited} has changed since it booted" if edited else None


def borrow(kept: Kept, preset: Preset, resources: Resources) -> tuple[Connection, State] | None:
    """None unless it is up, and is the very server that the preset would start."""
    if not kept.is_up:
        return None
    kept.take_turn(preset.timeouts.lock, resources.say)
    state = kept.state
    if why := _difference(state, preset, resources) if state else "it has stopped":
        kept.turn.release()
        resources.say(f"the kept server is not used: {why}")
        return None
    assert state
    resources.cleanup.callback(kept.turn.release)
    resources.gpus = devices.with_ids(state.gpus)
    label = resources.site.machine_label
    resources.own_machine = local_machine([sensor.gpu for sensor in resources.gpus], label)
    connection = Connection(preset, KeptServer(kept, state.port, state.pid), kept.log)
    resources.cleanup.callback(connection.close)
    sampler = resources.start_sensors(measure_idle=False)
    connection.wait_until_ready(resources.say)
    if state.asked == asked_with(preset):
        connection.session.description = state.description
    else:
        connection.describe(preset.server, resources.say)
    if state.pid:
        sampler.follow(state.pid)
    resources.say("using the server that `vllmbench up` keeps")
    resources.notes.append("this run used the server that `vllmbench up` keeps, and so no fresh boot")
    return connection, state
