"""A server on several nodes. This host is the first, and `launch.nodes` names the others."""

from contextlib import closing
from pathlib import Path
from typing import Any

from ..errors import ServerError
from ..host.machine import gpu_facts, slug
from ..host.remote import Remote
from ..presets.schema import Host, Preset
from ..records.identity import Identity
from .connection import Launched, Owned
from .node import Node
from .ports import claim_port
from .resources import Resources, Site


def other_nodes(preset: Preset, site: Site) -> dict[str, Host]:
    for name in preset.launch.nodes:
        if name not in site.ssh:
            raise ServerError(
                f"launch.nodes: '{name}' is this host, or has no `ssh` in hosts.yaml; name only the other nodes"
            )
    return {name: site.hosts[name] for name in preset.launch.nodes}


def watch_others(preset: Preset, resources: Resources) -> None:
    """Locks and senses all GPUs of nodes that Ray or someone else has started."""
    for name, host in other_nodes(preset, resources.site).items():
        remote = resources.cleanup.enter_context(closing(Remote(host.ssh or "")))
        gpus = [sensor.gpu for sensor in remote.discover()]
        ids = [gpu.id for gpu in gpus]
        remote.lock(ids, resources.holder, preset.timeouts.lock, resources.say)
        resources.add_node(name, remote.ssh, ids, gpu_facts(gpus), measure_idle=False)


class _Whole:
    """The server of the first node, which ends when any other node does."""

    def __init__(self, head: Owned, nodes: list[Node], identity: Identity) -> None:
        self._head, self._nodes, self._identity = head, nodes, identity
        self.port, self.pid, self.env = head.port, head.pid, head.env
        self.check_port, self.reap = head.check_port, head.reap
        self._killed = False
        for node in nodes:
            node.on_ending = self._give_up

    def _give_up(self) -> None:
        """The others would wait for the lost node until a timeout, and hold their GPUs."""
        if not self._head.ending():
            self._killed = True
            self._head.kill()

    def ending(self) -> str | None:
        own = self._head.ending()
        lost = " and ".join(node.why_it_ended() for node in self._nodes if node.ending)
        if not lost:
            return own
        return f"{own}, and lost {lost}" if own and not self._killed else f"lost {lost}"

    def identity(self) -> Identity:
        return self._head.identity() | self._identity


class Cluster:
    """Locks the other nodes when it is made. With none, it does nothing."""

    def __init__(self, preset: Preset, resources: Resources) -> None:
        self._preset, self._resources = preset, resources
        self._nodes: list[Node] = []
        self._identity: Identity = {}
        self.flags: dict[str, Any] = {}  # that join the nodes
        if preset.uses_ray:
            watch_others(preset, resources)
            return
        for name, host in other_nodes(preset, resources.site).items():
            log = resources.log.with_name(f"{resources.log.stem}-{slug(name)}.log")
            node = Node(name, host, log, resources.site.say)
            resources.cleanup.callback(node.close, preset.timeouts.stop)
            self._nodes.append(node)
            seen_as = node.begin("reserve", preset, resources.site.root)["head"]
            self.flags.setdefault("master-addr", preset.server.get("master-addr", seen_as))
        if self._nodes:
            self.flags["master-port"] = preset.server.get("master-port") or claim_port(resources.cleanup)
            self.flags["nnodes"] = preset.node_count

    @property
    def logs(self) -> list[Path]:
        return [node.log for node in self._nodes if node.log]

    def start_others(self) -> None:
        samplers = []
        for node in self._nodes:
            settled = node.ask(settle=True)
            samplers.append(self._resources.add_node(node.name, node.ssh, settled["gpus"], settled["facts"]))
        for rank, (node, sampler) in enumerate(zip(self._nodes, samplers, strict=True), 1):
            started = node.ask(
                flags=self.flags | {"node-rank": rank, "headless": True, "api-server-count": None}
            )
            identity = started["identity"] | node.own_settings
            self._identity |= {f"node.{node.name}.{key}": value for key, value in identity.items()}
            if started["pid"]:
                sampler.follow(started["pid"])

    def led_by(self, head: Owned) -> Launched:
        return _Whole(head, self._nodes, self._identity) if self._nodes else head
