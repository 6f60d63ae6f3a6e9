"""Our end of the agent on another host. Nothing is installed there: it needs only ssh and python3.

Only the GPU's sensors are read there. A lock on that host lasts as long as the ssh connection. If ssh
fails, the run goes on and says what it did not see.
"""

import json
import os
import select
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from ..errors import ServerError
from ..files import MIB
from ..progress import Say
from .gpu import Gpu, Reading, Sensor
from .locks import Queue
from .processes import Process

T = TypeVar("T")
ANSWER_LIMIT = 60.0
_MODULES = (
    "errors files progress host/gpu host/nvml host/sysfs host/devices host/locks host/processes host/agent"
)
_BOOTSTRAP = """
import json, pathlib, sys, tempfile
with tempfile.TemporaryDirectory() as folder:
    for name, source in json.loads(sys.stdin.readline()).items():
        path = pathlib.Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, "utf-8")
    sys.path.insert(0, folder)
    from sent.host.agent import serve
serve()
"""


def _sources() -> dict[str, str]:
    package = Path(__file__).parent.parent
    paths = {f"sent/{module}.py": package / f"{module}.py" for module in _MODULES.split()}
    paths["pynvml.py"] = Path(sys.modules[pynvml.nvmlInit.__module__].__file__ or "")
    return {name: path.read_text("utf-8") for name, path in paths.items()}


@dataclass
class RemoteSensor:
    """A card of another host."""

    gpu: Gpu
    remote: "Remote"

    def read(self) -> Reading:
        return self.remote.ask(Reading, "read", self.gpu.id)


class Remote:
    """A host that ssh reaches. Its methods are those of the modules that look at this host."""

    def __init__(self, ssh: str) -> None:
        self.ssh = ssh
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115  closed with the connection
        command = [
            "ssh",
            "-o",
            "BatchMode=yes",
            *shlex.split(ssh),
            shlex.join(["python3", "-I", "-c", _BOOTSTRAP]),
        ]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._complaints, start_new_session=True,
                env={name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"},
            )  # fmt: skip
        except OSError as error:
            raise ServerError(f"ssh could not be run: {error.strerror}") from None
        assert self._process.stdin
        assert self._process.stdout
        self._questions, self._answers = self._process.stdin, self._process.stdout
        self._send(_sources())

    @property
    def handles(self) -> list[int]:
        """A process that is given these keeps the agent, and so its locks, alive."""
        return [self._questions.fileno()]

    def _send(self, message: object) -> None:
        with suppress(OSError):  # the missing answer will tell why
            self._questions.write(json.dumps(message).encode() + b"\n")
            self._questions.flush()

    def ask(self, kind: type[T], question: str, *arguments: object) -> T:
        import msgspec  # the sampler starts for each boot, and seldom needs it

        self._send([question, *arguments])
        said = bytearray()
        while select.select([self._answers], [], [], ANSWER_LIMIT)[0] and (
            piece := os.read(self._answers.fileno(), MIB)
        ):
            said += piece
            if said.endswith(b"\n") and b"answer " in said:  # a login script may have talked first
                return msgspec.json.decode(said.partition(b"answer ")[2], type=kind)
        self._complaints.seek(0)
        last = "".join(self._complaints.read().decode(errors="replace").strip().splitlines()[-1:])
        raise ServerError(
            f"`ssh {self.ssh}` gave no answer ({last or 'it timed out'}); it must work with no password, and "
            "find Python 3.10 or later there"
        )

    def discover(self, maker: str | None = None) -> list[Sensor]:
        return [RemoteSensor(gpu, self) for gpu in self.ask(list[Gpu], "gpus", maker)]

    def possible_servers(self, port: int) -> list[Process]:
        return self.ask(list[Process], "possible_servers", port)

    def family(self, pid: int) -> list[int]:
        return self.ask(list[int], "family", pid)

    def names(self, pids: Iterable[int]) -> list[str]:
        return self.ask(list[str], "names", list(pids))

    def containers(self) -> list[dict[str, Any]]:
        return self.ask(list[dict[str, Any]], "containers")

    def lock(self, devices: Sequence[str], holder: str, limit: float, say: Say) -> None:
        queue = Queue(limit, say)
        while obstacle := self.ask(str, "lock", devices, holder):
            queue.wait(obstacle)

    def close(self) -> None:
        for file in (self._questions, self._answers, self._complaints):
            with suppress(OSError):
                file.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
