"""Running uv with the package sources that pip is set up to use."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..errors import ServerError
from ..files import MIB
from ..presets.schema import Launch
from ..progress import Heartbeat, Say

QUOTED_BYTES = 1200
_NO_NETWORK = re.compile(
    r"error sending request|Could not resolve host|Failed to connect|timed out|server error \(5"
    r"|[Nn]etwork\s+(connectivity\s+is|was)\s+disabled"
)


class UvFailed(ServerError):
    """Its message is the end of what uv printed."""

    printed = ""  # all of it, up to a limit

    @property
    def found_nothing(self) -> bool:
        """Tells whether its sources answered, and have no such version."""
        return "No solution found" in self.printed

    @property
    def is_offline(self) -> bool:
        return bool(_NO_NETWORK.search(str(self)))


def pip_sources(listing: str) -> list[str]:
    """uv's options for the package sources in the output of `pip config list`, which uv does not read."""
    settings = {
        key: str(ast.literal_eval(value)) for key, value in re.findall(r"(?m)^([^=\s]+)=(['\"].*)$", listing)
    }
    options = []
    for name in ("index-url", "extra-index-url", "find-links"):
        given = [os.environ.get("PIP_" + name.upper().replace("-", "_"))]
        given += [settings.get(f"{section}.{name}") for section in ("install", "global")]
        for source in next(filter(None, given), "").split():
            options += [f"--{name}", source]
    return options


def _pip_config() -> str:
    for pip in ([sys.executable, "-m", "pip"], [shutil.which("pip") or "pip"]):
        try:
            return subprocess.run([*pip, "config", "list"], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            continue
    return ""


@dataclass
class Uv:
    """uv, as one preset's requirements are resolved and installed with it."""

    launch: Launch
    root: Path  # from which a relative requirement counts
    say: Say
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def python_version(self) -> str:
        return self.launch.python or f"{sys.version_info.major}.{sys.version_info.minor}"

    @property
    def python(self) -> str:
        return sys.executable if sys.version.startswith(f"{self.python_version}.") else self.python_version

    @cached_property
    def sources(self) -> list[str]:
        return ["--index-strategy", "unsafe-best-match", *pip_sources(_pip_config())]  # as pip chooses

    def run(self, arguments: Sequence[str], patient: bool = True) -> None:
        """Raises UvFailed. Unless it is `patient`, it gives up on the network at once."""
        from uv import find_uv_bin

        hurry = {} if patient else {"UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "10"}
        heartbeat = Heartbeat(self.say)
        with tempfile.TemporaryFile() as output:

            def tail() -> str:
                start = max(0, os.fstat(output.fileno()).st_size - QUOTED_BYTES)
                return os.pread(output.fileno(), QUOTED_BYTES, start).decode(errors="replace").strip()

            with subprocess.Popen(
                [find_uv_bin(), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.root,
                env={**os.environ, **self.env, **hurry},
            ) as process:
                while process.returncode is None:
                    try:
                        process.wait(1)
                    except subprocess.TimeoutExpired:
                        heartbeat.beat(lambda: "installing: " + tail().rpartition("\n")[2].strip())
            if process.returncode:
                failure = UvFailed(tail())
                failure.printed = os.pread(output.fileno(), 8 * MIB, 0).decode(errors="replace")
                raise failure

    def run_with_sources(self, arguments: Sequence[str], patient: bool = True) -> None:
        """Tries `launch.extra_index` only where pip's own sources are not enough."""
        index = self.launch.extra_index
        try:
            self.run([*arguments, *self.sources], patient)
        except UvFailed as first:
            if not index or first.is_offline:
                raise
            try:
                self.run([*arguments, *self.sources, "--extra-index-url", index], patient)
            except UvFailed as second:
                first.args = (f"{first}\nwith {index}:\n{second}",)
                first.printed += f"\nwith {index}:\n{second.printed}"
                raise first from None
