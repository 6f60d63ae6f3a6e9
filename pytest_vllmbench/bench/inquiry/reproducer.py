"""Making a script that shows a fault, running it, and shrinking its requests while it still does.

Its requests are shrunk for up to a minute, unless they end the server. For a wrong answer it looks for that
very answer.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from math import inf, sqrt
from typing import Any

from jinja2 import Template
from msgspec import structs

from ...client.session import Session
from ...records.inquiry import Errand, Inquiry, Reproducer
from ...records.raw import Request
from ...redact import scrub, scrub_data
from .exhibit import Exhibit, Waves

SHRINKING_SECONDS = 60
FEWEST_TOKENS = 16  # of an answer or a prompt; over fewer, a healthy server's KL is too noisy
CLEARLY_SLOWER = 1.2
_SIGNS = {
    "audit": "its tokens disagree with its own prefill or logprobs",
    "error": "one of them fails",
    "text": "it gives the answers that were found to be wrong",
    "changed": "an answer is not what it used to be",
    "slow": "they take too long",
}


def _flat(waves: Waves) -> list[Request]:
    return [request for wave in waves for request in wave]


def _without(waves: Waves, dropped: list[Request]) -> Waves:
    ids = set(map(id, dropped))
    return list(filter(None, ([request for request in wave if id(request) not in ids] for wave in waves)))


def _fewer(exhibit: Exhibit) -> Iterator[Exhibit]:
    """Gives it without half of its requests, then without a quarter, and so on."""
    requests = _flat(exhibit.waves)
    size = len(requests) // 2
    while size and size >= len(requests) // 8:
        for start in reversed(range(0, len(requests), size)):
            yield replace(exhibit, waves=_without(exhibit.waves, requests[start : start + size]))
        size //= 2


def _shorter(exhibit: Exhibit) -> Iterator[Exhibit]:
    """Gives it with answers of half the length, and with half of each prompt of token ids."""

    def halved(request: Request, name: str) -> Request:
        value = request.body.get(name)
        if isinstance(value, int) and value >= 2 * FEWEST_TOKENS:
            return structs.replace(request, body=request.body | {name: value // 2})
        if isinstance(value, list) and len(value) >= 4 * FEWEST_TOKENS:
            quarter = len(value) // 4  # the middle goes, so that the template and the question stay
            return structs.replace(request, body=request.body | {name: value[:quarter] + value[-quarter:]})
        return request

    for name in () if exhibit.texts else ("max_tokens", "prompt"):
        waves = [[halved(request, name) for request in wave] for wave in exhibit.waves]
        if waves != exhibit.waves:
            yield replace(exhibit, waves=waves)


class Workshop:
    """Fills in the part of an inquiry that is about the reproducer."""

    def __init__(self, session: Session, errand: Errand, inquiry: Inquiry) -> None:
        self._session = session
        self._errand = errand
        self._inquiry = inquiry

    def _written(self, request: Request, exhibit: Exhibit) -> str:
        body = {
            name: value
            for name, value in request.body.items()
            if (name, value) != ("model", self._session.model)
        }
        written: dict[str, Any] = {"route": request.route, "body": body}
        if request.prompt.at:
            written["after"] = round(request.prompt.at, 3)
        if id(request) in exhibit.texts:
            written["text"] = exhibit.texts[id(request)]
        return ascii(scrub_data(written))

    def _source(self, exhibit: Exhibit) -> str:
        template = Template((files(__package__) / "repro.py.jinja").read_text("utf-8"), trim_blocks=True)
        source: str = template.render(
            fault=self._errand.fault,
            sign=_SIGNS[self._errand.fault or "error"],
            count=len(_flat(exhibit.waves)),
            waves=[[self._written(request, exhibit) for request in wave] for wave in exhibit.waves],
            limit=f"{exhibit.limit:.3g}",
            timeout=round(self._session.endpoint.stall),
            has_own_prompts=exhibit.has_own_prompts,
        )
        return source + "\n"

    def _run(self, source: str) -> tuple[int | None, str]:
        """Runs it with no package in sight, as a maintainer would."""
        endpoint = self._session.endpoint
        key = endpoint.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-", endpoint.url],
                input=source,
                env=os.environ | ({"VLLM_API_KEY": key} if key else {}),
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=endpoint.deadline,
            )
        except subprocess.TimeoutExpired:
            return None, "it did not end within timeouts.request"
        return done.returncode, scrub(done.stdout + done.stderr).strip()[-1500:]

    def _shows(self, exhibit: Exhibit) -> bool:
        return self._run(self._source(exhibit))[0] == 1

    def _shrunk(self, exhibit: Exhibit) -> Exhibit:
        deadline = time.monotonic() + SHRINKING_SECONDS
        for smaller_ones in (_fewer, _shorter):
            while smaller := next(
                (e for e in smaller_ones(exhibit) if time.monotonic() < deadline and self._shows(e)), None
            ):
                exhibit = smaller
        return exhibit

    def _with_time_limit(self, exhibit: Exhibit) -> Exhibit | None:
        """Times the first wave. If a healthy boot was clearly faster, the limit lies between the two."""
        wave = exhibit.waves[0]
        if self._errand.metric.startswith("ttft"):
            wave = [structs.replace(request, body=request.body | {"max_tokens": 1}) for request in wave]
        exhibit = replace(exhibit, waves=[wave])
        outputs = (self._run(self._source(exhibit))[1] for _ in range(2))
        seconds = min(
            (float(text) for output in outputs for text in re.findall(r"it took ([\d.]+)", output)),
            default=inf,
        )
        self._inquiry.seconds = seconds if seconds < inf else None
        healthy = self._errand.healthy_seconds
        if not healthy or not CLEARLY_SLOWER * healthy < seconds < inf:
            return None
        return replace(exhibit, limit=sqrt(healthy * seconds))

    def _offer(self, exhibit: Exhibit, whole: Exhibit) -> Reproducer:
        left, sent = (len(_flat(side.waves)) for side in (exhibit, whole))
        return Reproducer(self._source(exhibit), left, sent, exhibit.has_own_prompts)

    def work(self, whole: Exhibit | None, is_alive: bool) -> None:
        """Runs the reproducer of an earlier boot, or else tries to make one of these requests."""
        errand, inquiry = self._errand, self._inquiry
        if errand.reproducer:
            if is_alive:
                inquiry.status, inquiry.output = self._run(errand.reproducer.source)
            return
        if not (errand.fault and whole):
            return
        if not is_alive:
            inquiry.reproducer = self._offer(whole, whole) if errand.fault == "error" else None
            return
        exhibit = self._with_time_limit(whole) if errand.fault == "slow" else whole
        if not (exhibit and self._shows(exhibit)):
            return
        # Fewer of a feature's requests would keep only those that a healthy server answers alike.
        is_final = errand.fault == "slow" or whole.is_indivisible
        for candidate in [exhibit] if is_final else [self._shrunk(exhibit), exhibit]:
            inquiry.reproducer = self._offer(candidate, whole)
            inquiry.status, inquiry.output = self._run(inquiry.reproducer.source)
            if inquiry.status == 1:
                return
