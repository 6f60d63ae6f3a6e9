"""What a boot does for `vllmbench why` beside its test: it times, profiles, and makes or runs a reproducer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...errors import VllmbenchError
from ...gate.reference import Reference
from ...records.inquiry import Errand, Inquiry
from ...redact import scrub
from ...servers.deployment import Deployment
from ...workloads.formulas import request_figures
from ...workloads.realistic import short_prompts
from ..notebook import Notebook
from .exhibit import exhibit_of
from .profiling import profile
from .reproducer import Workshop

TIMED_PROMPTS = 3
TIMED_TOKENS = 32


class Inquirer:
    """Carries out an errand on one boot. Nothing that goes wrong here costs the test its result."""

    def __init__(
        self, errand: Errand, deployment: Deployment, notebook: Notebook, reference: Reference | None
    ) -> None:
        self._errand = errand
        self._deployment = deployment
        self._notebook = notebook
        self._reference = reference
        self._session = replace(deployment.session, on_batch=lambda batch: None)
        self.inquiry = Inquiry()
        notebook.batches = []

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except (VllmbenchError, OSError) as error:
            self.inquiry.problems.append(scrub(f"{what}: {error}"))

    def _decode_tps(self) -> float | None:
        prompts = short_prompts()[:TIMED_PROMPTS]
        requests = [self._session.request(prompt, TIMED_TOKENS, force=True) for prompt in prompts]
        self._session.ask([self._session.request(prompts[0], 2)])  # the first request of a boot is slow
        return request_figures(self._session.ask(requests), 0).values.get("decode_tps")

    def after_the_test(self) -> None:
        errand, connection = self._errand, self._deployment.connection
        is_alive = not (self._deployment.lost or connection.has_ended())
        if is_alive and errand.times_decoding:
            with self._trying("its speed is not known"):
                self.inquiry.decode_tps = self._decode_tps()
        exhibit = exhibit_of(errand, self._notebook, self._deployment.preset, self._reference)
        with self._trying("there is no reproducer"):
            Workshop(self._session, errand, self.inquiry).work(exhibit, is_alive)
        if is_alive and errand.trace_folder and exhibit:
            with self._trying("there is no profile"):
                self.inquiry.profile = profile(self._session, exhibit.waves, Path(errand.trace_folder))
        self.inquiry.has_ended_it = is_alive and connection.has_ended()
        if errand.fault == "error" or not is_alive:
            self.inquiry.log_end = connection.traceback()
