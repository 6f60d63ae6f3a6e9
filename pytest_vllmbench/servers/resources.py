"""What a server needs around it: locks, a watchdog, its `before` and `after` commands, and sensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import ServerError
from ..host import cpu, locks, readiness
from ..host.gpu import Sensor
from ..host.remote import Remote
from ..host.sampler import Sampler
from ..host.window import over_nodes
from ..presets.schema import Host, Preset
from ..progress import Say
from ..records.results import Machine
from . import hooks
from .kept import make_room
from .watchdog import Watchdog

PULLED = "VLLMBENCH_PULLED"  # by which an experiment tells each boot what the earlier ones pulled


@dataclass(frozen=True)
class Site:
    """Where a run takes place."""

    root: Path
    say: Say
    machine_label: str | None = None
    controller: int | None = None  # the pid of a local xdist controller
    kept: Path | None = None  # the folder of the servers that `vllmbench up` keeps
    hosts: Mapping[str, Host] = field(default_factory=dict)  # the other ones that ssh reaches
    pulled: set[str] = field(default_factory=set)  # images that must not move between its boots

    @property
    def ssh(self) -> dict[str, str]:
        return {name: host.ssh for name, host in self.hosts.items() if host.ssh}


class Resources:
    """All that one boot holds. `release` gives it back in reverse order, however far the boot came."""

    def __init__(self, name: str, site: Site, log: Path) -> None:
        self.site, self.log, self._name = site, log, name
        self.cleanup = ExitStack()
        self._unlocking = self.cleanup.enter_context(ExitStack())  # last, whenever a lock was taken
        self._leases: list[locks.Lease] = []
        self._watchdog: Watchdog | None = None
        self.remote: Remote | None = None  # the host of an attached server, where ssh reaches it
        self.launched_at = 0.0  # after any install and `before` command
        self.gpus: list[Sensor] = []
        self.attached_to = ""
        self.own_machine: Machine | None = None  # of this node
        self.sampler: Sampler | None = None
        self.nodes: dict[str, Sampler] = {}  # the server's other nodes
        self.node_facts: dict[str, str] = {}
        self.has_unseen_nodes = False
        self.telemetry: dict[str, dict[str, float]] = {}
        self.notes: list[str] = []
        self.errors: list[str] = []

    @property
    def machine(self) -> Machine | None:
        own = self.own_machine
        return Machine(own.name, own.facts | self.node_facts) if own and self.node_facts else own

    def say(self, message: str) -> None:
        self.site.say(f"{self._name}: {message}")

    def make_room(self, devices: Sequence[str], count: int, preset: Preset) -> None:
        if self.site.kept:
            make_room(self.site.kept, devices, count, preset.timeouts.lock, self.say)

    @property
    def holder(self) -> str:
        return f"preset {self._name}"

    def lock(self, devices: Sequence[str], preset: Preset) -> None:
        self.hold(locks.lease(devices, len(devices), self.holder, preset.timeouts.lock, self.say))

    def hold(self, lease: locks.Lease) -> None:
        """The watchdog holds it too, so that no kill frees it before `after` has run."""
        lease.sign(self.holder)
        self._leases.append(lease)
        self._unlocking.callback(
            lambda: lease.leave() if self._watchdog and self._watchdog.is_running else lease.release()
        )
        if self._watchdog:
            self._watchdog.hold(lease.handles)

    @property
    def devices(self) -> list[str]:
        """Those that it has locked."""
        return [device for lease in self._leases for device in lease.devices]

    def guard(self, preset: Preset) -> Watchdog:
        watchdog = self._watchdog = Watchdog(self.log, self.site.controller)
        self.cleanup.callback(lambda: self.errors.extend(watchdog.finish(preset.timeouts.stop)))
        watchdog.hold([handle for lease in self._leases for handle in lease.handles])
        watchdog.hold(self.remote.handles if self.remote else [])
        return watchdog

    def run_hooks(self, preset: Preset, watchdog: Watchdog) -> None:
        root, limit = self.site.root, preset.timeouts.hook
        watchdog.order(after=list(preset.after), folder=str(root), hook_limit=limit)
        for command in preset.before:
            self.say(f"before: {command}")
            try:
                hooks.run("before", command, root, limit, lambda pid: watchdog.order(before_pid=pid))
            except ServerError:
                watchdog.order(before_pid=None)
                raise
            watchdog.order(before_pid=None)

    def start_sensors(self, measure_idle: bool) -> Sampler:
        ssh = self.remote.ssh if self.remote else ""
        self.sampler = Sampler([sensor.gpu.id for sensor in self.gpus], measure_idle, ssh)
        self.cleanup.callback(self.sampler.close)
        return self.sampler

    def add_node(
        self, name: str, ssh: str, gpu_ids: Sequence[str], facts: Mapping[str, str], measure_idle: bool = True
    ) -> Sampler:
        """Makes another node's GPUs part of the machine, and of each sensor figure."""
        sampler = self.nodes[name] = Sampler(gpu_ids, measure_idle, ssh)
        self.cleanup.callback(sampler.close)
        own = {fact: value for fact, value in facts.items() if fact != "client"}
        self.node_facts |= {f"node{len(self.nodes)}.{fact}": value for fact, value in own.items()}
        return sampler

    @contextmanager
    def sensing(self, phase: str | None = None) -> Iterator[dict[str, float]]:
        """Sensor figures for the block, filled when it ends. There are none for a server that we cannot see."""
        if self.sampler is None:
            yield {}
            return
        figures: dict[str, float] = {}
        if phase:
            self.telemetry[phase] = figures
        windows = ExitStack()
        others = [windows.enter_context(sampler.window()) for sampler in self.nodes.values()]
        head = windows.enter_context(self.sampler.window())
        try:
            yield figures
        finally:
            windows.close()
            figures |= over_nodes(head, [*others, {}] if self.has_unseen_nodes else others)

    @property
    def neighbours(self) -> dict[str, float | None]:
        """Who else was on the GPUs during the last `sensing`."""
        found = dict(self.sampler.neighbours) if self.sampler else {}
        for node, sampler in self.nodes.items():
            found |= {f"{name} on {node}": share for name, share in sampler.neighbours.items()}
        return found

    def idle_load(self) -> float | None:
        if any(None in sampler.neighbours.values() for sampler in self.nodes.values()):
            return None  # it is read only on this node
        return readiness.idle_load(self.gpus)

    def busiest_others(self) -> list[str]:
        return cpu.busiest_others(self.sampler.followed if self.sampler else None)

    def release(self) -> None:
        self.sampler = None
        self.cleanup.close()
