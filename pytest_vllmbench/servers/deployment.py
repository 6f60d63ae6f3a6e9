"""One boot of a preset, from its start until it is stopped or lost."""

import os
from pathlib import Path
from typing import Any

from ..client.session import Session
from ..errors import ServerError, ServerLost
from ..files import require_writable
from ..presets.library import require_model, with_variables
from ..presets.lint import broken_rules, near_misses
from ..presets.patches import read_patches
from ..presets.schema import Preset
from ..records.identity import Identity
from ..records.results import Boot
from ..redact import scrub
from .attach import attach
from .borrow import borrow
from .connection import Connection, endpoint_of
from .identity import asked_for, identify
from .installation import unloaded
from .kept import Kept
from .launch import launch
from .resources import Resources, Site
from .topology import unseen_counters

_DRAFT_FLAGS = ("speculative-config.method", "spec-method", "speculative-config.model", "spec-model")


def ready_to_boot(written: Preset) -> Preset:
    """With its variables filled in. Raises if its own settings forbid a boot."""
    require_model(written)
    preset = with_variables(written, os.environ)
    if broken := broken_rules(preset):
        raise ServerError("; ".join(broken))
    endpoint_of(preset, preset.launch.url or "")
    return preset


class Deployment:
    """Starts a server once, knows whether it still lives, and stops it."""

    def __init__(self, preset: Preset, site: Site, log: Path, variant: str = "") -> None:
        self.preset, self.variant = preset, variant
        self.resources = Resources(f"{preset.name} {variant}".strip(), site, log)
        self.identity: Identity = {}
        self._settings: Identity = {}
        self.boot_facts: dict[str, float] = {}
        # What checks have found out on this boot, each under its own key.
        self.learned: dict[object, Any] = {}
        self.patched_files: dict[str, list[str]] = {}
        self.foreign_graph = ""
        self.lost = ""
        self.stopping = self.stopped = False
        self._connection: Connection | None = None
        self._kept: Kept | None = None
        self._log_lines: dict[str, str | None] = {}

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            raise ServerLost(f"{self.preset.name} cannot be used: {self.lost}")
        return self._connection

    @property
    def session(self) -> Session:
        return self.connection.session

    @property
    def draft_method(self) -> str:
        """Empty where no speculation is configured, or its flags cannot be seen."""
        return next(filter(None, (self.identity.get(f"server.{flag}") for flag in _DRAFT_FLAGS)), "")

    @property
    def boot(self) -> Boot:
        return Boot(
            self.variant,
            self.identity,
            scrub(self.lost),
            self._log_lines,
            round(self.boot_facts.get("boot_s", 0.0), 1),
            bool(self._kept),
            [key for key, modules in self._unloaded().items() if modules == self.patched_files[key] != []],
            {} if self.identity else self._settings,
        )

    def _unloaded(self) -> dict[str, list[str]]:
        return unloaded(self.patched_files, self._kept.log if self._kept else self.resources.log)

    @property
    def notes(self) -> list[str]:
        unused = [
            f"the server never loaded {', '.join(modules)}, so that part of {self.identity[key]} had no effect"
            for key, modules in self._unloaded().items()
            if modules
        ]
        return [*self.resources.notes, *unused]

    def start(self, machine_gpus: int | None = None, fresh: bool = False) -> None:
        """Unless it must be `fresh`, it may be one that `vllmbench up` keeps."""
        try:
            preset = ready_to_boot(self.preset)
            self._settings = asked_for(preset)
            read_patches(preset, self.resources.site.root)  # before it waits for a GPU
            for warning in near_misses(preset):
                self.resources.say(warning)
            require_writable(self.resources.log.parent).mkdir(parents=True, exist_ok=True)
            if not fresh and self._borrow(preset):
                return
            if preset.launch.url:
                started = attach(preset, self.resources)
            else:
                started = launch(preset, self.resources, machine_gpus)
            started.connection.describe(preset.server | started.setup.flags, self.resources.say)
            self._note_unseen_nodes(preset.model_copy(update={"server": preset.server | started.setup.flags}))
            if unseen := unseen_counters(started.connection.session):
                self.resources.notes.append(unseen)
            self.identity, self.boot_facts = identify(preset, started, self.resources)
            self.patched_files = started.patched_files
            self.foreign_graph = started.foreign_graph
            self._connection = started.connection
        except BaseException as error:
            self.lost = str(error) if isinstance(error, Exception) else ""
            self.stop()
            raise

    def _note_unseen_nodes(self, live: Preset) -> None:
        resources = self.resources
        if live.may_span_nodes and 0 < len(resources.gpus) < live.world_size and not resources.nodes:
            resources.has_unseen_nodes = True
            resources.notes.append(
                "the server's other nodes are not locked or sensed, so it has no energy or GPU memory figures; "
                "name them in launch.nodes"
            )

    def _borrow(self, preset: Preset) -> bool:
        if preset.launch.url or self.resources.site.kept is None:
            return False
        kept = Kept(self.resources.site.kept, preset.name)
        if (found := borrow(kept, preset, self.resources)) is None:
            return False
        (self._connection, state), self._kept = found, kept
        self.identity = state.identity | self.session.description.as_identity()
        self.boot_facts = {"kv_tokens": state.kv_tokens} if state.kv_tokens else {}
        self.patched_files = state.patched_files
        self.foreign_graph = state.foreign_graph
        return True

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopping = True
        try:
            if self._connection:  # before the stop, whose own complaints are no fault of the run
                self._log_lines = self._connection.search_log(
                    [*self.preset.log.forbid, *self.preset.log.require]
                )
            if self._kept and self.lost:
                self._kept.stop()
        finally:
            self.resources.release()
            self.stopping, self.stopped = False, True

    def check_alive(self, suspected: bool) -> None:
        """Raises if the server is gone. Only where it is `suspected` does that cost a request."""
        if not (self.lost or self.stopped) and (suspected or self.connection.has_ended()):
            self.lost = self.connection.trouble() or ""
            if self.lost:
                self.stop()
        if self.lost:
            raise ServerLost(f"unstable: {self.lost}")
