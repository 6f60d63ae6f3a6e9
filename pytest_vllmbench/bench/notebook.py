"""The measurements of one test, with all that went wrong in making them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import InputError, InvalidMeasurement, NotApplicable, NoTime, ServerError
from ..records.findings import Code, Flaw, Flawed, Level, NothingCached
from ..records.raw import PROBE, Batch, Prompt, Reply
from ..records.results import OWN, Cost, Measurement, Skip
from ..records.store import pack_batch
from ..redact import scrub

ReplyCheck = Callable[[Prompt, Reply], Iterable[str]]


class Notebook:
    """Writes everything down as it happens, so that a test which catches an error hides nothing."""

    def __init__(
        self,
        test: str,
        levels: Mapping[Any, str],
        check_reply: ReplyCheck = lambda *_: (),
        quality: bool = False,
        store: Callable[[bytes], bool] = lambda _: False,
        show_phase: Callable[[str], None] = lambda _: None,
    ) -> None:
        """What `store` does not take of the raw record waits in `raw`."""
        self._store, self._show_phase = store, show_phase
        self.quality = quality  # the test is marked vllm_quality
        self.test, self._levels, self._check_reply = test, levels, check_reply
        self.measurements: list[Measurement] = []
        self.skips: list[Skip] = []
        self.raw: list[bytes] = []
        self.batches: list[tuple[str, str, Batch]] | None = (
            None  # with key and phase, if they are wanted whole
        )
        self.failure: BaseException | None = None  # the last error that a finding already stands for
        self._phase = ""
        self.closed = False
        self.lacked_time = False  # the budget left a call out
        self.spare = False  # the running round is one that a gate run with no finding would not play
        self._tokens, self._spare_seconds = [0, 0], 0.0
        self._first: int | None = None  # where the measurements of the running call begin

    @property
    def next_key(self) -> str:
        count = sum(measurement.kind != OWN for measurement in self.measurements)
        return f"{self.test}#{count + 1}" if count else self.test

    def begin(self, phase: str) -> None:
        self._phase = phase
        self._show_phase(phase)

    def open(self, kind: str, name: str = "", **fields: Any) -> Measurement:
        self.measurements.append(
            Measurement(f"{self.test}#{name}" if name else self.next_key, kind, **fields)
        )
        return self.measurements[-1]

    def _current(self) -> Measurement:
        return self.measurements[-1] if self.measurements[self._first :] else self.open("unfinished")

    @contextmanager
    def call(self) -> Iterator[None]:
        """Goes around each call of the bench."""
        if self.closed:
            raise InputError(
                f"this vllm_bench belongs to {self.test}, which has ended; use the running test's"
            )
        outer, key = self._first, self.next_key
        first = self._first = len(self.measurements)
        try:
            yield
        except NotApplicable as reason:
            del self.measurements[first:]
            self.lacked_time |= isinstance(reason, NoTime)
            self.skips.append(Skip(key, scrub(str(reason)), isinstance(reason, NothingCached)))
            raise
        except (InvalidMeasurement, ServerError) as error:
            measurement, self.failure = self._current(), error
            if isinstance(error, Flawed):
                measurement.note(error.code, error.detail)
            elif all(finding.level is not Level.FAIL for finding in measurement.findings):
                measurement.note(Code.CANNOT_MEASURE, str(error))
            raise
        except BaseException as error:
            for measurement in self.measurements[first:]:
                measurement.note(Code.UNFINISHED, f"{type(error).__name__} ended it")
            raise
        finally:
            self._first, self.spare = outer, False

    def cost(self, seconds: float) -> Cost:
        """Of a test that took so long in all."""
        spare, (prompt, output) = min(seconds, self._spare_seconds), self._tokens
        return Cost(round(seconds - spare, 1), prompt, output, round(spare, 1))

    def show(self, batch: Batch) -> None:
        """Keeps a batch of the running call for a reproducer, if one is wanted."""
        if self.batches is not None and self.measurements:
            self.batches.append((self.measurements[-1].key, self._phase, batch))

    def keep(self, batch: Batch) -> None:
        """Stores a batch's raw record, and shows each reply to the project's own checks."""
        if self._first is None:
            return
        key = self.measurements[-1].key if self.measurements[self._first :] else self.next_key
        self.show(batch)
        packed = pack_batch(batch, key, self._phase)
        if self.raw or not self._store(packed):
            self.raw.append(packed)
        self._show_phase(self._phase)
        if self.spare:
            self._spare_seconds += batch.duration
        else:
            self._tokens[0] += sum(reply.prompt_tokens or 0 for reply in batch.replies)
            self._tokens[1] += sum(reply.output_tokens or 0 for reply in batch.replies)
        for request, reply in zip(batch.requests, batch.replies, strict=True):
            for complaint in (
                ()
                if reply.error or request.prompt.label == PROBE
                else self._check_reply(request.prompt, reply)
            ):
                raise Flawed(Code.REJECTED_REPLY, f"{complaint}; the reply began {reply.generated[:100]!r}")

    def report(self, measurement: Measurement, flaws: Iterable[Flaw]) -> None:
        """Notes each kind of flaw once, and raises if one of them fails the test."""
        for code, message in flaws:
            if not measurement.has(code):
                measurement.note(code, message, Level(self._levels.get(code, code.level)))
        if fatal := [str(finding) for finding in measurement.findings if finding.level is Level.FAIL]:
            raise InvalidMeasurement("\n".join(fatal))
