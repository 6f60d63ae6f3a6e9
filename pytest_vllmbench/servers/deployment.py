"""One preset, brought up on its own devices and watched until it is stopped."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import ServerError, ServerLost
from ..host import devices, locks
from ..host.allocation import candidate_gpus, gpus_in_use, wait_until_fit
from ..host.gpu import Sensor
from ..host.machine import local_machine, remote_machine
from ..host.sampler import Sampler
from ..presets.library import require_model, with_variables
from ..presets.lint import broken_rules
from ..presets.schema import VISIBILITY_NAMES, Preset
from ..progress import Say
from ..records.results import Identity, Machine
from ..redact import scrub_data
from . import bootlog, hooks, live, ownership
from .checkout import source_identity
from .environment import ensure_environment
from .identity import model_revision, settings_identity
from .process import ServerProcess
from .server import Launched, Server, api_url
from .watchdog import Watchdog


@dataclass(frozen=True)
class Site:
    """Where a run takes place."""

    root: Path
    say: Say
    machine_label: str | None = None
    controller: int | None = None  # the pid of a local xdist controller


class Deployment:
    """What the `vllm_server` fixture gives: `url`, `model`, `context_limit`, `identity`, `log`."""

    server: Server

    def __init__(self, preset: Preset, site: Site, folder: Path) -> None:
        self.preset, self.site, self.folder = preset, site, folder
        self.machine: Machine | None = None
        self.identity: Identity = {}
        self.boot_facts: dict[str, float] = {}
        self.telemetry: dict[str, dict[str, float]] = {}
        self.notes: list[str] = []
        self.errors: list[str] = []
        self.boots = 0
        self.lost: str | None = None
        self.stopping = False
        self.regression_confirmed = False
        self._gpus: list[Sensor] = []
        self._sampler: Sampler | None = None
        self._cleanup = ExitStack()

    @property
    def url(self) -> str:
        return self.server.session.endpoint.url

    @property
    def model(self) -> str:
        return self.server.session.model

    @property
    def context_limit(self) -> int | None:
        return self.server.session.context_limit

    @property
    def log(self) -> str:
        return self.server.read_log()

    @property
    def draft_method(self) -> str:
        """Empty where no speculation is configured, or its flags cannot be seen."""
        flags = ("speculative-config.method", "spec-method", "speculative-config.model", "spec-model")
        return next(
            (self.identity[f"server.{flag}"] for flag in flags if f"server.{flag}" in self.identity), ""
        )

    def _say(self, message: str) -> None:
        self.site.say(f"{self.preset.name}: {message}")

    def start(self) -> None:
        require_model(self.preset)
        preset = with_variables(self.preset, os.environ)
        if broken := broken_rules(preset):
            raise ServerError("; ".join(broken))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.boots += 1
        try:
            if preset.launch.url:
                self._attach(preset, api_url(preset.launch.url))
            else:
                self._launch(preset)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._sampler, self.stopping = None, True
        try:
            self._cleanup.close()
        finally:
            self.stopping = False

    def restart(self) -> None:
        self.stop()
        try:
            self.start()
        except ServerError as error:
            self.lost = f"a second boot failed: {error}"
            raise ServerLost(f"unstable: {self.lost}") from None

    def check_alive(self) -> None:
        """Call after something failed. Raises if the server was the cause."""
        if self.lost is None and (trouble := self.server.trouble()):
            self.lost = trouble
            self.stop()
        if self.lost:
            raise ServerLost(f"unstable: {self.lost}")

    @contextmanager
    def sensing(self, phase: str | None = None) -> Iterator[dict[str, float]]:
        """Sensor figures for the block, filled when it ends. There are none for a remote server."""
        if self._sampler is None:
            yield {}
            return
        with self._sampler.window() as figures:
            if phase:
                self.telemetry[phase] = figures
            yield figures

    def _hold(self, names: list[str], count: int, preset: Preset) -> list[str]:
        lease = locks.lease(names, count, f"preset {preset.name}", preset.timeouts.lock, self._say)
        self._cleanup.callback(lease.release)
        return lease.devices

    def _guard(self, preset: Preset) -> tuple[Watchdog, Path]:
        log = self.folder / ("server.log" if self.boots == 1 else f"server-{self.boots}.log")
        watchdog = Watchdog(log, self.site.controller)
        self._cleanup.callback(lambda: self.errors.extend(watchdog.finish(preset.timeouts.stop)))
        return watchdog, log

    def _run_hooks(self, preset: Preset, watchdog: Watchdog) -> None:
        watchdog.order(after=preset.after, folder=str(self.site.root), hook_limit=preset.timeouts.hook)
        for command in preset.before:
            self._say(f"before: {command}")
            hooks.run("before", command, self.site.root, preset.timeouts.hook)

    def _sense(self, measure_idle: bool) -> Sampler:
        self._sampler = Sampler([sensor.gpu.id for sensor in self._gpus], measure_idle)
        self._cleanup.callback(self._sampler.close)
        return self._sampler

    def _take_gpus(self, preset: Preset) -> None:
        candidates = {sensor.gpu.id: sensor for sensor in candidate_gpus(preset)}
        pinned = bool(VISIBILITY_NAMES & preset.env.keys())
        count = len(candidates) if pinned else preset.gpus_needed
        if 0 < len(candidates) < max(count, preset.gpus_needed):
            raise ServerError(
                f"it needs {preset.gpus_needed} GPUs, and {len(candidates)} can be used here; "
                "lower its parallelism, or set hardware.gpus"
            )
        # With no GPU in sight the CPU is the device, and runs take turns on it.
        held = self._hold(list(candidates) or ["cpu"], count if candidates else 1, preset)
        self._gpus = [candidates[name] for name in held if name in candidates]
        self.machine = local_machine([sensor.gpu for sensor in self._gpus], self.site.machine_label)

    def _launch(self, preset: Preset) -> None:
        self._take_gpus(preset)
        if removed := ownership.end_processes(ownership.abandoned, None, 2):
            self._say(f"ended {removed} process(es) left by a run that is gone")
        afterwards = self._cleanup.enter_context(ExitStack())  # once the watchdog has ended the processes
        watchdog, log = self._guard(preset)
        env = devices.confined_to([sensor.gpu for sensor in self._gpus], os.environ | preset.env)
        if preset.launch.requirements:
            environment = ensure_environment(preset.launch, self._say, ownership.marked_env(watchdog.mark))
            env |= {
                "VIRTUAL_ENV": str(environment),
                "PATH": f"{environment / 'bin'}{os.pathsep}{env.get('PATH', '')}",
            }
        self._run_hooks(preset, watchdog)
        wait_until_fit(preset, self._gpus, self._say)
        sampler = self._sense(measure_idle=True)
        with self.sensing("boot"):
            self._say(f"booting; the log is {log}")
            launched = self._spawn(preset, env, watchdog)
            started = time.monotonic()
            self.server = Server(preset, launched, log)
            afterwards.callback(self.server.close)
            if launched.pid:
                sampler.follow(launched.pid)
            self.server.wait_until_ready(self._say)
        self.boot_facts = {"boot_s": time.monotonic() - started, **bootlog.facts(self.log)}
        self._say(f"ready after {self.boot_facts['boot_s']:.0f} s")
        self._identify(preset, live.LiveSetup(preset.server, launched.env), launched.identity())

    def _spawn(self, preset: Preset, env: dict[str, str], watchdog: Watchdog) -> Launched:
        if not preset.launch.image:
            return ServerProcess(preset, env, self.site.root, watchdog)
        from .container import ServerContainer

        gpus = [sensor.gpu for sensor in self._gpus]
        vendor = gpus[0].vendor if gpus else None
        return ServerContainer(
            preset, vendor, [gpu.index for gpu in gpus], self.site.root, watchdog, self._say
        )

    def _attach(self, preset: Preset, url: str) -> None:
        parts = urlsplit(url)
        host = "localhost" if live.is_loopback(url) else parts.hostname or ""
        self._hold([f"{host}:{parts.port or parts.scheme}"], 1, preset)
        if preset.before or preset.after:
            self._run_hooks(preset, self._guard(preset)[0])
        setup = live.local_process(url) or live.LiveSetup()
        self.machine = remote_machine(host, self.site.machine_label)
        if setup.pid:
            self._gpus = gpus_in_use(
                Preset(server=setup.flags, hardware=preset.hardware), setup.pid, setup.env or {}
            )
            self.machine = local_machine([sensor.gpu for sensor in self._gpus], self.site.machine_label)
            self._sense(measure_idle=False)
        self.server = Server(preset)
        self._cleanup.callback(self.server.close)
        self.server.wait_until_ready(self._say)
        if self._sampler and setup.pid:
            self._sampler.follow(setup.pid)
        rows = live.undeclared(preset, setup)
        reported = live.reported_flags(self.server.card, self.server.session.scrape().cache_config)
        given = setup.flags
        setup.flags = reported | given
        by_name = preset.model == self.server.card["id"]
        differing, unseen = live.drift(
            preset, setup, None if by_name else self.server.card.get("root") or self.model
        )
        if rows := differing + rows:
            raise ServerError(
                f"the server at {url} is not the one that the preset declares:\n{live.drift_table(rows)}\n"
                "restart it as declared, or update the preset with `vllmbench preset snapshot`"
            )
        if unseen:
            self.notes.append(f"declared, and not visible on the attached server: {', '.join(unseen)}")
        source = source_identity(Path(setup.program), setup.env) if setup.env else {}
        self._identify(preset, live.LiveSetup(given if setup.whole else setup.flags, setup.env), source)

    def _identify(self, preset: Preset, setup: live.LiveSetup, origin: Identity) -> None:
        server = self.server
        model = server.card.get("root") or self.model
        cache = server.session.scrape().cache_config
        if cache.get("kv_cache_size_tokens", "").isdigit():
            self.boot_facts["kv_tokens"] = float(cache["kv_cache_size_tokens"])
        local = self.machine is not None and self.machine.facts["client"] == "local"
        found = {
            "engine": server.session.engine,
            "version": server.version,
            "model": model,
            "model.revision": model_revision(model, setup.flags.get("revision"), self.site.root)
            if local
            else None,
            "context_limit": self.context_limit,
            "driver": next((sensor.gpu.driver for sensor in self._gpus), None),
            "boot.kv_tokens": round(self.boot_facts.get("kv_tokens", 0)),
            "boot.compile_cache": bootlog.compile_cache(self.log),
        }
        identity = scrub_data({key: str(value) for key, value in found.items() if value} | origin)
        self.identity = identity | settings_identity(preset, setup.flags, setup.env or {})
