"""Our end of another node of a server. Over ssh it runs `node_agent`, which needs this plugin there."""

import json
import os
import queue
import shlex
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..errors import ServerError
from ..presets.flags import merge
from ..presets.library import with_variables
from ..presets.schema import Host, Preset
from ..progress import Say
from ..records.identity import Identity
from ..redact import known_secrets, scrub
from . import bootlog
from .identity import settings_identity

NEWS = "vllmbench-news "  # starts each line of the agent, since a login script may talk too
SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=5", "ServerAliveCountMax=6")
CLEANUP_SECONDS = 15.0


def release() -> str:
    return version("pytest-vllmbench")


class Node:
    """One other node. All that its agent has started ends when `close` is called, or when we die."""

    def __init__(self, name: str, host: Host, log: Path | None, say: Say) -> None:
        self.name, self.ssh, self.log = name, host.ssh or "", log
        self.ending = ""  # how its server or its agent ended
        self.on_ending: Callable[[], None] = lambda: None
        self._host, self._say = host, say
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._last_line = ""
        options = [word for option in SSH_OPTIONS for word in ("-o", option)]
        try:
            self._process = subprocess.Popen(
                ["ssh", *options, *shlex.split(self.ssh), f"{host.python} -m {__name__}_agent"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise ServerError(f"ssh could not be run: {error.strerror}") from None
        self._reader = threading.Thread(target=self._listen, daemon=True)
        self._reader.start()

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            if NEWS not in line:
                self._last_line = line.strip() or self._last_line
            elif line.endswith("\n"):
                self._take(json.loads(line.partition(NEWS)[2]))
        self._end(f"was lost ({self._last_line or 'its ssh connection closed'})")
        self._answers.put({"error": f"`ssh {self.ssh}` {self.ending}; {self._needs}"})

    @property
    def _needs(self) -> str:
        return (
            f"it must work with no password, and `{self._host.python}` there must have pytest-vllmbench "
            f"{release()}; `python` in hosts.yaml names another one"
        )

    def _take(self, news: dict[str, Any]) -> None:
        if "log" in news:
            with suppress(OSError), open(self.log or os.devnull, "a", encoding="utf-8") as log:
                log.write(scrub(news["log"]))
        elif "say" in news:
            self._say(news["say"])
        elif "ending" in news:
            self._end(news["ending"])
        else:
            self._answers.put(news)

    def _end(self, how: str) -> None:
        if not self.ending:
            self.ending = how
            self.on_ending()

    def ask(self, **order: Any) -> dict[str, Any]:
        """Gives an order, and waits for the answer. The agent keeps to the preset's timeouts."""
        assert self._process.stdin
        with suppress(OSError):  # the answer will tell why
            print(json.dumps(order), file=self._process.stdin, flush=True)
        answer = self._answers.get()
        if "error" in answer:
            raise ServerError(f"node {self.name}: {answer['error']}")
        return answer

    def _own_env(self, name: str) -> dict[str, str]:
        return with_variables(Preset(name=name, env=self._host.env), os.environ).env

    @property
    def own_settings(self) -> Identity:
        """What hosts.yaml sets for this node alone."""
        env = self._own_env(self.name)
        return settings_identity(Preset(env=env), {}, env)

    def begin(self, task: str, preset: Preset, root: Path) -> dict[str, Any]:
        """Has it "reserve" its devices for a preset, or only "check" that it could."""
        name = f"{preset.name} on {self.name}"
        own = merge(preset.stated, {"env": self._own_env(name), "host": None, "name": name})
        return self.ask(task=task, release=release(), preset=own, root=str(root), secrets=known_secrets())

    def why_it_ended(self) -> str:
        log = self.log.read_text("utf-8") if self.log and self.log.exists() else ""
        cause = f": {bootlog.cause(log)} (its log is {self.log})" if log else ""
        return f"node {self.name}, which {self.ending}{cause}"

    def close(self, grace: float = 0.0) -> None:
        self.on_ending = lambda: None
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(grace + CLEANUP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._reader.join(1)
