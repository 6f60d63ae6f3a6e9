"""Untimed calls: health, models, tokens, /metrics. httpx errors end here."""

import json
import ssl
import threading
import time
from concurrent.futures import Future, InvalidStateError, TimeoutError
from contextlib import closing, suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from itertools import islice, takewhile
from typing import Any
from urllib.parse import urlsplit

import httpx

from ..errors import ServerError
from ..files import MIB
from ..records.raw import Endpoint
from .scrape import Scrape, parse_scrape
from .stream import error_message
from .wire import RESPONSE_LIMIT

SCRAPE_LIMIT = 16 * MIB
RETRIES = 5
REFUSALS = (400, 422, 501)  # it understood the request, and does not serve it
LONGEST_RETRY_WAIT = 120.0
QUICK = 10.0
REACH_THE_ENGINE = 0.02  # seconds


class Refused(ServerError):
    """The server answered, with an error status."""

    def __init__(self, url: str, status: int, body: bytes) -> None:
        fix = "set client.api_key to ${VARIABLE}, or export VLLM_API_KEY"
        hint = f"; it runs, and wants another API key: {fix}" if status == 401 else ""
        self.status, self.detail = status, error_message(body)
        super().__init__(f"{url} answered HTTP {status}: {self.detail}{hint}")


def retry_wait(header: str | None, attempt: int) -> float:
    """Seconds to wait after a 429. Retry-After holds a number or a date."""
    wait = 2.0**attempt
    try:
        wait = float(header or wait)
    except ValueError:
        with suppress(ValueError, TypeError):
            wait = (parsedate_to_datetime(header or "") - datetime.now(timezone.utc)).total_seconds()
    return min(wait, LONGEST_RETRY_WAIT) if wait > 0 else 0.0


def http_client(endpoint: Endpoint) -> httpx.Client:
    parts = urlsplit(endpoint.url)
    return httpx.Client(
        base_url=parts._replace(query="").geturl(),
        headers=endpoint.headers,
        params=parts.query,
        timeout=endpoint.deadline,
        trust_env=False,  # like the timed client, never go through a proxy
        verify=parts.scheme == "https" and ssl.create_default_context(cafile=endpoint.ca_file),
        limits=httpx.Limits(keepalive_expiry=2.0),
    )


def _is_a_whole_error(response: httpx.Response) -> bool:
    """Tells when to leave a response before its end, so that its connection is not used again.

    A server whose handler has raised closes that connection a moment after its answer.
    """
    length = response.headers.get("content-length")
    return response.status_code != 200 and str(response.num_bytes_downloaded) == length


class Control:
    """An HTTP client for the calls that are not timed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.api = urlsplit(endpoint.url)._replace(query="").geturl().rstrip("/")
        self.root = self.api.removesuffix("/v1")
        self._deadline, self._stall = endpoint.deadline, endpoint.stall
        self._http = http_client(endpoint)
        # These are other servers, so they get neither our key nor our headers.
        self._replicas = {
            url: Control(Endpoint(url, ca_file=endpoint.ca_file)) for url in endpoint.metrics_urls
        }

    def close(self) -> None:
        self._http.close()
        for replica in self._replicas.values():
            replica.close()

    def _exchange(
        self, request: httpx.Request, url: str, limit: int, seconds: float
    ) -> tuple[httpx.Response, bytes]:
        """httpx limits each read, and never their sum, so the caller waits for a thread."""
        outcome: Future[tuple[httpx.Response, bytes]] = Future()

        def read() -> None:
            data = bytearray()
            try:
                with closing(self._http.send(request, stream=True)) as response:
                    for piece in takewhile(lambda _: not outcome.cancelled(), response.iter_bytes()):
                        data += piece
                        if len(data) > limit:
                            raise ServerError(f"{url} sent more than the limit of {limit // MIB} MiB")
                        if _is_a_whole_error(response):
                            break
                outcome.set_result((response, bytes(data)))
            except Exception as error:
                with suppress(InvalidStateError):
                    outcome.set_exception(error)

        threading.Thread(target=read, daemon=True).start()
        try:
            return outcome.result(seconds)
        except (TimeoutError, httpx.TimeoutException):
            raise ServerError(f"{url} did not answer within {seconds:g} s") from None
        except httpx.HTTPError as error:
            raise ServerError(f"{url} did not answer: {error or type(error).__name__}") from None
        finally:
            outcome.cancel()

    def fetch(
        self,
        url: str,
        body: object = None,
        timeout: float | None = None,
        limit: int = RESPONSE_LIMIT,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        method, seconds = "GET" if body is None else "POST", min(timeout or self._deadline, self._deadline)
        for attempt in range(RETRIES + 1):
            request = self._http.build_request(method, url, json=body, headers=headers, timeout=seconds)
            response, data = self._exchange(request, url, limit, seconds)
            if response.status_code != 429 or attempt == RETRIES:
                break
            time.sleep(retry_wait(response.headers.get("retry-after"), attempt))
        if response.status_code != 200:
            raise Refused(url, response.status_code, data)
        return data

    def call(
        self,
        url: str,
        body: object = None,
        timeout: float | None = None,
        headers: dict[str, str] | None = None,
    ) -> dict[str, Any]:
        try:
            answer = json.loads(self.fetch(url, body, timeout, headers=headers))
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise ServerError(f"{url} did not answer with a JSON object; is this an OpenAI-compatible API?")
        return answer

    def abandon(self, url: str, body: object, events: int) -> None:
        """Begins a stream, and closes its connection after so many events."""
        try:
            with self._http.stream("POST", url, json=body, timeout=self._stall) as response:
                if response.status_code != 200:
                    raise Refused(url, response.status_code, response.read())
                lines = (line for line in response.iter_lines() if line.startswith("data:"))
                if not list(islice(lines, events)):
                    time.sleep(REACH_THE_ENGINE)
        except httpx.HTTPError as error:
            raise ServerError(f"{url} did not answer: {error or type(error).__name__}") from None

    def optional(self, route: str, body: object = None) -> dict[str, Any]:
        """A route beside /v1 that only some servers have."""
        try:
            return self.call(f"{self.root}/{route}", body, QUICK)
        except ServerError:
            return {}

    def models(self) -> list[dict[str, Any]]:
        listed = self.call(f"{self.api}/models", timeout=QUICK).get("data")
        return [model for model in listed or [] if isinstance(model, dict) and "id" in model]

    def round_trip(self) -> float:
        started = time.perf_counter()
        for _ in range(3):
            self.fetch(f"{self.api}/models", timeout=QUICK)
        return (time.perf_counter() - started) / 3

    def _read_metrics(self, url: str) -> Scrape:
        return parse_scrape(self.fetch(url, timeout=QUICK, limit=SCRAPE_LIMIT).decode(errors="replace"))

    def _read_replica(self, url: str) -> Scrape:
        """Raises where it cannot be read, since a sum that lacks one server would be wrong."""
        replica = self._replicas[url]
        try:
            found = replica._read_metrics(f"{replica.root.removesuffix('/metrics')}/metrics")
        except ServerError as error:
            raise ServerError(f"launch.metrics_urls: {error}; check that this server runs") from None
        if not found.counters:
            raise ServerError(f"launch.metrics_urls: {url} has none of vLLM's counters; name a vLLM server")
        return found

    def scrape(self) -> Scrape:
        """Reads the counters. If its own /metrics is missing, broken or too large, inference may still work."""
        if self._replicas:
            return Scrape.sum_of([self._read_replica(url) for url in self._replicas])
        try:
            return self._read_metrics(f"{self.root}/metrics")
        except ServerError:
            return Scrape()
