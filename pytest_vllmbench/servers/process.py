"""A server that runs as a process of ours."""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import ServerError
from ..presets.patches import read_patches
from ..presets.schema import Preset
from ..records.identity import Identity
from . import ownership
from .checkout import source_identity
from .compile_cache import ROOT
from .installation import Installation, survey_identity, survey_launcher
from .overlay import overlay_of
from .ports import LOOPBACK, claim_port, listeners
from .probe import interpreter
from .resources import Resources
from .survey import Survey, survey_here
from .watchdog import Watchdog

DATE_PIN = ("VLLM_SYSTEM_START_DATE", "2026-01-01")  # gpt-oss would have today's date in each prompt
LAUNCH_ENV = dict([DATE_PIN], VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", PYTHONUNBUFFERED="1")


def find_program(preset: Preset, env: Mapping[str, str], folder: Path) -> str:
    name = os.path.expanduser(preset.program[0])
    if program := shutil.which(
        str(folder / name) if "/" in name else name,
        path=os.pathsep.join(str(folder / entry) for entry in env.get("PATH", os.defpath).split(os.pathsep)),
    ):
        return program
    raise ServerError(
        f"launch.command: '{preset.program[0]}' was not found, or is not executable; "
        "install it, or use launch.requirements or launch.image"
    )


class ServerProcess:
    """A process that we started."""

    def __init__(
        self, preset: Preset, env: Mapping[str, str], resources: Resources, watchdog: Watchdog
    ) -> None:
        self.port, self._mark = claim_port(resources.cleanup), watchdog.mark
        self.env = {
            name: value.replace("{port}", str(self.port)) for name, value in (LAUNCH_ENV | dict(env)).items()
        }
        folder = self._folder = resources.site.root
        argv = preset.command_line(LOOPBACK, self.port)
        self._argv = [find_program(preset, self.env, folder), *argv[1:]]
        patches = read_patches(preset, folder)
        self._survey = survey_launcher(self._argv, self.env, folder, patches)
        self._source = source_identity(self._survey.package if self._survey else None)
        overlay = overlay_of(patches, self._survey, argv[0]) if patches else None
        code = survey_identity(self._survey, is_checkout=False) | self._source
        self.installation = Installation(preset, env, resources, overlay, code)
        self.installation.env[ROOT] = self.installation.compile_cache.for_process(env, folder)
        try:
            self._process = subprocess.Popen(
                self._argv,
                env=self.env | self.installation.env | ownership.marked_env(self._mark),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=watchdog.log_pipe,
                stderr=watchdog.log_pipe,
                start_new_session=True,
            )
        except OSError as error:
            raise ServerError(f"launch.command: '{argv[0]}' cannot be run: {error.strerror}") from None
        self.pid: int | None = self._process.pid
        watchdog.order(leader=self._process.pid)

    def ending(self) -> str | None:
        """How it ended, or None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, which the kernel also sends when the host runs out of memory"
        return (
            f"was killed by {signal.Signals(-status).name}"
            if -status in list(signal.Signals)
            else "was killed"
        )

    def check_port(self) -> None:
        ours = {process.pid for process in ownership.marked_processes(self._mark.__eq__, self.pid)}
        owners = listeners(self.port)
        # A launcher may hand the port to a daemon such as Docker's; two owners are never right.
        if owners & ours and owners - ours:
            raise ServerError(
                f"port {self.port} is shared with pid {min(owners - ours)}, which is not our server"
            )

    def identity(self) -> Identity:
        return self._source | self.installation.patches

    def survey(self, argv: Sequence[str] | None, env: Mapping[str, str]) -> Survey | None:
        """Asks anew only where a launcher has led to another Python."""
        if argv is None:  # a Python that merely stands beside a shell script says nothing
            return self._survey if self._survey and self._survey.package else None
        is_same = argv[0] == interpreter(self._argv[0]) and env.get("PYTHONPATH") == self.env.get(
            "PYTHONPATH"
        )
        return self._survey if is_same else survey_here(argv, env, self._folder)

    def kill(self) -> None:
        ownership.end_processes(self._mark.__eq__, self.pid, 0)

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
