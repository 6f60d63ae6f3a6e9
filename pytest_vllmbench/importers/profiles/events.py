"""The events of one trace file."""

import gzip
import zlib
from pathlib import Path

import msgspec
from msgspec import Struct

from ...errors import InputError
from ...files import MIB

SIZE_LIMIT = 1024 * MIB  # unpacked
_FEWER_STEPS = "profile fewer steps, with max_iterations in profiler-config"


class Arguments(Struct, gc=False):
    """Of all that an event may carry, only the number that ties a kernel to its launch."""

    correlation: int | None = None


class Event(Struct, gc=False):
    """Times are in microseconds."""

    cat: str = ""
    name: str = ""
    ts: float = 0.0
    dur: float = 0.0
    tid: int | str = 0
    args: Arguments | None = None

    @property
    def end(self) -> float:
        return self.ts + self.dur

    @property
    def correlation(self) -> int | None:
        return self.args.correlation if self.args else None


class _Trace(Struct, rename="camel"):
    """The top of a trace file."""

    trace_events: list[Event]


def _unpacked(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            is_packed = file.read(2) == b"\x1f\x8b"
        if path.stat().st_size <= SIZE_LIMIT:
            with gzip.open(path) if is_packed else path.open("rb") as content:
                data = content.read(SIZE_LIMIT + 1)
            if len(data) <= SIZE_LIMIT:
                return data
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path}: is cut off; let the profiler finish writing, or {_FEWER_STEPS}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}; check the path") from None
    raise InputError(f"{path}: holds over {SIZE_LIMIT // MIB} MiB, which is the limit; {_FEWER_STEPS}")


def read_events(path: Path) -> list[Event]:
    data = _unpacked(path)
    try:
        trace = msgspec.json.decode(data, type=_Trace | list[Event], strict=False)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        if b"Self CPU" in data[:20_000]:
            why = "is the profiler's table, which has no steps; give the .pt.trace.json.gz beside it"
        elif "truncated" in str(error):
            why = f"is cut off; let the profiler finish writing, or {_FEWER_STEPS}"
        else:
            why = f"is no trace of PyTorch's profiler ({error}); give a .pt.trace.json.gz"
        raise InputError(f"{path}: {why}") from None
    events: list[Event] = trace.trace_events if isinstance(trace, _Trace) else trace
    return events
