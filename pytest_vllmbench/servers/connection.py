"""A server that is ready to be measured, whether we started it or attached to it."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from ..client.control import Control, Refused
from ..client.session import Session
from ..errors import InvalidMeasurement, ServerError
from ..files import MIB
from ..presets.schema import Preset
from ..progress import Heartbeat, Say
from ..records.description import Description
from ..records.findings import Flawed
from ..records.identity import Identity
from ..records.raw import Endpoint, Engine
from ..redact import scrub
from . import bootlog
from .describe import describe, find_task, greeting
from .installation import Installation
from .survey import Survey
from .watchdog import LOG_LIMIT

LOG_READ_LIMIT = 8 * MIB  # of each end of the log
LOG_LAG_LIMIT = 1.5  # seconds; a server that hides its last line costs this on each boot
UNREACHABLE_LIMIT = 15.0
_UNREACHABLE = (
    "the server's log says that it serves, and {url} does not reach it. If it ignores the port that we give it, "
    "set launch.port or use {{port}}; if these tests run in a container, give that the host's network"
)


class Launched(Protocol):
    """A process or a container that we started."""

    port: int
    pid: int | None
    env: dict[str, str]

    def ending(self) -> str | None: ...
    def check_port(self) -> None: ...
    def identity(self) -> Identity: ...
    def reap(self) -> None: ...


class Owned(Launched, Protocol):
    """One that this very process started."""

    installation: Installation

    def kill(self) -> None: ...
    def survey(self, argv: Sequence[str] | None, env: Mapping[str, str]) -> Survey | None:
        """Surveys the Python of the process that serves, which has this command and these variables."""


def api_url(url: str) -> str:
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    return parts._replace(path=path if "/v1" in path or "/openai" in path else f"{path}/v1").geturl()


def endpoint_of(preset: Preset, url: str) -> Endpoint:
    inherited = None if preset.engine == "openai" else os.environ.get("VLLM_API_KEY")
    key = (preset.client.api_key or preset.env.get("VLLM_API_KEY") or inherited or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ServerError("the API key must be one line of ASCII text; check client.api_key or VLLM_API_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    headers |= {name.lower(): value for name, value in preset.client.headers.items()}
    return Endpoint(
        url=api_url(url),
        headers=headers,
        stall=preset.timeouts.stall,
        deadline=preset.timeouts.request,
        ca_file=preset.client.ca_file,
        metrics_urls=tuple(preset.launch.metrics_urls),
    )


class Connection:
    """Our side of one server: waits until it is ready, holds the session, and explains its trouble."""

    session: Session
    engine: Engine

    def __init__(
        self,
        preset: Preset,
        launched: Launched | None = None,
        log: Path | None = None,
        node_logs: Sequence[Path] = (),
    ) -> None:
        self.preset, self.launched, self.log_path = preset, launched, log
        self._node_logs = node_logs
        self._endpoint = endpoint_of(
            preset, f"http://127.0.0.1:{launched.port}" if launched else preset.launch.url or ""
        )
        self.control = Control(self._endpoint)
        self.card: dict[str, Any] = {}
        self.version: str | None = None

    def read_log(self) -> str:
        if self.log_path is None or not self.log_path.exists():
            return ""
        with self.log_path.open("rb") as file:
            head = file.read(LOG_READ_LIMIT)
            file.seek(max(file.tell(), self.log_path.stat().st_size - LOG_READ_LIMIT))
            return (head + file.read()).decode(errors="replace")

    def search_log(self, patterns: Sequence[str]) -> dict[str, str | None]:
        """The first line with each pattern. One that a cut or unreadable log leaves in doubt is left out."""
        if not patterns or self.log_path is None or not self.log_path.exists():
            return {}
        self._await_log(False)
        found: dict[str, str] = {}
        logs = [path for path in (*self._node_logs, self.log_path) if path.exists()]
        for path in logs:
            with path.open(encoding="utf-8", errors="replace") as lines:
                found |= bootlog.matching(patterns, lines)
        whole = all(path.stat().st_size < LOG_LIMIT for path in logs)
        return {scrub(pattern): found.get(pattern) for pattern in patterns if whole or pattern in found}

    def _await_log(self, expect_text: bool) -> None:
        """The log comes through a pipe, a little after the event."""
        size = -1
        for _ in range(10):
            time.sleep(0.15)
            if size == (size := len(self.read_log())) and (size or not expect_text):
                break

    def boot_log(self) -> str:
        """Gives the log once it holds the whole boot, which can be after the server's first answer."""
        deadline = time.monotonic() + (LOG_LAG_LIMIT if self.engine == "vllm" else 0)
        log = self.read_log()
        while bootlog.SERVING not in log and time.monotonic() < deadline:
            time.sleep(0.02)
            log = self.read_log()
        return log

    def traceback(self) -> str:
        self._await_log(False)
        return bootlog.first_traceback(self.read_log())

    def _explain(self, what: str, guess: bool = True) -> str:
        if self.log_path is None:
            return what
        self._await_log(guess)
        log = self.read_log()
        said = bootlog.cause(log, guess) or f"the log ends with: {bootlog.last_line(log)}"
        for path in self._node_logs:  # a worker can fail, and live on
            if (
                path.exists()
                and str(path) not in what
                and (error := bootlog.last_error(path.read_text("utf-8")))
            ):
                said += f"; {path.name} has: {error}"
        return f"{what}; {said}\nfull log: {self.log_path}"

    def wait_until_ready(self, say: Say) -> None:
        """Ready means one real request served: /health answers 200 on an engine that hangs."""
        heartbeat, limit = Heartbeat(say), self.preset.timeouts.boot
        is_serving, next_look = False, UNREACHABLE_LIMIT
        while True:
            if self.launched and (ending := self.launched.ending()):
                raise ServerError(self._explain(f"the server {ending} while booting"))
            try:
                self._open_session(self.control.models())
                find_task(self.session, self.preset.workload.api)
                break
            except (ServerError, InvalidMeasurement) as error:
                answers = isinstance(error, Refused)
                loading = not isinstance(error, Refused) or error.status == 503
                if self.launched is None and hasattr(self, "session"):
                    raise ServerError(f"{self._endpoint.url} cannot complete a request: {error}") from None
                if self.launched is None:
                    fix = (
                        ""
                        if isinstance(error, Refused) and error.status == 401
                        else "; check launch.url, and that the server runs"
                    )
                    raise ServerError(f"{error}{fix}") from None
                if hasattr(self, "session") or not loading:
                    raise ServerError(
                        self._explain(f"the server came up, and then failed ({error})", False)
                    ) from None
            if heartbeat.elapsed > next_look:
                if is_serving and not answers:
                    raise ServerError(self._explain(_UNREACHABLE.format(url=self._endpoint.url), False))
                is_serving, next_look = (
                    bootlog.SERVING in self.read_log(),
                    heartbeat.elapsed + UNREACHABLE_LIMIT,
                )
            if heartbeat.elapsed > limit:
                raise ServerError(
                    self._explain(f"the server was not ready after {limit:g} s (timeouts.boot)", False)
                )
            heartbeat.beat(lambda: f"booting: {bootlog.stage(self.read_log())}")
            time.sleep(min(0.5, 0.03 + heartbeat.elapsed / 50))
        if self.launched:
            self.launched.check_port()

    def describe(self, flags: Mapping[str, Any], say: Say) -> None:
        try:
            describe(self.session, flags)
        except (Flawed, ServerError) as error:
            raise ServerError(
                self._explain(f"the server came up, and then failed ({error})", False)
            ) from None
        say(str(self.session.description))

    def _open_session(self, models: list[dict[str, Any]]) -> None:
        preset, alias = self.preset, self.preset.server.get("served-model-name")
        wanted = [*(alias if isinstance(alias, list) else [alias]), preset.model]
        named = [
            card for name in wanted for card in models if name and name in (card["id"], card.get("root"))
        ]
        if not models or (not named and len({card.get("root") or card["id"] for card in models}) > 1):
            listed = ", ".join(str(card["id"]) for card in models[:20]) or "no model"
            raise Refused(
                self._endpoint.url, 404, f"it serves {listed}; set `model` to the one to test".encode()
            )
        self.card = (named or models)[0]
        engine = self.engine = preset.engine or self._guess_engine()
        limit = self.card.get("max_model_len")
        if engine == "vllm":
            self.version = self.control.optional("version").get("version")
        elif engine == "llama.cpp":
            props = self.control.optional("props")
            self.version, limit = (
                props.get("build_info"),
                props.get("default_generation_settings", {}).get("n_ctx"),
            )
        self.session = Session(
            self._endpoint, self.control, self.card["id"], Description.assumed(engine), limit,
            preset.sampling.fields, preset.sampling.switch, preset.client.extra_body, preset.client.processes,
        )  # fmt: skip

    def _guess_engine(self) -> Engine:
        if self.card.get("owned_by") == "llamacpp":
            return "llama.cpp"
        return (
            "vllm"
            if self.launched or self.card.get("owned_by") == "vllm" or "max_model_len" in self.card
            else "openai"
        )

    def has_ended(self) -> bool:
        """Whether its process is gone or, for an attached server, its port is closed."""
        if self.launched:
            return bool(self.launched.ending())
        try:
            self.control.models()
        except ServerError:
            return True
        return False

    def trouble(self) -> str | None:
        """After a failed request: why the server is no longer usable, or None if it still is."""
        problem = None
        if not (self.launched and self.launched.ending()):
            try:
                self.session.ask([greeting(self.session, self.preset.workload.api)])
                return None
            except Flawed as error:
                problem = error.detail
                if error.timed_out:
                    return self._explain(f"the server hangs: {problem}", False)
        for _ in range(10 if self.launched else 0):  # give a dying server time to exit
            if self.launched and (ending := self.launched.ending()):
                return self._explain(f"the server {ending}")
            time.sleep(0.1)
        return self._explain(f"the server no longer completes requests: {problem}")

    def close(self) -> None:
        with suppress(Exception):
            self.control.close()
        if self.launched:
            self.launched.reap()
