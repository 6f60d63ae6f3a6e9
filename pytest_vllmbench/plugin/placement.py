"""Which xdist worker may run which preset."""

import os
from collections.abc import Mapping
from typing import Any

import pytest

from ..errors import InputError
from ..presets.schema import Host, Preset
from ..servers.finding import machine_of, other_hosts


def make_paths_absolute(config: pytest.Config) -> None:
    """xdist maps an argument into its copy on another host only if the path is absolute."""
    given = config.invocation_params

    def absolute(argument: str) -> str:
        path, separator, test = argument.partition("::")
        return f"{(given.dir / path).resolve()}{separator}{test}" if os.path.exists(path) else argument

    config.invocation_params = type(given)(
        args=[absolute(str(argument)) for argument in given.args], plugins=given.plugins, dir=given.dir
    )


class Placement:
    """Matches presets to workers by their hosts, and refuses a preset that no worker can run."""

    def __init__(
        self, config: pytest.Config, presets: Mapping[str, Preset], hosts: Mapping[str, Host]
    ) -> None:
        self.presets, self._hosts = presets, hosts
        given = [spec.partition("*")[2] or spec for spec in config.getoption("tx", None) or []]
        distributed = config.getoption("dist", "no") != "no" and bool(given)
        specs = given if distributed else []
        self._targets = [part[4:] for spec in specs for part in spec.split("//") if part.startswith("ssh=")]
        self._has_local = len(self._targets) < len(specs) or not specs
        for preset in presets.values():
            if not config.getoption("collectonly") and not any(self._fits(preset, t) for t in self._places()):
                target = self._ssh_of(preset)
                raise InputError(
                    f"preset {preset.name}: host: runs on {preset.host}; run it there, "
                    f"or add `-d --tx ssh={target} --rsyncdir=.`"
                )

    def _places(self) -> list[str | None]:
        return [*self._targets, *([None] if self._has_local else [])]

    def _ssh_of(self, preset: Preset) -> str | None:
        return self._hosts[preset.host].ssh if preset.host else None

    def _fits(self, preset: Preset | None, target: str | None) -> bool:
        """`target` is a worker's ssh target, or None for this host."""
        wanted = self._ssh_of(preset) if preset else None
        if preset is None or wanted is None:
            return target is None or not self._has_local
        if target is not None:
            return machine_of(target) == machine_of(wanted)
        if any(self._fits(preset, other) for other in self._targets):
            return False
        return bool(preset.launch.url) or preset.host not in other_hosts(self._hosts)

    def allows(self, preset: str | None, node: Any) -> bool:
        return self._fits(self.presets.get(preset or ""), node.gateway.spec.ssh)
